"""Loads and runs compiled code."""
