"""A group as a loop nest: with flat addresses, as few dimensions as it can have, and plain names.

Groups that differ only in their tensors have equal nests, and so share a kernel.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from wave_lang._export.graph.positions import Position, address
from wave_lang._ir import index, ops
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.index import ONE, ZERO, Expr
from wave_lang._library.terms import (
    Fold,
    Load,
    Matmul,
    Operation,
    Scan,
    Term,
    bound_by,
    expressions_of,
    parts_of,
    rebuilt,
    substituted,
)

_SHORT_ROW = 16


@dataclass(frozen=True)
class Input:
    dtype: DataType
    shape: Position | None
    """As it is stored. A scalar has none."""


@dataclass(frozen=True)
class Nest:
    inputs: tuple[Input, ...]
    dims: tuple[str, ...]
    """The result's, outermost first."""
    extents: tuple[tuple[str, Expr], ...]
    """Of those and of the loops. A variable in them, or in a term, is one of `sizes`."""
    sizes: tuple[str, ...]
    result: Term

    @property
    def is_copy(self) -> bool:
        """Whether the result is an input, but for its shape."""
        op, extents = self.result.op, [extent for dim, extent in self.extents if dim in self.dims]
        flat = address([ops.coordinate(x) for x in self.dims], extents)
        if not isinstance(op, Load) or op.when != ONE or op.at != (flat,):
            return False
        return index.product(self.inputs[op.input].shape or ()) == index.product(extents)


def _rewritten(root: Term, change: Callable[[Operation], Operation]) -> Term:
    return rebuilt(root, lambda x: Term.of(change(x.op), x.operands, x.dtype))


def nest_of(
    result: Term,
    dims: Sequence[str],
    extents: Mapping[str, Expr],
    inputs: Sequence[Input],
    orders: Mapping[int, Sequence[int]],
) -> tuple[Nest, list[str]]:
    """With the old name of each of its `sizes`. An input's axes are stored in its order."""

    def flattened(op: Operation) -> Operation:
        if not isinstance(op, Load):
            return op
        at = [op.at[axis] for axis in orders[op.input]]
        return replace(op, at=(address(at, inputs[op.input].shape or ()) if at else ZERO,))

    result, extents = _rewritten(result, flattened), dict(extents)
    loops = [bound_by(x.op) for x in parts_of(result) if isinstance(x.op, Fold)]
    for outer, inner in (pair for own in (dims, *loops) for pair in itertools.pairwise(own)):
        if joined := _coalesced(result, outer, inner, extents[inner]):
            result, extents[inner] = joined, extents[inner] * extents.pop(outer)
    return _with_plain_names(result, [x for x in dims if x in extents], extents, inputs)


def _coalesced(result: Term, outer: str, inner: str, length: Expr) -> Term | None:
    """With `inner` for both, if everything treats them as one, or repeats along a short `inner`."""
    row, column = ops.coordinate(outer), ops.coordinate(inner)
    joined = {str(row): ZERO, str(column): row * length + column}
    parts = parts_of(result)
    is_short = 0 < (length.value or 0) < _SHORT_ROW and not any(
        isinstance(x.op, Matmul) or (bound_by(x.op) and outer in x.free and inner not in x.free)
        for x in parts
    )
    repeated = {x.op for x in parts if is_short and isinstance(x.op, Load) and inner not in x.free}
    for op in (x.op for x in parts):
        if isinstance(op, Scan) and op.dim in (outer, inner):
            return None
        if op not in repeated and any(x.substitute(joined) != x for x in expressions_of(op)):
            return None

    def without_outer(op: Operation) -> Operation:
        if isinstance(op, Fold):
            return replace(op, dims=tuple(x for x in op.dims if x != outer))
        return substituted(op, {str(row): column // length if op in repeated else ZERO})

    return _rewritten(result, without_outer)


def _with_plain_names(
    result: Term, dims: Sequence[str], extents: Mapping[str, Expr], inputs: Sequence[Input]
) -> tuple[Nest, list[str]]:
    parts = parts_of(result)
    used = dict.fromkeys([*dims, *(dim for x in parts for dim in bound_by(x.op))])
    names = {dim: f"{dim[0]}{number}" for number, dim in enumerate(used)}
    exprs = [
        *(size for x in inputs for size in x.shape or ()),
        *(extents[dim] for dim in used),
        *(expr for x in parts for expr in expressions_of(x.op)),
    ]
    old = list(dict.fromkeys(x for e in exprs for x in sorted(e.variables) if x.startswith("$")))
    sizes = {name: index.var(f"S{number}") for number, name in enumerate(old)}
    values = sizes | {str(ops.coordinate(a)): ops.coordinate(b) for a, b in names.items()}

    def renamed(op: Operation) -> Operation:
        if isinstance(op, Fold | Matmul):
            return replace(op, dims=tuple(names[x] for x in op.dims))
        return replace(op, dim=names[op.dim]) if isinstance(op, Scan) else substituted(op, values)

    result = _rewritten(result, renamed)
    nest = Nest(
        tuple(
            replace(x, shape=x.shape and tuple(size.substitute(sizes) for size in x.shape))
            for x in inputs
        ),
        tuple(names[x] for x in dims),
        tuple((new, extents[dim].substitute(sizes)) for dim, new in names.items()),
        tuple(map(str, sizes.values())),
        result,
    )
    return nest, old
