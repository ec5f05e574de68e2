"""Every convolution as plain ones of two dimensions, and the gradients."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from wave_lang._export.decompose.rules.common import aten, collapse, fixed, rule
from wave_lang._export.decompose.rules.pooling import per_axis


def _padded(x: Tensor, amounts: Sequence[tuple[int, int]]) -> Tensor:
    return aten.constant_pad_nd(x, [n for pair in reversed(amounts) for n in pair])  # type: ignore[no-any-return]


def _dilated(x: Tensor, strides: Sequence[int]) -> Tensor:
    """With `stride` - 1 zeros after each element."""
    for axis, stride in enumerate(strides, 2):
        if stride > 1:
            amounts = [(0, stride - 1)] + [(0, 0)] * (x.ndim - axis - 1)
            x = collapse(_padded(x.unsqueeze(axis + 1), amounts), axis, axis + 2)
    return x


def _swapped(x: Tensor, groups: int) -> Tensor:
    """The first two axes change places within each group of the first."""
    grouped = x.reshape([groups, x.shape[0] // groups, *x.shape[1:]])
    return collapse(grouped.transpose(1, 2), 0, 2)


@rule(aten.convolution, aten._convolution.default)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *flags: bool,
) -> object:
    rank, given = x.ndim - 2, (stride, padding, dilation, output_padding)
    stride, padding, dilation, output_padding = (per_axis(y or [0], rank) for y in given)

    def plain(x: Tensor, weight: Tensor, *settings: Sequence[int]) -> Tensor:
        return aten.convolution(x, weight, None, *settings, False, [0] * len(settings[0]), groups)  # type: ignore[no-any-return]

    axes = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    spare = ((n + 2 * p - d * (k - 1) - 1, s) for n, k, s, p, d in axes)
    excess = [n if isinstance(n, int) and 0 < n < s else 0 for n, s in spare]
    if transposed:
        reach = [
            d * (k - 1) - p for d, k, p in zip(dilation, weight.shape[2:], padding, strict=True)
        ]
        amounts = [
            (n, n + more - s + 1) for n, more, s in zip(reach, output_padding, stride, strict=True)
        ]
        flipped = _swapped(weight, groups).flip(list(range(2, x.ndim)))
        y = plain(_padded(_dilated(x, stride), amounts), flipped, [1] * rank, [0] * rank, dilation)
    elif rank == 1:
        y = plain(x[:, :, None], weight[:, :, None], [1, *stride], [0, *padding], [1, *dilation])
        y = y.squeeze(2)
    elif rank == 3:
        # im2col along the depth: the filter's layers become channels, and the result's images.
        x = _padded(x, [(padding[0], padding[0]), (0, 0), (0, 0)])
        span = dilation[0] * (fixed(weight.shape[2]) - 1) + 1
        layers = x.unfold(2, span, stride[0])[..., :: dilation[0]].permute(0, 2, 1, 5, 3, 4)
        images = collapse(collapse(layers, 2, 4), 0, 2)
        y = plain(images, collapse(weight, 1, 3), stride[1:], padding[1:], dilation[1:])
        y = y.reshape([*layers.shape[:2], *y.shape[1:]]).transpose(1, 2)
    elif not x.is_floating_point():
        y = plain(x.double(), weight.double(), stride, padding, dilation).to(x.dtype)
    elif x.itemsize < 4:
        y = plain(x.float(), weight.float(), stride, padding, dilation)
    elif any(excess):
        # IREE miscounts the image where a filter fits once, with some to spare.
        trimmed = _padded(x, [(p, p) for p in padding])[(..., *(slice(-n or None) for n in excess))]
        y = plain(trimmed, weight, stride, [0] * rank, dilation)
    elif bias is not None or flags or any(len(y) != rank for y in given):
        y = plain(x, weight, stride, padding, dilation)
    else:
        return NotImplemented
    return (y if bias is None else y + bias[(..., *[None] * rank)]).to(x.dtype)


@rule(aten.convolution_backward)
def convolution_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    rank = x.ndim - 2
    stride, padding, dilation = (per_axis(y, rank) for y in (stride, padding, dilation))
    wide, narrow = (gradient, x) if transposed else (x, gradient)
    settings = zip(
        wide.shape[2:], narrow.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True
    )
    unreached = [n - (m - 1) * s + 2 * p - d * (k - 1) - 1 for n, m, k, s, p, d in settings]
    grad_input = aten.convolution(
        gradient, weight, None, stride, padding, dilation, not transposed, unreached, groups
    )
    # The images are summed over, as channels are, and the narrow side is the filter.
    channels = _swapped(wide.transpose(0, 1), groups).transpose(0, 1)
    found = aten.convolution(
        channels, narrow.transpose(0, 1), None, dilation, padding, stride, False, [0] * rank, groups
    )
    grad_weight = found.transpose(0, 1)[(..., *map(slice, weight.shape[2:]))]
    return grad_input, grad_weight, gradient.sum([0, *range(2, x.ndim)])
