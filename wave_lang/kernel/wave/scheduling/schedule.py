"""The values of `WaveCompileOptions.schedule`."""

from wave_lang._jit.options import SchedulingType

__all__ = ["SchedulingType"]
