"""Grouped-query attention for manual schedules."""

from dataclasses import replace

from wave_lang._language.constraints import MMAHint
from wave_lang._library.shapes import D_KV, H_KV, N_KV, N_Q, AttentionShape, H
from wave_lang._library.templates import B, Template, dense_template, grouped_query

__all__ = ["get_tagged_bshd_attention_kernel"]


def get_tagged_bshd_attention_kernel(
    shape: AttentionShape,
    mfma_variant: MMAHint,
    dynamic_dims: bool,
    is_causal: bool = False,
    num_waves: int = 8,
) -> Template:
    """`kernel(q, k, v, c)` on `[batch, tokens, heads, depth]`."""
    form = replace(grouped_query(shape, mfma_variant, None, is_causal), waves=num_waves)
    batch = {B: shape.batch_size or 1, H: shape.num_query_heads, H_KV: shape.num_kv_heads}
    return dense_template(form, shape, batch, [N_Q, D_KV, B, N_KV] * bool(dynamic_dims))
