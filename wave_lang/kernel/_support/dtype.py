"""The dtypes."""

from wave_lang.ir.dtypes import DataType, bf16, f16, f32, f64, i1, i1 as bool, i8, i16, i32, i64, index

__all__ = ["DataType", "bf16", "bool", "f16", "f32", "f64", "i1", "i16", "i32", "i64", "i8", "index"]
