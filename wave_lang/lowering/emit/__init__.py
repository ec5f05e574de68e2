"""MLIR for the basic operators."""
