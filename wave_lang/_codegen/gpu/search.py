"""Finds a way through the passes by which a kernel fits the GPU's registers and shared memory."""

from __future__ import annotations

from dataclasses import replace

from wave_lang._codegen.gpu.hardware import Gpu
from wave_lang._codegen.gpu.kernel import GpuKernel
from wave_lang._codegen.gpu.pipeline import gpu_passes
from wave_lang._codegen.pipeline import Misfit, try_passes
from wave_lang._codegen.scheduling import Scheduling
from wave_lang._codegen.target import Settings

_MOST_HALVINGS = 3


def search(kernel: GpuKernel, settings: Settings) -> GpuKernel | Misfit:
    """Gives up, in turn, what the author did not ask for: `wgmma` and TMA, pipelining, and size.

    If nothing fits, the misfit is that of the author's own tiles.
    """

    def attempt(gpu: Gpu, scheduling: Scheduling, halvings: int) -> GpuKernel | Misfit:
        passes = gpu_passes(gpu, settings, scheduling, halvings)
        printed = settings.print_ir_before, settings.print_ir_after
        return try_passes(replace(kernel, gpu=gpu), passes, *printed)

    given = settings.scheduling
    schedulings = [given] if given else [Scheduling("PREFETCH"), Scheduling()]
    plain = replace(kernel.gpu, warpgroup_instructions=(), has_tma=False)
    for scheduling in schedulings if kernel.gpu != plain else ():
        if not isinstance(result := attempt(kernel.gpu, scheduling, 0), Misfit):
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
