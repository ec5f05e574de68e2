"""Layers and functions for PyTorch models, which run on the library's kernels."""

from wave_lang.kernel.wave.nn import functional
from wave_lang.kernel.wave.nn._linear import WaveLinear, WaveQuantLinear

__all__ = ["WaveLinear", "WaveQuantLinear", "functional"]
