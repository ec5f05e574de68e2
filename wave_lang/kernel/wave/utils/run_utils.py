"""Choosing where a kernel runs."""

from wave_lang._jit.cache import is_set
from wave_lang._jit.options import WaveCompileOptions, target_of

__all__ = [
    "check_individual_kernels",
    "dump_generated_mlir",
    "enable_scheduling_barriers",
    "get_arch_family",
    "get_default_arch",
    "set_default_run_config",
]

# Switches for test suites, from the environment.
check_individual_kernels = is_set("WAVE_CHECK_INDIV_KERNS", False)
dump_generated_mlir = is_set("WAVE_DUMP_MLIR", False)
enable_scheduling_barriers = is_set("WAVE_USE_SCHED_BARRIERS", False)


def get_default_arch() -> str:
    """`WAVE_DEFAULT_ARCH` if that is set, else the GPU that PyTorch sees, else `"cpu"`."""
    return target_of(WaveCompileOptions())


def get_arch_family() -> str:
    """Which of AMD's `MMAType`s to name. Every target but RDNA's takes CDNA's as a hint."""
    return "RDNA" if get_default_arch().startswith("gfx12") else "CDNA"


def set_default_run_config(options: WaveCompileOptions) -> WaveCompileOptions:
    """Give the options the default target, unless they have one, and return them."""
    options.target = target_of(options)
    options.print_mlir = options.print_mlir or dump_generated_mlir
    options.use_scheduling_barriers = options.use_scheduling_barriers or enable_scheduling_barriers
    return options
