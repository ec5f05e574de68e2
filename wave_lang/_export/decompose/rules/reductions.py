"""Reductions, scans and matmuls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.rules.common import (
    aten,
    collapse,
    in_single,
    iota,
    is_true,
    number,
    rule,
    take_along,
)
from wave_lang._export.decompose.tracer import while_loop
from wave_lang._export.types import compute_dtype

Dims = Sequence[int] | int | None
_FEW_TERMS = 16  # whose sum in order is as accurate in f32 as any other
# The K up to which a matmul is left whole, and the least K of the blocks of a split one.
_MAX_UNSPLIT_K = {torch.float32: 1 << 14, torch.float16: 1 << 16, torch.bfloat16: 1 << 16}
_BLOCK = 1024
_MANY_USES = 32


def _axes(x: Tensor, dims: Dims) -> list[int]:
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.ndim for dim in dims) if dims and x.ndim else list(range(x.ndim))


def _count(x: Tensor, dims: Dims) -> int:
    return math.prod(x.shape[axis] for axis in _axes(x, dims))


def _with_axes(x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    for axis in axes if keepdim else ():
        x = x.unsqueeze(axis)
    return x


def _reduce(combiner: str, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    axes = _axes(x, dims)
    if is_true(_count(x, dims) == 0):
        sizes = [n for axis, n in enumerate(x.shape) if axis not in axes]
        x = torch.full(sizes, int(combiner in ("mul", "minimum")), dtype=x.dtype)
    elif axes:
        x = primitives.reduce(x, axes, combiner)
    return _with_axes(x, axes, keepdim)


def _sum_in_double(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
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
def total(
    x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    x = _as_summed(x, dtype)
    if not (x.is_floating_point() or x.is_complex()) or is_true(_count(x, dims) <= _FEW_TERMS):
        return _reduce("add", x, dims, keepdim)
    return _sum_in_double(x, dims, keepdim).to(x.dtype)


@rule(aten.prod)
def product(
    x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    return _reduce("mul", _as_summed(x, dtype), dims, keepdim)


def _any_or_all(combiner: str, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    found = x.bool() if dims == [] else _reduce(combiner, x.bool(), dims, keepdim)
    return found.to(torch.uint8) if x.dtype == torch.uint8 else found


rule(aten.amax, aten.max.default)(partial(_reduce, "maximum"))
rule(aten.amin, aten.min.default)(partial(_reduce, "minimum"))
rule(aten.any)(partial(_any_or_all, "maximum"))
rule(aten.all)(partial(_any_or_all, "minimum"))


@rule(aten.mean)
def mean(
    x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    x = x.to(dtype or x.dtype)
    return (_sum_in_double(x, dims, keepdim) / _count(x, dims)).to(x.dtype)


def _variance(
    x: Tensor, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False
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
def variance_and_mean(
    x: Tensor, dims: Dims, unbiased: bool = True, keepdim: bool = False
) -> object:
    """The norms come to this, and PyTorch's decomposition of it rounds the mean twice."""
    return aten.var_mean.correction(x, dims, correction=int(unbiased), keepdim=keepdim)


