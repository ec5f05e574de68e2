"""Layers and functions for PyTorch models, which run on the library's kernels."""

from wave_lang._library.nn import WaveLinear, WaveQuantLinear
from wave_lang.kernel.wave.nn import functional

__all__ = ["WaveLinear", "WaveQuantLinear", "functional"]
