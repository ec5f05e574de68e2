"""Attention whose matmuls are of 8-bit floats."""

import torch

from wave_lang._language.annotations import torch_dtype_to_wave
from wave_lang._language.constraints import MMAHint
from wave_lang._language.symbols import sym
from wave_lang._library import flash
from wave_lang._library.dense_attention import DenseAttention
from wave_lang._library.shapes import AttentionShape
from wave_lang._library.templates import B, N, Template, dense_template

__all__ = ["get_brevitas_pertensor_fp8_attention_kernel"]


def get_brevitas_pertensor_fp8_attention_kernel(
    shape: AttentionShape,
    mfma_variant: MMAHint,
    logit_dtype: torch.dtype = torch.float16,
    f8_dtype: torch.dtype = torch.float8_e4m3fnuz,
    dynamic_dims: bool = False,
    is_causal: bool = False,
    q_scale: float = 1.0,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> Template:
    """`kernel(q, k, v, c)` on `[heads, tokens, depth]`. Each input comes divided by its scale."""
    queries, keys, depth = sym.N_Q, sym.N_KV, sym.D_Q
    form = DenseAttention(
        q=[B, queries, depth],
        k=[B, keys, depth],
        v=[B, keys, N],
        c=[B, queries, N],
        queries=queries,
        keys=keys,
        mma_type=mfma_variant,
        bits_per_product=q_scale * k_scale * shape.head_size**-0.5 * flash.LOG2E,
        dtype=torch_dtype_to_wave(logit_dtype),
        is_causal=is_causal,
        quantized=torch_dtype_to_wave(f8_dtype),
        value_scale=v_scale,
    )
    dynamic = [queries, N, B, keys] * bool(dynamic_dims)
    return dense_template(form, shape, {B: shape.num_query_heads}, dynamic)
