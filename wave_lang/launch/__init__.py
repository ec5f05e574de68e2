"""Loads and launches compiled code. Private."""
