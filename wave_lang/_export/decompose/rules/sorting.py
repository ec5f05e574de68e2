"""Sorting, and what follows from an order. Every sort is stable, with NaN as the largest."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.rules.common import (
    aten,
    collapse,
    iota,
    is_true,
    number,
    pick,
    put_along,
    rule,
    take_along,
)
from wave_lang._export.decompose.rules.reductions import scan
from wave_lang._export.decompose.tracer import for_loop, while_loop

_LONGEST_COUNTED = 256
"""Up to this length, comparing all pairs in one dispatch beats a loop of them."""


def _less(a: Tensor, b: Tensor) -> Tensor:
    return (a < b) | ((b != b) & (a == a)) if a.is_floating_point() else a < b


def _precedes(a: Tensor, i: Tensor, b: Tensor, j: Tensor, descending: bool) -> Tensor:
    a, b = (b, a) if descending else (a, b)
    return _less(a, b) | (~_less(b, a) & (i < j))


def _order(x: Tensor, descending: bool) -> Tensor:
    """Along the last axis."""
    size = x.shape[-1]
    own = iota(size)
    if is_true(size <= _LONGEST_COUNTED):
        ranks = _precedes(x[..., None, :], own, x[..., None], own[:, None], descending).sum(-1)
        return put_along(torch.zeros(x.shape, dtype=torch.int64), -1, ranks, own)

    def exchange(block: Tensor, gap: Tensor, keys: Tensor, order: Tensor) -> list[Tensor]:
        """One layer of a bitonic network, in the form that needs no padding."""
        other = own ^ torch.where(gap * 2 == block, block - 1, gap)
        other = torch.where(other < size, other, own)
        their_keys, their_order = pick(keys, -1, other), pick(order, -1, other)
        swaps = _precedes(their_keys, their_order, keys, order, descending) == (other > own)
        keys, order = torch.where(swaps, their_keys, keys), torch.where(swaps, their_order, order)
        is_last = gap == 1
        following = torch.where(is_last, block * 2, block), torch.where(is_last, block, gap // 2)
        return [~is_last | (block < size), *following, keys, order]

    first = (number(n, torch.int64) for n in (2, 1))
    return while_loop(exchange, number(True, torch.bool), *first, x, own.expand(x.shape))[-1]


@rule(aten.sort.default, aten.sort.stable)
def sort(
    x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    if not x.ndim:
        return x, number(0, torch.int64)
    order = _order(x.movedim(dim, -1), descending).movedim(-1, dim)
    return take_along(x, dim, order), order


@rule(aten.topk)
def topk(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, ...]:
    return tuple(aten.slice(y, dim, 0, k) if x.ndim else y for y in sort(x, dim, largest))


def _chosen(
    ordered: tuple[Tensor, Tensor], dim: int, at: Tensor, keepdim: bool
) -> tuple[Tensor, ...]:
    if not ordered[0].ndim:
        return ordered
    found = (take_along(y, dim, at) for y in ordered)
    return tuple(y if keepdim else y.squeeze(dim) for y in found)


@rule(aten.kthvalue.default)
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    return _chosen(sort(x, dim), dim, torch.full([1] * x.ndim, k - 1), keepdim)


def _median(
    skips_nan: bool, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor | tuple[Tensor, ...]:
    if dim is None:
        if is_true(x.numel() == 0):
            return number(torch.nan if x.is_floating_point() else torch.iinfo(x.dtype).min, x.dtype)
        return _median(skips_nan, collapse(x, 0, x.ndim), 0)[0]
    count = (x == x).sum(dim, keepdim=True)
    middle = (count - 1).clamp(min=0) // 2
    at = middle if skips_nan or not x.ndim else torch.where(count < x.shape[dim], count, middle)
    return _chosen(sort(x, dim), dim, at, keepdim)


rule(aten.median.default, aten.median.dim)(partial(_median, False))
rule(aten.nanmedian.default, aten.nanmedian.dim)(partial(_median, True))


@rule(aten.mode.default)
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    """The last index of the smallest of the commonest values."""
    values, order = sort(x, dim)
    if not x.ndim:
        return values, order
    own = iota(x.shape[dim], dim, x.ndim)
    is_new = values != take_along(values, dim, (own - 1).clamp(min=0))
    run = own - scan("maximum", torch.where(is_new, own, 0), dim)
    return _chosen((values, order), dim, run.argmax(dim, keepdim=True), keepdim)


@rule(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    edges: Tensor,
    x: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    x, size = number(x, torch.result_type(edges, x)), edges.shape[-1]
    if sorter is not None:
        edges = edges.gather(-1, sorter)

    def halve(reach: Tensor, count: Tensor) -> list[Tensor]:
        further = count + reach
        at = (further - 1).clamp(max=size - 1)
        edge = pick(edges, 0, at) if edges.ndim == 1 else take_along(edges, -1, at)
        passes = ~(edge > x) if right or side == "right" else ~(edge >= x)
        return [reach > 1, reach // 2, torch.where(passes & (further <= size), further, count)]

    count = torch.zeros(x.shape, dtype=torch.int64)
    if isinstance(size, int):
        for bit in reversed(range(size.bit_length())):
            count = halve(number(1 << bit, torch.int64), count)[-1]
    else:
        reach = torch.exp2(torch.log2(number(size + 1, torch.float64)).ceil()).long()
        count = while_loop(halve, number(size, torch.int64) > 0, reach, count)[-1]
    return count.int() if out_int32 else count


rule(aten.bucketize)(lambda x, edges, **options: searchsorted(edges, x, **options))


def _runs(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of equal neighbours along the first axis: their values, each one's run, and their lengths."""
    own = iota(x.shape[0])
    differs = x != pick(x, 0, (own - 1).clamp(min=0))
    is_new = (own == 0) | collapse(differs, 1, x.ndim).any(1)
    run = is_new.cumsum(0) - 1
    kept = primitives.leading(own, is_new.sum())
    firsts = put_along(torch.full_like(own, x.shape[0] - 1), 0, run, own, "minimum")
    lengths = put_along(torch.zeros_like(own), 0, run, number(1, torch.int64), "add")
    return pick(x, 0, pick(firsts, 0, kept)), run, pick(lengths, 0, kept)


