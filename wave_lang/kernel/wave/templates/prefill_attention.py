"""Attention within each sequence of a ragged batch."""

from collections.abc import Sequence

import torch

from wave_lang._jit.kernel import WaveKernel
from wave_lang._language.constraints import MMAHint
from wave_lang._language.symbols import sym
from wave_lang._library.factory import Subs, settings
from wave_lang._library.shapes import N_KV, N_Q, AttentionShape
from wave_lang.kernel.wave.templates._common import ragged_form

__all__ = ["get_prefill_attention_kernel"]


def get_prefill_attention_kernel(
    shape: AttentionShape,
    mfma_variant: MMAHint,
    q_shape: Sequence[int],
    k_shape: Sequence[int],
    v_shape: Sequence[int],
    o_shape: Sequence[int],
    input_dtype: torch.dtype = torch.float16,
    output_dtype: torch.dtype = torch.float32,
    size_dtype: torch.dtype = torch.int32,
) -> tuple[WaveKernel, Subs]:
    """`kernel(q, k, v, offsets, sequence_lengths, c)` on `[tokens, heads, depth]`.

    `q` comes scaled to bits. `shape.max_seq_len` sizes the grid, and a longer sequence takes turns.
    """
    shapes, dtypes = (q_shape, k_shape, v_shape, o_shape), (input_dtype, output_dtype, size_dtype)
    form = ragged_form(shape, mfma_variant, shapes, dtypes)
    sizes = {sym.S: shape.num_seqs, sym.MAX_SEQ_LEN: shape.max_seq_len}
    sizes |= {N_Q: q_shape[0], N_KV: k_shape[0]}
    return form.prefill(), form.subs(queries=192) | settings(sizes, {})
