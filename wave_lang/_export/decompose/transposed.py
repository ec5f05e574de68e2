"""Transposed convolution as a plain one, with no multiplications by inserted zeros.

Along an axis with a stride, each input pixel gives several *entries* of the result, which become
filters of the plain convolution. If the stride divides the filter, they are its phases. Otherwise
each tap is an entry, and those that overlap are added afterwards.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from wave_lang._export.decompose.rules.common import aten
from wave_lang._export.decompose.rules.pooling import per_axis


@dataclass(frozen=True)
class _Axis:
    size: int
    stride: int
    padding: int
    dilation: int
    output_padding: int

    @property
    def taps(self) -> int:
        """Of the plain convolution."""
        has_phases = self.stride == 1 or (self.dilation == 1 and self.size % self.stride == 0)
        return self.size // self.stride if has_phases else 1

    @property
    def entries(self) -> int:
        return self.size // self.taps

    @property
    def skipped(self) -> int:
        """The pixels at each end that the plain convolution need not compute."""
        return min(self.padding // self.stride, self.dilation * (self.taps - 1))

    def placed(self, y: Tensor, axis: int) -> Tensor:
        """That axis and the next, which has the entries, become the result's."""
        run = self.stride if self.dilation == 1 else 1
        starts = range(0, self.entries, run)
        last = starts[-1] * self.dilation // self.stride

        def piece(start: int) -> Tensor:
            own = aten.slice(y, axis + 1, start, start + run) if len(starts) > 1 else y
            pixel, phase = divmod(start * self.dilation, self.stride)
            own = _padded(own, axis + 1, phase, self.stride - phase - own.shape[axis + 1])
            return _padded(own, axis, pixel, last - pixel)

        total = functools.reduce(torch.add, map(piece, starts)).flatten(axis, axis + 1)
        before = self.padding - self.skipped * self.stride
        reach = (self.entries - 1) * self.dilation + 1
        after = before - self.output_padding + (last + 1) * self.stride - reach
        total = _padded(total, axis, 0, max(-after, 0))
        is_whole = not before and after <= 0
        return total if is_whole else aten.slice(total, axis, before, -after if after > 0 else None)  # type: ignore[no-any-return]


def _padded(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    amounts = [0, 0] * (x.ndim - 1 - axis) + [before, after]
    return aten.constant_pad_nd(x, amounts) if before or after else x  # type: ignore[no-any-return]


def transposed_as_plain(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> object:
    """A decomposition of `aten.convolution`. Narrow floats would be rounded before the overlap."""
    rank = x.ndim - 2
    settings = [per_axis(y or [0], rank) for y in (stride, padding, dilation, output_padding)]
    numbers = [*weight.shape, *itertools.chain(*settings)]
    is_fixed = all(type(n) is int for n in numbers) and 0 not in weight.shape
    if not (transposed and is_fixed and x.is_floating_point()):
        return NotImplemented
    axes = list(map(_Axis, weight.shape[2:], *settings))
    if x.itemsize < 4 and any(own.taps == 1 < own.entries != own.stride for own in axes):
        wide = (y if y is None else y.float() for y in (x, weight, bias))
        return transposed_as_plain(*wide, *settings[:3], True, settings[3], groups).to(x.dtype)  # type: ignore[attr-defined, arg-type, call-arg]
    channels, filters = weight.shape[0] // groups, weight.shape[1]
    taps, entries = ([getattr(own, name) for own in axes] for name in ("taps", "entries"))
    split = weight.reshape(
        groups, channels, filters, *itertools.chain(*zip(taps, entries, strict=True))
    )
    tap_axes = range(3, 3 + 2 * rank, 2)
    split = split.flip(list(tap_axes)).permute(0, *(i + 1 for i in tap_axes), 2, 1, *tap_axes)
    plain = split.reshape(groups * math.prod(entries) * filters, channels, *taps)
    reach = [own.dilation * (own.taps - 1) - own.skipped for own in axes]
    y = aten.convolution(x, plain, None, [1] * rank, reach, settings[2], False, [0] * rank, groups)

    y = y.unflatten(1, (groups, *entries, filters))
    pairs = itertools.chain(*((3 + rank + i, 2 + i) for i in range(rank)))
    y = y.permute(0, 1, 2 + rank, *pairs).flatten(1, 2)
    for axis, own in enumerate(axes, 2):
        y = own.placed(y, axis)
    return y if bias is None else y + bias[(..., *[None] * rank)]