@rule(aten._unique2)
def unique(x: Tensor, *_: object) -> tuple[Tensor, ...]:
    ordered, order = sort(collapse(x, 0, x.ndim))
    values, run, lengths = _runs(ordered)
    return values, put_along(order, 0, order, run).reshape(x.shape), lengths


@rule(aten.unique_dim)
def unique_slices(x: Tensor, dim: int, *_: object) -> tuple[Tensor, ...]:
    """They are put in order by one stable sort for each of their elements, from the last."""
    slices = x.movedim(dim, 0)
    rows = collapse(slices, 1, x.ndim)

    def step(i: Tensor, order: Tensor) -> list[Tensor]:
        keys = primitives.take(rows, [order, rows.shape[1] - 1 - i])
        return [pick(order, 0, _order(keys, False))]

    order = iota(rows.shape[0])
    if not is_true(x.numel() == 0):
        (order,) = for_loop(rows.shape[1], step, order)
    values, run, lengths = _runs(pick(slices, 0, order))
    return values.movedim(0, dim), put_along(order, 0, order, run), lengths


@rule(aten.unique_consecutive)
def unique_consecutive(
    x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> object:
    if dim is not None:
        values, run, lengths = _runs(x.movedim(dim, 0))
        return values.movedim(0, dim), run, lengths
    values, run, lengths = _runs(collapse(x, 0, x.ndim))
    return values, run.reshape(x.shape), lengths


@rule(aten.isin)
def isin(
    x: Tensor | float, members: Tensor | float, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    x, members = (number(y, torch.result_type(x, members)) for y in (x, members))
    return (x[..., None] == collapse(members, 0, members.ndim)).any(-1) ^ invert
