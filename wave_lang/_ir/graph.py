"""Building, walking and rewriting tile graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar, cast

from torch import fx
from torch.fx import Node

from wave_lang._ir import ops
from wave_lang._ir.ops import Op
from wave_lang._ir.types import Dims, TileType
from wave_lang._location import Location

SomeOp = TypeVar("SomeOp", bound=Op)


def op_of(node: Node) -> Op:
    return cast(Op, node.target)


def op_as(kind: type[SomeOp], node: Node) -> SomeOp:
    assert isinstance(node.target, kind)
    return node.target


def operands_of(node: Node) -> tuple[Node, ...]:
    return cast(tuple[Node, ...], node.args)


def type_of(node: Node) -> TileType:
    return cast(TileType, node.meta["type"])


def location_of(node: Node) -> Location | None:
    return cast(Location | None, node.meta["location"])


def notes_of(node: Node) -> dict[str, Any]:
    """Its tag, and what a target has decided. A node that a pass makes of it has the same."""
    return cast(dict[str, Any], node.meta["notes"])


def domain_of(node: Node) -> Dims:
    """The dimensions that an operation ranges over, the reduced ones included."""
    op = op_of(node)
    if isinstance(op, ops.Access):
        return op.dims
    dims = type_of(node).dims if node.meta["type"] else ()
    return (*dims, *(dim for dim in op.reduced_dims if dim not in dims))


def result_dims(node: Node) -> Dims:
    """The dimensions of the loops that compute a node: for most, its whole domain."""
    is_dense = isinstance(op_of(node), ops.Mma | ops.Take)
    return type_of(node).dims if is_dense else domain_of(node)


def infer(op: Op, operands: Sequence[Node]) -> TileType | None:
    return op.result([type_of(node) for node in operands])


def body_of(loop: Node) -> fx.Graph:
    return op_of(loop).regions[0]


def carried_of(loop: Node) -> list[Node]:
    return [node for node in body_of(loop).nodes if isinstance(node.target, ops.Carried)]


def yielded_of(loop: Node) -> tuple[Node, ...]:
    return operands_of(next(iter(reversed(body_of(loop).nodes))))


def walk_nested(
    graph: fx.Graph, loops: tuple[Node, ...] = ()
) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    """Every node in program order, with the loops and conditionals around it, outermost first."""
    for node in graph.nodes:
        yield node, loops
        for region in op_of(node).regions:
            yield from walk_nested(region, (*loops, node))


def walk(graph: fx.Graph) -> Iterator[Node]:
    return (node for node, _ in walk_nested(graph))


def lets_in(graph: fx.Graph) -> dict[str, Node]:
    """The `Let` that defines each variable."""
    return {op.variable: n for n in walk(graph) if isinstance(op := op_of(n), ops.Let)}


def sources_in(graph: fx.Graph) -> dict[Node, tuple[Node, ...]]:
    """For every node, in program order, those that its value comes from."""
    lets = lets_in(graph)
    sources: dict[Node, tuple[Node, ...]] = {}
    for node, loops in walk_nested(graph):
        op = op_of(node)
        if isinstance(op, ops.Carried):
            sources[node] = operands_of(loops[-1])[op.position], yielded_of(loops[-1])[op.position]
        elif isinstance(op, ops.Result):
            sources[node] = (carried_of(operands_of(node)[0])[op.position],)
        else:
            named = (lets[name] for name in sorted(op.variables & lets.keys()))
            sources[node] = (*operands_of(node), *named)
    return sources


def axes_of(loops: Sequence[Node]) -> Dims:
    return tuple(op.axis for op in map(op_of, loops) if isinstance(op, ops.Iterate))


def combiner_of(
    arguments: Sequence[Node], results: Sequence[Node]
) -> tuple[ops.Combiner, list[Node]]:
    """The elementwise work between nodes of one region, and the other values that it captures."""
    varying, needed = dict.fromkeys(arguments), dict.fromkeys(results)
    for node in arguments[0].graph.nodes:
        if any(x in varying for x in operands_of(node)):
            varying[node] = None
    inner = list(varying)[len(arguments) :]
    for node in reversed(inner):
        needed |= dict.fromkeys(operands_of(node)) if node in needed else {}
    constants = [x for x in needed if x not in varying and isinstance(op_of(x), ops.Constant)]
    captured = [x for x in needed if x not in varying and x not in constants]
    numbers = {node: number for number, node in enumerate([*arguments, *captured])}
    steps: list[tuple[Op, tuple[int, ...]]] = []
    for node in (*constants, *filter(needed.__contains__, inner)):
        op, used = op_of(node), tuple(numbers[x] for x in operands_of(node))
        if isinstance(op, ops.Broadcast):
            numbers[node] = used[0]
        else:
            numbers[node] = len(arguments) + len(captured) + len(steps)
            steps.append((op, used))
    return ops.Combiner(tuple(steps), tuple(numbers[x] for x in results)), captured


class Builder:
    """Appends nodes to the innermost of a stack of regions."""

    def __init__(self) -> None:
        self.regions = [fx.Graph()]
        self.location: Location | None = None
        self.notes: dict[str, Any] = {}

    def add(self, op: Op, *operands: Node, depth: int = -1) -> Node:
        """Append to the region at `depth`. A loop is added after its body is built."""
        result = infer(op, operands)
        node = self.regions[depth].create_node("call_function", op, operands, name=op.name + "_")
        node.meta.update(type=result, location=self.location, notes=self.notes)
        return node

    def follow(self, node: Node) -> None:
        """What is added next has this node's location and notes."""
        self.location, self.notes = location_of(node), notes_of(node)

    @contextmanager
    def region(self) -> Iterator[fx.Graph]:
        self.regions.append(fx.Graph())
        try:
            yield self.regions[-1]
        finally:
            self.regions.pop()


