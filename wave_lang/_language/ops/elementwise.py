"""Elementwise operations. Operands broadcast by name, and any may be a Python number."""

import math
from typing import Protocol

from wave_lang._ir import dtypes, functions, ops
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.graph import type_of
from wave_lang._language.tracer import Operand, Tile, current, taggable
from wave_lang.errors import DTypeError, KernelError


class _Unary(Protocol):
    def __call__(self, arg: Operand, *, tag: str | None = None) -> Tile: ...


class _Binary(Protocol):
    def __call__(self, lhs: Operand, rhs: Operand, *, tag: str | None = None) -> Tile: ...


def _unary(function: functions.Function) -> _Unary:
    def operation(arg: Operand, *, tag: str | None = None) -> Tile:
        return current().apply(function, arg)

    operation.__name__ = operation.__qualname__ = function.name
    return taggable(operation)


def _binary(function: functions.Function) -> _Binary:
    def operation(lhs: Operand, rhs: Operand, *, tag: str | None = None) -> Tile:
        return current().apply(function, lhs, rhs)

    operation.__name__ = operation.__qualname__ = function.name
    return taggable(operation)


abs = _unary(functions.ABS)
cbrt = _unary(functions.CBRT)
cos = _unary(functions.COS)
erf = _unary(functions.ERF)
exp = _unary(functions.EXP)
exp2 = _unary(functions.EXP2)
expm1 = _unary(functions.EXPM1)
log = _unary(functions.LOG)
log10 = _unary(functions.LOG10)
log1p = _unary(functions.LOG1P)
log2 = _unary(functions.LOG2)
reciprocal = _unary(functions.RECIPROCAL)
round = _unary(functions.ROUND)
roundeven = _unary(functions.ROUNDEVEN)
rsqrt = _unary(functions.RSQRT)
sigmoid = _unary(functions.SIGMOID)
sin = _unary(functions.SIN)
sinh = _unary(functions.SINH)
sqrt = _unary(functions.SQRT)
tanh = _unary(functions.TANH)
tanh_approx = tanh

atan2 = _binary(functions.ATAN2)
eq = _binary(functions.EQ)
fmod = _binary(functions.FMOD)
ge = _binary(functions.GE)
gt = _binary(functions.GT)
le = _binary(functions.LE)
lt = _binary(functions.LT)
maximum = _binary(functions.MAXIMUM)
minimum = _binary(functions.MINIMUM)
ne = _binary(functions.NE)
powf = _binary(functions.POW)
remf = fmod


def _whole(function: functions.Function, arg: Operand) -> Tile:
    trace = current()
    (node,) = trace.operands([arg], f"the operand of {function}")
    is_whole = dtypes.kind(type_of(node).dtype) == "int"
    return Tile(node) if is_whole else trace.apply(function, Tile(node))


@taggable
def floor(arg: Operand, *, tag: str | None = None) -> Tile:
    """Round down, within the same dtype."""
    return _whole(functions.FLOOR, arg)


@taggable
def ceil(arg: Operand, *, tag: str | None = None) -> Tile:
    """Round up, within the same dtype."""
    return _whole(functions.CEIL, arg)


@taggable
def clamp(
    x: Operand, min: Operand | None = None, max: Operand | None = None, *, tag: str | None = None
) -> Tile:
    """`x`, but at least `min`, and then at most `max`. A NaN in any of the three gives NaN."""
    sides = [(min, functions.MAXIMUM, functions.LT), (max, functions.MINIMUM, functions.GT)]
    given = [side for side in sides if side[0] is not None]
    if not given:
        raise KernelError("clamp has no bound", "pass min, max or both")
    trace = current()
    values = [value for value in (x, min, max) if value is not None]
    result, *bounds = map(Tile, trace.operands(values, "an operand of clamp"))
    for bound, (value, extreme, is_past) in zip(bounds, given, strict=True):
        if not dtypes.is_float(type_of(bound._node).dtype):
            result = trace.apply(extreme, result, bound)
            continue
        # Unlike `maximum`, a choice gives `x` the whole gradient at the bound, as PyTorch does.
        is_outside = trace.apply(is_past, result, bound)
        if not isinstance(value, int | float) or math.isnan(value):
            is_outside |= bound != bound
        result = select(is_outside, bound, result)
    return result


@taggable
def softsign(
    arg: Tile,
    logit_cap: float = 30.0,
    apply_scaling: bool = False,
    head_dim: int | None = None,
    *,
    tag: str | None = None,
) -> Tile:
    """`x / (1 + |x / cap|)`. With `apply_scaling`, the cap is divided by `sqrt(head_dim)`."""
    if apply_scaling:
        if head_dim is None:
            raise DTypeError("softsign is to scale, but has no head_dim", "pass head_dim")
        logit_cap /= math.sqrt(head_dim)
    return arg / (1.0 + abs(arg / logit_cap))


@taggable
def cast(arg: Tile, dtype: DataType, *, tag: str | None = None) -> Tile:
    """Convert each element. Floats round to nearest even, or truncate when they become integers.

    A narrower integer keeps the low bits. True becomes 1, and all but 0 becomes true.
    """
    trace = current()
    return Tile(trace.add(ops.Cast(trace.dtype(dtype)), trace.node(arg, "the operand of cast")))


@taggable
def select(cond: Tile, if_true: Operand, if_false: Operand, *, tag: str | None = None) -> Tile:
    """`if_true` where the `i1` tile `cond` holds, else `if_false`."""
    trace = current()
    condition = trace.as_condition(trace.node(cond, "the condition of select"))
    choices = trace.operands([if_true, if_false], "a choice of select")
    return Tile(trace.add(ops.Select(), condition, *choices))
