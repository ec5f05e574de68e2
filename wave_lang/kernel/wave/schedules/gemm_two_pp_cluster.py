"""A GEMM with tags, and a schedule in which two groups of waves take turns."""

from collections.abc import Sequence

from wave_lang._jit.kernel import WaveKernel
from wave_lang._jit.options import WaveCompileOptions
from wave_lang._language.constraints import MMAHint, MMAType
from wave_lang._language.ops import schedules
from wave_lang._library.gemms import Gemm
from wave_lang.kernel.wave.templates._common import gemm_options, prefetch_schedule

__all__ = ["get_tagged_gemm", "get_two_pp_cluster_schedule"]


def get_tagged_gemm(
    shape: Sequence[int] = (128, 256, 1024),
    mfma_variant: MMAHint = MMAType.F32_16x16x16_F16,
    compile_to_mlir: bool = False,
) -> tuple[WaveKernel, WaveCompileOptions]:
    """Its tags are `k_loop`, `read_a`, `read_b` and `mma`."""
    form = Gemm(shape, mfma_variant, (128, 256, 64), (4, 2), is_fitted=True)
    return form.kernel(), gemm_options(form, compile_to_mlir=compile_to_mlir)


def get_two_pp_cluster_schedule() -> schedules.WaveSchedule:
    return prefetch_schedule(staggered=True)
