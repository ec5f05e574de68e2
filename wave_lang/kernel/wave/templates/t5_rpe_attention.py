"""Attention with T5's relative position biases."""

from wave_lang._language.constraints import MMAHint
from wave_lang._library.dense_attention import bias_table, relative_bias
from wave_lang._library.shapes import AttentionShape
from wave_lang._library.templates import K2, B, M, N, Template, dense_template, single_head

__all__ = ["get_t5_rpe_attention_kernel"]


def get_t5_rpe_attention_kernel(
    shape: AttentionShape, mfma_variant: MMAHint, dynamic_dims: bool, max_rpe_context_length: int
) -> Template:
    """`kernel(q, k, v, rpe, c)`, with `v` transposed. `q` and `rpe` come scaled to bits."""
    form = single_head(
        mfma_variant,
        extra={"rpe": bias_table(K2, max_rpe_context_length)},
        adjust=lambda scores, rpe: scores + relative_bias(rpe, M, K2, max_rpe_context_length),
    )
    dynamic = [M, N, B, K2] * bool(dynamic_dims)
    return dense_template(form, shape, {B: shape.num_query_heads}, dynamic)
