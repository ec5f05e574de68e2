"""The steps of one expert in a mixture."""

from wave_lang._ir.dtypes import DataType, f32
from wave_lang._jit.kernel import WaveKernel
from wave_lang._language.annotations import Memory
from wave_lang._language.constraints import MMAHint
from wave_lang._language.ops.elementwise import cast, exp
from wave_lang._language.ops.memory import read, write
from wave_lang._library.factory import Subs, make_kernel, plain, settings
from wave_lang._library.gemms import Gemm
from wave_lang._library.templates import M, N

__all__ = ["get_gemm_kernel", "get_silu_and_mul_kernel"]


def get_gemm_kernel(
    m: int, k: int, n: int, mfma_variant: MMAHint, datatype: DataType
) -> tuple[WaveKernel, Subs]:
    """`kernel(a, b, c)` computes `c = a @ b.T`, in f32."""
    form = Gemm((m, n, k), mfma_variant, dtype=datatype)
    return form.kernel(), form.subs()


def get_silu_and_mul_kernel(m: int, n: int, datatype: DataType) -> tuple[WaveKernel, Subs]:
    """`kernel(x1, x2, out)` computes `out = silu(x1) * x2`."""

    def silu_and_mul(x1: Memory, x2: Memory, out: Memory) -> None:
        gate = cast(read(x1), f32)
        write(cast(gate / (1.0 + exp(-gate)), datatype) * read(x2), out)

    parameters = dict.fromkeys(["x1", "x2", "out"], plain([M, N], datatype))
    return make_kernel(silu_and_mul, parameters, []), settings({M: m, N: n}, {})
