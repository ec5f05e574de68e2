"""Attention in which query heads share their keys and values."""

from dataclasses import replace

import torch

from wave_lang._ir.dtypes import f8e4m3fnuz
from wave_lang._language.annotations import torch_dtype_to_wave
from wave_lang._language.constraints import MMAHint
from wave_lang._library.shapes import H_KV, AttentionShape, H
from wave_lang._library.templates import B, Template, dense_template, grouped_query

__all__ = ["get_gqa_bshd_attention_kernel"]


def get_gqa_bshd_attention_kernel(
    shape: AttentionShape,
    mfma_variant: MMAHint,
    input_dtype: torch.dtype = torch.float16,
    output_dtype: torch.dtype = torch.float32,
    is_causal: bool = False,
    layer_scaling: float | None = None,
    sliding_window_size: int = -1,
    q_scale: float = 1.0,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    use_fp8: bool = False,
) -> Template:
    """`kernel(q, k, v, c)` on `[num_seqs, tokens, heads, depth]`.

    Each input comes divided by its scale.
    """
    form = grouped_query(shape, mfma_variant, layer_scaling, is_causal)
    form = replace(
        form,
        bits_per_product=form.bits_per_product * q_scale * k_scale,
        value_scale=v_scale,
        quantized=f8e4m3fnuz if use_fp8 else None,
        dtype=torch_dtype_to_wave(input_dtype),
        output_dtype=torch_dtype_to_wave(output_dtype),
        window=sliding_window_size,
    )
    batch = {B: shape.num_seqs, H: shape.num_query_heads, H_KV: shape.num_kv_heads}
    return dense_template(form, shape, batch, [], keys=32 if use_fp8 else 64)
