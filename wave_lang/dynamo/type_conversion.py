"""Between the types of the torch dialect and the builtin ones."""

from wave_lang._export.mlir.conversion import NativeTypeConverter

__all__ = ["NativeTypeConverter"]
