"""What a schedule may do with the operations in a loop's body."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch.fx import Node

from wave_lang._codegen.gpu.kernel import GpuKernel
from wave_lang._codegen.gpu.ops import OnTile
from wave_lang._codegen.scheduling import Hint
from wave_lang._ir import ops
from wave_lang._ir.graph import body_of, notes_of, op_of, operands_of, walk


@dataclass(frozen=True)
class Plan:
    """One step of the pipelined loop. An operation works `leads[node]` steps ahead."""

    order: Sequence[Node | Hint]
    leads: Mapping[Node, int]


def is_cheap(node: Node) -> bool:
    """Such a value is computed again wherever it is needed."""
    return isinstance(op_of(node), ops.Constant | ops.Argument | ops.Index) and not node.args


class Body:
    def __init__(self, kernel: GpuKernel, loop: Node) -> None:
        self.kernel, self.loop, graph = kernel, loop, body_of(loop)
        self.lets = {
            op.variable: operands_of(n)[0]
            for n in graph.nodes
            if isinstance(op := op_of(n), ops.Let)
        }
        skipped = ops.Carried | ops.Yield | ops.Let
        self.nodes = [
            n for n in graph.nodes if not isinstance(op_of(n), skipped) and not is_cheap(n)
        ]
        self.needs: dict[Node, list[Node]] = {}
        """The operations of the same step that must come before each."""
        self.pinned: set[Node] = set()
        """Those that cannot run ahead: they have effects, or depend on the step before."""
        writers: dict[str, Node] = {}
        last_effect: list[Node] = []
        for node in self.nodes:
            op = op_of(node)
            values = self.values_used(node)
            needs = [x for x in values if x in self.needs]
            tiles = sorted((op.reads | op.writes) & writers.keys())
            needs += (writers[name] for name in tiles)
            if isinstance(op, OnTile) and op.writes:
                writers[op.tile] = node
            has_effect = bool(op.regions) or (
                isinstance(op, ops.Access) and op.memory in kernel.changed
            )
            if has_effect:
                needs, last_effect = needs + last_effect, [node]
            self.needs[node] = needs
            is_carried = any(isinstance(op_of(x), ops.Carried) for x in values)
            is_ring = isinstance(op, OnTile) and op.tile in kernel.rings
            if has_effect or is_carried or is_ring or not self.pinned.isdisjoint(needs):
                self.pinned.add(node)

    def values_used(self, node: Node) -> list[Node]:
        """Those of this body that the operation uses, in its regions and as variables too."""
        found: dict[Node, None] = {}
        pending = [node, *(x for region in op_of(node).regions for x in walk(region))]
        for user in pending:
            variables = sorted(op_of(user).variables & self.lets.keys())
            for value in (*operands_of(user), *(self.lets[name] for name in variables)):
                if value.graph is body_of(self.loop) and value not in found:
                    found[value] = None
                    pending += [value] * is_cheap(value)
        return list(found)

    def ancestors(self, nodes: Iterable[Node]) -> set[Node]:
        """These, and all that they need."""
        found = set(nodes)
        for node in reversed(self.nodes):
            if node in found:
                found.update(self.needs[node])
        return found

    def plan(self, leads: Mapping[Node, int], order: Iterable[Node | Hint]) -> Plan:
        """What is not listed, or is listed too late, runs just before the first that needs it."""
        full = {node: 0 if node in self.pinned else leads.get(node, 0) for node in self.nodes}
        for node in reversed(self.nodes):
            for needed in self.needs[node]:
                full[needed] = max(full[needed], full[node])
        placed: list[Node | Hint] = []
        done: set[Node] = set()
        position = {node: i for i, node in enumerate(self.nodes)}
        for item in (*order, *self.nodes):
            if isinstance(item, Hint):
                placed.append(item)
            elif item not in done:
                group = [item]
                done.add(item)
                for node in group:
                    fresh = {x for x in self.needs[node] if full[x] == full[item]} - done
                    done |= fresh
                    group += fresh
                placed += sorted(group, key=position.__getitem__)
        return Plan(placed, full)

    def label(self, node: Node) -> str:
        """How a schedule file and a report name the operation."""
        op = op_of(node)
        subject = op.tile if isinstance(op, OnTile) else getattr(op, "memory", "")
        tag = notes_of(node).get("tag")
        words = [f"{op.name}.{self.nodes.index(node)}", subject, f"[{tag}]" if tag else ""]
        return " ".join(filter(None, words))
