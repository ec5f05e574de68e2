"""Moved to `_codegen`."""

from typing import Any

from wave_lang._codegen import target
from wave_lang._codegen.gpu.target import GpuTarget


def Settings(gpu: Any, options: Any) -> Any:
    return GpuTarget(gpu), target.Settings(options.func_name)


def aligned(kernel: Any) -> Any:
    return None


def lower(kernel: Any, settings: Any, multiples: Any) -> Any:
    return settings[0].lower(kernel, settings[1])
