"""Linear layers: merged where they share an input, with the work before and after them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch
from torch.fx import Node

from wave_lang._export.fuse import block_linear, prequantised, regions, weights
from wave_lang._export.fuse.epilogue import epilogues
from wave_lang._export.fuse.layers import Layer, layer_of
from wave_lang._export.fuse.walker import Unfit, Walker
from wave_lang._export.graph.editing import (
    RESHAPES,
    Editor,
    are_floats,
    aten,
    dtype_of,
    is_fixed,
    same_sizes,
    unshaped,
    users,
    value,
)
from wave_lang._export.options import INT8_ROWS
from wave_lang._ir.dtypes import f32
from wave_lang._library.linear import Linear, linear_operator
from wave_lang._library.terms import Term, product

# Each workgroup repeats the work on its input, so a norm is fused only for so many rows.
_FEW_ROWS = 4


def _siblings(layer: Layer) -> Iterator[Layer]:
    """The layers with the same input, this one included."""
    pending = [unshaped(layer.x)]
    while pending:
        for user in users(node := pending.pop()):
            pending += [user] if user.target in RESHAPES else []
            other = layer_of(user)
            if other and other.x is node and same_sizes(value(node).shape, value(layer.x).shape):
                yield other


def _makes_heads(layer: Layer) -> bool:
    """Whether its result is only cut into heads, perhaps after it is scaled."""
    node = layer.node
    while len(users(node)) == 1:
        (node,) = users(node)
        if node.target in RESHAPES:
            if not same_sizes(value(node).shape[-1:], [layer.width]):
                return True
        elif node.target != aten.mul.Tensor or len(node.all_input_nodes) > 1:
            break
    return False


def merge_projections(editor: Editor, node: Node) -> None:
    """Queries, keys and values come from one product, of which they are slices."""

    def can_merge(x: Layer) -> bool:
        has_row = x.bias is None or same_sizes(value(x.bias).shape, [x.width])
        constants = filter(None, (x.weight, x.bias))
        if prequantised.affine_of(x.weight):
            return False  # its integers would be lost from sight
        return (
            has_row and _makes_heads(x) and all(weights.is_constant(editor, y) for y in constants)
        )

    if (first := layer_of(node)) is None or not can_merge(first):
        return
    layers = sorted(filter(can_merge, _siblings(first)), key=lambda x: x.node)
    if len(layers) < 2:
        return
    editor.start(layers[0].node)
    rows, biases = [], []
    for layer in layers:
        _moved(editor, layer.weight)
        rows.append(layer.rows_of_weight(editor))
        biases.append(
            _moved(editor, layer.bias)
            if layer.bias
            else editor.call(aten.new_zeros.default, layer.weight, [layer.width])
        )
    has_bias = any(layer.bias for layer in layers)
    bias = editor.call(aten.cat.default, biases) if has_bias else None
    stored = list(map(weights.as_stored, rows))
    joined = editor.call(aten.cat.default, stored if are_floats(*stored) else rows)
    if not are_floats(joined, layers[0].x):
        joined = editor.call(aten._to_copy.default, joined, dtype=torch.float32)
    whole = editor.call(aten.linear.default, layers[0].x, joined, bias)
    # It is named after the module that holds them all.
    stacks = [layer.node.meta.get("nn_module_stack", {}) for layer in layers]
    whole.meta["nn_module_stack"] = {
        key: x for key, x in stacks[0].items() if all(key in stack for stack in stacks)
    }
    ends = itertools.accumulate(layer.width for layer in layers)
    for layer, end in zip(layers, ends, strict=True):
        editor.start(layer.node)
        editor.finish(editor.call(aten.slice.Tensor, whole, -1, end - layer.width, end))


def _moved(editor: Editor, constant: Node) -> Node:
    """The work on weights is brought forward, to where the new nodes go."""
    if constant > editor.old:
        for x in constant.all_input_nodes:
            _moved(editor, x)
        editor.old.prepend(constant)
    return constant


def rewrite_linear(editor: Editor, node: Node) -> None:
    """With a sibling of the same width, if the two are only used together, as in a gated MLP."""
    if (layer := layer_of(node)) is None:
        return
    depth, width = value(layer.x).shape[-1], layer.width
    if not is_fixed(depth, width):
        return
    pairs = (
        [layer, other]
        for other in _siblings(layer)
        if other.node is not node and same_sizes([other.width], [width])
    )
    for layers in [*pairs, [layer]]:
        with suppress(Unfit):
            return _rewrite(editor, layers)


def _input(walker: Walker, layers: Sequence[Layer]) -> Term:
    x, at = layers[0].x, walker.at("MK")
    rows = walker.extent("M").value
    if rows is not None and rows <= _FEW_ROWS:
        walker.restart(regions.needed_only_by([], True, [layer.node for layer in layers]))
        if any(map(regions.folded_axes, walker.inside)):
            return walker.operand(x, at)
    walker.restart((), is_dense=True)
    with suppress(Unfit):
        return walker.matrix(walker.visit(x, at), "MK")
    return walker.input(x, ("M", "K"))


def _product(editor: Editor, walker: Walker, layer: Layer, number: int) -> tuple[Term, Term]:
    """The weight, and the layer's result."""
    result, weight, axes = product(number), layer.weight, layer.axes
    editor.start(layer.node)
    scales, given = None, block_linear.integers_of(editor, layer)
    if given and given.is_by_rows:
        weight, scales = prequantised.by_rows(editor, given)
    elif editor.rounding == "bf16" and weights.is_constant(editor, weight):
        weight = weights.in_bf16(editor, weight)
    elif editor.rounding == INT8_ROWS and weights.is_constant(editor, weight):
        weight, scales = weights.quantised(editor, layer.rows_of_weight(editor))
    else:
        weight = weights.as_stored(weight)
    if scales:
        result, axes = result * walker.input(scales, ("N",)).to(f32), "NK"
    if layer.bias is not None:
        result += walker.operand(layer.bias, walker.at("MN"))
    return walker.input(weight, tuple(axes)), result


def _rewrite(editor: Editor, layers: Sequence[Layer]) -> None:
    first = layers[0]
    if len(layers) > 1 and not regions.endings([layer.node for layer in layers], folds=False):
        raise Unfit
    *rows, depth = value(first.x).shape
    walker = Walker({"M": rows, "N": [first.width], "K": [depth], "R": [depth]}, fold="R")
    editor.start(first.node)
    if block_linear.suits(editor, layers):
        return block_linear.rewrite(editor, layers)
    x = _input(walker, layers)
    walker.restart(())
    found = [_product(editor, walker, layer, number) for number, layer in enumerate(layers)]
    products = {layer.node: result for layer, (_, result) in zip(layers, found, strict=True)}
    for epilogue in epilogues(walker, walker.at("MN"), products):
        editor.start(epilogue.last, first.node)
        with suppress(Unfit):
            roots = [x, *(weight for weight, _ in found), epilogue.result]
            inputs, nodes, (own, *factors, result) = walker.finish(editor, roots)
            operator = linear_operator(
                Linear(
                    inputs,
                    own,
                    tuple(factors),
                    result,
                    dtype_of(epilogue.last),
                    dtype_of(first.node),
                )
            )
            new = editor.kernel(operator, nodes, [math.prod(rows), first.width], epilogue.last)
            return epilogue.replace(editor, editor.reshape(new, value(first.node).shape))
    raise Unfit
