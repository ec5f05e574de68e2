"""Attention that no kernel has taken. The factors of its products stay narrow, if they are."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from wave_lang._export.decompose.rules.common import aten, iota, is_true, pick, rule
from wave_lang._export.types import compute_dtype

Function = Callable[..., Any]


def _for_each_head(query: Tensor, *shared: Tensor) -> list[Tensor]:
    heads = query.shape[-3]
    return [
        x if is_true(x.shape[-3] == heads) else pick(x, -3, iota(heads) // (heads // x.shape[-3]))
        for x in shared
    ]


def _scores(query: Tensor, key: Tensor, scale: float) -> Tensor:
    wide = compute_dtype(query.dtype)
    return query.to(wide) @ key.to(wide).mT * scale


def _softmax(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With each row's maximum and sum. A row that sees no key is zeros."""
    row_max = scores.amax(-1, keepdim=True)
    weights = torch.exp(scores - torch.where(row_max == -math.inf, 0, row_max))
    row_sum = weights.sum(-1, keepdim=True)
    return weights / torch.where(row_sum == 0, 1, row_sum), row_max, row_sum


@rule(aten.scaled_dot_product_attention.default)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> object:
    is_narrow = query.dtype != compute_dtype(query.dtype)
    if not is_narrow or dropout_p or not isinstance(depth := query.shape[-1], int) or not depth:
        return NotImplemented
    if enable_gqa:
        key, value = _for_each_head(query, key, value)
    scores = _scores(query, key, depth**-0.5 if scale is None else scale)
    if is_causal:
        scores = torch.where(iota(query.shape[-2], 0, 2) >= iota(key.shape[-2]), scores, -math.inf)
    if attn_mask is not None:
        is_bool = attn_mask.dtype == torch.bool
        scores = torch.where(attn_mask, scores, -math.inf) if is_bool else scores + attn_mask
    return _softmax(scores)[0].to(value.dtype) @ value


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function,
    block_mask: Sequence[Any],
    scale: float,
    options: object,
    score_tensors: Sequence[object] = (),
    mask_tensors: Sequence[object] = (),
    *,
    results: Sequence[Tensor],
) -> list[Tensor]:
    """The scores are stored. As in eager PyTorch, the mask's function decides, not its blocks."""
    key, value = _for_each_head(query, key, value)
    scores = _scores(query, key, scale)
    places = [iota(size).int() for size in scores.shape]

    def element(score: Tensor, *place: Tensor) -> Tensor:
        is_seen = block_mask[-1](*place, *mask_tensors)
        return torch.where(is_seen, score_mod(score, *place, *score_tensors), -math.inf)

    everywhere: Function = element
    for axis in reversed(range(4)):
        everywhere = torch.vmap(everywhere, (0, *(0 if i == axis else None for i in range(4))))
    weights, row_max, row_sum = _softmax(everywhere(scores, *places))
    in_bits = ((x / math.log(2))[..., 0] for x in (row_max + torch.log(row_sum), row_max))
    return [weights.to(value.dtype) @ value, *in_bits]
