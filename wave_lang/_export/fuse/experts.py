"""The grouped matmuls of a mixture of experts."""

from __future__ import annotations

import torch
from torch.fx import Node

from wave_lang._export.decompose import primitives
from wave_lang._export.fuse import quantised, weights
from wave_lang._export.graph.editing import Editor, are_floats, aten, dtype_of, is_fixed, value
from wave_lang._library.experts import block_experts_operator, experts_operator


def rewrite_experts(editor: Editor, node: Node) -> None:
    x, weight, ends = node.all_input_nodes
    if not are_floats(x, weight) or not is_fixed(*value(weight).shape):
        return
    editor.start(node)
    rows = editor.permute(weight, [0, 2, 1])
    count, width, depth = shape = tuple(value(rows).shape)
    rounding = editor.rounding if weights.is_constant(editor, rows) else None
    if rounding in quantised.BITS and min(width, depth) >= quantised.FEWEST:
        stored = quantised.rounded_weight(
            editor, editor.reshape(rows, [count * width, depth]), False
        )
        args = [quantised.rounded_input(editor, x, [node], stored.form), *stored.tensors]
        operator = block_experts_operator(stored.form, shape, dtype_of(x), primitives.grouped_mm)
    else:
        rows = weights.in_bf16(editor, rows) if rounding == "bf16" else rows
        args = [x, weights.prepared(editor, rows)]
        operator = experts_operator(dtype_of(x), dtype_of(rows), primitives.grouped_mm)
    ends = editor.call(aten._to_copy.default, ends, dtype=torch.int32)
    editor.finish(editor.kernel(operator, [*args, ends], value(node).shape, node))
