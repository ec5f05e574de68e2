"""Running a kernel on the interpreter, with no options."""

from wave_lang._jit.kernel import wave_sim

__all__ = ["wave_sim"]
