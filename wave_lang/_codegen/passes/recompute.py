"""Computes a tile again at the coordinates that a `Take` asks for, where that is possible.

That reaches any coordinate, not only those in the program's tile, and keeps no tile in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TypeVar

from torch import fx
from torch.fx import Node

from wave_lang._ir import index, ops
from wave_lang._ir.graph import (
    Builder,
    Rewriter,
    axes_of,
    op_of,
    operands_of,
    type_of,
    walk,
    walk_nested,
    without_dead_code,
)
from wave_lang._ir.index import Call, Expr

_POINTWISE = ops.Elementwise | ops.Select | ops.Cast | ops.Bitcast | ops.Index | ops.Broadcast
_DEEPEST = 100
_Access = TypeVar("_Access", bound=ops.Access)


def recompute_taken(graph: fx.Graph) -> fx.Graph:
    if not any(isinstance(op_of(node), ops.Take) for node in walk(graph)):
        return graph
    return without_dead_code(_Recomputer(graph).run(graph))


class _Recomputer(Rewriter):
    def __init__(self, graph: fx.Graph) -> None:
        super().__init__()
        self.changed = {name for node in graph.nodes for name in op_of(node).writes}
        self.loops = dict(walk_nested(graph))

    def visit(self, node: Node, operands: list[Node]) -> Node:
        op = op_of(node)
        if isinstance(op, ops.Take) and not op.distance:
            axes = set(axes_of(self.loops[node]))

            def has_moved(x: Node) -> bool:
                return x.graph is not self.regions[-1] and not axes.isdisjoint(type_of(x).dims)

            chains = [chain_along(d, operands, self.changed, has_moved) for d in op.reduced_dims]
            if None not in chains:
                value = operands[0]
                for dim, at in op.at:
                    value = moved(self, value, dim, at, self.changed)
                return self.add(ops.Broadcast(type_of(node).dims), value)
        return self.copy(node, op, operands)


def moved(builder: Builder, value: Node, dim: str, at: Expr, changed: Collection[str]) -> Node:
    """The value at other coordinates. It must have a `chain_along` the dimension."""
    new: dict[Node, Node] = {}
    for old in chain_along(dim, [value], changed) or ():
        sources = (new.get(x, x) for x in operands_of(old))
        new[old] = builder.add(moved_to(op_of(old), dim, at), *sources)
    return new.get(value, value)


def is_pointwise(node: Node) -> bool:
    return isinstance(op_of(node), _POINTWISE)


def chain_along(
    dim: str,
    lasts: Sequence[Node],
    changed: Collection[str],
    is_out_of_reach: Callable[[Node], bool] = lambda node: False,
) -> list[Node] | None:
    """The nodes along `dim` that make `lasts`, operands first, if all can be computed again."""
    chain: dict[Node, None] = {}

    def reach(node: Node, depth: int) -> bool:
        op = op_of(node)
        if dim not in type_of(node).dims or node in chain:
            return True
        is_stable = is_pointwise(node) or (isinstance(op, ops.Read) and op.memory not in changed)
        if depth > _DEEPEST or not is_stable or is_out_of_reach(node):
            return False
        is_possible = all(reach(x, depth + 1) for x in operands_of(node))
        chain[node] = None
        return is_possible

    return list(chain) if all(reach(last, 0) for last in lasts) else None


def moved_to(op: ops.Op, dim: str, at: Expr) -> ops.Op:
    if isinstance(op, ops.Read) and op.is_permutation:
        op = replace(op, may_stray=True)  # as its padding now may, through no mistake
    op = op.substitute({str(ops.coordinate(dim)): at})
    if not isinstance(op, ops.Read | ops.Write | ops.Broadcast):
        return op
    dims = (*(d for d in op.dims if d != dim), *ops.coordinates_in(at))
    op = replace(op, dims=tuple(dict.fromkeys(dims)))
    if isinstance(op, ops.Access):
        for limit in [limit for d, limit in op.bounds if d == dim]:
            op = _below(replace(op, bounds=tuple(b for b in op.bounds if b[0] != dim)), at, limit)
    return op


def _below(read: _Access, at: Expr, limit: Expr) -> _Access:
    """As a bound if it can be one, since loops stop at those."""
    top, group = at, index.ONE
    if isinstance(at.atom, Call) and at.atom.function == "floordiv":
        top, group = at.atom.args
    for dim in read.dims:
        if top == ops.coordinate(dim) and (group.value or 0) > 0:
            return replace(read, bounds=(*read.bounds, (dim, limit * group)))
    return replace(read, when=read.when * index.less(at, limit))
