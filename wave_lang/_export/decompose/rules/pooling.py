"""Pooling, its gradients and antialiased resizing, one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from wave_lang._export.decompose.rules.common import (
    Rule,
    aten,
    collapse,
    fixed,
    iota,
    number,
    pick,
    put_along,
    rule,
)
from wave_lang._export.decompose.rules.indexing import checked
from wave_lang._export.types import limits


@dataclass
class Windows:
    """Along one axis. Both tensors have a row for each window."""

    indices: Tensor
    unclamped: Tensor
    is_inside: Tensor
    divisor: Tensor
    padding: tuple[int, int] | None = None
    """What the windows reach beyond the axis, if that is static. Padding it spares the mask."""

    @staticmethod
    def of(starts: Tensor, ends: Tensor | int, width: int, size: int, spacing: int = 1) -> Windows:
        indices = starts[:, None] + iota(width) * spacing
        is_inside = (indices >= 0) & (indices < number(ends, torch.int64)[..., None])
        return Windows(indices.clamp(0, size - 1), indices, is_inside, is_inside.sum(-1))

    def spread(self, tensor: Tensor, axis: int) -> Tensor:
        """One of the above, to be broadcast. `axis` is negative."""
        return tensor[(..., *[None] * (-1 - axis))]

    def over(self, x: Tensor, axis: int, outside: float) -> Tensor:
        """The axis becomes that of the windows, and that of their elements."""
        if self.padding and x.is_floating_point():
            padded = aten.constant_pad_nd(x, [0, 0] * (-1 - axis) + list(self.padding), outside)
            return pick(padded, axis, self.unclamped + self.padding[0])
        inside = self.spread(self.is_inside, axis)
        return torch.where(inside, pick(x, axis, self.indices), number(outside, x.dtype))


def per_axis(values: Sequence[int] | int, rank: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * rank if len(values) == 1 else values


def _sliding(
    rank: int,
    x: Tensor,
    kernel: Sequence[int] | int,
    stride: Sequence[int] | int = (),
    padding: Sequence[int] | int = 0,
    dilation: Sequence[int] | int = 1,
    ceil_mode: bool = False,
    counts_padding: bool = False,
) -> list[Windows]:
    found = []
    settings = (per_axis(y, rank) for y in (kernel, stride or kernel, padding, dilation))
    for size, width, step, pad, spacing in zip(x.shape[-rank:], *settings, strict=True):
        span = size + 2 * pad - spacing * (width - 1) - 1
        count = span // step + 1
        if ceil_mode:  # but no window starts in the padding
            count = torch.sym_min((span + step - 1) // step + 1, (size + pad - 1) // step + 1)
        starts = iota(count) * step - pad
        found.append(Windows.of(starts, size, width, size, spacing))
        if isinstance(pad, int) and isinstance(step, int):
            found[-1].padding = pad, pad + (step - 1) * ceil_mode
        if counts_padding:
            found[-1].divisor = (size + pad - starts).clamp(max=width)
    return found


def _adaptive(x: Tensor, counts: Sequence[int]) -> list[Windows]:
    found = []
    for size, count in zip(x.shape[-len(counts) :], counts, strict=True):
        is_even = isinstance(size, int) and count and size % count == 0
        width = size if count == 1 else size // count if is_even else size // max(count, 1) + 2
        starts, ends = iota(count) * size // count, ((iota(count) + 1) * size + count - 1) // count
        found.append(Windows.of(starts, ends, width, size))
    return found


def _max_pool(x: Tensor, windows: Sequence[Windows]) -> tuple[Tensor, Tensor]:
    """With the index of the first largest value, or of the last NaN."""
    sizes = x.shape[-len(windows) :]
    indices = iota(math.prod(sizes)).reshape(sizes).expand(x.shape)
    for axis, own in zip(range(-1, -4, -1), reversed(windows), strict=False):
        values, at = own.over(x, axis, limits(x.dtype)[0]), own.over(indices, axis, 2**62)
        x = values.amax(axis)
        first = torch.where(values == x.unsqueeze(axis), at, 2**62).amin(axis)
        indices = torch.where(x != x, torch.where(values != values, at, 0).amax(axis), first)
    return x, indices


def _divisor(windows: Sequence[Windows], override: int | None) -> Tensor | int:
    return override or math.prod(
        own.spread(own.divisor, axis) for axis, own in enumerate(windows, -len(windows))
    )


def _avg_pool(x: Tensor, windows: Sequence[Windows], override: int | None = None) -> Tensor:
    total = x.float() if x.is_floating_point() and x.itemsize < 4 else x
    for axis, own in enumerate(windows, -len(windows)):
        total = own.over(total, axis, 0).sum(axis)
    mode = None if x.is_floating_point() else "trunc"
    return torch.div(total, _divisor(windows, override), rounding_mode=mode).to(x.dtype)


def _avg_pool_backward(
    gradient: Tensor, x: Tensor, windows: Sequence[Windows], override: int | None = None
) -> Tensor:
    found = gradient / _divisor(windows, override)
    for axis, own in enumerate(windows, -len(windows)):
        shares = torch.where(own.spread(own.is_inside, axis), found.unsqueeze(axis), 0)
        sizes = list(found.shape)
        sizes[axis] = x.shape[axis]
        indices = own.spread(collapse(own.indices, 0, 2), axis)
        shares = collapse(shares, found.ndim + axis, found.ndim + axis + 2)
        found = put_along(found.new_zeros(sizes), axis, indices, shares, "add")
    return found


def _avg_pool_arguments(
    rank: int,
    x: Tensor,
    kernel: Sequence[int] | int,
    stride: Sequence[int] | int = (),
    padding: Sequence[int] | int = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    override: int | None = None,
) -> tuple[Tensor, list[Windows], int | None]:
    return x, _sliding(rank, x, kernel, stride, padding, 1, ceil_mode, counts_padding), override


def _unpool(rank: int, combiner: str, y: Tensor, indices: Tensor, sizes: Sequence[int]) -> Tensor:
    """Each value at its index in the last axes."""
    y, indices = (collapse(z, y.ndim - rank, y.ndim) for z in (y, indices))
    zeros = y.new_zeros([*y.shape[:-1], math.prod(sizes)])
    found = put_along(zeros, -1, checked(indices, math.prod(sizes)), y, combiner)
    return found.reshape([*y.shape[:-1], *sizes])


def _register(rank: int) -> None:
    def named(name: str) -> Callable[[Rule], Rule]:
        return rule(getattr(aten, name.format(rank)))

    def max_pool_backward(gradient: Tensor, x: Tensor, *rest: Tensor) -> Tensor:
        return _unpool(rank, "add", gradient, rest[-1], x.shape[-rank:])

    named("max_pool{}d_with_indices")(lambda x, *rest: _max_pool(x, _sliding(rank, x, *rest)))
    named("adaptive_max_pool{}d")(
        lambda x, counts: _max_pool(x, _adaptive(x, per_axis(counts, rank)))
    )
    named("avg_pool{}d")(lambda *args: _avg_pool(*_avg_pool_arguments(rank, *args)))
    named("_adaptive_avg_pool{}d")(
        lambda x, counts: _avg_pool(x, _adaptive(x, per_axis(counts, rank)))
    )
    named("max_unpool{}d")(lambda y, indices, sizes, *_: _unpool(rank, "copy", y, indices, sizes))
    named("max_pool{}d_with_indices_backward")(max_pool_backward)
    named("adaptive_max_pool{}d_backward")(max_pool_backward)
    named("avg_pool{}d_backward")(
        lambda dy, *args: _avg_pool_backward(dy, *_avg_pool_arguments(rank, *args))
    )
    named("_adaptive_avg_pool{}d_backward")(
        lambda dy, x: _avg_pool_backward(dy, x, _adaptive(x, dy.shape[-rank:]))
    )


_register(2)
_register(3)


def _triangle(x: Tensor) -> Tensor:
    return (1 - x).clamp(min=0)


def _cubic(x: Tensor) -> Tensor:
    far = (((x - 5) * x + 8) * x - 4) * -0.5
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, torch.where(x < 2, far, 0))


def _antialiased(
    weight: Callable[[Tensor], Tensor],
    reach: int,
    x: Tensor,
    counts: Sequence[int],
    aligns: bool,
    *scales: float | None,
) -> Tensor:
    """Resizing with a filter that widens as the image shrinks."""
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    for axis, count, given_scale in zip((-2, -1), counts, (*scales, None, None), strict=False):
        size = fixed(x.shape[axis])
        if aligns:
            scale = (size - 1) / max(fixed(count) - 1, 1) * (count > 1)
        else:
            scale = 1 / given_scale if given_scale else size / fixed(count)
        if size == count:
            continue
        support, centres = reach * max(scale, 1), (iota(count) + 0.5).double() * scale
        starts = (centres - support + 0.5).long().clamp(min=0)
        ends = (centres + support + 0.5).long().clamp(max=size)
        own = Windows.of(starts, ends, 2 * math.ceil(support) + 1, size)
        distances = ((own.indices - centres[:, None] + 0.5) / max(scale, 1)).abs()
        weights = weight(distances) * own.is_inside
        total = weights.sum(1, keepdim=True)
        weights = (weights / torch.where(total == 0, 1, total)).to(y.dtype)
        y = (own.over(y, axis, 0) * own.spread(weights, axis)).sum(axis)
    return y.to(x.dtype) if x.is_floating_point() else y.round().clamp(*limits(x.dtype)).to(x.dtype)


rule(aten._upsample_bilinear2d_aa.default)(partial(_antialiased, _triangle, 1))
rule(aten._upsample_bicubic2d_aa.default)(partial(_antialiased, _cubic, 2))
