"""Histograms, in any number of dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wave_lang._export.decompose.rules.common import (
    aten,
    collapse,
    iota,
    is_true,
    number,
    put_at,
    rule,
)
from wave_lang._export.decompose.tracer import require

Limits = Sequence[float] | None


@rule(aten.histc)
def histc(x: Tensor, bins: int = 100, low: Tensor | float = 0, high: Tensor | float = 0) -> Tensor:
    x = collapse(x, 0, x.ndim)
    if low == high and not is_true(x.numel() == 0):
        low, high = x.amin(), x.amax()
        low, high = low - (low == high).int(), high + (low == high).int()
    coords = ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
    counts = torch.zeros(bins, dtype=torch.int64)
    return put_at(counts, [coords], (x >= low) & (x <= high), "add").to(x.dtype)


def _even_edges(x: Tensor, bins: int, limits: Limits) -> Tensor:
    ends = limits or ((0, 1) if is_true(x.numel() == 0) else (x.amin(), x.amax()))
    low, high = (number(y, torch.float64) for y in ends)
    require((high - low).isfinite(), "the range of {} is not finite")
    low, high = low - (low == high) * 0.5, high + (low == high) * 0.5
    return torch.lerp(low, high, iota(bins + 1).double() / bins).to(x.dtype)


@rule(aten._histogramdd_bin_edges)
def even_edges(x: Tensor, bins: Sequence[int], *, range: Limits = None, **_: Any) -> list[Tensor]:
    return [_even_edges(x[..., i], n, range and range[2 * i :][:2]) for i, n in enumerate(bins)]


@rule(aten._histogramdd_from_bin_tensors)
def counts_between(
    x: Tensor, edges: Sequence[Tensor], *, weight: Tensor | None = None, density: bool = False
) -> Tensor:
    """The last axis has each point's coordinates."""
    shares = number(1, x.dtype) if weight is None else collapse(weight, 0, weight.ndim)
    places, volumes = [], number(1, torch.float64)
    for column, own in zip(collapse(x, 0, x.ndim - 1).unbind(1), edges, strict=True):
        shares = torch.where((column >= own[0]) & (column <= own[-1]), shares, 0)
        places.append((torch.searchsorted(own, column, right=True) - 1).clamp(0, own.shape[0] - 2))
        volumes = volumes[..., None] * own.diff()
    totals = put_at(torch.zeros_like(volumes, dtype=torch.float64), places, shares.double(), "add")
    return (totals / totals.sum() / volumes if density else totals).to(x.dtype)


@rule(aten.histogramdd.default)
def histogramdd(
    x: Tensor,
    bins: Sequence[int],
    range: Limits = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    edges = even_edges(x, bins, range=range)
    return counts_between(x, edges, weight=weight, density=density), edges


rule(aten._histogramdd_from_bin_cts)(lambda *args, **more: histogramdd(*args, **more)[0])
rule(aten.histogramdd.int_bins)(
    lambda x, bins, *args, **more: histogramdd(x, [bins] * x.shape[-1], *args, **more)
)


@rule(aten.histogram.bins_tensor)
def histogram(x: Tensor, edges: Tensor, **more: Any) -> tuple[Tensor, Tensor]:
    return counts_between(x[..., None], [edges], **more), edges


@rule(aten.histogram.bin_ct)
def even_histogram(
    x: Tensor, bins: int = 100, *, range: Limits = None, **more: Any
) -> tuple[Tensor, Tensor]:
    return histogram(x, _even_edges(x, bins, range), **more)
