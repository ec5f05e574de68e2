"""Brings PyTorch's operators down to a few primitives."""
