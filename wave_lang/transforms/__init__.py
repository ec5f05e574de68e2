"""Changes to a module of MLIR."""
