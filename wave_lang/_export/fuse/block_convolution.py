"""Convolutions whose filters are in blocks: rounded here, or by the model's author."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from torch.fx import Node

from wave_lang._export.fuse import block_linear, layouts, prequantised, quantised, weights
from wave_lang._export.fuse.epilogue import epilogues
from wave_lang._export.fuse.layouts import channels_first, channels_last
from wave_lang._export.fuse.prequantised import Affine, Weight
from wave_lang._export.fuse.walker import Unfit, Walker
from wave_lang._export.graph.editing import Editor, value
from wave_lang._ir.dots import BLOCK
from wave_lang._library.input_rounding import ROUNDED_WORDS
from wave_lang._library.quantised import block_convolution_operator
from wave_lang._library.windows import Window


class Integers(NamedTuple):
    image: Affine
    filters: Weight


def integers_of(editor: Editor, image: Node, weight: Node) -> Integers | None:
    """Of an image with one scale, and signed filters that have one each."""
    shape, own = value(weight).shape, prequantised.affine_of(image)
    if own is None or any(isinstance(x, Node) for x in own[1:]) or shape[1] < BLOCK:
        return None
    found = prequantised.weight_of(editor, editor.reshape(weight, [shape[0], math.prod(shape[1:])]))
    if found is None or found.groups > 1 or found.has_zeros:
        return None
    levels = value(found.own.levels)
    is_plain = levels.dtype.is_signed and levels.shape == shape
    whole = prequantised.integer_input(editor, image) if is_plain else None
    return whole and Integers(whole, found)


def is_to_be_rounded(editor: Editor, weight: Node) -> bool:
    is_large = min(value(weight).shape[:2]) >= quantised.FEWEST
    return editor.rounding in quantised.BITS and is_large and weights.is_constant(editor, weight)


def _by_taps(editor: Editor, filters: Node) -> Node:
    """With channels last, in whole blocks."""
    border = [(0, -value(filters).shape[1] % BLOCK)]
    return layouts.padded(editor, channels_last(editor, filters), border)


def rewrite(
    editor: Editor,
    node: Node,
    window: Window,
    image: Node,
    weight: Node,
    bias: Node | None,
    given: Integers | None,
) -> None:
    (batch, filters, *pixels), channels = value(node).shape, -(-value(weight).shape[1] // BLOCK)
    shape = filters, math.prod(window.size) * channels * BLOCK
    matrix = editor.reshape(_by_taps(editor, weights.as_stored(weight)), list(shape))
    border = [*window.padding, (0, 0)]
    if given:
        own = given.filters.own._replace(levels=_by_taps(editor, given.filters.own.levels))
        stored = prequantised.in_blocks(editor, given.filters._replace(own=own, shape=shape))
        levels, zero = channels_last(editor, given.image.levels), given.image.zero
        assert not isinstance(zero, Node)
        source, border = layouts.padded(editor, levels, border, int(zero)), []
    else:
        stored = quantised.rounded_weight(editor, matrix, quantised.is_last(node))
        source = channels_last(editor, image)
    walker = Walker({"M": [batch, *pixels], "N": [filters]})
    first, *others = walker.at("M")
    result = block_linear.scaled_product(editor, walker, matrix, 0, given and given.image)
    result = result + walker.operand(bias, walker.at("N")) if bias else result
    unpadded = replace(window, padding=((0, 0),) * len(pixels))
    for epilogue in epilogues(walker, (first, *walker.at("N"), *others), {node: result}):
        editor.start(last := epilogue.last, node)
        with suppress(Unfit):
            inputs, nodes, (result,) = walker.finish(editor, [epilogue.result], "MN")
            x = quantised.rounded_input(editor, source, [source, node], stored.form)
            x = editor.reshape(x, [*value(source).shape[:-1], channels * ROUNDED_WORDS])
            x = layouts.padded(editor, x, border) if border else x
            x = editor.reshape(x, [*value(x).shape[:-1], channels, ROUNDED_WORDS])
            operator = block_convolution_operator(
                unpadded, inputs, result, stored.form, filters, channels
            )
            args = [x, *stored.tensors, *nodes]
            new = editor.kernel(operator, args, [batch * math.prod(pixels), filters], last)
            new = editor.reshape(new, [batch, *pixels, filters])
            return epilogue.replace(editor, channels_first(editor, new))
