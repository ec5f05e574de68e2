"""The values of `WaveCompileOptions.schedule`."""

from wave_lang.compiler.options import SchedulingType

__all__ = ["SchedulingType"]
