"""Attention with linear biases."""

from wave_lang._ir.dtypes import f32, i32
from wave_lang._language.annotations import Memory
from wave_lang._language.constraints import MMAHint
from wave_lang._language.ops.elementwise import cast, minimum
from wave_lang._language.ops.memory import read
from wave_lang._language.ops.tiles import self_index
from wave_lang._language.tracer import Tile
from wave_lang._library.factory import plain
from wave_lang._library.shapes import AttentionShape
from wave_lang._library.templates import K2, B, M, N, Template, dense_template, single_head

__all__ = ["get_alibi_attention_kernel"]


def get_alibi_attention_kernel(
    shape: AttentionShape, mfma_variant: MMAHint, dynamic_dims: bool
) -> Template:
    """`kernel(q, k, v, m, c)`, with `v` transposed. An earlier key loses `m[head]` for each step.

    Scores are in bits: multiply `q` by its scale and `log2(e)`, and `m` by `log2(e)`.
    """

    def biased(scores: Tile, m: Memory) -> Tile:
        return scores + read(m) * cast(minimum(self_index(K2, i32) - self_index(M, i32), 0), f32)

    form = single_head(mfma_variant, extra={"m": plain([B], f32)}, adjust=biased)
    dynamic = [M, N, B, K2] * bool(dynamic_dims)
    return dense_template(form, shape, {B: shape.num_query_heads}, dynamic)
