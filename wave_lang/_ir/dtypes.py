"""Element types."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, Union

import torch

Kind = Literal["float", "int", "bool"]
Number = int | float


@dataclass(frozen=True, repr=False)
class DataType:
    name: str
    _kind: Kind
    _bits: int
    _torch: torch.dtype
    _is_unsigned: bool = False

    def bitwidth(self) -> int:
        return self._bits

    def is_float_asm(self) -> bool:
        return self._kind == "float"

    def is_int_asm(self) -> bool:
        return self._kind != "float" and self.name != "index"

    def __eq__(self, other: object) -> bool:
        """PyTorch's counts too, so that `tile.dtype == torch.float16` is not quietly false."""
        other = FROM_TORCH.get(other) if isinstance(other, torch.dtype) else other
        return isinstance(other, DataType) and self.name == other.name

    def __or__(self, other: object) -> object:
        """For the annotation `tkl.f32 | None`."""
        return Union[self, other]  # noqa: UP007

    __ror__ = __or__

    def __repr__(self) -> str:
        return self.name


i1 = DataType("i1", "bool", 1, torch.bool)
i4 = DataType("i4", "int", 4, torch.int8)
i8 = DataType("i8", "int", 8, torch.int8)
i16 = DataType("i16", "int", 16, torch.int16)
i32 = DataType("i32", "int", 32, torch.int32)
i64 = DataType("i64", "int", 64, torch.int64)
u8 = DataType("u8", "int", 8, torch.uint8, True)
u16 = DataType("u16", "int", 16, torch.uint16, True)
u32 = DataType("u32", "int", 32, torch.uint32, True)
u64 = DataType("u64", "int", 64, torch.uint64, True)
index = DataType("index", "int", 64, torch.int64)
f16 = DataType("f16", "float", 16, torch.float16)
bf16 = DataType("bf16", "float", 16, torch.bfloat16)
f32 = DataType("f32", "float", 32, torch.float32)
f64 = DataType("f64", "float", 64, torch.float64)
f8e4m3fn = DataType("f8e4m3fn", "float", 8, torch.float8_e4m3fn)
f8e4m3fnuz = DataType("f8e4m3fnuz", "float", 8, torch.float8_e4m3fnuz)
f8e5m2 = DataType("f8e5m2", "float", 8, torch.float8_e5m2)
f8e5m2fnuz = DataType("f8e5m2fnuz", "float", 8, torch.float8_e5m2fnuz)

f8e8m0fnu = DataType("f8e8m0fnu", "float", 8, torch.float8_e8m0fnu)
f6e2m3fn = DataType("f6e2m3fn", "float", 6, torch.float32)
f4e2m1fn = DataType("f4e2m1fn", "float", 4, torch.float32)

EIGHT_BIT = (f8e4m3fn, f8e4m3fnuz, f8e5m2, f8e5m2fnuz, f8e8m0fnu)
SUB_BYTE = (i4, f6e2m3fn, f4e2m1fn)
"""Only tiles have these. No tensor does, and PyTorch holds their values in a wider type."""
FROM_TORCH = {
    t._torch: t for t in (i1, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64, *EIGHT_BIT)
}


def kind(dtype: DataType) -> Kind:
    return dtype._kind


def is_float(dtype: DataType) -> bool:
    return dtype._kind == "float"


def is_unsigned(dtype: DataType) -> bool:
    return dtype._is_unsigned


def to_torch(dtype: DataType) -> torch.dtype:
    return dtype._torch


def widened(dtype: DataType) -> DataType:
    """The type that arithmetic is done in. A narrow float's result is then rounded."""
    return f32 if is_float(dtype) and dtype._bits < 32 else dtype


def limits(dtype: DataType) -> tuple[Number, Number]:
    """The lowest and the highest value."""
    if is_float(dtype):
        return -math.inf, math.inf
    if dtype == i1 or is_unsigned(dtype):
        return 0, (1 << dtype._bits) - 1
    return -(1 << dtype._bits - 1), (1 << dtype._bits - 1) - 1


def integer_like(dtype: DataType) -> DataType | None:
    """The signed integer type of the same width."""
    return next((t for t in (i4, i8, i16, i32, i64) if t._bits == dtype._bits), None)


def signless(dtype: DataType) -> DataType:
    """The type that holds its bits in MLIR, where the operation says whether there is a sign."""
    return (integer_like(dtype) or dtype) if is_unsigned(dtype) else dtype
