"""Paths that Wave programs import from."""
