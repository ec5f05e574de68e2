"""Makes `as_strided` independent of layouts, which kernels and IREE choose for themselves.

Needs the nodes' values to have PyTorch's strides. Gives a graph that indexes contiguous tensors,
except where the tensor has gaps.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.node import Argument

from wave_lang import _pytorch
from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.sizes import size_node
from wave_lang._export.decompose.tracer import Kwargs, aten

_READS = (aten.as_strided.default, aten.as_strided_copy.default)
STRIDED = (*_READS, aten.as_strided_scatter.default)


def resolve_strides(graph: Graph, keeps_arguments: bool = False) -> None:
    """With `keeps_arguments`, a use on an argument stays, as its memory may go on beyond it."""
    for node in [x for x in graph.nodes if x.target in STRIDED]:
        names = (x.name for x in _pytorch.schema_of(node.target).arguments)
        given: Kwargs = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        base = _base_of(given["self"]) if node.target in _READS else given["self"]
        stored = _value(base)
        is_kept = keeps_arguments and base.op == "placeholder"
        if is_kept or not _pytorch.is_non_overlapping_and_dense_or_false(stored):
            continue
        with graph.inserting_before(node), stored.fake_mode:
            new = _resolved(node, base, given)
        if new is not None:
            new.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(new)
            graph.erase_node(node)


def _value(x: object) -> Any:
    return x.meta["val"] if isinstance(x, Node) else x


def _base_of(node: Node) -> Node:
    """The tensor whose memory a view has."""
    while getattr(node.target, "is_view", False) or (
        node.target is operator.getitem and getattr(node.all_input_nodes[0].target, "is_view", 0)
    ):
        node = node.all_input_nodes[0]
    return node


def outermost_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -_pytorch.optimization_hint(strides[axis]))


def _resolved(node: Node, base: Node, given: Kwargs) -> Node | None:
    def call(target: Callable[..., object], *args: Argument) -> Node:
        new = node.graph.call_function(target, args)
        new.meta = {**node.meta, "val": target(*map_arg(args, _value))}
        return new

    def from_order(x: Node, order: list[int]) -> Node:
        return call(aten.permute.default, x, [order.index(axis) for axis in range(len(order))])

    sizes, strides, offset = given["size"], given["stride"], given.get("storage_offset")
    start = _value(base).storage_offset()
    if offset is None:
        offset = _value(given["self"]).storage_offset()
        offset = offset if isinstance(offset, int) else size_node(node, offset, call)
    if offset is None or not isinstance(start, int):
        return None
    offset = call(operator.sub, offset, start) if isinstance(offset, Node) and start else offset
    offset = offset - start if isinstance(offset, int) else offset
    order = outermost_first(_value(base).stride())
    memory = call(aten.permute.default, base, order)
    if node.target not in _READS:
        return from_order(
            call(primitives.strided_scatter, memory, given["src"], sizes, strides, offset), order
        )
    result: Tensor = _value(node)
    is_whole = _pytorch.statically_known_true(math.prod(result.shape) == _value(base).numel())
    has_strides = node.target == aten.as_strided.default  # A copy is dense, whatever it has read.
    is_dense = has_strides and _pytorch.is_non_overlapping_and_dense_or_false(result)
    if offset == 0 and is_whole and is_dense:
        order = outermost_first(list(map(_value, strides)))
        return from_order(call(aten.reshape.default, memory, [sizes[i] for i in order]), order)
    return call(primitives.strided, memory, sizes, strides, offset)
