"""Operators whose authors write their MLIR."""
