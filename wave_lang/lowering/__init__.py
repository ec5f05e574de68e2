"""Brings PyTorch's operators down to a few basic ones, and writes MLIR for those."""
