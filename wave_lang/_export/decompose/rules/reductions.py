"""Reductions, scans and matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.rules.common import (
    aten,
    in_single,
    iota,
    is_true,
    merged,
    number,
    rule,
    take_along,
)
from wave_lang._export.decompose.tracer import repeat
from wave_lang._export.emit.operators.scalars import working

_FEW_TERMS = 16  # whose sum in order is as accurate in f32 as any other
# The depths up to which a product is left whole, and the least depth of the blocks of another.
_SHALLOW = {torch.float32: 1 << 14, torch.float16: 1 << 16, torch.bfloat16: 1 << 16}
_BLOCK = 1024
_MANY_USES = 32


def _axes(x: Tensor, dims: Sequence[int] | int | None) -> list[int]:
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.ndim for dim in dims) if dims and x.ndim else list(range(x.ndim))


def _count(x: Tensor, dims: Any) -> Any:
    return math.prod(x.shape[axis] for axis in _axes(x, dims))


def _with_axes(x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    for axis in axes if keepdim else ():
        x = x.unsqueeze(axis)
    return x


def _reduce(how: str, x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    axes = _axes(x, dims)
    if is_true(_count(x, dims) == 0):
        sizes = [n for axis, n in enumerate(x.shape) if axis not in axes]
        x = torch.full(sizes, int(how in ("mul", "minimum")), dtype=x.dtype)
    elif axes:
        x = primitives.reduce(x, axes, how)
    return _with_axes(x, axes, keepdim)


def _sum_in_double(x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    """IREE adds in order, so in f32 the error would grow with the number of terms."""
    axes = _axes(x, dims)
    if x.is_complex():
        return torch.complex(*(_sum_in_double(part, dims, keepdim) for part in (x.real, x.imag)))
    if not axes or is_true(_count(x, dims) == 0):
        return _reduce("add", x.double(), dims, keepdim)
    return _with_axes(primitives.sum_in_double(x, axes), axes, keepdim)


def _as_summed(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x.to(dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64))


@rule(aten.sum)
def total(x: Tensor, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    x = _as_summed(x, dtype)
    if not (x.is_floating_point() or x.is_complex()) or is_true(_count(x, dims) <= _FEW_TERMS):
        return _reduce("add", x, dims, keepdim)
    return _sum_in_double(x, dims, keepdim).to(x.dtype)


@rule(aten.prod)
def product(x: Tensor, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return _reduce("mul", _as_summed(x, dtype), dims, keepdim)


def _truth(how: str, x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    found = x.bool() if dims == [] else _reduce(how, x.bool(), dims, keepdim)
    return found.to(torch.uint8) if x.dtype == torch.uint8 else found


rule(aten.amax, aten.max.default)(partial(_reduce, "maximum"))
rule(aten.amin, aten.min.default)(partial(_reduce, "minimum"))
rule(aten.any)(partial(_truth, "maximum"))
rule(aten.all)(partial(_truth, "minimum"))


@rule(aten.mean)
def mean(x: Tensor, dims: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    x = x.to(dtype or x.dtype)
    return (_sum_in_double(x, dims, keepdim) / _count(x, dims)).to(x.dtype)


def _variance(
    x: Tensor, dims: Any = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """Equal elements have exactly their value for a mean, and no variance."""
    count = _count(x, dims)
    exact = _sum_in_double(x, dims, True) / count
    if x.dtype == torch.float64:
        error = _sum_in_double(x - exact, dims, True) / count
        exact = torch.where(error.abs() < math.inf, exact + error, exact)
    centre = exact.to(x.dtype)
    # The squares are about the rounded mean, which adds that rounding's square to each.
    squares = _sum_in_double((x - centre) ** 2, dims, True) - (exact - centre) ** 2 * count
    free = torch.sym_max(count - (1 if correction is None else correction), 0)
    variance = (squares.clamp(min=0) / free).to(x.dtype)
    axes = [] if keepdim else _axes(x, dims)
    return variance.squeeze(axes), centre.squeeze(axes)


rule(aten.var_mean.correction)(in_single(_variance))
rule(aten.var.correction)(in_single(lambda *args, **kwargs: _variance(*args, **kwargs)[0]))


@rule(aten.var_mean.dim)
def variance_and_mean(x: Tensor, dims: Any, unbiased: bool = True, keepdim: bool = False) -> Any:
    """The norms come to this, and PyTorch's decomposition of it rounds the mean twice."""
    return aten.var_mean.correction(x, dims, correction=int(unbiased), keepdim=keepdim)


