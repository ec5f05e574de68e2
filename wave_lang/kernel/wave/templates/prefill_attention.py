"""Attention within each sequence of a ragged batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from wave_lang.frontend.annotations import torch_dtype_to_wave
from wave_lang.frontend.symbols import sym
from wave_lang.language.kernel import WaveKernel
from wave_lang.library.factory import Subs, settings
from wave_lang.library.ragged_attention import RaggedAttention
from wave_lang.library.shapes import N_KV, N_Q, AttentionShape

__all__ = ["get_prefill_attention_kernel"]


def get_prefill_attention_kernel(
    shape: AttentionShape,
    mfma_variant: Any,
    q_shape: Sequence[int],
    k_shape: Sequence[int],
    v_shape: Sequence[int],
    o_shape: Sequence[int],
    input_dtype: torch.dtype = torch.float16,
    output_dtype: torch.dtype = torch.float32,
    size_dtype: torch.dtype = torch.int32,
) -> tuple[WaveKernel, Subs]:
    """`kernel(q, k, v, offsets, sequence_lengths, c)` on `[tokens, heads, depth]`.

    `q` comes scaled to bits. No sequence may be longer than `shape.max_seq_len`.
    """
    dtype, output, size = map(torch_dtype_to_wave, (input_dtype, output_dtype, size_dtype))
    form = RaggedAttention(shape, mfma_variant, q_shape, k_shape, v_shape, o_shape, dtype, output)
    sizes = {sym.S: shape.num_seqs, sym.MAX_SEQ_LEN: shape.max_seq_len}
    return form.prefill(size), form.subs(queries=192) | settings(
        sizes | {N_Q: q_shape[0], N_KV: k_shape[0]}, {}
    )
