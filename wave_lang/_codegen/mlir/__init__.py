"""Writes MLIR as text, for every target that compiles."""
