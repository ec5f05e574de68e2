"""Small kernels that each show one feature."""

from collections.abc import Sequence

from wave_lang._ir.dtypes import f16
from wave_lang._jit.kernel import WaveKernel
from wave_lang._jit.options import WaveCompileOptions
from wave_lang._language.annotations import Memory
from wave_lang._language.constraints import MMAHint, MMAType
from wave_lang._language.ops import schedules
from wave_lang._language.ops.memory import read, write
from wave_lang._library.factory import Subs, make_kernel, plain, settings, shared_out
from wave_lang._library.gemms import Gemm
from wave_lang._library.templates import M, N
from wave_lang.kernel.wave.templates._common import gemm_options, prefetch_schedule
from wave_lang.kernel.wave.utils.general_utils import get_default_scheduling_params

__all__ = [
    "get_broadcast_scaled_add",
    "get_broadcasted_scale_gemm_mxfp4",
    "get_gemm_prefetch_kernel_and_schedule",
]


def get_broadcast_scaled_add(shape: Sequence[int]) -> tuple[WaveKernel, Subs]:
    """`kernel(a, b, c)` adds `b[m]` to each row of `a`, which is `[M, N / 2]`."""

    def broadcast_scaled_add(a: Memory, b: Memory, c: Memory) -> None:
        write(read(a) + read(b), c)

    half = plain([M, N / 2], f16)
    parameters = {"a": half, "b": plain([M], f16), "c": half}
    kernel = make_kernel(broadcast_scaled_add, parameters, shared_out(N, M))
    return kernel, settings({M: shape[0], N: shape[1]}, {M: 1, N: 256})


def get_broadcasted_scale_gemm_mxfp4(
    shape: Sequence[int], mfma_variant: MMAHint
) -> tuple[WaveKernel, Subs]:
    """`kernel(a, a_scale, b, b_scale, c)` of MXFP4, with one scale for each row of `a`."""
    form = Gemm(shape, mfma_variant, (32, 32, 256))
    return form.scaled(one_scale_a_row=True), form.subs() | get_default_scheduling_params()


def get_gemm_prefetch_kernel_and_schedule(
    shape: Sequence[int] = (128, 128, 128),
    mfma_variant: MMAHint = MMAType.F32_16x16x16_F16,
    compile_to_mlir: bool = True,
) -> tuple[WaveKernel, schedules.WaveSchedule, WaveCompileOptions]:
    """A GEMM, a schedule that fetches one step ahead, and options for both."""
    form = Gemm(shape, mfma_variant)
    return form.kernel(), prefetch_schedule(staggered=False), gemm_options(form, compile_to_mlir)
