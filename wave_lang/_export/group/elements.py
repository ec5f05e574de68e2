"""Arithmetic on single elements, with PyTorch's meaning.

What follows from coordinates alone stays an index expression, and a gather by it is a plain load.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence

import torch

from wave_lang._export.types import compute_dtype
from wave_lang._ir import dtypes, index, ops
from wave_lang._ir import functions as f
from wave_lang._ir.dtypes import DataType, i1, i64
from wave_lang._ir.index import ONE, ZERO, Expr, Interval
from wave_lang._library.terms import Operation, Term, expressions_of, substituted

Element = Term | Expr
"""An expression is an i64, or a bool as 0 or 1."""
_SMALL = 1 << 31  # constants below this are folded, as nothing that they are part of wraps


class Elements:
    def __init__(self) -> None:
        self.extents: dict[str, Expr] = {}
        """By the name of each coordinate's variable."""
        self.terms: set[Term] = set()
        self._variables: dict[str, Term] = {}
        self._on_expressions: dict[f.Function, Callable[..., Expr]] = {
            f.ADD: operator.add,
            f.SUB: operator.sub,
            f.MUL: operator.mul,
            f.NEG: operator.neg,
            f.LT: self.less,
            f.GT: lambda a, b: self.less(b, a),
            f.LE: lambda a, b: self.less(a, b + 1),
            f.GE: lambda a, b: self.less(b, a + 1),
            f.EQ: index.equal,
            f.NE: lambda a, b: 1 - index.equal(a, b),
            f.MINIMUM: lambda a, b: self._either(a, b, index.minimum(a, b)),
            f.MAXIMUM: lambda a, b: self._either(-a, -b, -index.maximum(a, b)) * -1,
        }

    def coordinate(self, prefix: str, extent: Expr) -> Expr:
        """Of a new dimension."""
        if extent == ONE:
            return ZERO
        found = ops.coordinate(f"{prefix}{len(self.extents)}")
        self.extents[str(found)] = extent
        return found

    def less(self, a: Expr, b: Expr) -> Expr:
        known: dict[str, Interval] = {x: (0, n.interval()[1] - 1) for x, n in self.extents.items()}
        low, high = (a - b).interval(known)
        return ONE if high < 0 else ZERO if low >= 0 else index.less(a, b)

    def _either(self, a: Expr, b: Expr, otherwise: Expr) -> Expr:
        return a if self.less(a, b + 1) == ONE else b if self.less(b, a + 1) == ONE else otherwise

    def term(self, op: Operation, operands: Iterable[Term], dtype: DataType) -> Term:
        """What an expression names becomes an operand."""
        names = sorted(index.variables_in(expressions_of(op)) & self._variables.keys())
        op = substituted(op, {name: ops.operand(i) for i, name in enumerate(names)})
        operands = (*operands, *(self._variables[name] for name in names))
        self.terms.add(found := Term.of(op, operands, dtype))
        return found

    def dims_in(self, exprs: Sequence[Expr]) -> frozenset[str]:
        named = index.variables_in(exprs) & self._variables.keys()
        own = (dim for expr in exprs for dim in ops.coordinates_in(expr))
        return frozenset(own).union(*(self._variables[name].free for name in named))

    def as_term(self, x: Element, dtype: torch.dtype) -> Term:
        kind = dtypes.FROM_TORCH[dtype]
        if isinstance(x, Term):
            return x
        op = ops.Index(x, kind) if x.value is None else ops.Constant(repr(x.value), kind)
        return self.term(op, (), kind)

    def as_expression(self, x: Element) -> Expr:
        if isinstance(x, Expr):
            return x
        x = self._cast(x, i64)
        name = next((k for k, y in self._variables.items() if y is x), f"%{len(self._variables)}")
        self._variables[name] = x
        return index.var(name, signed=True)

    def number(self, value: float, dtype: torch.dtype) -> Element:
        exact = torch.tensor(
            value, dtype=torch.float64 if isinstance(value, float) else torch.int64
        )
        value, kind = exact.to(dtype).item(), dtypes.FROM_TORCH[dtype]
        if kind in (i64, i1) and abs(value) < _SMALL:
            return index.wrap(int(value))
        return self.term(ops.Constant(repr(value), kind), (), kind)

    def _cast(self, x: Term, dtype: DataType) -> Term:
        return x if x.dtype == dtype else self.term(ops.Cast(dtype), [x], dtype)

    def cast(self, x: Element, source: torch.dtype, target: torch.dtype) -> Element:
        if source == target or (isinstance(x, Expr) and target == torch.int64):
            return x
        wide = compute_dtype(source)
        x = self._cast(self.as_term(x, source), dtypes.FROM_TORCH[wide])
        if source.is_floating_point and not target.is_floating_point and target != torch.bool:
            # Out of range, x86 gives the lowest integer.
            limit = 2.0 ** (8 * compute_dtype(target).itemsize - 1)
            fits = self.apply(f.LT, wide, self.apply(f.ABS, wide, x), self.number(limit, wide))
            x = self.as_term(self.select(fits, x, self.number(-limit, wide), wide), wide)
        if target != torch.bool:
            x = self._cast(x, dtypes.FROM_TORCH[compute_dtype(target)])
        return self._cast(x, dtypes.FROM_TORCH[target])

    def select(self, condition: Element, a: Element, b: Element, dtype: torch.dtype) -> Element:
        if isinstance(condition, Expr) and condition.value is not None:
            return a if condition.value else b
        if isinstance(condition, Expr) and isinstance(a, Expr) and isinstance(b, Expr):
            return index.select(condition, a, b)
        operands = self.as_term(condition, torch.bool), *(self.as_term(x, dtype) for x in (a, b))
        return self.term(ops.Select(), operands, dtypes.FROM_TORCH[dtype])

    def apply(self, function: f.Function, dtype: torch.dtype, *operands: Element) -> Element:
        """The operands have that dtype."""
        exprs = [x for x in operands if isinstance(x, Expr)]
        if dtype == torch.bool and function == f.AND and ONE in exprs:
            return next((x for x in operands if x != ONE), ONE)
        if len(exprs) == len(operands):
            if dtype == torch.bool and function == f.AND:
                return index.product(exprs)
            is_small = all(abs(n) < _SMALL for x in exprs for n in (x.offset, x.content))
            if function in self._on_expressions and is_small:
                return self._on_expressions[function](*exprs)
        kind = i1 if function.is_predicate else dtypes.FROM_TORCH[dtype]
        return self.term(
            ops.Elementwise(function), (self.as_term(x, dtype) for x in operands), kind
        )
