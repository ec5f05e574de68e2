"""Compiling a kernel ahead of its first call, and loading one that was saved."""

from wave_lang._runtime import installation

if installation.HAS_COMPILER:
    from wave_lang._jit.compiled import wave_compile
    from wave_lang._jit.options import WaveCompileOptions
    from wave_lang._jit.saved import load_kernel
else:
    from wave_lang._runtime.saved import load_kernel

    globals()["__getattr__"] = installation.refuser(__name__)

__all__ = ["WaveCompileOptions", "load_kernel", "wave_compile"]
