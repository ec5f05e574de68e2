"""The steps of a recurrent layer, in one kernel."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from wave_lang._export.decompose import primitives
from wave_lang._export.fuse import weights
from wave_lang._export.graph.editing import (
    Editor,
    are_floats,
    arguments,
    aten,
    dtype_of,
    is_fixed,
    value,
)
from wave_lang._library.recurrent import GATES, recurrence_operator


def _reference(mode: str, gates: Tensor, bias: Tensor, **given: Tensor) -> object:
    weight = torch.stack([given[f"weight{gate}"] for gate in range(GATES[mode])], 1)
    state = [given[name] for name in ("hidden", "memory") if name in given]
    return tuple(primitives.recur(mode, gates, state, weight, bias, given.get("projection")))


def rewrite_recurrence(editor: Editor, node: Node) -> None:
    mode, gates, state, weight, bias, projection = arguments(node).values()
    if not are_floats(*node.all_input_nodes) or not is_fixed(*value(weight).shape):
        return
    editor.start(node)
    each = (editor.call(aten.select.int, weight, 1, gate) for gate in range(GATES[mode]))
    matrices = [weights.prepared(editor, x) for x in (*each, projection) if x]
    size, projects = value(weight).shape[2], projection is not None
    operator = recurrence_operator(mode, size, projects, dtype_of(gates), _reference)
    args = [gates, weights.prepared(editor, bias), *state, *matrices]
    editor.finish_all(editor.results(operator, args, value(node)))
