"""The typed form of fused work: one element of a result, as a graph of the IR's operations.

Each loop has a dimension of its own, and a term is a function of the coordinates that are `free`.
A group is one term. A library kernel has its own loops, and takes terms for the work around them.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from wave_lang._ir import dtypes, functions, ops
from wave_lang._ir.dtypes import DataType, f32, i1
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


@dataclass(frozen=True)
class Operand:
    """An element of a library kernel's input."""

    number: int


@dataclass(frozen=True)
class Product:
    """An element of a library kernel's matmul, convolution or pooling."""

    number: int


@dataclass(frozen=True)
class Statistic:
    """Of a library kernel's row. `formula.STATISTICS` has the names."""

    name: str
    dim: str


@dataclass(frozen=True)
class Below:
    """Whether a position in a library kernel's dimensions is less than the bound."""

    position: Expr
    bound: int


Operation = ops.Op | Load | Fold | Matmul | Scan | Operand | Product | Statistic | Below
_MADE = weakref.WeakValueDictionary[object, "Term"]()


def _operator(function: functions.Function, swap: bool = False) -> Callable[..., Term]:
    return lambda *operands: apply(function, *(operands[::-1] if swap else operands))


@dataclass(frozen=True, eq=False)
class Term:
    """Only `of` makes one, so equal terms are the same object."""

    op: Operation
    operands: tuple[Term, ...]
    dtype: DataType
    free: frozenset[str]

    __add__, __radd__ = _operator(functions.ADD), _operator(functions.ADD, swap=True)
    __sub__, __rsub__ = _operator(functions.SUB), _operator(functions.SUB, swap=True)
    __mul__, __rmul__ = _operator(functions.MUL), _operator(functions.MUL, swap=True)
    __truediv__, __rtruediv__ = _operator(functions.DIV), _operator(functions.DIV, swap=True)

    @staticmethod
    def of(op: Operation, operands: Iterable[Term], dtype: DataType) -> Term:
        operands = tuple(operands)
        if known := _MADE.get(key := (repr(op), operands, dtype)):
            return known
        own = (dim for expr in expressions_of(op) for dim in ops.coordinates_in(expr))
        free = frozenset(own).union(*(x.free for x in operands)).difference(bound_by(op))
        free |= {op.dim} if isinstance(op, Scan) else set()
        return _MADE.setdefault(key, Term(op, operands, dtype, free))

    def is_a(self, function: functions.Function) -> bool:
        return self.op == ops.Elementwise(function)

    def to(self, dtype: DataType) -> Term:
        """A float that was only widened is had as it was."""
        if isinstance(self.op, ops.Cast) and self.dtype == f32 and dtypes.is_float(dtype):
            (inner,) = self.operands
            if inner.dtype == dtype and dtypes.widened(dtype) == f32:
                return inner
        return self if self.dtype == dtype else Term.of(ops.Cast(dtype), [self], dtype)

    @property
    def cost(self) -> int:
        """In simple operations, without its operands."""
        if isinstance(self.op, ops.Elementwise):
            return _COSTS.get(self.op.function.name, 1)
        return int(not isinstance(self.op, ops.Constant | ops.Argument))


def constant(number: float) -> Term:
    return Term.of(ops.Constant(repr(ctypes.c_float(number).value), f32), (), f32)


def _terms(operands: Iterable[Term | float]) -> list[Term]:
    return [x if isinstance(x, Term) else constant(x) for x in operands]


def apply(function: functions.Function, *operands: Term | float) -> Term:
    """A number is an f32, here and below."""
    own = _terms(operands)
    return Term.of(ops.Elementwise(function), own, i1 if function.is_predicate else own[0].dtype)


def select(condition: Term, a: Term | float, b: Term | float) -> Term:
    choices = _terms([a, b])
    return Term.of(ops.Select(), [condition, *choices], choices[0].dtype)


def product(number: int = 0) -> Term:
    return Term.of(Product(number), (), f32)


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


def parts_of(*roots: Term) -> list[Term]:
    """Operands come before their users."""
    found: dict[Term, None] = {}
    pending = list(reversed(roots))
    while pending:
        if waiting := [x for x in pending[-1].operands if x not in found]:
            pending += reversed(waiting)
        else:
            found[pending.pop()] = None
    return list(found)


def rebuilt(root: Term, change: Callable[[Term], Term]) -> Term:
    """`change` is given each part, with its new operands."""
    new: dict[Term, Term] = {}
    for x in parts_of(root):
        new[x] = change(Term.of(x.op, (new[y] for y in x.operands), x.dtype))
    return new[root]
