"""AlphaFold's attention, with a bias for each key and for each pair."""

from wave_lang._ir.dtypes import DataType, f32
from wave_lang._jit.kernel import WaveKernel
from wave_lang._language.constraints import MMAHint
from wave_lang._language.ops.elementwise import cast
from wave_lang._language.ops.memory import read
from wave_lang._language.symbols import sym
from wave_lang._library.dense_attention import DenseAttention
from wave_lang._library.factory import Subs, plain, settings
from wave_lang._library.templates import K1, K2, B, M, N

__all__ = ["get_evoformer_kernel"]

Tiled = tuple[int, int]


def get_evoformer_kernel(
    batch: Tiled,
    n: Tiled,
    kv_seq_len: Tiled,
    heads: Tiled,
    head_dim: Tiled,
    q_seq_len: Tiled,
    v_dim: Tiled,
    mfma_variant: MMAHint,
    datatype: DataType,
) -> tuple[WaveKernel, Subs]:
    """`kernel(q, k, v, mask, bias, c)`. Scores are in bits.

    Each pair is a size and its tile. That of `head_dim` is a hint, as one tile holds it whole.
    """
    BN, H = sym.BN, sym.H
    form = DenseAttention(
        q=[B, BN, M, H, K1],
        k=[B, BN, K2, H, K1],
        v=[B, BN, N, H, K2],
        c=[B, BN, M, H, N],
        queries=M,
        keys=K2,
        mma_type=mfma_variant,
        dtype=datatype,
        output_dtype=datatype,
        extra={"mask": plain([B, BN, K2], datatype), "bias": plain([B, H, M, K2], datatype)},
        adjust=lambda scores, mask, bias: scores + cast(read(mask), f32) + cast(read(bias), f32),
        waves=2,
    )
    tiled = {B: batch, BN: n, K2: kv_seq_len, H: heads, M: q_seq_len, N: v_dim}
    sizes, tiles = ({dim: pair[i] for dim, pair in tiled.items()} for i in (0, 1))
    return form.kernel(), settings({**sizes, K1: head_dim[0]}, tiles)
