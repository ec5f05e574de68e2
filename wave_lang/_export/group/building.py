"""Adds primitives to a graph, with their fake values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from wave_lang import _pytorch
from wave_lang._export.graph.editing import aten, value
from wave_lang._export.types import shape_of as static_shape

Order = tuple[int, ...]


class Builder:
    def __init__(self, graph: Graph, mode: _pytorch.FakeTensorMode) -> None:
        self.graph, self.mode, self.meta = graph, mode, dict[str, object]()

    def add(
        self, target: Any, args: Sequence[Any], shape: Sequence[Any], dtype: torch.dtype
    ) -> Node:
        node = self.graph.call_function(target, tuple(args))
        with self.mode:
            node.meta = {**self.meta, "val": torch.empty(list(shape), dtype=dtype)}
        return node

    def permuted(self, x: Node, order: Order) -> Node:
        if order == tuple(range(len(order))):
            return x
        shape = [value(x).shape[axis] for axis in order]
        return self.add(aten.permute.default, (x, list(order)), shape, value(x).dtype)

    def reshaped(self, x: Node, sizes: Sequence[Any], shape: Sequence[Any]) -> Node:
        """`sizes` are numbers and nodes, and `shape` has their values."""
        if None not in (want := static_shape(shape)) and want == static_shape(value(x).shape):
            return x
        return self.add(aten.reshape.default, (x, list(sizes)), shape, value(x).dtype)
