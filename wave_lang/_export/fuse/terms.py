"""PyTorch's elementwise operators and row statistics, as terms of a formula."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from wave_lang._export.fuse.editing import aten
from wave_lang._library.formula import NAMED, Term, apply, constant

Fold = Callable[[str, Term], Term]


def _function(name: str) -> Callable[..., Term]:
    return functools.partial(apply, name)


exp, rsqrt, select = map(_function, ("exp", "rsqrt", "select"))


def _scaled(x: Any, by: float) -> Any:
    return x if by == 1 else x * by


def _add(a: Term, b: Any, alpha: float) -> Term:
    total: Term = a + _scaled(b, alpha)
    for x, y in (total.args, total.args[::-1]):
        if x.name == "tanh" and y is constant(1):
            return 2.0 / (1.0 + exp(-2.0 * x.args[0]))  # which is cheaper
    return total


def _gelu(x: Term, approximate: str) -> Term:
    if approximate == "none":
        return 0.5 * x * (1.0 + apply("erf", x * math.sqrt(0.5)))
    # 0.5 * (1 + tanh(u)) is the sigmoid of 2u.
    return x / (1.0 + exp(-2 * math.sqrt(2 / math.pi) * x * (1.0 + 0.044715 * x * x)))


def _clamp(x: Term, low: Any, high: Any) -> Term:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def _hardsigmoid(x: Term) -> Term:
    return _clamp(x + 3.0, 0.0, 6.0) * (1 / 6)


def _mish(x: Term) -> Term:
    grown = exp(_clamp(x, None, 20.0))
    square = grown * (grown + 2.0)
    return x * (square / (square + 2.0))


_POWERS: dict[object, Callable[[Term], Term]] = {
    -1: lambda x: 1.0 / x,
    -0.5: rsqrt,
    0.5: _function("sqrt"),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


def _batch_norm(
    x: Term, weight: Any, bias: Any, mean: Term, variance: Term, _: Any, eps: float
) -> Term:
    scale = rsqrt(variance + eps)
    y = (x - mean) * (scale if weight is None else scale * weight)
    return y if bias is None else y + bias


def _both(packet: Any, rule: Callable[..., Any]) -> dict[object, Callable[..., Any]]:
    return {packet.Tensor: rule, packet.Scalar: rule}


BATCH_NORM = aten._native_batch_norm_legit_no_training.default
# Each takes the operator's arguments in order, and gives None for ones that it has no term for.
ARITHMETIC: dict[object, Callable[..., Any]] = {
    **_both(aten.add, _add),
    **_both(aten.sub, lambda a, b, alpha: a - _scaled(b, alpha)),
    **_both(aten.rsub, lambda a, b, alpha: b - _scaled(a, alpha)),
    **_both(aten.mul, _function("mul")),
    **_both(aten.div, _function("truediv")),
    **{getattr(aten, name).default: _function(name) for name in (*NAMED, "neg")},
    aten.reciprocal.default: _POWERS[-1],
    aten.pow.Tensor_Scalar: lambda x, exponent: _POWERS.get(exponent, lambda _: None)(x),
    aten.relu.default: lambda x: _clamp(x, 0.0, None),
    aten.clamp.default: _clamp,
    aten.hardtanh.default: _clamp,
    aten.leaky_relu.default: lambda x, slope: select(apply("lt", 0.0, x), x, x * slope),
    aten.gelu.default: _gelu,
    aten.mish.default: _mish,
    aten.hardsigmoid.default: _hardsigmoid,
    aten.hardswish.default: lambda x: x * _hardsigmoid(x),
    aten.sigmoid.default: lambda x: 1.0 / (1.0 + exp(-x)),
    aten.silu.default: lambda x: x / (1.0 + exp(-x)),
    BATCH_NORM: _batch_norm,
}
COMPARISONS: dict[object, Callable[..., Any]] = {
    **{
        k: v
        for x in ("eq", "ne", "lt", "le")
        for k, v in _both(getattr(aten, x), _function(x)).items()
    },
    **_both(aten.gt, lambda a, b: apply("lt", b, a)),
    **_both(aten.ge, lambda a, b: apply("le", b, a)),
}
LOGIC: dict[object, Callable[..., Any]] = {
    **dict.fromkeys([aten.logical_not.default, aten.bitwise_not.default], _function("invert")),
    **dict.fromkeys([aten.logical_and.default, aten.bitwise_and.Tensor], _function("and_")),
    **dict.fromkeys([aten.logical_or.default, aten.bitwise_or.Tensor], _function("or_")),
}
# Their first argument of bools is a condition.
CHOICES: dict[object, Callable[..., Any]] = {
    aten.where.self: select,
    aten.where.ScalarSelf: select,
    aten.where.ScalarOther: select,
    aten.where.Scalar: select,
    **_both(aten.masked_fill, lambda x, mask, filler: select(mask, filler, x)),
}


def mean(fold: Fold, count: int, row: Term) -> Term:
    """It may be subtracted from the row, and then every bit counts. One of squares is a scale."""
    is_square = row.name == "mul" and row.args[0] is row.args[1]
    return fold("sum", row) / count if is_square else fold("mean", row)


def variance(fold: Fold, count: int, row: Term, correction: float) -> Term:
    """What the centred row adds up to is the mean's rounding, which is taken out again."""
    centred = row - fold("mean", row)
    excess = fold("sum", centred)
    squares = fold("sum", centred * centred) - excess * (excess / count)
    return apply("maximum", squares, 0.0) / max(count - correction, 0)


def layer_norm(fold: Fold, x: Term, row: Term, weight: Any, bias: Any, eps: float) -> Term:
    """`x` is one element of the row, here and below."""
    y = (x - fold("norm_mean", row)) * rsqrt(fold("norm_variance", row) + eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def softmax(fold: Fold, x: Term, row: Term) -> Term:
    row_max = fold("max", row)
    return exp(x - row_max) * (1.0 / fold("sum", exp(row - row_max)))


def log_softmax(fold: Fold, x: Term, row: Term) -> Term:
    row_max = fold("max", row)
    return x - row_max - apply("log", fold("sum", exp(row - row_max)))
