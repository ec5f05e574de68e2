"""Modules of MLIR, through the bindings of IREE's compiler."""
