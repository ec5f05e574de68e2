"""Updates of a cache in place, and lookups in a table that is stored packed."""

from __future__ import annotations

from contextlib import suppress

import torch
from torch.fx import Node

from wave_lang._export.decompose.legalise import name_in_messages
from wave_lang._export.fuse import quantised, regions, weights
from wave_lang._export.fuse.layers import layer_of
from wave_lang._export.fuse.walker import Unfit, Walker
from wave_lang._export.graph.editing import (
    Editor,
    are_floats,
    arguments,
    aten,
    dtype_of,
    is_fixed,
    source,
    users,
    value,
)
from wave_lang._export.options import INT8_ROWS, WEIGHT_FORMATS
from wave_lang._library.quantised import block_lookup_operator
from wave_lang._library.rows import lookup_operator, update_operator

_FEWEST_ROWS = 4096  # of a table that is rounded for its own sake. Those of positions have fewer.


def checked(editor: Editor, node: Node, indices: Node, size: int, wraps: bool = False) -> Node:
    """As a vector of i64, with a guard."""
    indices = editor.reshape(source(indices), [value(indices).numel()])
    if value(indices).dtype != torch.int64:
        indices = editor.call(aten._to_copy.default, indices, dtype=torch.int64)
    limit, size = f" for size {size}" if isinstance(size, int) else "", editor.size(size)
    if wraps:
        is_negative = editor.call(aten.lt.Scalar, indices, 0)
        wrapped = editor.call(aten.add.Tensor, indices, size)
        indices = editor.call(aten.where.self, is_negative, wrapped, indices)
    bounds = editor.call(aten.ge.Scalar, indices, 0), editor.call(aten.lt.Scalar, indices, size)
    holds = editor.call(aten.logical_and.default, *bounds)
    if not holds.users:
        message = f"an index of {name_in_messages(node)} is out of range{limit}"
        editor.add(aten._assert_async.msg, (editor.call(aten.all.default, holds), message), None)
    return indices


def rewrite_embedding(editor: Editor, node: Node) -> None:
    """A table that a linear layer shares is then stored once, and a large one is rounded."""
    table, indices = node.all_input_nodes[:2]
    readers = [*users(table), *(x for y in users(table) for x in users(y))]
    is_tied = any(layer.weight is table for layer in filter(None, map(layer_of, readers)))
    is_rounded = editor.rounding in WEIGHT_FORMATS and value(table).shape[0] >= _FEWEST_ROWS
    wide, table = table, weights.as_stored(table)
    if table not in editor.frozen or not are_floats(wide, node) or editor.rounding == INT8_ROWS:
        return
    if not is_tied and not is_rounded and table is wide:
        return
    editor.start(node)
    editor.tables.add(wide)
    count, depth = value(table).shape
    rows, shape = checked(editor, node, indices, count), [value(indices).numel(), depth]
    if editor.rounding in quantised.BITS and min(count, depth) >= quantised.FEWEST:
        stored = quantised.rounded_weight(editor, table, is_sensitive=True)
        operator = block_lookup_operator(stored.form, depth, dtype_of(node))
        new = editor.kernel(operator, [rows, *stored.tensors], shape, node)
    else:
        table = weights.in_bf16(editor, table) if editor.rounding == "bf16" else table
        operator = lookup_operator(dtype_of(table), dtype_of(node))
        new = editor.kernel(operator, [table, rows], shape, node)
    editor.finish(editor.reshape(new, value(node).shape))


def rewrite_update(editor: Editor, node: Node) -> None:
    """Only the new elements of a tensor that the model keeps are written."""
    given = arguments(node)
    if node.target == aten.index_copy.default:
        axis, places, new = given["dim"], given["index"], given["source"]
    else:
        axis, places, new = len(given["indices"]) - 1, given["indices"][-1], given["values"]
        if given["accumulate"] or any(given["indices"][:-1]):
            return
    cache, shape = source(given["self"]), list(value(node).shape)
    is_vector = places and value(places).ndim == 1 and value(places).itemsize >= 4
    if cache not in editor.state or not is_vector or not are_floats(cache, new):
        return
    if not 0 < len(shape) <= 4 or not is_fixed(*shape) or value(new).ndim > len(shape):
        return
    axis %= len(shape)
    dims = "".join("P" if i == axis else "ABCD"[i] for i in range(len(shape)))
    sizes = dict(zip(dims, shape, strict=True)) | {"P": value(places).shape[0]}
    walker = Walker({dim: [size] for dim, size in sizes.items()})
    walker.restart(regions.needed_only_by([], False, [node]))
    editor.start(node)
    with suppress(Unfit):
        inputs, nodes, (values,) = walker.finish(
            editor, [walker.operand(new, walker.at(dims))], dims
        )
        places = checked(editor, node, places, shape[axis], node.target == aten.index_put.default)
        operator = update_operator(inputs, values, dims, dtype_of(node))
        editor.finish(editor.kernel(operator, [*nodes, places, cache], shape, node))
