"""The derivatives of elementwise operations. At a kink, each is PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch.fx import Node

from wave_lang._codegen.passes.building import KernelRewriter
from wave_lang._ir import dtypes, ops
from wave_lang._ir import functions as f
from wave_lang._ir.graph import op_of, type_of
from wave_lang._ir.kernel import Kernel


@dataclass(frozen=True)
class _Term:
    """A node with operators, so that a derivative reads as a formula."""

    builder: KernelRewriter[Kernel]
    node: Node

    def apply(self, function: f.Function, *others: _Term | float) -> _Term:
        operands = (x.node if isinstance(x, _Term) else x for x in (self, *others))
        return _Term(self.builder, self.builder.apply(function, *operands))

    def where(self, condition: _Term, otherwise: _Term | float = 0.0) -> _Term:
        other = otherwise.node if isinstance(otherwise, _Term) else otherwise
        return _Term(self.builder, self.builder.select(condition.node, self.node, other))

    def __add__(self, other: _Term | float) -> _Term:
        return self.apply(f.ADD, other)

    def __sub__(self, other: _Term | float) -> _Term:
        return self.apply(f.SUB, other)

    def __mul__(self, other: _Term | float) -> _Term:
        return self.apply(f.MUL, other)

    def __truediv__(self, other: _Term | float) -> _Term:
        return self.apply(f.DIV, other)

    def __neg__(self) -> _Term:
        return self.apply(f.NEG)


def _extreme(loses: f.Function, g: _Term, a: _Term, b: _Term) -> list[_Term]:
    share = (g * 0.5).where(a.apply(f.EQ, b), g)
    return [share.where(x.apply(loses, y).apply(f.NOT)) for x, y in ((a, b), (b, a))]


def _power(g: _Term, y: _Term, a: _Term, b: _Term) -> list[_Term]:
    varies = a.apply(f.NE, 0.0).apply(f.OR, b.apply(f.LT, 0.0))
    by_base = g * b * a.apply(f.POW, b - 1.0)
    return [by_base.where(b.apply(f.NE, 0.0)), (g * y * a.apply(f.LOG)).where(varies)]


def _remainder(g: _Term, y: _Term, a: _Term, b: _Term) -> list[_Term]:
    return [g, -g * ((a - y) / b).apply(f.ROUNDEVEN)]


def _angle(g: _Term, y: _Term, a: _Term, b: _Term) -> list[_Term]:
    share = g / (a * a + b * b)
    return [share * b, -share * a]


_Rule = Callable[..., Sequence[_Term]]
_RULES: dict[f.Function, _Rule] = {
    f.ADD: lambda g, y, a, b: [g, g],
    f.SUB: lambda g, y, a, b: [g, -g],
    f.MUL: lambda g, y, a, b: [g * b, g * a],
    f.DIV: lambda g, y, a, b: [g / b, -(g / b) * y],
    f.FMOD: _remainder,
    f.REM: _remainder,
    f.MAXIMUM: lambda g, y, a, b: _extreme(f.LT, g, a, b),
    f.MINIMUM: lambda g, y, a, b: _extreme(f.GT, g, a, b),
    f.ATAN2: _angle,
    f.POW: _power,
    f.NEG: lambda g, y, x: [-g],
    f.ABS: lambda g, y, x: [g.where(x.apply(f.GT, 0.0), (-g).where(x.apply(f.LT, 0.0)))],
    f.EXP: lambda g, y, x: [g * y],
    f.EXP2: lambda g, y, x: [g * y * math.log(2)],
    f.EXPM1: lambda g, y, x: [g * x.apply(f.EXP)],
    f.SIGMOID: lambda g, y, x: [g * (y - y * y)],
    f.ERF: lambda g, y, x: [g * (-x * x).apply(f.EXP) * (2 / math.sqrt(math.pi))],
    f.LOG: lambda g, y, x: [g / x],
    f.LOG2: lambda g, y, x: [g / (x * math.log(2))],
    f.LOG10: lambda g, y, x: [g / (x * math.log(10))],
    f.LOG1P: lambda g, y, x: [g / (x + 1.0)],
    f.SQRT: lambda g, y, x: [g / (y * 2.0)],
    f.RSQRT: lambda g, y, x: [g * y * y * y * -0.5],
    f.CBRT: lambda g, y, x: [g / (y * y * 3.0)],
    f.RECIPROCAL: lambda g, y, x: [-g * y * y],
    f.SIN: lambda g, y, x: [g * x.apply(f.COS)],
    f.COS: lambda g, y, x: [-g * x.apply(f.SIN)],
    f.SINH: lambda g, y, x: [g * (y.apply(f.ABS) + (-x.apply(f.ABS)).apply(f.EXP))],
    f.TANH: lambda g, y, x: [g - g * y * y],
}
"""From the result's gradient, the result and the operands, to the gradient of each operand."""
_STEPS = (f.FLOOR, f.CEIL, f.ROUND, f.ROUNDEVEN, f.FLOOR_DIV)
_ALWAYS_FINITE = (f.ADD, f.SUB, f.NEG, f.ABS, f.MAXIMUM, f.MINIMUM)


def widened(builder: KernelRewriter[Kernel], x: Node) -> Node:
    """Gradients are f32 at least."""
    return builder.cast(x, dtypes.widened(type_of(x).dtype))


def gradients_of_operands(
    builder: KernelRewriter[Kernel], op: ops.Op, operands: Sequence[Node], result: Node, g: Node
) -> Sequence[Node | None]:
    """Each has the result's dimensions. Where `g` is 0 they are, even if a value there is NaN."""
    if isinstance(op, ops.Select):
        return [None, builder.select(operands[0], g, 0.0), builder.select(operands[0], 0.0, g)]
    if isinstance(op, ops.Cast) and dtypes.is_float(source := type_of(operands[0]).dtype):
        return [builder.cast(g, dtypes.widened(source))]
    if not isinstance(op, ops.Elementwise) or op.function in _STEPS:
        return [None] * len(operands)
    terms = [_Term(builder, widened(builder, x)) for x in (g, result, *operands)]
    found = _RULES[op.function](*terms)
    if op.function in _ALWAYS_FINITE or _only_scales(op, operands):
        return [x.node for x in found]
    return [x.where(terms[0].apply(f.NE, 0.0)).node for x in found]


def _only_scales(op: ops.Elementwise, operands: Sequence[Node]) -> bool:
    factors = {f.MUL: operands, f.DIV: operands[1:]}.get(op.function, ())
    numbers = (x for x in map(op_of, factors) if isinstance(x, ops.Constant))
    return any(x.value and math.isfinite(x.value) for x in numbers)
