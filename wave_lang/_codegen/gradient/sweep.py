"""The reverse sweep: from the gradients of what a kernel stores, back to those of what it reads.

A value's gradient has its dimensions, or fewer, and is right for the elements that are *demanded*
of the value. Past those it may be anything, like the value itself.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from torch import fx
from torch.fx import Node

from wave_lang._codegen.gradient.activity import Activity
from wave_lang._codegen.gradient.replay import Replayer
from wave_lang._codegen.passes.building import NO_LIMIT
from wave_lang._codegen.passes.demanded_elements import Limit
from wave_lang._ir import dtypes, functions, index, ops
from wave_lang._ir.graph import (
    axes_of,
    carried_of,
    domain_of,
    op_as,
    op_of,
    operands_of,
    type_of,
    walk,
    yielded_of,
)
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import TileType

Domain = Mapping[str, Limit]
"""The dimensions that a gradient ranges over, each with the limit up to which it is right."""


class Sweep(Replayer):
    def __init__(
        self, kernel: Kernel, wanted: Collection[str], rule: Callable[[Sweep, Node], None]
    ) -> None:
        """`rule` hands a node's gradient on to its operands."""
        super().__init__(kernel)
        self.activity, self._rule = Activity(kernel, wanted), rule
        self.gradients: dict[Node, Node] = {}
        self._user: Node | None = None

    def reverse(self, graph: fx.Graph) -> None:
        for node in reversed(graph.nodes):
            op, self._user = op_of(node), node
            self.follow(node)
            if isinstance(op, ops.Iterate):
                self._reverse_loop(node)
            elif isinstance(op, ops.Result) and node in self.gradients:
                slot = carried_of(operands_of(node)[0])[op.position]
                self.contribute(slot, self.gradients.pop(node), self.domain(node))
            elif not op.is_structural and (node in self.gradients or self._stores_active(node)):
                self._rule(self, node)
                self.gradients.pop(node, None)

    def _stores_active(self, node: Node) -> bool:
        return not op_of(node).writes.isdisjoint(self.activity.memories)

    # Gradients

    def domain(self, node: Node) -> dict[str, Limit]:
        dims = type_of(node).dims if node.meta["type"] else domain_of(node)
        return {dim: self.demanded.of(node, dim) for dim in dims}

    def contribute(self, target: Node, g: Node | None, domain: Domain) -> None:
        """Adds to the target's gradient, summed along the dimensions that it lacks."""
        if g is None or not self.activity.has_gradient(target):
            return
        assert self._user is not None
        entered = axes_of([x for x in self.around[self._user] if x not in self.around[target]])
        dims = type_of(target).dims
        for dim, limit in domain.items():
            if dim not in dims:
                g = self.summed(g, dim, limit)
        for dim, limit in domain.items():
            if dim in dims and (dim in entered or limit != self.demanded.of(target, dim)):
                g = self.masked(g, dim, limit)
        before = self.gradients.get(target)
        self.gradients[target] = self.apply(functions.ADD, before, g) if before else g

    def masked(self, g: Node, dim: str, limit: Limit) -> Node:
        if limit is None or self._is_full(dim, limit):
            return g
        return self.select(self.below(dim, self.renamed(limit)), g, 0.0)

    def summed(self, g: Node, dim: str, limit: Limit) -> Node:
        if self.tile(dim) > 1:
            return self.reduce(functions.SUM, g, dim, self.renamed(limit or NO_LIMIT))
        g = self.masked(g, dim, limit)
        return self.add(ops.Squeeze(dim), g) if dim in type_of(g).dims else g

    def _is_full(self, dim: str, limit: Expr) -> bool:
        """Whether all of the tile is sure to be below the limit."""
        tiled, loop = self.dimensions[dim], self.open_loops.get(dim)
        is_exact = self.kernel.steps_exactly(loop) if loop else self.kernel.tiles_exactly(tiled)
        if is_exact and limit == tiled.extent and limit % tiled.tile == index.ZERO:
            return True
        return index.less(self.renamed(limit), self.origin(dim) + tiled.tile) == index.ZERO

    def zero_like(self, node: Node) -> Node:
        return self.constant(0, dtypes.widened(type_of(node).dtype))

    # Loops

    def _reverse_loop(self, loop: Node) -> None:
        """It carries the gradients of the loop's carried values, and of those from outside."""
        slots = list(filter(self.activity.has_gradient, carried_of(loop)))
        if self.gradients.keys().isdisjoint(slots) and not self._stores_active(loop):
            return
        inner = dict.fromkeys(walk(op_as(ops.Iterate, loop).body))
        used = dict.fromkeys(x for node in inner for x in operands_of(node) if x not in inner)
        values = [*slots, *filter(self.activity.has_gradient, used)]
        first = [self.gradients.get(x) or self.zero_like(x) for x in values]
        types = [
            TileType(type_of(x).dims, type_of(g).dtype) for x, g in zip(values, first, strict=True)
        ]
        op = self.own_op(loop)
        backwards = replace(op, reverse=not op.reverse)
        if any(op.axis in kind.dims for kind in types):
            backwards = replace(backwards, limit=NO_LIMIT)

        def step(carried: list[Node]) -> list[Node]:
            return self._reverse_step(loop, dict(zip(values, carried, strict=True)))

        def steps_of_chunk(carried: list[Node]) -> list[Node]:
            begin, end = ((ops.step_number(chunks.axis) + i) * chunk for i in (0, 1))
            self.keep_chunk(loop, begin, end)
            with self.some_steps(backwards, begin, end) as part:
                return self.loop(part, carried, step, types)

        if chunk := self.chunk(loop) or 0:
            chunks = self.counted(index.ceildiv(op.count, chunk), backwards.reverse)
            last = self.loop(chunks, first, steps_of_chunk, types)
        else:
            last = self.loop(backwards, first, step, types)
        self.gradients.update(zip(values, last, strict=True))
        self._user = loop
        for slot, value in zip(carried_of(loop), operands_of(loop), strict=True):
            self.contribute(value, self.gradients.pop(slot, None), self.domain(slot))

    def _reverse_step(self, loop: Node, carried: Mapping[Node, Node]) -> list[Node]:
        op = op_as(ops.Iterate, loop)
        slots = dict(zip(carried_of(loop), yielded_of(loop), strict=True))
        self.restore(loop)
        self.replay(op.body)
        self.gradients.update(carried)
        for slot in slots:
            self.gradients.pop(slot, None)
        self._user = next(iter(reversed(op.body.nodes)))
        for slot, last in slots.items():
            domain = self.domain(slot)
            domain |= {op.axis: op.limit} if op.axis in domain else {}
            self.contribute(last, carried.get(slot), domain)
        self.reverse(op.body)
        following = {x: self.gradients.pop(x, self.zero_like(x)) for x in carried}
        for slot in (x for x in slots if x in carried and op.axis in type_of(x).dims):
            has_changed = self.below(op.axis, self.renamed(op.limit))
            following[slot] = self.select(has_changed, following[slot], carried[slot])
        return list(following.values())
