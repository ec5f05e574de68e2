"""Activity analysis: which values depend on the inputs whose gradients are wanted."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from torch.fx import Node

from wave_lang._ir import dtypes, ops
from wave_lang._ir.graph import location_of, op_of, operands_of, sources_in, type_of
from wave_lang._ir.kernel import Kernel


class NoGradient(Exception):
    """`reason` goes on from "it", which is the kernel."""

    def __init__(self, reason: str, node: Node) -> None:
        super().__init__(reason)
        self.reason, self.location = reason, location_of(node)


def is_float(node: Node) -> bool:
    return bool(node.meta["type"]) and dtypes.is_float(type_of(node).dtype)


def behind(sources: Mapping[Node, Sequence[Node]], nodes: Iterable[Node]) -> set[Node]:
    """The nodes, and all that their values come from."""
    found, pending = set[Node](), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += sources[node]
    return found


class Activity:
    """An integer is active if it is made from the bits of an active float."""

    def __init__(self, kernel: Kernel, wanted: Collection[str]) -> None:
        self.nodes, self.memories = set[Node](), set(wanted)
        sources, before = sources_in(kernel.body), -1
        while before != (size := len(self.nodes) + len(self.memories)):
            before = size
            for node, own in sources.items():
                op = op_of(node)
                if isinstance(op, ops.Store) and operands_of(node)[-1] in self.nodes:
                    self.memories.add(op.memory)
                if node.meta["type"] and self._is_active(node, own):
                    self.nodes.add(node)

    def _is_active(self, node: Node, sources: Sequence[Node]) -> bool:
        op = op_of(node)
        if isinstance(op, ops.Access):
            return op.memory in self.memories
        if type_of(node).dtype == dtypes.i1:
            return False
        used = self.nodes.intersection(sources[1:2] if isinstance(op, ops.Sort) else sources)
        return any(is_float(node) or isinstance(op, ops.Bitcast) or not is_float(x) for x in used)

    def has_gradient(self, node: Node) -> bool:
        return node in self.nodes and is_float(node)
