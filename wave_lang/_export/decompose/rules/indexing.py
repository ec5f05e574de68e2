"""Operators whose addresses come from data. An index out of range is an error."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from wave_lang import _pytorch
from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.rules.common import (
    aten,
    collapse,
    coordinates,
    iota,
    is_true,
    number,
    pick,
    put_along,
    put_at,
    rule,
)
from wave_lang._export.decompose.tracer import require
from wave_lang._export.types import compute_dtype, identity_element

Indices = Sequence[Tensor | None]
_COMBINATIONS = {
    "sum": "add",
    "mean": "add",
    "prod": "mul",
    "multiply": "mul",
    "amax": "maximum",
    "amin": "minimum",
}


def checked(indices: Tensor, size: int, wraps: bool = False) -> Tensor:
    """A bad index becomes 0, and fails the call. If it `wraps`, a negative one counts back."""
    indices = indices.long()
    indices = torch.where(indices < 0, indices + size, indices) if wraps else indices
    is_good = (indices >= 0) & (indices < size)
    limit = f" for size {size}" if isinstance(size, int) else ""
    require(is_good, "an index of {} is out of range" + limit)
    return torch.where(is_good, indices, 0)


@rule(primitives.take)
def primitive_take(x: Tensor, coords: Sequence[Tensor]) -> object:
    if x.ndim == 0:
        return x
    if not is_true(x.numel() == 0):
        return NotImplemented
    return x.new_zeros(torch.broadcast_shapes(*(place.shape for place in coords)))


@rule(primitives.put)
def primitive_put(x: Tensor, coords: Tensor, values: Tensor, combiner: str) -> object:
    if is_true(coords.shape[0] == 0):
        return x
    wide = compute_dtype(x.dtype)
    if combiner == "copy" or x.dtype == wide:
        return NotImplemented
    return primitives.put(x.to(wide), coords, values.to(wide), combiner).to(x.dtype)


def _coords(x: Tensor, indices: Indices, is_checked: bool) -> list[Tensor]:
    """An index tensor for each axis, broadcast as NumPy has it."""
    given: list[Tensor | None] = []
    for item in indices:
        if item is not None and item.dtype in (torch.bool, torch.uint8):
            given += item.nonzero().unbind(1)
        elif item is not None:
            size, item = x.shape[len(given)], item.long()
            given.append(checked(item, size, True) if is_checked else item % size)
        else:
            given.append(None)
    axes = [axis for axis, item in enumerate(given) if item is not None]
    rank = max(item.ndim for item in given if item is not None)
    first = axes[0] if axes[-1] - axes[0] + 1 == len(axes) else 0
    others = [axis for axis in range(x.ndim) if axis not in axes]
    coords = {
        axis: iota(x.shape[axis], n if n < first else n + rank, len(others) + rank)
        for n, axis in enumerate(others)
    }
    for axis, item in enumerate(given):
        if item is not None:
            coords[axis] = item[(..., *[None] * (len(others) - first))]
    return [coords[axis] for axis in range(x.ndim)]


def _index(is_checked: bool, x: Tensor, indices: Indices) -> Tensor:
    return primitives.take(x, _coords(x, indices, is_checked))


def _index_put(
    is_checked: bool, x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False
) -> Tensor:
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype == torch.bool and values.numel() == 1:
        value = values.reshape([]).to(x.dtype)
        mask = mask[(..., *[None] * (x.ndim - mask.ndim))]
        return torch.where(mask, x + value if accumulate else value, x)
    return put_at(x, _coords(x, indices, is_checked), values, "add" if accumulate else "copy")


rule(aten.index.Tensor)(partial(_index, True))
rule(aten._unsafe_index.Tensor)(partial(_index, False))
rule(aten.index_put.default)(partial(_index_put, True))
rule(aten._unsafe_index_put.default)(partial(_index_put, False))


def _vector(x: Tensor) -> Tensor:
    return x if x.ndim else x[None]


@rule(aten.embedding)
def embedding(table: Tensor, indices: Tensor, *_: object) -> Tensor:
    return pick(table, 0, checked(indices, table.shape[0]))


@rule(aten.index_select.default)
def index_select(x: Tensor, dim: int, indices: Tensor) -> Tensor:
    found = pick(_vector(x), dim, checked(_vector(indices), _vector(x).shape[dim]))
    return found if x.ndim else found[0]


def _along(x: Tensor, dim: int, indices: Tensor) -> list[Tensor]:
    coords = coordinates(_vector(indices).shape)
    coords[dim] = checked(indices, _vector(x).shape[dim])
    return coords


@rule(aten.gather.default)
def gather(x: Tensor, dim: int, indices: Tensor, *, sparse_grad: bool = False) -> Tensor:
    coords = _along(x, dim, _vector(indices))
    return primitives.take(_vector(x), coords).reshape(indices.shape)


def _combine(
    x: Tensor, coords: Sequence[Tensor], values: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    shape, x, combiner = x.shape, _vector(x), _COMBINATIONS.get(reduce, reduce)
    if not include_self:
        x = put_at(x, coords, number(identity_element(combiner, x.dtype), x.dtype))
    found = put_at(x, coords, values, combiner)
    if reduce == "mean":
        counts = torch.full(x.shape, int(include_self))
        counts = put_at(counts, coords, number(1, torch.int64), "add").clamp(min=1)
        found = found / counts if x.is_floating_point() else found // counts
    return found.reshape(shape).to(x.dtype)


@rule(aten.scatter, aten.scatter_reduce)
def scatter(
    x: Tensor,
    dim: int,
    indices: Tensor,
    values: Tensor | float,
    reduce: str = "copy",
    *,
    include_self: bool = True,
) -> Tensor:
    if is_true(indices.numel() == 0):
        return x
    indices, values = _vector(indices), number(values, x.dtype)
    for axis, size in enumerate(indices.shape if values.ndim else ()):
        if not is_true(values.shape[axis] == size):
            values = aten.slice(values, axis, 0, size)
    return _combine(x, _along(x, dim, indices), values, reduce, include_self)


rule(aten.scatter_add)(partial(scatter, reduce="add"))


@rule(aten.index_reduce)
def index_reduce(
    x: Tensor, dim: int, indices: Tensor, values: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    coords = coordinates(_vector(x).shape)
    dim %= len(coords)
    indices = checked(_vector(indices), _vector(x).shape[dim])
    coords[dim] = indices[(..., *[None] * (len(coords) - dim - 1))]
    return _combine(x, coords, values, reduce, include_self)


rule(aten.index_copy)(partial(index_reduce, reduce="copy"))
rule(aten.index_add)(lambda x, dim, at, y, alpha=1: index_reduce(x, dim, at, y * alpha, "add"))


@rule(aten.take)
def take(x: Tensor, indices: Tensor) -> object:
    return aten.index(collapse(x, 0, x.ndim), [indices])


@rule(aten.put)
def put(x: Tensor, indices: Tensor, values: Tensor, accumulate: bool = False) -> object:
    flat, indices, values = (collapse(y, 0, y.ndim) for y in (x, indices, values))
    return aten.index_put(flat, [indices], values, accumulate).reshape(x.shape)


@rule(aten.masked_scatter)
def masked_scatter(x: Tensor, mask: Tensor, values: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    order = collapse(mask, 0, mask.ndim).cumsum(0).reshape(x.shape) - 1
    require(order < values.numel(), "{} has fewer values than its mask has places")
    order = order.clamp(0, values.numel() - 1)
    return torch.where(mask, pick(collapse(values, 0, values.ndim), 0, order), x)


def _compacted(mask: Tensor, room: int, otherwise: int) -> Tensor:
    """The flat positions that are true, at the start of a vector that has one spare element."""
    flat = collapse(mask, 0, mask.ndim)
    slots = torch.where(flat, flat.cumsum(0) - 1, room).clamp(max=room)
    return put_at(torch.full([room + 1], otherwise), [slots], iota(flat.shape[0]))


def _unravel_index(flat: Tensor, shape: Sequence[int]) -> Tensor:
    if not shape:
        return flat.new_zeros([flat.shape[0], 0])
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    axes = zip(strides, shape, strict=True)
    return torch.stack([flat // torch.sym_max(k, 1) % torch.sym_max(n, 1) for k, n in axes], 1)


@rule(aten.nonzero)
def nonzero(x: Tensor) -> Tensor:
    mask = x.bool()
    return _unravel_index(primitives.leading(_compacted(mask, x.numel(), 0), mask.sum()), x.shape)


@rule(aten.nonzero_static)
def nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    flat = _compacted(x.bool(), size, -1)[:size]
    return torch.where(flat[:, None] < 0, fill_value, _unravel_index(flat, x.shape))


@rule(aten.masked_select)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    coords = primitives.leading(_compacted(mask, x.numel(), 0), mask.sum())
    return pick(collapse(x, 0, x.ndim), 0, coords)


def _segments(starts: Tensor, count: int) -> Tensor:
    """For each position below `count`, the last of the rising `starts` that is not after it."""
    marks = torch.zeros([count + 1], dtype=torch.int64)
    marks = put_at(marks, [starts.long().clamp(0, count)], number(1, torch.int64), "add")
    return marks.cumsum(0)[:count] - 1


@rule(aten.segment_reduce)
def segment_reduce(
    x: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    if offsets is None:
        assert lengths is not None
        require(lengths >= 0, "{} has a negative length")
        if not unsafe:
            require(lengths.sum(-1) == x.shape[axis], "the lengths of {} do not cover its data")
        offsets = aten.constant_pad_nd(lengths.cumsum(-1), [1, 0])
    offsets, count, axis = offsets.long(), offsets.shape[-1] - 1, axis % x.ndim
    places = iota(x.shape[axis]).expand(x.shape[: axis + 1])
    # The first and the last segment take what lies outside the offsets.
    segments = torch.searchsorted(offsets, places, right=True)
    trailing = (..., *[None] * (x.ndim - axis - 1))
    combiner = {"max": "maximum", "min": "minimum"}.get(reduce) or _COMBINATIONS[reduce]
    first = identity_element(combiner, x.dtype) if initial is None else initial
    totals = x.new_full([*x.shape[:axis], count + 2, *x.shape[axis + 1 :]], first)
    found: Tensor = aten.slice(
        put_along(totals, axis, segments[trailing], x, combiner), axis, 1, -1
    )
    sizes = offsets.diff()[trailing]
    return found / (sizes if initial is None else sizes.clamp(min=1)) if reduce == "mean" else found


@rule(aten.repeat_interleave.Tensor)
def repeat_interleave(counts: Tensor, *, output_size: int | None = None) -> Tensor:
    require(counts >= 0, "{} has a negative count")
    size: int = primitives.item(counts.sum().clamp(min=0)) if output_size is None else output_size
    if output_size is None:
        _pytorch.check(size >= 0)
    require(counts.sum() == size, "the counts of {} do not add up to output_size")
    return _segments(counts.cumsum(0) - counts, size).to(counts.dtype)


@rule(aten.bincount)
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    size = primitives.item(torch.cat([x.long() + 1, torch.full([1], minlength)]).amax())
    _pytorch.check(size >= 0)
    weights = number(1, torch.int64) if weights is None else weights
    is_kept = weights.dtype in (torch.int64, torch.float32)
    totals = torch.zeros([size + 1], dtype=weights.dtype if is_kept else torch.float64)
    return put_at(totals, [checked(x, size)], weights, "add")[:size]


@rule(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor]:
    """Only the first result, as the others serve the backward operator."""
    count, rows = offsets.shape[0] - include_last_offset, embedding(table, indices)
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    require((offsets >= 0) & (offsets <= indices.shape[0]), "an offset of {} is out of range")
    bags = _segments(offsets, indices.shape[0])
    bags = torch.where((bags < 0) | (indices == padding_idx), count, bags)
    totals = table.new_zeros([count + 1, table.shape[1]])
    coords = [bags[:, None], iota(table.shape[1])]
    return (_combine(totals, coords, rows, ("sum", "mean", "amax")[mode], False)[:count],)


@rule(aten.embedding_renorm)
def _renormalised(table: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    norms = torch.linalg.vector_norm(table, norm_type, 1)
    coords = [checked(indices, table.shape[0], True)]
    is_used = put_at(torch.zeros_like(norms), coords, number(1, table.dtype)) != 0
    return table * torch.where(is_used & (norms > max_norm), max_norm / (norms + 1e-7), 1)[:, None]


def _source(grid: Tensor, size: int, padding: int, aligns: bool) -> Tensor:
    """From -1 to 1, to a place on the axis. The paddings are zeros, border and reflection."""
    at = (grid + 1) / 2 * (size - 1) if aligns else ((grid + 1) * size - 1) / 2
    if padding == 2:
        low, span = (0, size - 1) if aligns else (-0.5, size)
        folded = (at - low).abs() % (2 * span)
        at = torch.minimum(folded, 2 * span - folded).nan_to_num(0) + low
    return at.clamp(0, size - 1) if padding else at


@rule(aten.grid_sampler_3d)
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, aligns: bool) -> object:
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        at = _source(grid[:, None, ..., 2 - axis], size, padding, aligns)
        below = at.floor()
        pairs = [(at.round(), 1)] if mode else [(below, below + 1 - at), (below + 1, at - below)]
        taps.append(
            [(i.long().clamp(0, size - 1), ((i >= 0) & (i < size)) * share) for i, share in pairs]
        )
    images = coordinates(x.shape)[:2]
    corners = (zip(*corner, strict=True) for corner in itertools.product(*taps))
    return sum(primitives.take(x, [*images, *at]) * math.prod(shares) for at, shares in corners)
