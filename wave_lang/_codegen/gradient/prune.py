"""Removes all that the wanted tensors do not need: values, carried values, stores and tapes."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from torch import fx
from torch.fx import Node

from wave_lang._ir import functions, ops
from wave_lang._ir.graph import (
    Rewriter,
    carried_of,
    op_of,
    operands_of,
    sources_in,
    type_of,
    walk,
    walk_nested,
    yielded_of,
)
from wave_lang._ir.kernel import Kernel


def pruned(kernel: Kernel, outputs: Collection[str]) -> Kernel:
    body = _without_unneeded(_Folder().run(kernel.body), outputs)
    body = _without_unneeded(_Folder().run(body), outputs)
    used = {op.memory for op in map(op_of, walk(body)) if isinstance(op, ops.Access)}
    allocations = tuple(x for x in kernel.allocations if x.name in used)
    return replace(kernel, body=body, allocations=allocations)


class _Folder(Rewriter):
    """A carried value that never changes is its first. A product adds to its accumulator."""

    def __init__(self) -> None:
        super().__init__()
        self.unchanged: dict[Node, Node] = {}

    def visit(self, node: Node, operands: list[Node]) -> Node:
        op = op_of(node)
        if isinstance(op, ops.Loop):
            slots = zip(carried_of(node), yielded_of(node), operands, strict=True)
            self.unchanged |= {slot: first for slot, last, first in slots if last is slot}
        if isinstance(op, ops.Result):
            if first := self.unchanged.get(carried_of(operands_of(node)[0])[op.position]):
                return first
        elif isinstance(op, ops.Elementwise) and op.function == functions.ADD:
            for position, old in enumerate(operands_of(node)):
                product, total = operands[position], operands[1 - position]
                if _begins_at_zero(old) and {*type_of(total).dims} <= {*type_of(product).dims}:
                    is_inner = old.graph is node.graph and total is not product
                    if is_inner and len(old.users) == 1:
                        return self.add(op_of(product), *operands_of(product)[:2], total)
        new = self.copy(node, op, operands)
        return self.unchanged.get(node, new)


def _begins_at_zero(node: Node) -> bool:
    first = op_of(operands_of(node)[2]) if isinstance(op_of(node), ops.Mma) else None
    return isinstance(first, ops.Constant) and first.value == 0


def _without_unneeded(graph: fx.Graph, outputs: Collection[str]) -> fx.Graph:
    live = _needed(graph, outputs)

    def kept(loop: Node) -> list[int]:
        return [position for position, slot in enumerate(carried_of(loop)) if slot in live]

    class Remover(Rewriter):
        def visit_all(self, nodes: Iterable[Node]) -> None:
            for node in nodes:
                if node in live or isinstance(op_of(node), ops.Yield):
                    self.follow(node)
                    self.new[node] = self._copied(node)

        def _copied(self, node: Node) -> Node:
            op, operands = op_of(node), operands_of(node)
            if isinstance(op, ops.Loop | ops.Yield):
                loop = node if isinstance(op, ops.Loop) else around[node][-1]
                operands = tuple(operands[position] for position in kept(loop))
            elif isinstance(op, ops.Carried | ops.Result):
                loop = operands[0] if operands else around[node][-1]
                op = replace(op, position=kept(loop).index(op.position))
            return self.copy(node, op, [self.new[x] for x in operands])

    around = dict(walk_nested(graph))
    return Remover().run(graph)


def _needed(graph: fx.Graph, outputs: Collection[str]) -> set[Node]:
    around, sources = dict(walk_nested(graph)), sources_in(graph)
    stores: dict[str, list[Node]] = {}
    for node in around:
        if isinstance(op := op_of(node), ops.Store):
            stores.setdefault(op.memory, []).append(node)
    live, pending = set[Node](), [x for name in outputs for x in stores.get(name, ())]
    while pending:
        if (node := pending.pop()) in live:
            continue
        live.add(node)
        op, own = op_of(node), sources[node]
        pending += around[node][-1:]
        pending += own[len(operands_of(node)) :] if isinstance(op, ops.Loop) else own
        pending += carried_of(node)[:1] if isinstance(op, ops.While) else ()
        if isinstance(op, ops.Access) and op.reads:
            pending += stores.get(op.memory, ())
    return live
