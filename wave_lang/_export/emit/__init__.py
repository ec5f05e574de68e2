"""From a graph of primitives and kernels to MLIR."""
