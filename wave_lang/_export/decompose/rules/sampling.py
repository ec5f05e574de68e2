"""Random numbers, each a hash of its draw's seed and its own position."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.rules.common import aten, iota, is_true, rule
from wave_lang._export.decompose.tracer import require


def _like(func: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def draw(x: Tensor, *, dtype: torch.dtype | None = None, **_: object) -> Tensor:
        return func(x.shape, dtype=dtype or x.dtype)

    return draw


def _top_bits(x: Tensor, count: int) -> Tensor:
    return (x >> (64 - count)) & ((1 << count) - 1)


def _hashed(x: Tensor) -> Tensor:
    """The output of SplitMix64 (Steele, Lea and Flood) at step `x`. Products wrap."""
    x = x * (0x9E3779B97F4A7C15 - 2**64)
    x = (x ^ _top_bits(x, 34)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _top_bits(x, 37)) * (0x94D049BB133111EB - 2**64)
    return x ^ _top_bits(x, 33)


@rule(aten.rand.default)
def rand(sizes: Sequence[int], *, dtype: torch.dtype | None = None, **_: object) -> Tensor:
    """With as many bits as the dtype holds below 1."""
    dtype = dtype or torch.get_default_dtype()
    if is_true(math.prod(sizes) == 0):
        return torch.zeros(sizes, dtype=dtype)
    if dtype.is_complex:
        return torch.complex(*(torch.rand(sizes, dtype=dtype.to_real()) for _ in range(2)))
    count = 1 - round(math.log2(torch.finfo(dtype).eps))
    bits = _top_bits(_hashed(_hashed(primitives.next_seed()) + iota(math.prod(sizes))), count)
    fractions = bits.to(torch.promote_types(dtype, torch.float32)) * 2.0**-count
    return fractions.to(dtype).reshape(sizes)


@rule(aten.randn.default)
def randn(sizes: Sequence[int], *, dtype: torch.dtype | None = None, **_: object) -> Tensor:
    """As Box and Muller have it."""
    radius, turn = (torch.rand(sizes, dtype=torch.float64) for _ in range(2))
    found = torch.sqrt(-2 * torch.log(1 - radius)) * torch.cos(2 * math.pi * turn)
    return found.to(dtype or torch.get_default_dtype())


@rule(aten.normal)
def normal(
    mean: Tensor | float, deviation: Tensor | float = 1.0, sizes: Sequence[int] = (), **_: object
) -> Tensor:
    tensors = [x for x in (mean, deviation) if isinstance(x, Tensor)]
    sizes = torch.broadcast_shapes(*(x.shape for x in tensors)) if tensors else sizes
    return torch.randn(sizes, dtype=torch.float64) * deviation + mean


rule(aten.normal.float_float)(normal)
rule(aten.normal_functional)(lambda x, mean=0.0, std=1.0, **_: torch.randn_like(x) * std + mean)
rule(aten.rand_like.default)(_like(torch.rand))
rule(aten.randn_like.default)(_like(torch.randn))


@rule(aten.uniform.default)
def uniform(x: Tensor, low: float = 0.0, high: float = 1.0, **_: object) -> Tensor:
    return torch.rand_like(x) * (high - low) + low


@rule(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(x: Tensor, p: Tensor | float | None = None, **_: object) -> Tensor:
    return (torch.rand(x.shape) < (x if p is None else p)).to(x.dtype)


@rule(aten.randint.low)
def randint(
    low: int, high: int, sizes: Sequence[int], *, dtype: torch.dtype | None = None, **_: object
) -> Tensor:
    found = (torch.rand(sizes, dtype=torch.float64) * (high - low)).long().clamp(max=high - low - 1)
    return (found + low).to(dtype or torch.int64)


rule(aten.randint.default)(lambda high, sizes, **options: randint(0, high, sizes, **options))


@rule(aten.randint_like.default, aten.randint_like.low_dtype)
def randint_like(x: Tensor, *bounds: int, dtype: torch.dtype | None = None, **_: object) -> Tensor:
    return randint(bounds[0] if len(bounds) > 1 else 0, bounds[-1], x.shape, dtype=dtype or x.dtype)


rule(aten.randperm.default)(lambda n, **_: torch.rand([n], dtype=torch.float64).argsort())


@rule(aten.multinomial.default)
def multinomial(weights: Tensor, count: int, replacement: bool = False, **_: object) -> Tensor:
    """Each outcome waits an exponential time, at the rate of its weight. The first wins."""
    require((weights >= 0) & (weights.sum(-1, keepdim=True) > 0), "{} has no valid distribution")
    sizes = [*weights.shape[:-1], count if replacement else 1, weights.shape[-1]]
    speeds = weights[..., None, :] / -torch.log(torch.rand(sizes, dtype=torch.float64))
    return speeds.argmax(-1) if replacement or count == 1 else speeds[..., 0, :].topk(count)[1]
