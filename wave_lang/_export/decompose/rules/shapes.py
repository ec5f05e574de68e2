"""Operators that make tensors, or move their elements in a fixed way."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.rules.common import (
    aten,
    collapse,
    coordinates,
    iota,
    is_true,
    number,
    pick,
    put_at,
    rule,
    take_along,
)
from wave_lang._export.decompose.sizes import Unsupported
from wave_lang._export.decompose.tracer import Operator, require, untraced


def _filler(func: Operator, value: int | list[int]) -> None:
    """`value` may be the position of an argument, in a list."""

    def fill(*args: float, **kwargs: object) -> Tensor:
        with untraced():
            like = func(*args, **kwargs)
        given = args[value[0]] if isinstance(value, list) else value
        if isinstance(given, Tensor):
            return given.to(like.dtype).expand(like.shape)
        return torch.full(like.shape, given, dtype=like.dtype)

    rule(func)(fill)


_FILLS: dict[str, int | list[int]] = {
    "zeros zeros_like new_zeros zero empty_like new_empty new_empty_strided": 0,
    "empty.memory_format empty_strided empty_permuted": 0,
    "ones ones_like new_ones": 1,
    "scalar_tensor": [0],
    "full_like fill.Scalar fill.Tensor": [1],
    "new_full": [2],
}
for _names, _value in _FILLS.items():
    for _name, _, _overload in (name.partition(".") for name in _names.split()):
        _filler(getattr(getattr(aten, _name), _overload or "default"), _value)


def _arange(func: Operator) -> None:
    def arange(*args: float, **kwargs: object) -> Tensor:
        with untraced():
            like = func(*args, **kwargs)
        start, step = args[0] if len(args) > 1 else 0, args[2] if len(args) > 2 else 1
        found = iota(like.shape[0])
        if any(isinstance(x, float | torch.SymFloat) for x in (start, step)):
            found = found.double()
        found = found if is_true(step == 1) else found * step
        return (found if is_true(start == 0) else found + start).to(like.dtype)

    rule(func)(arange)


for _func in (aten.arange.default, aten.arange.start, aten.arange.start_step):
    _arange(_func)


@rule(aten.view.default, aten._unsafe_view.default, aten._reshape_alias, aten.view_copy.default)
def view(x: Tensor, sizes: Sequence[int], *_: object) -> Tensor:
    return x.reshape(sizes)


@rule(aten.reshape.default)
def reshape(x: Tensor, sizes: Sequence[int]) -> object:
    pairs = zip(sizes, x.shape, strict=False)
    is_same = len(sizes) == x.ndim and all(is_true(a == b) for a, b in pairs)
    return x if is_same else NotImplemented


@rule(aten.expand.default)
def expand(x: Tensor, sizes: Sequence[int], **_: object) -> object:
    return reshape(x, sizes)


@rule(aten.permute.default)
def permute(x: Tensor, dims: Sequence[int]) -> object:
    return x if [d % x.ndim for d in dims] == list(range(x.ndim)) else NotImplemented


@rule(aten.transpose.int)
def transpose(x: Tensor, a: int, b: int) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[a], order[b] = order[b], order[a]
    return x.permute(order)


@rule(aten.squeeze.dim)
def squeeze_one(x: Tensor, dim: int) -> object:
    return NotImplemented if x.ndim and is_true(x.shape[dim] == 1) else x


@rule(aten.squeeze.default, aten.squeeze.dims)
def squeeze(x: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    axes = range(x.ndim) if dims is None or not x.ndim else [dim % x.ndim for dim in dims]
    for axis in sorted(axes, reverse=True):
        x = x.squeeze(axis)
    return x


@rule(aten.slice.Tensor)
def slice_(
    x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> object:
    is_all = is_true(step == 1) and (start is None or is_true(start == 0))
    is_all = is_all and (end is None or is_true(end >= 2**63 - 1))
    return x if is_all else NotImplemented


@rule(aten.select.int)
def select(x: Tensor, dim: int, at: int) -> object:
    at = at + x.shape[dim] if is_true(at < 0) else at
    if not is_true(at >= 0) or not is_true(at < x.shape[dim]):
        return aten.index(x, [None] * (dim % x.ndim) + [number(at, torch.int64)])
    return aten.slice(x, dim, at, at + 1).squeeze(dim)


@rule(aten.slice_scatter.default)
def slice_scatter(
    x: Tensor,
    values: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> object:
    if is_true(values.numel() == 0):
        return x
    if values.dtype != x.dtype:
        return aten.slice_scatter(x, values.to(x.dtype), dim, start, end, step)
    return values if is_true(values.shape[dim] == x.shape[dim]) else NotImplemented


@rule(aten.select_scatter)
def select_scatter(x: Tensor, values: Tensor, dim: int, at: int) -> object:
    at = at + x.shape[dim] if is_true(at < 0) else at
    return aten.slice_scatter(x, values.unsqueeze(dim), dim, at, at + 1)


@rule(aten.split_with_sizes, aten.split_with_sizes_copy, aten.unsafe_split_with_sizes)
def split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return [aten.slice(x, dim, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]


rule(aten.unbind.int)(lambda x, dim=0: [x.select(dim, i) for i in range(x.shape[dim])])


@rule(aten.cat.default)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> object:
    with untraced():
        dtype = aten.cat(tensors, dim).dtype
    full = [x.to(dtype) for x in tensors if not is_true(x.numel() == 0)]
    if len(full) == len(tensors) > 1 and all(x.dtype == dtype for x in tensors):
        return NotImplemented
    return full[0] if len(full) == 1 else torch.cat(full, dim)


@rule(aten.constant_pad_nd)
def pad(x: Tensor, amounts: Sequence[int], value: float = 0) -> object:
    if all(is_true(n == 0) for n in amounts):
        return x
    sizes, is_whole = list(x.shape), not is_true(x.numel() == 0)
    if is_whole and x.is_floating_point() and all(isinstance(n, int) and n >= 0 for n in amounts):
        return NotImplemented
    for i in range(len(amounts) // 2):
        sizes[-1 - i] += amounts[2 * i] + amounts[2 * i + 1]
    if not is_whole or any(is_true(size == 0) for size in sizes):
        return torch.full(sizes, value, dtype=x.dtype)
    indices, inside = coordinates(sizes), number(True, torch.bool)
    for i, before in enumerate(amounts[::2]):
        at = indices[-1 - i] - before
        indices[-1 - i] = at.clamp(0, x.shape[-1 - i] - 1)
        inside = inside & (indices[-1 - i] == at)
    return torch.where(inside, primitives.take(x, indices), number(value, x.dtype))


@rule(aten.flip)
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.ndim else ():
        x = take_along(x, dim, (x.shape[dim] - 1) - iota(x.shape[dim], dim, x.ndim))
    return x


@rule(aten.roll)
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> object:
    """As two slices, which a kernel reads with plain loads."""
    if (
        not dims
        or not x.ndim
        or not all(type(n) is int for n in (*shifts, *(x.shape[i] for i in dims)))
    ):
        return NotImplemented
    for shift, dim in zip(shifts, dims, strict=True):
        if cut := -shift % x.shape[dim]:
            x = torch.cat([aten.slice(x, dim, cut), aten.slice(x, dim, 0, cut)], dim)
    return x


@rule(aten.repeat)
def tile(x: Tensor, counts: Sequence[int]) -> Tensor:
    x = x.reshape([1] * (len(counts) - x.ndim) + list(x.shape))
    for axis, count in enumerate(counts):
        sizes = [*x.shape[:axis], count, *x.shape[axis:]]
        x = collapse(x.unsqueeze(axis).expand(sizes), axis, axis + 2)
    return x


@rule(aten.unfold, aten.unfold_copy)
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    x, has_axis = x.reshape(x.shape or [1]), x.ndim > 0
    count, dim = (x.shape[dim] - size) // step + 1, dim % x.ndim
    found = pick(x, dim, iota(count, 0, 2) * step + iota(size, 1, 2)).movedim(dim + 1, -1)
    return found if has_axis else found[0]


def _diagonal_indices(x: Tensor, offset: int, first: int, second: int) -> list[Tensor]:
    first, second = first % x.ndim, second % x.ndim
    row, column = max(-offset, 0), max(offset, 0)
    length = torch.sym_max(torch.sym_min(x.shape[first] - row, x.shape[second] - column), 0)
    others = [axis for axis in range(x.ndim) if axis not in (first, second)]
    *indices, along = coordinates([*(x.shape[axis] for axis in others), length])
    found = dict(zip(others, indices, strict=True)) | {first: along + row, second: along + column}
    return [found[axis] for axis in range(x.ndim)]


@rule(aten.diagonal.default, aten.diagonal_copy)
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return primitives.take(x, _diagonal_indices(x, offset, dim1, dim2))


@rule(aten.diagonal_scatter)
def diagonal_scatter(x: Tensor, y: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return put_at(x, _diagonal_indices(x, offset, dim1, dim2), y)


def _addresses(
    x: Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int | None
) -> Tensor:
    offset = offset or 0
    last = offset + sum((n - 1) * stride for n, stride in zip(sizes, strides, strict=True))
    if is_true(offset < 0) or is_true(last >= x.numel()):
        raise Unsupported("where it reaches outside the tensor")
    if not is_true(last < x.numel()):
        count, end = (number(n, torch.int64) for n in (math.prod(sizes), last))
        require((end < x.numel()) | (count == 0), "{} reaches outside the tensor")
    terms = (i * stride for i, stride in zip(coordinates(sizes), strides, strict=True))
    return sum(terms, number(offset, torch.int64)).clamp(0, x.numel() - 1)


@rule(primitives.strided)
def strided(x: Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int | None) -> Tensor:
    return primitives.take(collapse(x, 0, x.ndim), [_addresses(x, sizes, strides, offset)])


@rule(primitives.strided_scatter)
def strided_scatter(
    x: Tensor, y: Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int | None
) -> Tensor:
    indices = [_addresses(x, sizes, strides, offset)]
    return put_at(collapse(x, 0, x.ndim), indices, y).reshape(x.shape)


# PyTorch's decompositions use these, on tensors that are all dense here.
rule(aten.as_strided, aten.as_strided_copy)(
    lambda x, sizes, strides, storage_offset=None: strided(x, sizes, strides, storage_offset)
)
rule(aten.as_strided_scatter)(
    lambda x, y, sizes, strides, offset=None: strided_scatter(x, y, sizes, strides, offset)
)


@rule(aten.resize)
def resize(x: Tensor, sizes: Sequence[int], **_: object) -> Tensor:
    flat = collapse(x, 0, x.ndim)
    return torch.constant_pad_nd(flat, [0, math.prod(sizes) - flat.shape[0]]).reshape(sizes)


rule(aten.resize_as)(lambda x, other, **_: resize(x, other.shape))
