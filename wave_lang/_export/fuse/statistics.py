"""PyTorch's statistics and norms of rows, as terms of f32. `fold` takes a statistic by name."""

from __future__ import annotations

from collections.abc import Callable

from wave_lang._ir import functions as f
from wave_lang._library.terms import Term, apply

Fold = Callable[[str, Term], Term]


def mean(fold: Fold, count: int, row: Term) -> Term:
    """It may be subtracted from the row, and then every bit counts. One of squares is a scale."""
    is_square = row.is_a(f.MUL) and row.operands[0] is row.operands[1]
    return fold("sum", row) / count if is_square else fold("mean", row)


def variance(fold: Fold, count: int, row: Term, correction: float) -> Term:
    """What the centred row adds up to is the mean's rounding, which is taken out again."""
    centred = row - fold("mean", row)
    excess = fold("sum", centred)
    squares = fold("sum", centred * centred) - excess * (excess / count)
    return apply(f.MAXIMUM, squares, 0.0) / max(count - correction, 0)


def layer_norm(
    fold: Fold, x: Term, row: Term, weight: Term | None, bias: Term | None, eps: float
) -> Term:
    """`x` is one element of the row, here and below."""
    y = (x - fold("norm_mean", row)) * apply(f.RSQRT, fold("norm_variance", row) + eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def softmax(fold: Fold, x: Term, row: Term) -> Term:
    row_max = fold("max", row)
    return apply(f.EXP, x - row_max) * (1.0 / fold("sum", apply(f.EXP, row - row_max)))


def log_softmax(fold: Fold, x: Term, row: Term) -> Term:
    row_max = fold("max", row)
    return x - row_max - apply(f.LOG, fold("sum", apply(f.EXP, row - row_max)))
