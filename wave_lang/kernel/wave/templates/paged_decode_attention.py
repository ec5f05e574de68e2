"""Attention of one token for each sequence to a paged cache, in two kernels."""

import functools
from typing import NamedTuple

import torch

from wave_lang._ir.dtypes import f32, i32
from wave_lang._jit.kernel import WaveKernel
from wave_lang._language.annotations import Memory, torch_dtype_to_wave
from wave_lang._language.constraints import MMAHint
from wave_lang._language.ops.memory import read
from wave_lang._language.symbols import IndexExpr, sym
from wave_lang._library import flash
from wave_lang._library.arguments import check_counts, scale_or_default
from wave_lang._library.factory import Subs, any_length, plain, settings, tensor
from wave_lang._library.indexing import at, load
from wave_lang._library.split_attention import (
    GROUP,
    SplitAttention,
    U,
    grouped_heads,
    merging_kernel,
)
from wave_lang._library.templates import K1, K2, B, N

__all__ = [
    "get_paged_decode_attention_kernels",
    "get_paged_decode_intermediate_arrays_shapes",
    "paged_decode_attention_shape",
]


class paged_decode_attention_shape(NamedTuple):
    num_query_heads: int
    num_kv_heads: int
    head_size: int
    head_size_kv: int
    block_size: int
    num_seqs: int


def get_paged_decode_intermediate_arrays_shapes(
    shape: paged_decode_attention_shape, num_kv_splits: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of `logits` and `logits_max`, which are f32."""
    rows = num_kv_splits, shape.num_seqs, shape.num_query_heads
    return (*rows, shape.head_size_kv), rows


def get_paged_decode_attention_kernels(
    shape: paged_decode_attention_shape,
    mfma_variant: MMAHint,
    num_kv_splits: int,
    input_dtype: torch.dtype = torch.float16,
    output_dtype: torch.dtype = torch.float16,
    layer_scaling: float | None = None,
    logit_cap: float = 0.0,
) -> tuple[WaveKernel, WaveKernel, Subs, Subs, list[IndexExpr], list[IndexExpr]]:
    """Both kernels, their `subs` and their dynamic symbols.

    Call `phase_0(q, k, v, request_indices, kv_indices, logits, logits_max)`, then
    `phase_1(logits, logits_max, request_indices, output)`. Sequence `s` has the cache's rows
    `kv_indices[request_indices[s] : request_indices[s + 1]]`.
    """
    S, BH, N_KV = sym.S, sym.BH, sym.N_KV
    check_counts(num_kv_splits=num_kv_splits)
    scale = scale_or_default(layer_scaling, shape.head_size)
    adjust = functools.partial(flash.scaled_to_bits, scale=scale, cap=logit_cap)
    form = SplitAttention([S, BH, GROUP], K2, K1, N, mfma_variant, adjust, {B: grouped_heads(BH)})

    def phase_0(request_indices: Memory, kv_indices: Memory, **tensors: Memory) -> None:
        form.choose_keys(read(request_indices), load(request_indices, [S], {S: at(S) + 1}))
        form.split(**tensors, tokens=lambda: {N_KV: read(kv_indices)})

    dtype, requests = torch_dtype_to_wave(input_dtype), any_length([S], i32)
    logits, logits_max = tensor([U, S, B, N], f32), tensor([U, S, B], f32)
    parameters = {
        "q": tensor([S, B, K1], dtype),
        "k": tensor([N_KV, BH, K1], dtype, staged=True),
        "v": tensor([N_KV, BH, N], dtype, staged=True),
        "request_indices": requests,
        "kv_indices": plain([K2], i32),
        "output": logits,
        "output_max": logits_max,
    }
    output = plain([S, B, N], torch_dtype_to_wave(output_dtype))
    merged = {
        "logits": logits,
        "logits_max": logits_max,
        "request_indices": requests,
        "output": output,
    }
    group = flash.heads_per_group(shape.num_query_heads, shape.num_kv_heads)
    sizes = {B: shape.num_query_heads, BH: shape.num_kv_heads, GROUP: group}
    sizes |= {K1: shape.head_size, N: shape.head_size_kv, U: num_kv_splits}
    # Heads that share nothing go several at a time, which lengthens each visit to a row.
    heads = {BH: 8, K2: 8} if group == 1 else {BH: 1, K2: 32}
    subs = settings(sizes, {S: 1, U: 1, GROUP: group, B: 16, N: shape.head_size_kv, **heads})
    first = form.first_kernel(phase_0, parameters)
    second = merging_kernel(merged, [S, B], N, mfma_variant)
    return first, second, subs, dict(subs), [K2, N_KV, S], [S]
