"""Losses that need a loop."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from wave_lang.lowering import primitives
from wave_lang.lowering.rules.common import aten, iota, number, pick, rule, take_along
from wave_lang.lowering.rules.indexing import checked
from wave_lang.lowering.tracer import require, steps, table


def _lengths(given: Any) -> Tensor:
    return given.long() if isinstance(given, Tensor) else table(lambda: torch.tensor(given))


@rule(aten._ctc_loss)
def ctc_loss(
    scores: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    zero_infinity: bool = False,
) -> tuple[Tensor]:
    """Only the first result, as the other serves the backward operator."""
    times, lengths = _lengths(input_lengths)[:, None], _lengths(target_lengths)[:, None]
    longest, state = targets.shape[-1], iota(2 * targets.shape[-1] + 1)[None]
    first = lengths.cumsum(0) - lengths if targets.ndim == 1 else 0
    is_in_range = (times >= 0) & (times <= scores.shape[0]) & (lengths >= 0)
    require(is_in_range & (first + lengths <= longest), "a length of {} is out of range")
    at = (first + state // 2).clamp(0, longest - 1)
    labels = pick(targets, 0, at) if targets.ndim == 1 else take_along(targets, 1, at)
    labels = torch.where((state % 2 == 1) & (state < 2 * lengths), labels, blank)
    labels = checked(labels, scores.shape[2])

    def back(x: Tensor, count: int, outside: Any) -> Tensor:
        return torch.where(state < count, outside, take_along(x, 1, (state - count).clamp(min=0)))

    may_skip = labels != back(labels, 2, -1)

    def advance(t: Tensor, paths: Tensor) -> list[Tensor]:
        skipping = torch.where(may_skip, back(paths, 2, -math.inf), -math.inf)
        arriving = torch.logaddexp(torch.logaddexp(paths, back(paths, 1, -math.inf)), skipping)
        emitted = primitives.take(scores, [t, iota(scores.shape[1], 0, 2), labels])
        return [torch.where(t < times, arriving + emitted, paths)]

    start = torch.where(state == 0, number(0, scores.dtype), -math.inf).expand(labels.shape)
    (paths,) = steps(scores.shape[0], advance, start)
    is_final = (state == 2 * lengths) | (state == 2 * lengths - 1)
    return (-torch.where(is_final, paths, -math.inf).logsumexp(1),)
