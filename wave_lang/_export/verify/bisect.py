"""Finds the first layer that a compiled model gets wrong, by compiling prefixes of its graph."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from torch.fx import Graph, GraphModule, Node

from wave_lang._export.types import shape_of
from wave_lang._export.verify.check import Disagreement
from wave_lang._export.verify.reference import Captured
from wave_lang._location import layer_of, line_in
from wave_lang.support.logging import aot_logger


def _is_tensor(node: Node) -> bool:
    return node.op == "call_function" and isinstance(node.meta.get("val"), Tensor)


class _Prefix(torch.nn.Module):
    """The graph up to `last`. It returns what the rest would need."""

    def __init__(self, entry: Captured, last: Node, weight: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        graph, copies = Graph(), dict[Node, Node]()
        for node in (x for x in entry.graph.graph.nodes if x <= last):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        live = (x for x in copies if _is_tensor(x) and any(user > last for user in x.users))
        graph.output([copies[x] for x in dict.fromkeys([*live, last])])
        self.body, self.arguments = GraphModule(entry.graph, graph), entry.arguments
        self.count = len(entry.inputs)
        for position, x in enumerate(entry.inputs):
            if position not in entry.arguments:
                self.register_buffer(f"weight{position}", weight(x))

    def forward(self, *args: object) -> object:
        given = dict(zip(self.arguments, args, strict=True))
        positions = range(self.count)
        return self.body(
            *(given[i] if i in given else getattr(self, f"weight{i}") for i in positions)
        )


def first_difference(
    found: Disagreement,
    weight: Callable[[Tensor], Tensor],
    differs: Callable[[torch.nn.Module, tuple[object, ...], object], bool],
) -> str:
    """A line for the error. `differs` exports and checks a module with examples and shapes."""
    entry = found.entry
    nodes = list(filter(_is_tensor, entry.graph.graph.nodes))
    placeholders = entry.graph.graph.find_nodes(op="placeholder")
    shapes = tuple(_dynamic(placeholders[i].meta.get("val")) for i in entry.arguments)

    def is_wrong(last: Node) -> bool:
        try:
            prefix = _Prefix(entry, last, weight)
            return differs(prefix, tuple(entry.examples()), (shapes,) if any(shapes) else None)
        except Exception:
            aot_logger.debug("the model up to %s cannot be checked", last, exc_info=True)
            return False

    position = bisect.bisect_left(nodes, True, key=is_wrong)
    if position < len(nodes):
        return f"The first layer that differs is {_described(nodes[position])}"
    outputs: Any = entry.graph.graph.output_node().args[0]
    results = [x for x, updated in zip(outputs, entry.outputs, strict=True) if updated is None]
    result = dict(enumerate(results)).get(-1 if found.position is None else found.position)
    source = f"; that result comes from {_described(result)}" if isinstance(result, Node) else ""
    return f"No part of the model differs when it is compiled alone{source}"


def _dynamic(value: object) -> object:
    if not isinstance(value, Tensor):
        return Dim.AUTO if isinstance(value, torch.SymInt) else None
    return {axis: Dim.AUTO for axis, size in enumerate(shape_of(value.shape)) if size is None}


def _described(node: Node) -> str:
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    layer, at = layer_of(node.meta), line_in(node.meta.get("stack_trace"))
    name = f"'{layer}' ({source.target})" if layer else str(source.target)
    return f"{name}, at {at}\n    {at.source}" if at else name
