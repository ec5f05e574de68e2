"""Layers as functions. `wave_sdpa` takes `[..., tokens, depth]`, and its result is f32."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wave_lang._language.annotations import torch_dtype_to_wave
from wave_lang._language.constraints import MMAType
from wave_lang._library import flash
from wave_lang._library.layers import (
    layer_norm,
    linear,
    rms_norm,
    scaled_dot_product_attention,
    softmax,
)
from wave_lang._library.shapes import AttentionShape
from wave_lang._torch.torch_op import torch_op
from wave_lang.errors import ArgumentError
from wave_lang.kernel.wave.templates._common import K2, B, M, N, dense_template, single_head

__all__ = [
    "layer_norm",
    "linear",
    "rms_norm",
    "scaled_dot_product_attention",
    "softmax",
    "wave_sdpa",
    "wave_sdpa_fp8",
]


@functools.cache
def _operator(depth: int, **variant: Any) -> Callable[..., Tensor]:
    form = single_head(MMAType.F32_16x16x16_F16, **variant)
    kernel, subs, _ = dense_template(form, AttentionShape(1, 1, depth, 0), {B: 1}, [B, M, N, K2])
    return torch_op(kernel, subs)


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float, **variant: Any) -> Tensor:
    inputs = {"query": query, "key": key, "value": value}
    for name, x in inputs.items():
        if not isinstance(x, Tensor) or x.ndim < 2 or x.shape[:-2] != query.shape[:-2]:
            found = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise ArgumentError(
                f"argument '{name}' is {found}",
                "pass tensors of [..., tokens, depth] that agree in their leading sizes",
            )
    if not query.is_floating_point() or query.dtype == torch.float64:
        raise ArgumentError(f"argument 'query' has dtype {query.dtype}", "pass f16, bf16 or f32")
    batch, depth = query.shape[:-2], int(query.shape[-1])
    bits = scale * max(depth, 1) ** -0.5 * flash.LOG2E
    operator = _operator(
        depth, dtype=torch_dtype_to_wave(query.dtype), bits_per_product=bits, **variant
    )
    result = operator(*(x.reshape(math.prod(batch), *x.shape[-2:]) for x in inputs.values()))
    return result.view(*batch, *result.shape[-2:])


def wave_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    is_v_transposed: bool = False,
    sliding_window_size: int = -1,
) -> Tensor:
    """With a window, each query sees itself and that many earlier keys."""
    inputs = query, key, value
    trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)
    if trains and sliding_window_size < 0 and all(getattr(x, "ndim", 0) > 1 for x in inputs):
        values = value.mT if is_v_transposed else value
        return scaled_dot_product_attention(
            query.float(), key.float(), values.float(), is_causal=is_causal
        )
    layout = (B, N, K2) if is_v_transposed else (B, K2, N)
    return _attend(query, key, value, 1, v=layout, is_causal=is_causal, window=sliding_window_size)


def wave_sdpa_fp8(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    q_scale: float,
    k_scale: float,
    v_scale: float,
    quant_dtype: torch.dtype = torch.float8_e4m3fnuz,
    is_causal: bool = False,
) -> Tensor:
    """Each input comes divided by its scale, and is rounded to `quant_dtype`."""
    return _attend(
        query,
        key,
        value,
        float(q_scale * k_scale),
        v=(B, K2, N),
        is_causal=is_causal,
        quantized=torch_dtype_to_wave(quant_dtype),
        value_scale=float(v_scale),
    )
