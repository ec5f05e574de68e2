"""Gives a 3x3 convolution to Winograd's kernels, where that saves time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch.fx import Node

from wave_lang._export.fuse import weights
from wave_lang._export.graph.editing import Editor, aten, value
from wave_lang._library import winograd
from wave_lang._library.windows import Window
from wave_lang._library.winograd import Patches

_TRANSFORM = 24  # multiply-adds that take as long as transforming an element, with its traffic
_FEWEST_PATCHES = 16  # fewer wait for the filters to come from memory
_MANY_PATCHES = 32
_CACHED_ELEMENTS = 4 << 20
_LEAST_GAIN = 1.25
_GAIN_OVER_INTEGERS = 2.6  # which are twice as fast as f32, and far smaller than these filters
_DYNAMIC_SIDE = 64


def patches_for(
    editor: Editor, node: Node, weight: Node, window: Window, rounds: bool
) -> Patches | None:
    """None if the direct convolution is better: in f32 or, if it `rounds`, in integers."""
    batch, _, *sides = value(node).shape
    filters, channels, *_ = value(weight).shape
    is_plain = window.size == (3, 3) and set(window.stride + window.dilation) == {1}
    if not is_plain or value(node).dtype != torch.float32:
        return None
    batch = batch if isinstance(batch, int) else 1
    sides = [n if isinstance(n, int) else _DYNAMIC_SIDE for n in sides]

    def count(pixels: int) -> int:
        return batch * math.prod(-(-n // pixels) for n in sides)

    def cost(pixels: int) -> int:
        points = (pixels + 2) ** 2
        elements = points * count(pixels) * (channels + filters)
        transforms = elements * _TRANSFORM * (1 + (elements > _CACHED_ELEMENTS))
        return points * max(count(pixels), _FEWEST_PATCHES) * channels * filters + transforms  # type: ignore[no-any-return]

    pixels = min(winograd.PIXELS, key=cost)
    gain = _GAIN_OVER_INTEGERS if rounds else _LEAST_GAIN
    direct = batch * math.prod(sides) * 9 * channels * filters
    if cost(pixels) * gain > direct or not weights.is_constant(editor, weight):
        return None
    return Patches(window, pixels, int(count(pixels) % _MANY_PATCHES == 0))


def operands(
    editor: Editor, patches: Patches, image: Node, weight: Node, shape: Sequence[int]
) -> list[Node]:
    """The first three of `pixels_operator`, for a result whose `shape` has its channels last."""
    (batch, *sides, filters), channels = shape, value(weight).shape[1]
    count = batch * math.prod((n + patches.pixels - 1) // patches.pixels for n in sides)
    count += patches.spare
    points = patches.side**2
    first = editor.kernel(
        winograd.patches_operator(patches), [image], [points, count, channels], image
    )
    second = weights.derived(editor, winograd.transformed_filters, weight, patches.pixels)
    products = editor.kernel(
        winograd.products_operator(), [first, second], [points, count, filters], image
    )
    taps = editor.call(aten.permute.default, weight, [2, 3, 1, 0])
    return [
        products,
        image,
        weights.prepared(editor, editor.reshape(taps, [9 * channels, filters])),
    ]
