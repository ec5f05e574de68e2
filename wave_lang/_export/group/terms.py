"""A group's typed form: what one element of its result is, as a graph of the IR's operations.

Each loop has a dimension of its own, and a term is a function of the coordinates that are `free`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from wave_lang._ir import functions, ops
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.index import Expr

_COSTS = {
    **dict.fromkeys(("div", "sqrt", "rsqrt", "reciprocal"), 6),
    **dict.fromkeys(("exp", "exp2", "tanh"), 12),
    **dict.fromkeys(("erf", "log", "log2", "log10", "sin", "cos", "pow", "atan2", "fmod"), 24),
}


@dataclass(frozen=True)
class Load:
    """An element of an input, or 0 unless `when`. Its operands are those of the expressions."""

    input: int
    at: tuple[Expr, ...]
    when: Expr


@dataclass(frozen=True)
class Fold:
    function: functions.Function
    dims: tuple[str, ...]


@dataclass(frozen=True)
class Matmul:
    """The sum of its two operands' products."""

    dims: tuple[str, ...]


@dataclass(frozen=True)
class Scan:
    function: functions.Function
    dim: str


Operation = ops.Op | Load | Fold | Matmul | Scan


@dataclass(frozen=True, eq=False)
class Term:
    op: Operation
    operands: tuple[Term, ...]
    dtype: DataType
    free: frozenset[str]

    @staticmethod
    def of(op: Operation, operands: Iterable[Term], dtype: DataType) -> Term:
        operands = tuple(operands)
        own = (dim for expr in expressions_of(op) for dim in ops.coordinates_in(expr))
        free = frozenset(own).union(*(x.free for x in operands)).difference(bound_by(op))
        return Term(op, operands, dtype, free | {op.dim} if isinstance(op, Scan) else free)

    @property
    def cost(self) -> int:
        """In simple operations, without its operands."""
        if isinstance(self.op, ops.Elementwise):
            return _COSTS.get(self.op.function.name, 1)
        return int(not isinstance(self.op, ops.Constant | ops.Argument))


def bound_by(op: Operation) -> tuple[str, ...]:
    return op.dims if isinstance(op, Fold | Matmul) else ()


def expressions_of(op: Operation) -> tuple[Expr, ...]:
    if isinstance(op, Load):
        return (*op.at, op.when)
    return (op.expr,) if isinstance(op, ops.Index) else ()


def substituted(op: Operation, values: Mapping[str, Expr]) -> Operation:
    if isinstance(op, Load):
        at = tuple(x.substitute(values) for x in op.at)
        return replace(op, at=at, when=op.when.substitute(values))
    return replace(op, expr=op.expr.substitute(values)) if isinstance(op, ops.Index) else op


def parts_of(root: Term) -> list[Term]:
    """Operands come before their users."""
    found: dict[Term, None] = {}
    pending = [root]
    while pending:
        if waiting := [x for x in pending[-1].operands if x not in found]:
            pending += reversed(waiting)
        else:
            found[pending.pop()] = None
    return list(found)
