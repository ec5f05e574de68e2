"""Attention, as one operator or spelled out, with its heads read and written where they lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.fx import Node

from wave_lang._export.fuse import regions
from wave_lang._export.fuse.walker import Unfit, Walker, has_product
from wave_lang._export.graph.editing import (
    RESHAPES,
    Editor,
    are_floats,
    arguments,
    aten,
    dtype_of,
    is_fixed,
    same_sizes,
    sole_use,
    users,
    value,
)
from wave_lang._export.graph.positions import Position, broadcast, reshaped, shape_of
from wave_lang._ir import ops
from wave_lang._library.attention import Attention, attention_operator
from wave_lang._library.terms import Operand, Term, constant, product, select

PRODUCTS = (aten.matmul.default, aten.bmm.default)
_BATCH_DIMS = {2: "", 3: "B", 4: "BH"}
_DEEPEST = 256
_KEY_TILE = 64


def _walker(node: Node, keys: Any, depth: Any) -> tuple[Walker, str]:
    *batch, queries, width = value(node).shape
    letters = _BATCH_DIMS.get(len(batch) + 2)
    if letters is None or not is_fixed(depth, width) or max(depth, width) > _DEEPEST:
        raise Unfit
    sizes = zip(letters + "QKDV", [*batch, queries, keys, depth, width], strict=True)
    return Walker({dim: [size] for dim, size in sizes}), letters


def rewrite_operator(editor: Editor, node: Node) -> None:
    """`scaled_dot_product_attention`."""
    given = arguments(node)
    query, key, values, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    depth = value(query).shape[-1]
    if not are_floats(query, key, values) or given["dropout_p"] or not is_fixed(depth):
        return
    scale = depth**-0.5 if given["scale"] is None else given["scale"]
    if isinstance(scale, Node):
        return

    def shared(x: Node, at: Position) -> Term:
        if given["enable_gqa"]:
            heads, own = value(node).shape[-3], value(x).shape[-3]
            if not is_fixed(heads, own):
                raise Unfit
            at = (*at[:-3], at[-3] // (heads // own), *at[-2:])
        return walker.operand(x, at)

    for inside in (regions.needed_only_by([], False, [node]), set()):
        with suppress(Unfit):
            walker, batch = _walker(node, value(key).shape[-2], depth)
            walker.restart(inside)
            scores, at = product(), walker.at(batch + "QK")
            if mask is not None and value(mask).dtype == torch.bool:
                is_seen = walker.visit(mask, broadcast(at, shape_of(mask)))
                scores = select(is_seen, scores, -math.inf)
            elif mask is not None:
                scores += walker.operand(mask, at)
            roots = [
                walker.operand(query, walker.at(batch + "QD")) * scale,
                shared(key, walker.at(batch + "KD")),
                shared(values, walker.at(batch + "KV")),
                scores,
            ]
            return _replace(editor, node, walker, batch, roots, True, given["is_causal"])


def rewrite_product(editor: Editor, node: Node) -> None:
    """`softmax(f(query @ key)) @ values`, for any elementwise `f`."""
    weights, values = node.all_input_nodes[0], node.all_input_nodes[-1]
    softmax = weights
    while softmax.target in (*RESHAPES, aten._to_copy.default, aten.expand.default):
        if len(users(softmax)) > 1 or not are_floats(softmax):
            return
        softmax = softmax.all_input_nodes[0]
    if softmax.target != aten._softmax.default or len(users(softmax)) > 1:
        return
    shape, rank = value(softmax).shape, value(softmax).ndim
    if arguments(softmax)["dim"] not in (-1, rank - 1) or not are_floats(node, weights, values):
        return
    wanted = [*value(node).shape[:-1], value(weights).shape[-1]]
    if value(values).ndim < 2 or not same_sizes(
        [math.prod(shape), *shape[-2:]], [math.prod(wanted), *wanted[-2:]]
    ):
        return
    inside = regions.needed_only_by([], False, [softmax])
    for matmul in sorted({x for y in inside for x in y.all_input_nodes if x.target in PRODUCTS}):
        if inside.issuperset(users(matmul)):
            with suppress(Unfit):
                return _spelled_out(editor, node, softmax, matmul, inside)


def _spelled_out(
    editor: Editor, node: Node, softmax: Node, matmul: Node, inside: set[Node]
) -> None:
    query, key = matmul.all_input_nodes[0], matmul.all_input_nodes[-1]
    values, shape = node.all_input_nodes[-1], value(softmax).shape
    if min(value(x).ndim for x in (query, key)) < 2 or not are_floats(query, key):
        raise Unfit
    own = value(matmul).shape
    if not same_sizes([math.prod(own), *own[-2:]], [math.prod(shape), *shape[-2:]]):
        raise Unfit
    walker, batch = _walker(node, shape[-1], value(query).shape[-1])
    whole = (*shape_of(node)[:-1], shape_of(softmax)[-1])

    def within(x: Node) -> Position:
        return reshaped(walker.at(batch + "QK"), whole, shape_of(x), walker.extents)

    walker.restart(regions.needed_only_by([], False, [matmul, node]))
    heads = within(matmul)[:-2]
    factors = [
        walker.operand(query, (*heads, *walker.at("QD"))),
        walker.operand(key, (*heads, *walker.at("DK"))),
        walker.operand(values, walker.at(batch + "KV")),
    ]
    walker.products = {matmul: (within(matmul), product())}
    walker.restart(inside)
    scores = walker.operand(softmax.all_input_nodes[0], within(softmax))
    if not has_product(scores):
        raise Unfit
    _replace(editor, node, walker, batch, [*factors, scores], False, False)


def _replace(
    editor: Editor,
    node: Node,
    walker: Walker,
    batch: str,
    roots: Sequence[Term],
    is_safe: bool,
    is_causal: bool,
) -> None:
    editor.start(node)
    inputs, nodes, (query, key, values, scores) = walker.finish(editor, roots)
    dims = out = batch + "QV"
    if (use := sole_use(node)) and use.target == aten.permute.default:
        out = "".join(dims[axis] for axis in arguments(use)["dims"])
    ends = None
    is_short = (walker.extent("K").value or math.inf) <= _KEY_TILE
    if not (is_causal or is_short) and (mask := _mask_of(scores)) is not None:
        axes = inputs.tensors[mask].axes
        if axes[-1] == "K" and all(isinstance(axis, str) for axis in axes):
            ends = "".join(map(str, axes[:-1]))
            ends = ends if "Q" not in ends[:-1] else None
    if ends is not None:
        assert mask is not None
        nodes.append(_ends(editor, nodes[mask], "Q" in ends))
    form = Attention(
        inputs, query, key, values, scores, out, dtype_of(node), is_safe, is_causal, ends
    )
    shape = [value(node).shape[dims.index(dim)] for dim in out]
    result = editor.kernel(attention_operator(form), nodes, shape, node)
    if out != dims:
        result = editor.call(aten.permute.default, result, [out.index(dim) for dim in dims])
    editor.finish(result)


def _mask_of(scores: Term) -> int | None:
    """The number of the input outside which scores are -inf."""
    if scores.op != ops.Select() or scores.operands[2] is not constant(-math.inf):
        return None
    condition = scores.operands[0].op
    return condition.number if isinstance(condition, Operand) else None


def _ends(editor: Editor, mask: Node, has_queries: bool) -> Node:
    """For each row of the mask, the place after the last key that it shows."""
    count = editor.size(value(mask).shape[-1])
    places = editor.call(
        aten.add.Tensor,
        editor.call(aten.arange.default, count, dtype=torch.int32, device=value(mask).device),
        1,
    )
    shown = editor.call(
        aten.mul.Tensor, editor.call(aten._to_copy.default, mask, dtype=torch.int32), places
    )
    return editor.call(aten.amax.default, shown, [-1], not has_queries)
