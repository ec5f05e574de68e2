"""Linear layers whose weights are in blocks: rounded here, or by the model's author."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch.fx import Node

from wave_lang._export.fuse import prequantised, quantised, weights
from wave_lang._export.fuse.epilogue import epilogues
from wave_lang._export.fuse.layers import Layer
from wave_lang._export.fuse.prequantised import Affine, Weight
from wave_lang._export.fuse.walker import Unfit, Walker
from wave_lang._export.graph.editing import Editor, aten, dtype_of, value
from wave_lang._library.quantised import QuantisedLinear, quantised_operator
from wave_lang._library.terms import Term, constant, product


def integers_of(editor: Editor, layer: Layer) -> Weight | None:
    if layer.axes == "NK":
        return prequantised.weight_of(editor, layer.weight)
    if layer.weight.target != aten._to_copy.default or not prequantised.affine_of(layer.weight):
        return None
    rows = editor.permute(layer.weight.all_input_nodes[0], [1, 0])
    return prequantised.weight_of(
        editor, editor.call(layer.weight.target, rows, dtype=torch.float32)
    )


def suits(editor: Editor, layers: Sequence[Layer]) -> bool:
    """Raises `Unfit` for layers that would take unlike kernels."""

    def kind(layer: Layer) -> object:
        if given := integers_of(editor, layer):
            is_plain = given.is_by_rows and not prequantised.affine_of(layer.x)
            return not is_plain and (given.bits, given.has_zeros)
        is_large = min(value(layer.weight).shape) >= quantised.FEWEST
        is_asked = editor.rounding in quantised.BITS
        return is_asked and is_large and weights.is_constant(editor, layer.weight)

    first, *others = set(map(kind, layers))
    if others:
        raise Unfit
    return bool(first)


def scaled_product(
    editor: Editor, walker: Walker, matrix: Node, number: int, x: Affine | None
) -> Term:
    """An input's own zero and scale are applied to the product of its integers."""

    def term(own: Node | float) -> Term:
        return walker.operand(own, walker.at("MN")) if isinstance(own, Node) else constant(own)

    result = product(number)
    if x and x.zero:
        result -= term(x.zero) * term(weights.derived(editor, prequantised.row_sums, matrix))
    return result * term(x.scale) if x else result


def rewrite(editor: Editor, layers: Sequence[Layer]) -> None:
    """An input is rounded only with its weights. One that the model leaves in floats stays so."""
    first, given = layers[0], [own for x in layers if (own := integers_of(editor, x))]
    *rows, depth = value(first.x).shape
    whole = (
        prequantised.integer_input(editor, first.x) if given and not given[0].has_zeros else None
    )
    walker, products, stored = Walker({"M": rows, "N": [first.width]}), {}, []
    is_sensitive = first.weight in editor.tables or quantised.is_last(first.node)
    for number, layer in enumerate(layers):
        editor.start(layer.node)
        matrix = layer.rows_of_weight(editor)
        found = scaled_product(editor, walker, matrix, number, whole)
        bias = layer.bias and walker.operand(layer.bias, walker.at("MN"))
        products[layer.node] = found + bias if bias else found
        stored.append(
            prequantised.in_blocks(editor, given[number])
            if given
            else quantised.rounded_weight(editor, matrix, is_sensitive)
        )
    kind, count = stored[0].form, math.prod(rows)
    for epilogue in epilogues(walker, walker.at("MN"), products):
        editor.start(epilogue.last, first.node)
        with suppress(Unfit):
            inputs, nodes, (result,) = walker.finish(editor, [epilogue.result], "MN")
            if whole:
                x = quantised.rounded_input(editor, whole.levels, [whole.levels], kind)
            elif given:
                x = editor.reshape(first.x, [count, depth])
            else:
                x = quantised.rounded_input(editor, first.x, list(products), kind)
            form = QuantisedLinear(
                inputs, result, kind, len(layers), (first.width, depth), dtype_of(x)
            )
            args = [x, *(tensor for own in stored for tensor in own.tensors), *nodes]
            new = editor.kernel(quantised_operator(form), args, [count, first.width], epilogue.last)
            return epilogue.replace(editor, editor.reshape(new, value(first.node).shape))
    raise Unfit
