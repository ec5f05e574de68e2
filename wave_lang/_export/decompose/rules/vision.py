"""torchvision's operators that sample an image between its pixels."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.rules.common import fixed, iota, is_true, number, rule
from wave_lang._export.decompose.rules.indexing import checked
from wave_lang._export.decompose.tracer import while_loop
from wave_lang._export.types import compute_dtype

Tap = tuple[Tensor, Tensor, Tensor]
"""Along one axis: a pixel, its share, and whether it counts."""
_MOST_UNROLLED = 2


def _interpolated(
    x: Tensor, planes: Sequence[Tensor], rows: Sequence[Tap], columns: Sequence[Tap]
) -> Tensor:
    total = number(0, x.dtype)
    for (y, high, has_y), (z, wide, has_z) in itertools.product(rows, columns):
        pixel = primitives.take(x, [*planes, y, z])
        total = total + torch.where(has_y & has_z, pixel * (high * wide), 0)
    return total


def _clamped_taps(at: Tensor, size: int, counts: Tensor) -> list[Tap]:
    """Up to a pixel outside the image, the edge goes on."""
    counts = counts & (at >= -1) & (at <= size)
    at = torch.where(counts, at, 0).clamp(0, size - 1)
    low = at.floor()
    return [
        (low.long(), low + 1 - at, counts),
        ((low.long() + 1).clamp(max=size - 1), at - low, counts),
    ]


@rule("torchvision::roi_align")
def roi_align(
    image: Tensor, boxes: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Tensor:
    x = image.to(compute_dtype(image.dtype))
    if is_true(boxes.shape[0] == 0):
        return x.new_zeros([0, x.shape[1], height, width])
    number_of, *corners = boxes.to(x.dtype)[..., None, None, None].unbind(1)
    left, top, right, bottom = (y * scale - 0.5 * aligned for y in corners)
    spans = [y if aligned else y.clamp(min=1) for y in (bottom - top, right - left)]
    bins = [span / count for span, count in zip(spans, (height, width), strict=True)]
    grids = [torch.full_like(y, ratio) if ratio > 0 else y.ceil() for y in bins]
    planes = [checked(number_of, x.shape[0]), iota(x.shape[1], 1, 4)]

    def sampled(*sample: Tensor | int) -> Tensor:
        taps = []
        for axis, start, size, grid, i in zip(
            (2, 3), (top, left), bins, grids, sample, strict=True
        ):
            at = start + iota((height, width)[axis - 2], axis, 4) * size + (i + 0.5) * size / grid
            taps.append(_clamped_taps(at, x.shape[axis], grid > i))
        return _interpolated(x, planes, *taps)

    if 0 < ratio <= _MOST_UNROLLED:
        total = sum(itertools.starmap(sampled, itertools.product(range(ratio), repeat=2)))
    else:
        # The zero is there for a call with no boxes.
        down, across = (
            torch.cat([y.flatten(), y.new_zeros(1)]).nan_to_num(0, 0).amax().long() for y in grids
        )

        def step(i: Tensor, total: Tensor) -> list[Tensor]:
            row = i // across.clamp(min=1)
            return [i + 1 < down * across, i + 1, total + sampled(row, i - row * across)]

        zeros = x.new_zeros([boxes.shape[0], x.shape[1], height, width])
        _, total = while_loop(step, down * across > 0, number(0, torch.int64), zeros)
    return total / (grids[0] * grids[1]).clamp(min=1)


def _taps_among_zeros(at: Tensor, size: int) -> list[Tap]:
    low = at.floor()
    shares = (low, low + 1 - at), (low + 1, at - low)
    return [
        (i.nan_to_num(0).clamp(0, size - 1).long(), share, (i >= 0) & (i < size))
        for i, share in shares
    ]


@rule("torchvision::deform_conv2d")
def deform_conv2d(
    image: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: int
) -> Tensor:
    """The samples are stored as an im2col matrix."""
    *steps, groups, offset_groups, uses_mask = settings
    x, (batch, _, height, width) = image.to(compute_dtype(image.dtype)), offset.shape
    channels, size = fixed(x.shape[1]), [fixed(n) for n in weight.shape[2:]]
    shape = [batch, offset_groups, 1, *size, height, width]
    offsets = offset.to(x.dtype).reshape([*shape[:5], 2, height, width]).unbind(5)
    taps = []
    for axis, (stride, padding, dilation) in enumerate((steps[0::2], steps[1::2])):
        at = iota(shape[5 + axis], 5 + axis, 7) * stride + iota(size[axis], 3 + axis, 7) * dilation
        taps.append(_taps_among_zeros(at - padding + offsets[axis], x.shape[2 + axis]))
    each = channels // offset_groups
    planes = [iota(batch, 0, 7), iota(offset_groups, 1, 7) * each + iota(each, 2, 7)]
    samples = _interpolated(x, planes, *taps)
    samples = samples * mask.reshape(shape) if uses_mask else samples
    depth = channels // groups * size[0] * size[1]
    filters = weight.to(x.dtype).reshape(groups, weight.shape[0] // groups, depth)
    found = filters @ samples.reshape(batch, groups, depth, height * width)
    return found.reshape(batch, weight.shape[0], height, width) + bias[:, None, None]