@rule(aten.native_group_norm.default)
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: Any,
    channels: Any,
    pixels: Any,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch's decomposition scales `x` before it centres it, which cancels digits."""
    rows = x.to(working(x.dtype)).reshape(batch, groups, channels // groups, pixels)
    variance, centre = _variance(rows, [2, 3], correction=0, keepdim=True)
    factor = torch.rsqrt(variance + eps)
    y = (rows - centre) * (factor if weight is None else factor * weight.reshape(groups, -1, 1))
    y = y if bias is None else y + bias.reshape(groups, -1, 1)
    return y.reshape(x.shape), centre.squeeze([2, 3]), factor.squeeze([2, 3])


def is_at(x: Tensor, extreme: Tensor) -> Tensor:
    """NaN is the extreme wherever there is one."""
    return (x == extreme) | (x != x)


def _extreme(how: str, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    if not x.ndim:
        return x, number(0, torch.int64)
    best, size = _reduce(how, x, dim, True), x.shape[dim]
    places = torch.where(is_at(x, best), iota(size, dim, x.ndim), size - 1)
    return best if keepdim else best.squeeze(dim), places.amin(dim, keepdim)


def _place(how: str, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is not None:
        return _extreme(how, x, dim, keepdim)[1]
    return _extreme(how, merged(x, 0, x.ndim), 0)[1].reshape([1] * x.ndim * keepdim)


rule(aten.max.dim)(partial(_extreme, "maximum"))
rule(aten.min.dim)(partial(_extreme, "minimum"))
rule(aten.argmax)(partial(_place, "maximum"))
rule(aten.argmin)(partial(_place, "minimum"))


def scan(how: str, x: Tensor, dim: int) -> Tensor:
    if not x.ndim:
        return x
    rows = x.movedim(dim, -1)
    is_double = how in ("add", "mul") and x.is_floating_point()  # as PyTorch accumulates
    wide = rows if x.is_complex() else rows.to(torch.float64 if is_double else working(x.dtype))
    found: Tensor = primitives.scan(merged(wide, 0, x.ndim - 1), how)
    return found.reshape(rows.shape).to(x.dtype).movedim(-1, dim)


rule(aten.cumsum.default)(lambda x, dim, dtype=None: scan("add", _as_summed(x, dtype), dim))
rule(aten.cumprod.default)(lambda x, dim, dtype=None: scan("mul", _as_summed(x, dtype), dim))


def _running(how: str, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    if not x.ndim:
        return x, number(0, torch.int64)
    best = scan(how, x, dim)
    return best, scan(
        "maximum", torch.where(is_at(x, best), iota(x.shape[dim], dim, x.ndim), 0), dim
    )


rule(aten.cummax.default)(partial(_running, "maximum"))
rule(aten.cummin.default)(partial(_running, "minimum"))


@rule(aten.logcumsumexp.default)
@in_single
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """Each step doubles how far back the sums reach."""
    if not x.ndim:
        return x

    def step(reach: Tensor, y: Tensor) -> list[Tensor]:
        back = iota(x.shape[dim], dim, x.ndim) - reach
        both = torch.logaddexp(y, take_along(y, dim, back.clamp(min=0)))
        return [reach * 2 < x.shape[dim], reach * 2, torch.where(back < 0, y, both)]

    return repeat(step, number(True, torch.bool), number(1, torch.int64), x)[1]


@rule(aten.mm.default, aten.bmm.default)
def multiply(a: Tensor, b: Tensor) -> Any:
    if is_true(a.shape[-1] == 0):
        return a.new_zeros([*a.shape[:-1], b.shape[-1]])
    if _is_split(a, b):
        return _in_blocks(a, b)
    if a.is_floating_point() or a.dtype in (torch.int32, torch.int64):
        return NotImplemented
    return (a.int() @ b.int()).to(a.dtype)


def _is_split(a: Tensor, b: Tensor) -> bool:
    """A dynamic depth is most often short, so a batch of products is split only if that is cheap.

    Splitting copies the factors, which matters little if each element is used many times.
    """
    if a.dtype not in _SHALLOW or is_true(a.shape[-1] <= _SHALLOW[a.dtype]):
        return False
    sides = a.shape[-2], b.shape[-1]
    is_cheap = all(isinstance(side, int) and side >= _MANY_USES for side in sides)
    return isinstance(a.shape[-1], int) or a.ndim == 2 or is_cheap


def _in_blocks(a: Tensor, b: Tensor) -> Tensor:
    """IREE adds along the depth in order, so a deep product is split, as BLAS splits it."""
    *batch, rows, depth = a.shape
    columns, limit = b.shape[-1], _SHALLOW[torch.float32]
    # With blocks as deep as the shorter side, their products take no more room than the factors.
    shorter = min(n if isinstance(n, int) else limit for n in (rows, columns, limit))
    most = max(shorter, _BLOCK)
    # Neither size is 1 for any example, or PyTorch would assume that it always is.
    count = depth // most + 2
    length = torch.sym_min(depth // count + 2, torch.sym_min(depth, most))
    block = iota(math.prod(batch) * count, 0, 3)

    def blocks(x: Tensor, axis: int) -> Tensor:
        """`axis` is that of the depth, from the end."""
        along = block % count * length + iota(length, axis, 3)
        places = [iota(x.shape[i], i, 3) for i in (-2, -1)]
        places[axis] = along.clamp(max=depth - 1)
        found = primitives.take(x, [block // count] * len(batch) + places)
        return torch.where(along < depth, found.float(), 0)

    parts = torch.bmm(blocks(a, -1), blocks(b, -2)).reshape(*batch, count, rows, columns)
    return _sum_in_double(parts, -3).to(a.dtype)


rule(aten._int_mm)(lambda a, b: a.int() @ b.int())
rule(aten.mv)(lambda a, b: (a @ b[:, None])[:, 0])


@rule(aten.dot, aten.vdot)
def dot(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_floating_point():
        return (a[None] @ b[:, None])[0, 0]
    return (a.to(working(a.dtype)) * b).sum().to(a.dtype)


@rule(aten.addbmm)
def addbmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    rows, columns = merged(a.transpose(0, 1), 1, 3), merged(b, 0, 2)
    return torch.addmm(x, rows, columns, beta=beta, alpha=alpha)


@rule(aten._trilinear)
def trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Sequence[int], unroll_dim: int = 1) -> Tensor:
    factors = []
    for x, missing in zip((a, b, c), axes, strict=False):
        for axis in sorted(missing):
            x = x.unsqueeze(axis)
        factors.append(x)
    return (factors[0] * factors[1] * factors[2]).sum(list(axes[3]))


@rule(aten._cdist_forward)
def distances(a: Tensor, b: Tensor, p: float, mode: Any) -> Any:
    differences = a.unsqueeze(-2) - b.unsqueeze(-3)
    if is_true(a.shape[-1] == 0):
        return differences.sum(-1)
    return torch.linalg.vector_norm(differences, p, -1)


@rule(aten._pdist_forward)
def pairwise_distances(x: Tensor, p: float = 2) -> Any:
    rows, columns = torch.triu_indices(x.shape[0], x.shape[0], 1)
    return primitives.take(distances(x, x, p, None), [rows, columns])
