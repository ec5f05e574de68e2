"""Folds a batch norm into the frozen weights of the convolution before it."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from wave_lang._export.fuse import elementwise, regions, weights
from wave_lang._export.graph.editing import Editor, arguments, aten, sole_use, users, value


def _scale(variance: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    scale = torch.rsqrt(variance + eps)
    return scale if gain is None else scale * gain


def scaled_filters(filters: Tensor, variance: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    return filters * _scale(variance, gain, eps).reshape(-1, *[1] * (filters.ndim - 1))


def shifted_bias(
    bias: Tensor | None,
    mean: Tensor,
    shift: Tensor | None,
    variance: Tensor,
    gain: Tensor | None,
    eps: float,
) -> Tensor:
    found = (-mean if bias is None else bias - mean) * _scale(variance, gain, eps)
    return found if shift is None else found + shift


def fold_batch_norm(editor: Editor, node: Node) -> None:
    norm, given = sole_use(node), arguments(node)
    if norm is None or norm.target != elementwise.BATCH_NORM or given["transposed"]:
        return
    results, own = [x for x in users(norm) if x.users], arguments(norm)
    constants = [given["weight"], given["bias"], *norm.all_input_nodes[1:]]
    if len(results) != 1 or not regions.is_first_result(results[0]):
        return
    if not all(x in editor.frozen and value(x).dtype == torch.float32 for x in constants if x):
        return
    editor.start(results[0], node)
    scale = own["running_var"], own["weight"], own["eps"]
    filters = weights.derived(editor, scaled_filters, given["weight"], *scale)
    shift = given["bias"], own["running_mean"], own["bias"]
    bias = weights.derived(editor, shifted_bias, *shift, *scale)
    args = (given | {"weight": filters, "bias": bias}).values()
    editor.finish(editor.add(aten.convolution.default, list(args), value(node)))
