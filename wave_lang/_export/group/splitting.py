"""Splits a reduction in two, where the first part then fills vectors or gives every thread work.

Needs a graph of primitives, and gives one.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from torch.fx import Node

from wave_lang._export.decompose import legalise, primitives
from wave_lang._export.graph.editing import arguments, value
from wave_lang._export.graph.positions import address, shape_of
from wave_lang._export.group import fusible
from wave_lang._export.group.building import Builder
from wave_lang._export.group.lifting import Lifter
from wave_lang._ir import ops
from wave_lang._library.terms import Load, parts_of

_LARGE = 1 << 15  # elements, which are worth a second launch
_SHORT_RUN, _VECTOR_BLOCK, _ENOUGH_TASKS = 32, 128, 8
_PARTS = (16, 12, 14, 18, 20, 8, 10, 9, 15, 11, 13, 7, 6, 5, 4, 3, 2)


def split_reductions(builder: Builder, kept: Collection[object]) -> None:
    def is_plain(node: Node) -> bool:
        loops = (*fusible.FOLDS, *fusible.MATMULS, primitives.scan)
        return node.target not in (*kept, *loops) and not fusible.refusal(node)

    for node in [x for x in builder.graph.nodes if x.target in fusible.FOLDS]:
        x = node.all_input_nodes[0]
        sizes = [size.value for size in shape_of(x)]
        static = [size or 1 for size in sizes]
        reduced = arguments(node)["dims"]
        if (
            fusible.refusal(node)
            or math.prod(static) < _LARGE
            or not all(sizes[i] for i in reduced)
        ):
            continue
        order = _order_in_memory(Lifter(x, is_plain)) if is_plain(x) else range(len(sizes))
        builder.meta = {key: node.meta[key] for key in legalise.KEPT_META if key in node.meta}
        with builder.graph.inserting_before(node):
            _split(builder, node, [axis for axis in order if sizes[axis] != 1], sizes)


def _order_in_memory(group: Lifter) -> Sequence[int]:
    """Of the root's axes in its largest input, the innermost last."""
    axes, nodes = range(len(group.at)), list(group.inputs)
    loads = [x for x in parts_of(group.result) if isinstance(x.op, Load) and not x.operands]
    load = max(loads, key=lambda x: len(x.free), default=None)
    if load is None or not isinstance(load.op, Load):
        return axes
    flat = address(load.op.at, shape_of(nodes[load.op.input]))

    def stride(axis: int) -> float:
        own = ops.coordinates_in(group.at[axis]) and flat.slope(str(group.at[axis]))
        return abs(own.value) if own and own.value else math.inf

    return sorted(axes, key=stride, reverse=True)


def _split(builder: Builder, node: Node, order: Sequence[int], sizes: Sequence[int | None]) -> None:
    x, reduced = node.all_input_nodes[0], arguments(node)["dims"]
    first, inner = [axis for axis in order if axis in reduced], order[-1]
    is_interleaved = inner in reduced and len(first) > 1 and order[-2] not in reduced
    if is_interleaved and (sizes[inner] or 0) < _SHORT_RUN:
        first.remove(inner)
    tasks = math.prod(sizes[axis] or _ENOUGH_TASKS for axis in order if axis not in first)
    tasks //= 1 if inner in first else _VECTOR_BLOCK
    shape, second = list(value(x).shape), [axis for axis in reduced if axis not in first]
    if first and tasks < _ENOUGH_TASKS and None not in sizes:
        axis = first[0]
        if parts := next((n for n in _PARTS if shape[axis] % n == 0), 0):
            shape[axis : axis + 1] = parts, shape[axis] // parts
            x = builder.reshaped(x, shape, shape)
            first = [i + (i >= axis) for i in first]
            second = [axis, *(i + (i > axis) for i in second)]
    if not first or all(shape[axis] == 1 for axis in second):
        return
    left = [axis for axis in range(len(shape)) if axis not in first]
    args = x, sorted(first), *node.args[2:]
    partial = builder.add(node.target, args, [shape[i] for i in left], value(node).dtype)
    node.args = partial, sorted(map(left.index, second)), *node.args[2:]
