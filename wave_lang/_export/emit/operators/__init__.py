"""MLIR for the primitives."""
