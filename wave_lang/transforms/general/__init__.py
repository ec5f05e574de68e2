"""Passes, each of which changes a module on `run()`."""
