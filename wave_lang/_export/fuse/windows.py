"""Convolution and pooling, on images whose channels come last from one layer to the next."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch.fx import Node

from wave_lang._export.fuse import regions, weights
from wave_lang._export.fuse.editing import (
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
from wave_lang._export.fuse.epilogue import epilogues
from wave_lang._export.fuse.linear import rewrite_linear
from wave_lang._export.fuse.positions import Position
from wave_lang._export.fuse.walker import Unfit, Walker
from wave_lang._library.formula import PRODUCT, Term
from wave_lang._library.windows import Window, channelwise_operator, convolution_operator

_MOST_TAPS = 49  # of a window that is unrolled


def _window(size: Sequence[Any], given: dict[str, Any]) -> Window | None:
    fields = [size, given["stride"] or size, given["padding"], given["dilation"]]
    fields = [[x] if isinstance(x, int) else x for x in fields]
    if not all(isinstance(x, int) for field in fields for x in field):
        return None
    size, stride, padding, dilation = (tuple(x) * (len(size) // len(x)) for x in fields)
    return Window(size, stride, tuple((n, n) for n in padding), dilation)


def _unpadded(image: Node, window: Window) -> tuple[Node, Window]:
    """The window takes over zeros that were put around the image."""
    if source(image).target != aten.constant_pad_nd.default:
        return image, window
    given, count = arguments(source(image)), 2 * len(window.size)
    sides = [*given["pad"], *[0] * count]
    if (
        given["value"]
        or any(sides[count:])
        or not all(isinstance(n, int) and n >= 0 for n in sides)
    ):
        return image, window
    if not are_floats(given["self"]):
        return image, window
    more = reversed(list(zip(sides[0:count:2], sides[1:count:2], strict=True)))
    padding = tuple((a + c, b + d) for (a, b), (c, d) in zip(window.padding, more, strict=True))
    return given["self"], replace(window, padding=padding)


def _channels_last(editor: Editor, node: Node) -> Node:
    rank = value(node).ndim
    order = [0, *range(2, rank), 1]
    while (node := source(node)).target == aten.permute.default:
        order = [arguments(node)["dims"][axis] % rank for axis in order]
        node = node.all_input_nodes[0]
    return node if order == list(range(rank)) else editor.call(aten.permute.default, node, order)


def _channels_first(editor: Editor, node: Node) -> Node:
    rank = value(node).ndim
    return editor.call(aten.permute.default, node, [0, rank - 1, *range(1, rank - 1)])


def rewrite_convolution(editor: Editor, node: Node) -> None:
    given = arguments(node)
    image, weight, bias, groups = (given[k] for k in ("input", "weight", "bias", "groups"))
    filters, channels, *size = value(weight).shape
    if given["transposed"] or not are_floats(image, weight, bias, node) or len(size) > 2:
        return
    if not is_fixed(*value(weight).shape) or (window := _window(size, given)) is None:
        return
    image, window = _unpadded(image, window)
    batch, _, *pixels = value(node).shape
    editor.start(node)
    if groups == filters and channels == 1 and len(size) == 2 and math.prod(size) <= _MOST_TAPS:
        taps = editor.call(aten.reshape.default, weight, [filters, -1])
        columns = weights.prepared(editor, editor.call(aten.permute.default, taps, [1, 0]))
        return _channelwise(editor, node, window, image, columns, bias)
    rows, image = _channels_last(editor, weight), _channels_last(editor, image)
    if groups == 1 and set(window.size + window.stride) == {1} and not window.is_padded:
        matrix = editor.reshape(rows, [filters, channels])
        product = editor.call(aten.linear.default, image, matrix, bias)
        editor.finish(_channels_first(editor, product))
        return rewrite_linear(editor, product)

    count = filters // groups
    rows = weights.prepared(
        editor, editor.reshape(rows, [groups, count, channels * math.prod(size)])
    )
    walker = Walker({"M": [batch, *pixels], "G": [groups], "N": [count]})
    (first, *others), (group, number) = walker.at("M"), walker.at("GN")
    at = (first, group * count + number, *others)
    for epilogue in epilogues(walker, at, {node: _with_bias(walker, bias, at)}):
        editor.start(last := epilogue.last, node)
        with suppress(Unfit):
            inputs, nodes, (result,) = walker.finish(editor, [epilogue.result], "MGN")
            operator = convolution_operator(
                window, channels, inputs, result, dtype_of(node), dtype_of(last)
            )
            shape = [batch * math.prod(pixels), groups, count]
            new = editor.kernel(operator, [image, rows, *nodes], shape, last)
            new = editor.reshape(new, [batch, *pixels, filters])
            return epilogue.replace(editor, _channels_first(editor, new))


def _with_bias(walker: Walker, bias: Node | None, at: Position) -> Term:
    return PRODUCT + walker.operand(bias, at[1:2]) if bias else PRODUCT


def rewrite_max_pool(editor: Editor, node: Node) -> None:
    given, results = arguments(node), [x for x in users(node) if x.users]
    size = given["kernel_size"]
    window = _window(list(size) * (2 // len(size)), given)
    if len(results) != 1 or not regions.is_first_result(results[0]) or given["ceil_mode"]:
        return
    image = given["self"]
    if (
        window
        and are_floats(image)
        and value(image).ndim == 4
        and math.prod(window.size) <= _MOST_TAPS
    ):
        _channelwise(editor, results[0], window, image, None, None)


def _channelwise(
    editor: Editor, node: Node, window: Window, image: Node, weight: Node | None, bias: Node | None
) -> None:
    batch, channels, rows, columns = value(node).shape
    editor.start(node)
    image = _channels_last(editor, image)
    walker = Walker({"B": [batch], "Y": [rows], "X": [columns], "N": [channels]})
    at = walker.at("BNYX")
    for epilogue in epilogues(walker, at, {node: _with_bias(walker, bias, at)}):
        editor.start(last := epilogue.last, node)
        with suppress(Unfit):
            inputs, nodes, (result,) = walker.finish(editor, [epilogue.result], "BYXN")
            operator = channelwise_operator(
                window, weight is None, inputs, result, dtype_of(node), dtype_of(last)
            )
            args = [*filter(None, (image, weight)), *nodes]
            new = editor.kernel(operator, args, [batch, rows, columns, channels], last)
            return epilogue.replace(editor, _channels_first(editor, new))