@rule(aten.native_group_norm.default)
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch's decomposition scales `x` before it centres it, which cancels digits."""
    rows = x.to(compute_dtype(x.dtype)).reshape(batch, groups, channels // groups, pixels)
    variance, centre = _variance(rows, [2, 3], correction=0, keepdim=True)
    factor = torch.rsqrt(variance + eps)
    y = (rows - centre) * (factor if weight is None else factor * weight.reshape(groups, -1, 1))
    y = y if bias is None else y + bias.reshape(groups, -1, 1)
    return y.reshape(x.shape), centre.squeeze([2, 3]), factor.squeeze([2, 3])


def is_at(x: Tensor, extreme: Tensor) -> Tensor:
    """NaN is the extreme wherever there is one."""
    return (x == extreme) | (x != x)


def _extreme(combiner: str, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    if not x.ndim:
        return x, number(0, torch.int64)
    best, size = _reduce(combiner, x, dim, True), x.shape[dim]
    indices = torch.where(is_at(x, best), iota(size, dim, x.ndim), size - 1)
    return best if keepdim else best.squeeze(dim), indices.amin(dim, keepdim)


def _arg_extreme(combiner: str, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is not None:
        return _extreme(combiner, x, dim, keepdim)[1]
    return _extreme(combiner, collapse(x, 0, x.ndim), 0)[1].reshape([1] * x.ndim * keepdim)


rule(aten.max.dim)(partial(_extreme, "maximum"))
rule(aten.min.dim)(partial(_extreme, "minimum"))
rule(aten.argmax)(partial(_arg_extreme, "maximum"))
rule(aten.argmin)(partial(_arg_extreme, "minimum"))


def scan(combiner: str, x: Tensor, dim: int) -> Tensor:
    if not x.ndim:
        return x
    rows = x.movedim(dim, -1)
    is_double = combiner in ("add", "mul") and x.is_floating_point()  # as PyTorch accumulates
    wide = (
        rows if x.is_complex() else rows.to(torch.float64 if is_double else compute_dtype(x.dtype))
    )
    found = primitives.scan(collapse(wide, 0, x.ndim - 1), combiner)
    return found.reshape(rows.shape).to(x.dtype).movedim(-1, dim)


rule(aten.cumsum.default)(lambda x, dim, dtype=None: scan("add", _as_summed(x, dtype), dim))
rule(aten.cumprod.default)(lambda x, dim, dtype=None: scan("mul", _as_summed(x, dtype), dim))


def _cumulative(combiner: str, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    if not x.ndim:
        return x, number(0, torch.int64)
    best = scan(combiner, x, dim)
    indices = torch.where(is_at(x, best), iota(x.shape[dim], dim, x.ndim), 0)
    return best, scan("maximum", indices, dim)


rule(aten.cummax.default)(partial(_cumulative, "maximum"))
rule(aten.cummin.default)(partial(_cumulative, "minimum"))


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

    return while_loop(step, number(True, torch.bool), number(1, torch.int64), x)[1]


@rule(aten.mm.default, aten.bmm.default)
def matmul(a: Tensor, b: Tensor) -> object:
    if is_true(a.shape[-1] == 0):
        return a.new_zeros([*a.shape[:-1], b.shape[-1]])
    if _splits_k(a, b):
        return _split_k(a, b)
    if a.is_floating_point() or a.dtype in (torch.int32, torch.int64):
        return NotImplemented
    return (a.int() @ b.int()).to(a.dtype)


def _splits_k(a: Tensor, b: Tensor) -> bool:
    """A dynamic K is most often short, so a batched matmul is split only if that is cheap.

    Splitting copies the operands, which matters little if each element is used many times.
    """
    if a.dtype not in _MAX_UNSPLIT_K or is_true(a.shape[-1] <= _MAX_UNSPLIT_K[a.dtype]):
        return False
    sides = a.shape[-2], b.shape[-1]
    is_cheap = all(isinstance(side, int) and side >= _MANY_USES for side in sides)
    return isinstance(a.shape[-1], int) or a.ndim == 2 or is_cheap


def _split_k(a: Tensor, b: Tensor) -> Tensor:
    """IREE adds along K in order, so a long reduction is split, as BLAS splits it."""
    *batch, rows, depth = a.shape
    columns, limit = b.shape[-1], _MAX_UNSPLIT_K[torch.float32]
    # With blocks as long as the shorter side, the partial sums take no more room than the operands.
    shorter = min(n if isinstance(n, int) else limit for n in (rows, columns, limit))
    most = max(shorter, _BLOCK)
    # Neither size is 1 for any example, or PyTorch would assume that it always is.
    count = depth // most + 2
    length = torch.sym_min(depth // count + 2, torch.sym_min(depth, most))
    block = iota(math.prod(batch) * count, 0, 3)

    def blocks(x: Tensor, axis: int) -> Tensor:
        """`axis` is that of K, from the end."""
        along = block % count * length + iota(length, axis, 3)
        indices = [iota(x.shape[i], i, 3) for i in (-2, -1)]
        indices[axis] = along.clamp(max=depth - 1)
        found = primitives.take(x, [block // count] * len(batch) + indices)
        return torch.where(along < depth, found, 0).float()

    parts = torch.bmm(blocks(a, -1), blocks(b, -2)).reshape(*batch, count, rows, columns)
    return _sum_in_double(parts, -3).to(a.dtype)


rule(aten._int_mm)(lambda a, b: a.int() @ b.int())
rule(aten.mv)(lambda a, b: (a @ b[:, None])[:, 0])


@rule(aten.dot, aten.vdot)
def dot(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_floating_point():
        return (a[None] @ b[:, None])[0, 0]
    return (a.to(compute_dtype(a.dtype)) * b).sum().to(a.dtype)


@rule(aten.addbmm)
def addbmm(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    rows, columns = collapse(a.transpose(0, 1), 1, 3), collapse(b, 0, 2)
    return torch.addmm(x, rows, columns, beta=beta, alpha=alpha)


@rule(aten._trilinear)
def trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Sequence[int], unroll_dim: int = 1) -> Tensor:
    operands = []
    for x, missing in zip((a, b, c), axes, strict=False):
        for axis in sorted(missing):
            x = x.unsqueeze(axis)
        operands.append(x)
    return (operands[0] * operands[1] * operands[2]).sum(list(axes[3]))


@rule(aten._cdist_forward)
def distances(a: Tensor, b: Tensor, p: float, mode: int | None) -> Tensor:
    differences = a.unsqueeze(-2) - b.unsqueeze(-3)
    if is_true(a.shape[-1] == 0):
        return differences.sum(-1)
    norms: Tensor = torch.linalg.vector_norm(differences, p, -1)
    return norms


@rule(aten._pdist_forward)
def pairwise_distances(x: Tensor, p: float = 2) -> Tensor:
    rows, columns = torch.triu_indices(x.shape[0], x.shape[0], 1)
    return primitives.take(distances(x, x, p, None), [rows, columns])
