"""The forms of attention behind several templates, and the symbols that templates share."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from wave_lang._jit.kernel import WaveKernel
from wave_lang._language.constraints import MMAHint
from wave_lang._language.symbols import IndexExpr, sym
from wave_lang._library import flash
from wave_lang._library.arguments import scale_or_default
from wave_lang._library.dense_attention import DenseAttention
from wave_lang._library.factory import Dims, Subs, settings
from wave_lang._library.indexing import at
from wave_lang._library.shapes import D_KV, D_Q, H_KV, N_KV, N_Q, AttentionShape, H
from wave_lang.errors import OptionError

Template = tuple[WaveKernel, Subs, list[IndexExpr]]
"""A kernel, its `subs` and its `dynamic_symbols`."""

B, M, N, K1, K2 = sym.B, sym.M, sym.N, sym.K1, sym.K2


def single_head(mfma_variant: MMAHint, **more: Any) -> DenseAttention:
    """Heads are the batch, values are transposed, and the queries come scaled to bits."""
    form = DenseAttention([B, M, K1], [B, K2, K1], [B, N, K2], [B, M, N], M, K2, mfma_variant)
    return replace(form, **more)


def dense_template(
    form: DenseAttention,
    shape: AttentionShape,
    batch: Mapping[IndexExpr, int | None],
    dynamic: Dims,
    keys: int = 64,
) -> Template:
    """`batch` sizes the dimensions that the shape does not. `keys` is their tile."""
    if not form.shared_heads and shape.num_kv_heads not in (None, shape.num_query_heads):
        raise OptionError(
            f"num_kv_heads is {shape.num_kv_heads}, but this template has keys and values "
            f"for each of its {shape.num_query_heads} query heads",
            "make them equal, or use get_gqa_bshd_attention_kernel",
        )
    (depth,) = set(form.c) - set(form.q)
    sizes = {form.queries: shape.query_seq_len, form.keys: shape.kv_seq_len}
    sizes |= {form.q[-1]: shape.head_size, depth: shape.head_size_kv, **batch}
    tiles = {form.queries: math.lcm(64, form.waves), form.keys: keys, depth: 64}
    return form.kernel(), settings(sizes, tiles | dict.fromkeys(batch, 1), dynamic), list(dynamic)


def grouped_query(
    shape: AttentionShape, mfma_variant: MMAHint, scale: float | None, is_causal: bool
) -> DenseAttention:
    group = flash.heads_per_group(shape.num_query_heads, shape.num_kv_heads)
    return DenseAttention(
        q=[B, N_Q, H, D_Q],
        k=[B, N_KV, H_KV, D_Q],
        v=[B, N_KV, H_KV, D_KV],
        c=[B, N_Q, H, D_KV],
        queries=N_Q,
        keys=N_KV,
        mma_type=mfma_variant,
        bits_per_product=scale_or_default(scale, shape.head_size) * flash.LOG2E,
        is_causal=is_causal,
        shared_heads={H_KV: at(H) // group},
    )
