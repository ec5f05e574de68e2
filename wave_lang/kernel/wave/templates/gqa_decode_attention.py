"""Attention of one token for each sequence, in two kernels, with shared heads."""

import functools
from collections.abc import Sequence

from wave_lang._ir.dtypes import f16, f32
from wave_lang._jit.kernel import WaveKernel
from wave_lang._language.annotations import Memory
from wave_lang._language.constraints import MMAHint
from wave_lang._library import flash
from wave_lang._library.arguments import check_counts, check_shape, scale_or_default
from wave_lang._library.factory import Subs, any_length, plain, settings, tensor
from wave_lang._library.shapes import D_KV, D_Q, H_KV, H_Q, N_KV, AttentionShape
from wave_lang._library.split_attention import (
    GROUP,
    SplitAttention,
    U,
    grouped_heads,
    merging_kernel,
)
from wave_lang._library.templates import B

__all__ = ["get_gqa_decode_attention_kernels"]


def get_gqa_decode_attention_kernels(
    shape: AttentionShape,
    mfma_variant: MMAHint,
    num_kv_splits: int,
    k_shape: Sequence[int],
    v_shape: Sequence[int],
    layer_scaling: float | None = None,
) -> tuple[WaveKernel, WaveKernel, Subs, Subs]:
    """Call `phase_0(q, k, v, logits, logits_max)`, then `phase_1(logits, logits_max, output)`."""
    check_counts(num_kv_splits=num_kv_splits)
    rows = shape.num_seqs or 0, shape.kv_seq_len or 0, shape.num_kv_heads
    check_shape("k_shape", k_shape, [*rows, shape.head_size], free=2)
    check_shape("v_shape", v_shape, [*rows, shape.head_size_kv], free=2)
    scale = scale_or_default(layer_scaling, shape.head_size)
    adjust = functools.partial(flash.scaled_to_bits, scale=scale)
    form = SplitAttention(
        [B, H_KV, GROUP], N_KV, D_Q, D_KV, mfma_variant, adjust, {H_Q: grouped_heads(H_KV)}
    )

    def phase_0(q: Memory, k: Memory, v: Memory, output: Memory, output_max: Memory) -> None:
        form.choose_keys(0, N_KV)
        form.split(q, k, v, output, output_max)

    logits, logits_max = tensor([U, B, D_KV, H_Q], f32), tensor([U, B, H_Q], f32)
    parameters = {
        "q": tensor([B, H_Q, D_Q], f16),
        "k": any_length([B, N_KV, H_KV, D_Q], f16, k_shape, staged=True),
        "v": any_length([B, N_KV, H_KV, D_KV], f16, v_shape, staged=True),
        "output": logits,
        "output_max": logits_max,
    }
    merged = {"logits": logits, "logits_max": logits_max, "output": plain([B, H_Q, D_KV], f16)}
    group = flash.heads_per_group(shape.num_query_heads, shape.num_kv_heads)
    sizes = {B: shape.num_seqs, H_Q: shape.num_query_heads, H_KV: shape.num_kv_heads, GROUP: group}
    sizes |= {N_KV: shape.kv_seq_len, D_Q: shape.head_size, D_KV: shape.head_size_kv}
    sizes[U] = num_kv_splits
    tiles = {B: 1, H_KV: 1, U: 1, GROUP: group, H_Q: 16, N_KV: 32, D_KV: shape.head_size_kv}
    second = merging_kernel(merged, [B, H_Q], D_KV, mfma_variant)
    first = form.first_kernel(phase_0, parameters)
    return first, second, settings(sizes, tiles), settings(sizes, tiles)
