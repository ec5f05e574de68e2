"""The grouped matmuls of a mixture of experts."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from wave_lang._export.decompose import primitives
from wave_lang._export.fuse import weights
from wave_lang._export.graph.editing import Editor, are_floats, aten, dtype_of, is_fixed, value
from wave_lang._library.experts import experts_operator


def _reference(x: Tensor, weight: Tensor, ends: Tensor) -> object:
    return primitives.grouped_mm(x, weight.transpose(1, 2), ends)


def rewrite_experts(editor: Editor, node: Node) -> None:
    x, weight, ends = node.all_input_nodes
    if are_floats(x, weight) and is_fixed(*value(weight).shape):
        editor.start(node)
        rows = weights.prepared(editor, editor.permute(weight, [0, 2, 1]))
        ends = editor.call(aten._to_copy.default, ends, dtype=torch.int32)
        operator = experts_operator(dtype_of(x), _reference)
        editor.finish(editor.kernel(operator, [x, rows, ends], value(node).shape, node))
