"""Operators that are written in MLIR."""

from wave_lang._turbine.custom_ops.builders import FreeFuncKernelBuilder, KernelBuilder
from wave_lang._turbine.custom_ops.custom import CustomOp, def_library
from wave_lang._turbine.custom_ops.selection import (
    ArgDescriptor,
    AttrArg,
    EmptyOptionalTensorArg,
    IntArg,
    KernelSelection,
    TensorArg,
    TensorListArg,
)

__all__ = [
    "ArgDescriptor",
    "AttrArg",
    "CustomOp",
    "EmptyOptionalTensorArg",
    "FreeFuncKernelBuilder",
    "IntArg",
    "KernelBuilder",
    "KernelSelection",
    "TensorArg",
    "TensorListArg",
    "def_library",
]
