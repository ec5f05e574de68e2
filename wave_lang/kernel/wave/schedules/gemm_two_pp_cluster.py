"""A GEMM with tags, and a schedule in which two groups of waves take turns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from wave_lang._jit.kernel import WaveKernel
from wave_lang._jit.options import WaveCompileOptions
from wave_lang._language.constraints import MMAType
from wave_lang._language.ops import schedules
from wave_lang._language.symbols import GLOBAL_ADDRESS_SPACE
from wave_lang._library.gemms import Gemm
from wave_lang.kernel.wave.templates._common import gemm_options

__all__ = ["get_tagged_gemm", "get_two_pp_cluster_schedule"]


def get_tagged_gemm(
    shape: Sequence[int] = (128, 256, 1024),
    mfma_variant: Any = MMAType.F32_16x16x16_F16,
    compile_to_mlir: bool = False,
) -> tuple[WaveKernel, WaveCompileOptions]:
    """Its tags are `k_loop`, `read_a`, `read_b` and `mma`."""
    form = Gemm(shape, mfma_variant, (128, 256, 64), (4, 2), is_fitted=True)
    return form.kernel(), gemm_options(form, compile_to_mlir=compile_to_mlir)


def prefetch_schedule(staggered: bool) -> schedules.WaveSchedule:
    def schedule() -> None:
        find, tags = schedules.get_node_by_tag_and_type, ("read_a", "read_b")
        reads = (
            schedules.partition_by_address_space(find(tag, schedules.Read), GLOBAL_ADDRESS_SPACE)
            for tag in tags
        )
        fetches, uses = zip(*reads, strict=True)
        with schedules.pipeline(schedules.get_node_by_tag("k_loop")) as loop:
            loop.set_stage([fetches, tuple(find(tag, schedules.Write) for tag in tags)])
            loop.set_stage([uses, (schedules.get_node_by_tag("mma"),)])
        if staggered:
            schedules.stagger(loop.KERNEL)

    return schedules.WaveSchedule(schedule)


def get_two_pp_cluster_schedule() -> schedules.WaveSchedule:
    return prefetch_schedule(staggered=True)