class Rewriter(Builder):
    """Copies a graph, node by node. A pass overrides `visit` to do something else instead."""

    def __init__(self) -> None:
        super().__init__()
        self.new: dict[Node, Node] = {}

    def run(self, graph: fx.Graph) -> fx.Graph:
        self.visit_all(graph.nodes)
        return self.regions[0]

    def visit_all(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.follow(node)
            replacement = self.visit(node, [self.new[old] for old in operands_of(node)])
            if replacement is not None:
                self.new[node] = replacement

    def visit(self, node: Node, operands: list[Node]) -> Node | None:
        """The node that stands for `node` in the new graph. `operands` are already new."""
        return self.copy(node, op_of(node), operands)

    def copy(self, node: Node, op: Op, operands: Sequence[Node]) -> Node:
        if isinstance(op, ops.Nested):
            with self.region() as body:
                self.visit_all(op.body.nodes)
            op = replace(op, body=body)
            self.follow(node)
        return self.add(op, *operands)


def without_dead_code(graph: fx.Graph) -> fx.Graph:
    live: set[Node] = set()
    lets = lets_in(graph)
    pending = [node for node in walk(graph) if op_of(node).writes or op_of(node).is_volatile]
    while pending:
        node = pending.pop()
        if node not in live:
            live.add(node)
            pending += operands_of(node)
            pending += (lets[name] for name in op_of(node).variables & lets.keys())
            for region in op_of(node).regions:
                pending += (
                    n for n in region.nodes if isinstance(n.target, ops.Carried | ops.Yield)
                )

    class Remover(Rewriter):
        def visit_all(self, nodes: Iterable[Node]) -> None:
            super().visit_all(node for node in nodes if node in live)

    return Remover().run(graph)


def map_ops(graph: fx.Graph, change: Callable[[Op], Op]) -> fx.Graph:
    """A copy in which each operation's attributes have passed through `change`."""

    class Changer(Rewriter):
        def visit(self, node: Node, operands: list[Node]) -> Node:
            return self.copy(node, change(op_of(node)), operands)

    return Changer().run(graph)
