"""Layers as functions. `wave_sdpa` takes `[..., tokens, depth]`, and its result is f32."""

from wave_lang._library.layers import (
    layer_norm,
    linear,
    rms_norm,
    scaled_dot_product_attention,
    softmax,
)
from wave_lang._library.nn import wave_sdpa, wave_sdpa_fp8

__all__ = [
    "layer_norm",
    "linear",
    "rms_norm",
    "scaled_dot_product_attention",
    "softmax",
    "wave_sdpa",
    "wave_sdpa_fp8",
]
