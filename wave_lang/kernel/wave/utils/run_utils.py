"""Choosing where a kernel runs."""

from wave_lang.compiler.options import WaveCompileOptions, target_of

__all__ = ["get_default_arch", "set_default_run_config"]


def get_default_arch() -> str:
    """`WAVE_DEFAULT_ARCH` if that is set, else `"cpu"`."""
    return target_of(WaveCompileOptions())


def set_default_run_config(options: WaveCompileOptions) -> WaveCompileOptions:
    """Give the options the default target, unless they have one, and return them."""
    options.target = target_of(options)
    return options
