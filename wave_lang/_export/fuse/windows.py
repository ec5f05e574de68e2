"""Convolution and pooling, on images whose channels come last from one layer to the next."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from wave_lang._export.fuse import block_convolution, layouts, regions, weights, winograd
from wave_lang._export.fuse.epilogue import can_be_scattered, epilogues, with_bias
from wave_lang._export.fuse.layouts import channels_first, channels_last
from wave_lang._export.fuse.linear import rewrite_linear
from wave_lang._export.fuse.transposed import rewrite_transposed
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
from wave_lang._library.windows import (
    Window,
    channelwise_axes,
    channelwise_operator,
    convolution_operator,
)
from wave_lang._library.winograd import Patches, pixels_operator

_MOST_TAPS = 49  # of a window that is unrolled
_FEW_CHANNELS, _FEW_TAPS = 8, 27  # for which an image's channels may stay first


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


def rewrite_convolution(editor: Editor, node: Node) -> None:
    given = arguments(node)
    image, weight, bias, groups = (given[k] for k in ("input", "weight", "bias", "groups"))
    filters, channels, *size = value(weight).shape
    if not are_floats(image, weight, bias, node) or not is_fixed(*value(weight).shape):
        return
    if given["transposed"]:
        return rewrite_transposed(editor, node)
    if (window := _window(size, given)) is None:
        return
    image, window = _unpadded(image, window)
    editor.start(node)
    if groups == filters and channels == 1 and math.prod(size) <= _MOST_TAPS:
        taps = editor.call(aten.reshape.default, weight, [filters, -1])
        columns = weights.prepared(editor, editor.call(aten.permute.default, taps, [1, 0]))
        return _channelwise(editor, node, window, image, columns, bias)
    is_pointwise = set(window.size + window.stride) == {1} and not window.is_padded
    integers = block_convolution.integers_of(editor, image, weight) if groups == 1 else None
    rounds = groups == 1 and not is_pointwise and block_convolution.is_to_be_rounded(editor, weight)
    patches = winograd.patches_for(editor, node, weight, window, rounds) if groups == 1 else None
    if integers or (rounds and not patches):
        return block_convolution.rewrite(editor, node, window, image, weight, bias, integers)
    if groups == 1 and is_pointwise:
        matrix = editor.reshape(channels_last(editor, weight), [filters, channels])
        product = editor.call(aten.linear.default, channels_last(editor, image), matrix, bias)
        editor.finish(channels_first(editor, product))
        return rewrite_linear(editor, product)
    if patches:
        return _by_winograd(editor, node, patches, channels_last(editor, image), weight, bias)
    _directly(editor, node, window, image, weight, bias)


def _directly(
    editor: Editor, node: Node, window: Window, image: Node, weight: Node, bias: Node | None
) -> None:
    (batch, filters, *pixels), channels = value(node).shape, value(weight).shape[1]
    groups = arguments(node)["groups"]
    count = filters // groups
    is_direct = value(image).dtype == torch.float32
    is_small = channels * groups <= _FEW_CHANNELS and math.prod(window.size) <= _FEW_TAPS
    is_planar = is_direct and is_small and window.size[-1] > 1 and layouts.is_planar(image)
    if not is_planar:
        image, weight = channels_last(editor, image), channels_last(editor, weight)
    if window.is_padded and is_direct:
        # One copy with a border costs less than masking every tap.
        image = layouts.padded(editor, image, [*window.padding, *[(0, 0)] * (not is_planar)])
        window = replace(window, padding=((0, 0),) * len(pixels))
    shape = [groups, count, channels * math.prod(window.size)]
    rows = weights.prepared(editor, editor.reshape(weight, shape))
    walker = Walker({"M": [batch, *pixels], "G": [groups], "N": [count]})
    (first, *others), (group, number) = walker.at("M"), walker.at("GN")
    at = (first, group * count + number, *others)
    for epilogue in epilogues(walker, at, {node: with_bias(walker, bias, at)}):
        editor.start(last := epilogue.last, node)
        with suppress(Unfit):
            inputs, nodes, (result,) = walker.finish(editor, [epilogue.result], "MGN")
            operator = convolution_operator(
                window, channels, is_planar, inputs, result, dtype_of(node), dtype_of(last)
            )
            shape = [batch * math.prod(pixels), groups, count]
            new = editor.kernel(operator, [image, rows, *nodes], shape, last)
            new = editor.reshape(new, [batch, *pixels, filters])
            return epilogue.replace(editor, channels_first(editor, new))


def _by_winograd(
    editor: Editor, node: Node, patches: Patches, image: Node, weight: Node, bias: Node | None
) -> None:
    (batch, filters, *pixels), channels = value(node).shape, value(weight).shape[1]
    shape = [batch, *pixels, filters]
    operands = winograd.operands(editor, patches, image, weight, shape)
    walker = Walker({letter: [size] for letter, size in zip("BYXN", shape, strict=True)})
    at = walker.at("BNYX")
    for epilogue in epilogues(walker, at, {node: with_bias(walker, bias, at)}):
        editor.start(last := epilogue.last, node)
        if dtype_of(last) != dtype_of(node) or not can_be_scattered(epilogue):
            continue
        with suppress(Unfit):
            inputs, nodes, (result,) = walker.finish(editor, [epilogue.result], "BYXN")
            operator = pixels_operator(patches, channels, filters, inputs, result)
            new = editor.kernel(operator, [*operands, *nodes], shape, last)
            return epilogue.replace(editor, channels_first(editor, new))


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
        and not layouts.is_planar(image)  # where a group does one axis at a time
    ):
        _channelwise(editor, results[0], window, image, None, None)


def _channelwise(
    editor: Editor, node: Node, window: Window, image: Node, weight: Node | None, bias: Node | None
) -> None:
    rank, is_planar = len(window.size), layouts.is_planar(image)
    sizes = dict(zip(channelwise_axes(rank, True), value(node).shape, strict=True))
    letters = channelwise_axes(rank, is_planar)
    editor.start(node)
    image = image if is_planar else channels_last(editor, image)
    walker = Walker({letter: [sizes[letter]] for letter in letters})
    at = walker.at("".join(sizes))
    for epilogue in epilogues(walker, at, {node: with_bias(walker, bias, at)}):
        editor.start(last := epilogue.last, node)
        with suppress(Unfit):
            inputs, nodes, (result,) = walker.finish(editor, [epilogue.result], letters)
            operator = channelwise_operator(
                window, weight is None, is_planar, inputs, result, dtype_of(node), dtype_of(last)
            )
            args = [*filter(None, (image, weight)), *nodes]
            new = editor.kernel(operator, args, [sizes[x] for x in letters], last)
            return epilogue.replace(editor, new if is_planar else channels_first(editor, new))
