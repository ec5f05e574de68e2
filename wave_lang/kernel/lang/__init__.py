"""`tkl`: symbols and types."""

from wave_lang.frontend.annotations import (
    AddressSpace,
    InputBuffer,
    KernelBuffer,
    Memory,
    MemoryLayout,
    OutputBuffer,
    SymbolBind,
    TemporaryBuffer,
)
from wave_lang.frontend.mapping import IndexMapping
from wave_lang.frontend.symbols import IndexExpr, IndexSymbol, sym
from wave_lang.ir.dtypes import (
    DataType,
    bf16,
    f8e4m3fn,
    f8e4m3fnuz,
    f8e5m2,
    f8e5m2fnuz,
    f16,
    f32,
    f64,
    i1,
    i8,
    i16,
    i32,
    i64,
    index,
)
from wave_lang.ir.dtypes import i1 as bool
from wave_lang.language.tiles import Register

__all__ = [
    "AddressSpace",
    "DataType",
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
    "bf16",
    "bool",
    "f8e4m3fn",
    "f8e4m3fnuz",
    "f8e5m2",
    "f8e5m2fnuz",
    "f16",
    "f32",
    "f64",
    "i1",
    "i8",
    "i16",
    "i32",
    "i64",
    "index",
    "sym",
]
