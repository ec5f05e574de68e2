"""Extend attention with T5's biases among the new tokens."""

from collections.abc import Sequence

import torch

from wave_lang._language.constraints import MMAHint
from wave_lang._language.symbols import sym
from wave_lang._library.shapes import N_KV, N_Q, AttentionShape
from wave_lang._library.templates import Template
from wave_lang.kernel.wave.templates._common import ragged_form

__all__ = ["get_extend_attention_rpe_kernel"]


def get_extend_attention_rpe_kernel(
    shape: AttentionShape,
    mfma_variant: MMAHint,
    q_shape: Sequence[int],
    k_shape: Sequence[int],
    v_shape: Sequence[int],
    k_cache_shape: Sequence[int],
    v_cache_shape: Sequence[int],
    o_shape: Sequence[int],
    input_dtype: torch.dtype = torch.float16,
    output_dtype: torch.dtype = torch.float32,
    size_dtype: torch.dtype = torch.int32,
    is_causal: bool = False,
    layer_scaling: float | None = None,
    num_waves: int = 4,
    max_rpe_context_length: int = 0,
) -> Template:
    """Like `get_extend_attention_kernel`, with `rpe` in the place of a mask."""
    shapes, dtypes = (q_shape, k_shape, v_shape, o_shape), (input_dtype, output_dtype, size_dtype)
    form = ragged_form(shape, mfma_variant, shapes, dtypes, num_waves)
    caches = k_cache_shape, v_cache_shape
    kernel = form.extend(caches, is_causal, layer_scaling, reach=max_rpe_context_length)
    return kernel, form.subs(), [N_Q, N_KV, sym.S]
