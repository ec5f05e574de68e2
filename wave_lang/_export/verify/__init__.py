"""Checks a compiled model against PyTorch."""
