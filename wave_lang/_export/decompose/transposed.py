"""A transposed convolution whose stride divides its filter, as one plain convolution.

Each phase of the stride then has as many taps, and becomes filters of its own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from torch import Tensor

from wave_lang._export.decompose.rules.common import aten
from wave_lang._export.decompose.rules.pooling import per_axis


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
    """A decomposition of `aten.convolution`."""
    rank, sizes, given = x.ndim - 2, weight.shape[2:], (stride, padding, dilation, output_padding)
    stride, padding, dilation, output_padding = (per_axis(y or [0], rank) for y in given)
    numbers = [*weight.shape, *itertools.chain(*given)]
    is_fixed = all(type(n) is int for n in numbers) and 0 not in weight.shape
    if not (transposed and is_fixed and x.is_floating_point()):
        return NotImplemented
    if any(k % s or s > 1 < d for k, s, d in zip(sizes, stride, dilation, strict=True)):
        return NotImplemented

    channels, filters = weight.shape[0] // groups, weight.shape[1]
    taps, tap_axes = [k // s for k, s in zip(sizes, stride, strict=True)], range(3, 3 + 2 * rank, 2)
    split = weight.reshape(
        groups, channels, filters, *itertools.chain(*zip(taps, stride, strict=True))
    )
    split = split.flip(list(tap_axes)).permute(0, *(i + 1 for i in tap_axes), 2, 1, *tap_axes)
    plain = split.reshape(groups * math.prod(stride) * filters, channels, *taps)
    # Cells that the padding would cut off whole are not computed.
    whole = [d * (n - 1) for d, n in zip(dilation, taps, strict=True)]
    cut = [
        max(p - more, 0) // s for p, more, s in zip(padding, output_padding, stride, strict=True)
    ]
    reach = [max(n - skipped, 0) for n, skipped in zip(whole, cut, strict=True)]
    y = aten.convolution(x, plain, None, [1] * rank, reach, dilation, False, [0] * rank, groups)

    y = y.unflatten(1, (groups, *stride, filters))
    pairs = itertools.chain(*((3 + rank + i, 2 + i) for i in range(rank)))
    y = y.permute(0, 1, 2 + rank, *pairs).flatten(1, 2)
    for i in range(rank):
        before = padding[i] - (whole[i] - reach[i]) * stride[i]
        y = _trimmed(y.flatten(2 + i, 3 + i), 2 + i, before, before - output_padding[i])
    return y if bias is None else y + bias[(..., *[None] * rank)]


def _trimmed(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    """A negative amount at the end adds zeros."""
    if after < 0:
        x = aten.constant_pad_nd(x, [0, 0] * (x.ndim - 1 - axis) + [0, -after])
    if before or after > 0:
        x = aten.slice(x, axis, before, -after if after > 0 else None)
    return x
