"""The elementwise functions and the reductions, each with its reference meaning."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from wave_lang._ir import dtypes, encodings, u64
from wave_lang._ir.dtypes import DataType, Kind, Number

_FLOAT: tuple[Kind, ...] = ("float",)
_NUMBER: tuple[Kind, ...] = ("float", "int")
_BITS: tuple[Kind, ...] = ("int", "bool")
_ANY: tuple[Kind, ...] = ("float", "int", "bool")


@dataclass(frozen=True, repr=False)
class Function:
    """A function of operands of one dtype.

    `reference` gets narrow floats widened to f32, and its result is rounded to the dtype.
    """

    name: str
    kinds: tuple[Kind, ...]
    reference: Callable[..., Tensor]
    is_predicate: bool = False

    def on(self, dtype: DataType) -> Callable[..., Tensor]:
        """The reference for operands of the dtype, held as `encodings.nearest` holds them."""
        return _ON_U64.get(self, self.reference) if dtype == dtypes.u64 else self.reference

    def __repr__(self) -> str:
        return self.name


def _is_minus_one(x: Tensor) -> Tensor:
    return (x == -1) & x.dtype.is_signed


def _harmless(divisor: Tensor) -> Tensor:
    """Dividing by 0 traps in hardware, as does the lowest integer over -1.

    No operation traps: 0 counts as 1 here, and `check_divisors` makes the call raise.
    """
    return torch.where((divisor == 0) | _is_minus_one(divisor), 1, divisor)


def _integer_quotient(a: Tensor, b: Tensor, rounding: str) -> Tensor:
    return torch.where(_is_minus_one(b), -a, torch.div(a, _harmless(b), rounding_mode=rounding))


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else _integer_quotient(a, b, "trunc")


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return torch.div(a, b, rounding_mode="floor")
    return _integer_quotient(a, b, "floor")


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return torch.fmod(a.double(), b.double())  # in f32, PyTorch's overflows on a large quotient
    return torch.fmod(a, _harmless(b))


def remainder(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return torch.remainder(a.double(), b.double())
    return torch.remainder(a, _harmless(b))


def _round_away(x: Tensor) -> Tensor:
    whole = x.trunc()
    return torch.where((x - whole).abs() >= 0.5, whole + x.sign(), whole)


def _cbrt(x: Tensor) -> Tensor:
    """A Newton step makes up for the rounding of 1 / 3."""
    size = x.double().abs()
    root = size.pow(1 / 3)
    refined = root + (size / (root * root) - root) / 3
    return torch.where(refined.isnan(), root, refined).copysign(x)


def _sinh(x: Tensor) -> Tensor:
    """PyTorch's overflows along with exp, which is too soon."""
    x = x.double()
    root = (x.abs() / 2).exp()
    return torch.where(x.abs() > 700, (root / 2 * root).copysign(x), x.sinh())


def _log1p(x: Tensor) -> Tensor:
    """PyTorch's loses the last bit of a subnormal number."""
    return torch.where(x.abs() < 1e-30, x, x.log1p())


def _sigmoid(x: Tensor) -> Tensor:
    """PyTorch's gives 0 in place of the subnormal numbers."""
    return torch.where(x < -80, x.clamp(max=-80).exp(), x.sigmoid())


