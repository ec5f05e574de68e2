"""Operators that are written in MLIR."""

from wave_lang.runtime.op_reg import impl_helper
from wave_lang.runtime.op_reg.base import (
    ArgDescriptor,
    AttrArg,
    CustomOp,
    EmptyOptionalTensorArg,
    FreeFuncKernelBuilder,
    IntArg,
    KernelBuilder,
    KernelSelection,
    TensorArg,
    TensorListArg,
    def_library,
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
    "impl_helper",
]
