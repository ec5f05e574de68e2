"""Sorts along an axis of static length."""

from __future__ import annotations

import math

import torch
from torch.fx import Node

from wave_lang._export.graph.editing import (
    FLOATS,
    Editor,
    arguments,
    aten,
    dtype_of,
    is_fixed,
    value,
)
from wave_lang._library.sorting import sort_operator

TARGETS = (aten.sort.default, aten.sort.stable, aten.topk.default)
_DTYPES = (*FLOATS, torch.float64, torch.int32, torch.int64)
_FEWEST_ELEMENTS, _LONGEST = 256, 1 << 21


def rewrite_sort(editor: Editor, node: Node) -> None:
    given = arguments(node)
    x, shape = given["self"], list(value(given["self"]).shape)
    if value(x).dtype not in _DTYPES or not shape:
        return
    axis = given["dim"] % len(shape)
    length = shape.pop(axis)
    rows, kept = math.prod(shape), given.get("k", length)
    is_small = isinstance(rows, int) and is_fixed(length) and rows * length < _FEWEST_ELEMENTS
    if not is_fixed(length, kept) or not 1 < length <= _LONGEST or is_small:
        return
    descending = given.get("descending", given.get("largest"))
    count = kept if descending and kept < length else None
    editor.start(node)
    order = [*(i for i in range(len(shape) + 1) if i != axis), axis]
    matrix = editor.reshape(editor.permute(x, order), [rows, length])
    operator = sort_operator(dtype_of(x), length, descending, count)
    empties = [editor.empty([rows, count or length], own) for own in (value(x).dtype, torch.int64)]

    def restored(y: Node) -> Node:
        if kept < (count or length):
            y = editor.call(aten.slice.Tensor, y, 1, 0, kept, shape=[rows, kept])
        return editor.permute(
            editor.reshape(y, [*shape, kept]), list(map(order.index, sorted(order)))
        )

    editor.finish_all(list(map(restored, editor.results(operator, [matrix], empties))))
