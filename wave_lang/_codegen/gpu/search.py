"""Finds a way through the passes by which a kernel fits the GPU's registers and shared memory."""

from __future__ import annotations

import itertools
from dataclasses import replace

from wave_lang._codegen.gpu.fit import for_gpu
from wave_lang._codegen.gpu.hardware import Gpu
from wave_lang._codegen.gpu.kernel import GpuKernel
from wave_lang._codegen.gpu.pipeline import gpu_passes
from wave_lang._codegen.passes.checks import lower_checks
from wave_lang._codegen.pipeline import Misfit, try_passes
from wave_lang._codegen.scheduling import Scheduling
from wave_lang._codegen.target import Settings

_MOST_HALVINGS, _LEAST_TILE = 3, 4


def search(kernel: GpuKernel, settings: Settings) -> GpuKernel | Misfit:
    """If nothing fits, the misfit is that of the author's own tiles."""
    first = found = _with_these_tiles(kernel, settings)
    most, tried = kernel.gpu.most_tile, kernel.dimensions
    while (
        isinstance(found, Misfit) and kernel.with_most_tile and (most := most // 2) >= _LEAST_TILE
    ):
        smaller = lower_checks(kernel.with_most_tile(most))
        if smaller.dimensions != tried:
            tried, smaller = smaller.dimensions, replace(smaller, parameters=kernel.parameters)
            own = for_gpu(smaller, gpu=kernel.gpu, multiples=kernel.multiples)
            found = _with_these_tiles(own, settings)
    return first if isinstance(found, Misfit) else found


def _with_these_tiles(kernel: GpuKernel, settings: Settings) -> GpuKernel | Misfit:
    """Gives up, in turn, what nobody asked for: a producer, `wgmma` and TMA, pipelining, size."""

    def attempt(gpu: Gpu, scheduling: Scheduling, halvings: int) -> GpuKernel | Misfit:
        passes = gpu_passes(gpu, settings, scheduling, halvings)
        printed = settings.print_ir_before, settings.print_ir_after
        return try_passes(replace(kernel, gpu=gpu), passes, *printed)

    given = settings.scheduling
    schedulings = [given] if given else [Scheduling("PREFETCH"), Scheduling()]
    plain = replace(kernel.gpu, warpgroup_instructions=(), has_tma=False, has_producer=False)
    hoppers = dict.fromkeys([kernel.gpu, replace(kernel.gpu, has_producer=False)])
    for scheduling, gpu in itertools.product(schedulings, hoppers if kernel.gpu != plain else ()):
        if not isinstance(result := attempt(gpu, scheduling, 0), Misfit):
            return result
    misfits = []
    for halvings in range(_MOST_HALVINGS + 1):
        for scheduling in schedulings:
            if not isinstance(result := attempt(plain, scheduling, halvings), Misfit):
                return result
        assert isinstance(result, Misfit)
        if result.is_authors:
            return result
        misfits.append(result)
    return misfits[0]
