"""Demanded elements: how far along each dimension a node matters, so loops may stop there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import reduce

from torch import fx
from torch.fx import Node

from wave_lang._ir import index, ops
from wave_lang._ir.graph import (
    axes_of,
    carried_of,
    domain_of,
    op_of,
    operands_of,
    type_of,
    walk_nested,
    yielded_of,
)
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import Kernel

Limit = Expr | None
"""Coordinates at or past it do not matter. None is the whole tile."""

_Limits = frozenset[Limit]
_WHOLE: _Limits = frozenset([None])


def widest(limits: Iterable[Limit]) -> Limit:
    found = set(limits)
    exprs = sorted((limit for limit in found if limit is not None), key=repr)
    return reduce(index.maximum, exprs) if exprs and None not in found else None


class DemandedElements:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._loops = dict(walk_nested(kernel.body))
        self._unknown = dict(self._undefined(kernel.body, self._local_variables()))
        self._limits: dict[tuple[Node, str], _Limits] = {}
        self._has_changed = True
        while self._has_changed:
            self._has_changed = False
            for node in reversed(self._loops):
                self._visit(node)

    def of(self, node: Node, dim: str) -> Limit:
        if isinstance(op := op_of(node), ops.Squeeze) and op.dim == dim:
            return None
        return widest(self._limits.get((node, dim), [index.ZERO]))

    def _local_variables(self) -> frozenset[str]:
        operations = list(map(op_of, self._loops))
        names = {op.variable for op in operations if isinstance(op, ops.Let)}
        names |= {op.counter for op in operations if isinstance(op, ops.Iterate)}
        return frozenset(names)

    def _undefined(
        self, graph: fx.Graph, names: frozenset[str]
    ) -> Iterator[tuple[Node, frozenset[str]]]:
        """The variables that have no value at each node. A carried value begins before its loop."""
        for node in graph.nodes:
            op = op_of(node)
            yield node, names
            for region in op.regions:
                inner = names - {op.counter} if isinstance(op, ops.Iterate) else names
                yield from self._undefined(region, inner)
                yield from ((slot, names) for slot in carried_of(node))
            if isinstance(op, ops.Let):
                names -= {op.variable}

    def _require(self, node: Node, dim: str, limits: Iterable[Limit], user: Node) -> None:
        """A value from outside a loop over `dim` serves each step at the same positions."""
        entered = [op_of(x) for x in self._loops[user] if x not in self._loops[node]]
        goes_back = any(
            isinstance(op, ops.Iterate) and op.axis == dim and op.start.interval()[0] < 0
            for op in entered
        )
        usable = frozenset(
            limit if limit and not goes_back and self._is_uniform(limit, node) else None
            for limit in limits
        )
        old = self._limits.get((node, dim), frozenset())
        if not usable <= old:
            self._limits[node, dim], self._has_changed = old | usable, True

    def _is_uniform(self, limit: Expr, node: Node) -> bool:
        varies = any(name[0] in "@#" for name in limit.variables)
        return not varies and limit.variables.isdisjoint(self._unknown[node])

    def _own(self, node: Node, dim: str) -> _Limits:
        return self._limits.get((node, dim), frozenset())

    def _visit(self, node: Node) -> None:
        op = op_of(node)
        if isinstance(op, ops.Store):
            for dim in op.dims:
                self._require(node, dim, [dict(op.bounds).get(dim)], node)
        if isinstance(op, ops.Result):
            loop = operands_of(node)[0]
            slot = carried_of(loop)[op.position]
            for dim in type_of(node).dims:
                self._require(slot, dim, self._own(node, dim), slot)
        elif isinstance(op, ops.Loop):
            self._visit_loop(node, op)
        elif not isinstance(op, ops.Yield):
            for operand in operands_of(node):
                for dim in type_of(operand).dims:
                    limits = self._own(node, dim) if dim in domain_of(node) else _WHOLE
                    if isinstance(op, ops.ReductionLike) and dim == op.dim:
                        limits = frozenset([op.limit])
                    elif dim in op.reduced_dims:
                        limits = _WHOLE
                    self._require(operand, dim, limits, node)

    def _visit_loop(self, loop: Node, op: ops.Loop) -> None:
        values = zip(carried_of(loop), operands_of(loop), yielded_of(loop), strict=True)
        for slot, first, last in values:
            for dim in type_of(slot).dims:
                limits = self._own(slot, dim)
                if isinstance(op, ops.Iterate) and dim in axes_of([loop]):
                    self._require(slot, dim, [op.limit], slot)
                    limits = limits if op.start.interval()[0] >= 0 else _WHOLE
                    self._require(slot, dim, limits, slot)
                self._require(first, dim, limits, loop)
                self._require(last, dim, limits, slot)