ADD = Function("add", _NUMBER, torch.add)
SUB = Function("sub", _NUMBER, torch.sub)
MUL = Function("mul", _NUMBER, torch.mul)
DIV = Function("div", _NUMBER, _divide)
FMOD = Function("fmod", _NUMBER, _fmod)
FLOOR_DIV = Function("floor_div", _FLOAT, floor_divide)
"""Of integers, it is an index expression."""
REM = Function("rem", _NUMBER, remainder)
MAXIMUM = Function("maximum", _NUMBER, torch.maximum)
MINIMUM = Function("minimum", _NUMBER, torch.minimum)
ATAN2 = Function("atan2", _FLOAT, torch.atan2)
POW = Function("pow", _NUMBER, torch.pow)
AND = Function("and", _BITS, torch.bitwise_and)
OR = Function("or", _BITS, torch.bitwise_or)
XOR = Function("xor", _BITS, torch.bitwise_xor)
SHIFT_LEFT = Function("shift_left", ("int",), torch.bitwise_left_shift)
SHIFT_RIGHT = Function("shift_right", ("int",), torch.bitwise_right_shift)
EQ = Function("eq", _ANY, torch.eq, is_predicate=True)
NE = Function("ne", _ANY, torch.ne, is_predicate=True)
LT = Function("lt", _NUMBER, torch.lt, is_predicate=True)
LE = Function("le", _NUMBER, torch.le, is_predicate=True)
GT = Function("gt", _NUMBER, torch.gt, is_predicate=True)
GE = Function("ge", _NUMBER, torch.ge, is_predicate=True)
NEG = Function("neg", _NUMBER, torch.neg)
NOT = Function("not", _BITS, torch.bitwise_not)
ABS = Function("abs", _NUMBER, torch.abs)
EXP = Function("exp", _FLOAT, torch.exp)
EXP2 = Function("exp2", _FLOAT, torch.exp2)
EXPM1 = Function("expm1", _FLOAT, torch.expm1)
SIGMOID = Function("sigmoid", _FLOAT, _sigmoid)
ERF = Function("erf", _FLOAT, torch.erf)
LOG = Function("log", _FLOAT, torch.log)
LOG2 = Function("log2", _FLOAT, torch.log2)
LOG10 = Function("log10", _FLOAT, torch.log10)
LOG1P = Function("log1p", _FLOAT, _log1p)
SQRT = Function("sqrt", _FLOAT, torch.sqrt)
RSQRT = Function("rsqrt", _FLOAT, torch.rsqrt)
CBRT = Function("cbrt", _FLOAT, _cbrt)
RECIPROCAL = Function("reciprocal", _FLOAT, torch.reciprocal)
SIN = Function("sin", _FLOAT, torch.sin)
COS = Function("cos", _FLOAT, torch.cos)
SINH = Function("sinh", _FLOAT, _sinh)
TANH = Function("tanh", _FLOAT, torch.tanh)
FLOOR = Function("floor", _FLOAT, torch.floor)
CEIL = Function("ceil", _FLOAT, torch.ceil)
ROUND = Function("round", _FLOAT, _round_away)
ROUNDEVEN = Function("roundeven", _FLOAT, torch.round)

ALL = tuple(value for value in list(globals().values()) if isinstance(value, Function))
EXCHANGE = Function("exchange", _NUMBER, lambda old, new: new)
"""Only for atomics."""
_ON_U64: dict[Function, Callable[..., Tensor]] = {
    **{test: u64.comparison(test.reference) for test in (LT, LE, GT, GE)},
    **{choice: u64.extreme(choice.reference) for choice in (MAXIMUM, MINIMUM)},
    DIV: u64.divide,
    FMOD: u64.remainder,
    REM: u64.remainder,
    POW: u64.power,
    SHIFT_RIGHT: u64.shift_right,
    ABS: lambda x: x,
}


@dataclass(frozen=True, repr=False)
class Reduction:
    name: str
    combine: Function
    identity: Callable[[DataType], Number]
    reference: Callable[[Tensor, int], Tensor]

    def on(self, dtype: DataType) -> Reduction:
        """With the identity and the reference for values as `encodings.nearest` holds them."""
        if dtype != dtypes.u64 or self.combine not in (MAXIMUM, MINIMUM):
            return self
        bits = -1 if self.combine == MINIMUM else 0
        return replace(self, identity=lambda _: bits, reference=u64.reduction(self.reference))

    def __repr__(self) -> str:
        return self.name


SUM = Reduction("sum", ADD, lambda dtype: 0, lambda x, axis: x.sum(axis, dtype=x.dtype))
MAX = Reduction("max", MAXIMUM, lambda dtype: dtypes.limits(dtype)[0], torch.amax)
MIN = Reduction("min", MINIMUM, lambda dtype: dtypes.limits(dtype)[1], torch.amin)


def cast(x: Tensor, source: DataType, to: DataType) -> Tensor:
    """The reference meaning of a cast."""
    if dtypes.is_float(to):
        x = x.to(torch.uint64) if source == dtypes.u64 else x
        return encodings.nearest(x.to(dtypes.to_torch(dtypes.widened(to))), to)
    if to == dtypes.i1:
        return x != 0
    if x.is_floating_point():
        low, high = dtypes.limits(to)
        x = x.double().nan_to_num(0.0)
        above = x >= float(high + 1)
        whole = x.clamp(min=low).masked_fill(above, 0).to(dtypes.to_torch(to)).long()
        x = torch.where(above, -1 if dtypes.is_unsigned(to) else int(high), whole)
    return encodings.nearest(x, to)
