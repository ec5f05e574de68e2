"""Compiling a kernel ahead of its first call."""

from wave_lang.compiler.options import WaveCompileOptions
from wave_lang.language.kernel import wave_compile

__all__ = ["WaveCompileOptions", "wave_compile"]
