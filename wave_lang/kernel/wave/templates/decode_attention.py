"""Attention in two kernels, with the keys in splits of 32."""

import math
from collections.abc import Sequence

import sympy

from wave_lang._ir.dtypes import f16, f32
from wave_lang._jit.kernel import WaveKernel
from wave_lang._language.annotations import Memory
from wave_lang._language.constraints import MMAHint
from wave_lang._language.symbols import IndexExpr
from wave_lang._library.factory import Subs, plain, settings
from wave_lang._library.split_attention import SplitAttention, U, merging_kernel
from wave_lang._library.templates import K1, K2, B, M, N

__all__ = ["get_decode_attention_kernels"]

_SPLIT = 32


def get_decode_attention_kernels(
    shape: Sequence[int], mfma_variant: MMAHint, use_dynamic_dims: bool = False
) -> tuple[WaveKernel, WaveKernel, Subs, Subs, list[IndexExpr], list[IndexExpr], int]:
    """For the shape (B, M, N, K1, K2): both kernels, their `subs`, their dynamic symbols, and U.

    Call `phase_0(q, k, v, logits, logits_max)`, then `phase_1(logits, logits_max, output)`.
    `q` comes scaled to bits, and `v` transposed. With dynamic sizes, U may be any number above 0.
    """
    form = SplitAttention([B, M], K2, K1, N, mfma_variant)

    def phase_0(q: Memory, k: Memory, v: Memory, output: Memory, output_max: Memory) -> None:
        form.choose_keys(0, K2, sympy.Max(_SPLIT, sympy.ceiling(K2 / U)))
        form.split(q, k, v, output, output_max)

    logits, logits_max = plain([U, B, N, M], f32), plain([U, B, M], f32)
    inputs = {
        "q": plain([B, M, K1], f16),
        "k": plain([B, K2, K1], f16, True),
        "v": plain([B, N, K2], f16, True),
    }
    first = form.first_kernel(phase_0, {**inputs, "output": logits, "output_max": logits_max})
    parameters = {"logits": logits, "logits_max": logits_max, "output": plain([B, M, N], f32)}
    second = merging_kernel(parameters, [B, M], N, mfma_variant)
    sizes = dict(zip((B, M, N, K1, K2), shape, strict=True))
    splits = math.ceil(sizes[K2] / _SPLIT)
    dynamic = [B, M, N, K2, U] * bool(use_dynamic_dims)
    subs = settings({**sizes, U: splits}, {B: 1, M: 64, N: 64, K2: _SPLIT, U: 1}, dynamic)
    return first, second, subs, dict(subs), dynamic, [d for d in dynamic if d != K2], splits
