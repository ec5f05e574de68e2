"""Between the types of the torch dialect and the builtin ones."""

from wave_lang.bindings.conversion import NativeTypeConverter

__all__ = ["NativeTypeConverter"]
