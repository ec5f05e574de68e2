"""`tkl`: symbols and types."""

from typing import TYPE_CHECKING

from wave_lang._ir.dtypes import (
    DataType,
    bf16,
    f4e2m1fn,
    f6e2m3fn,
    f8e4m3fn,
    f8e4m3fnuz,
    f8e5m2,
    f8e5m2fnuz,
    f8e8m0fnu,
    f16,
    f32,
    f64,
    i1,
    i4,
    i8,
    i16,
    i32,
    i64,
    index,
    u8,
    u16,
    u32,
    u64,
)
from wave_lang._ir.dtypes import i1 as bool
from wave_lang._language import protocols as _protocols
from wave_lang._language.annotations import (
    AddressSpace,
    Grid,
    Index,
    InputBuffer,
    KernelBuffer,
    Memory,
    MemoryLayout,
    OutputBuffer,
    SymbolBind,
    TemporaryBuffer,
)
from wave_lang._language.mapping import IndexMapping
from wave_lang._language.ops.tiles import Register
from wave_lang._language.signature import constexpr
from wave_lang._language.symbols import IndexExpr, IndexSymbol, sym
from wave_lang._language.tracer import Tile as Vector

__all__ = [
    "AddressSpace",
    "DataType",
    "Grid",
    "Index",
    "IndexExpr",
    "IndexMapping",
    "IndexSymbol",
    "InputBuffer",
    "KernelBuffer",
    "Memory",
    "MemoryLayout",
    "OutputBuffer",
    "Register",
    "SymbolBind",
    "TemporaryBuffer",
    "Vector",
    "bf16",
    "bool",
    "constexpr",
    "f4e2m1fn",
    "f6e2m3fn",
    "f8e4m3fn",
    "f8e4m3fnuz",
    "f8e5m2",
    "f8e5m2fnuz",
    "f8e8m0fnu",
    "f16",
    "f32",
    "f64",
    "i1",
    "i4",
    "i8",
    "i16",
    "i32",
    "i64",
    "index",
    "sym",
    "u8",
    "u16",
    "u32",
    "u64",
]

if not TYPE_CHECKING:  # which would take every name to exist

    def __getattr__(name):
        _protocols.missing_name("tkl", __all__, name)
