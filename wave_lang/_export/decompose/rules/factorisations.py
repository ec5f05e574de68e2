"""Factorisations of matrices, in f64. Each is a loop with a step for each column."""

from __future__ import annotations

import torch
from torch import Tensor

from wave_lang._export.decompose.rules.common import (
    aten,
    in_double,
    iota,
    is_true,
    number,
    pick,
    rule,
    take_along,
)
from wave_lang._export.decompose.tracer import for_loop, while_loop


def rows_of(x: Tensor) -> Tensor:
    return iota(x.shape[-2], -2, x.ndim)


def columns_of(x: Tensor) -> Tensor:
    return iota(x.shape[-1], -1, x.ndim)


def row(x: Tensor, k: Tensor) -> Tensor:
    return pick(x, -2, k[None])


def column(x: Tensor, k: Tensor) -> Tensor:
    return pick(x, -1, k[None])


def diagonal(x: Tensor) -> Tensor:
    return x.diagonal(0, -2, -1)


def shorter(x: Tensor) -> int:
    size: int = torch.sym_min(*x.shape[-2:])
    return size


def identity(like: Tensor, rows: int, columns: int) -> Tensor:
    ones = (iota(rows, 0, 2) == iota(columns)).to(like.dtype)
    return ones.expand([*like.shape[:-2], rows, columns])


def first_fault(is_bad: Tensor) -> Tensor:
    """LAPACK's `info`: the first place along the last axis, counted from 1, or else 0."""
    if is_true(is_bad.shape[-1] == 0):
        return torch.zeros(is_bad.shape[:-1], dtype=torch.int32)
    return torch.where(is_bad.any(-1), is_bad.int().argmax(-1) + 1, 0).int()


@rule(aten.linalg_cholesky_ex.default)
@in_double
def cholesky(
    x: Tensor, *, upper: bool = False, check_errors: bool = False
) -> tuple[Tensor, Tensor]:
    def step(k: Tensor, a: Tensor) -> list[Tensor]:
        own = torch.where(rows_of(a) >= k, column(a, k) * torch.rsqrt(row(column(a, k), k)), 0)
        rest = torch.where(columns_of(a) > k, a - own * own.mT, a)
        return [torch.where(columns_of(a) == k, own, rest)]

    (lower,) = for_loop(x.shape[-1], step, x.mT if upper else x)
    info = first_fault(~(diagonal(lower) > 0))
    if check_errors:
        aten._linalg_check_errors(info, "linalg.cholesky_ex", is_matrix=x.ndim == 2)
    return lower.mT if upper else lower, info


def swapped(x: Tensor, k: Tensor, other: Tensor) -> Tensor:
    """Row `k`, and for each matrix its `other` row."""
    own = rows_of(x)
    return take_along(x, -2, torch.where(own == k, other, torch.where(own == other, k, own)))


@rule(aten.linalg_lu_factor_ex.default)
@in_double
def lu_factor(
    x: Tensor, *, pivot: bool = True, check_errors: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    def step(k: Tensor, a: Tensor, pivots: Tensor) -> list[Tensor]:
        best = torch.where(rows_of(a) >= k, column(a, k).abs(), -1).argmax(-2, keepdim=True)
        best = best if pivot else k.expand(best.shape)
        a = swapped(a, k, best)
        lead = row(column(a, k), k)
        multipliers = column(a, k) / torch.where(lead == 0, 1, lead)
        rest = torch.where(columns_of(a) > k, a - multipliers * row(a, k), a)
        a = torch.where(rows_of(a) > k, torch.where(columns_of(a) == k, multipliers, rest), a)
        return [a, torch.where(iota(shorter(a)) == k, best[..., 0] + 1, pivots)]

    pivots = torch.zeros([*x.shape[:-2], shorter(x)], dtype=torch.int32)
    if not is_true(x.numel() == 0):
        x, pivots = for_loop(shorter(x), step, x, pivots)
    info = first_fault(diagonal(x) == 0)
    if check_errors:
        aten._linalg_check_errors(info, "linalg.lu_factor_ex", is_matrix=x.ndim == 2)
    return x, pivots, info


@rule(aten.geqrf.default)
@in_double
def reflectors(x: Tensor) -> tuple[Tensor, Tensor]:
    """Householder's, with LAPACK's signs."""

    def step(k: Tensor, a: Tensor, tau: Tensor) -> list[Tensor]:
        lead, below = row(column(a, k), k), torch.where(rows_of(a) > k, column(a, k), 0)
        rest = (below * below).sum(-2, keepdim=True)
        length = torch.where(rest == 0, lead, -torch.copysign(torch.sqrt(lead * lead + rest), lead))
        scale = torch.where(rest == 0, 0, (length - lead) / length)
        v = torch.where(rows_of(a) == k, 1, below / torch.where(rest == 0, 1, lead - length))
        own = torch.where(rows_of(a) > k, v, torch.where(rows_of(a) == k, length, a))
        a = torch.where(columns_of(a) > k, a - scale * v * (v * a).sum(-2, keepdim=True), a)
        tau = torch.where(iota(shorter(a)) == k, scale[..., 0], tau)
        return [torch.where(columns_of(a) == k, own, a), tau]

    tau = x.new_zeros([*x.shape[:-2], shorter(x)])
    if not is_true(x.numel() == 0):
        x, tau = for_loop(shorter(x), step, x, tau)
    return x, tau


def reflected(packed: Tensor, tau: Tensor, y: Tensor, transposed: bool = False) -> Tensor:
    """Q, or its transpose, times `y`."""

    def step(i: Tensor, y: Tensor) -> list[Tensor]:
        k = i if transposed else (tau.shape[-1] - 1) - i
        v = torch.where(rows_of(packed) > k, column(packed, k), rows_of(packed) == k)
        return [y - column(tau[..., None, :], k) * v * (v * y).sum(-2, keepdim=True)]

    return y if is_true(y.numel() == 0) else for_loop(tau.shape[-1], step, y)[0]


@rule(aten.linalg_householder_product)
@in_double
def householder_product(packed: Tensor, tau: Tensor) -> Tensor:
    return reflected(packed, tau, identity(packed, *packed.shape[-2:]))


@rule(aten.ormqr)
@in_double
def ormqr(
    packed: Tensor, tau: Tensor, y: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    if left:
        return reflected(packed, tau, y, transpose)
    return reflected(packed, tau, y.mT, not transpose).mT


@rule(aten.linalg_qr.default)
@in_double
def qr(x: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    packed, tau = reflectors(x)
    count = x.shape[-2] if mode == "complete" else shorter(x)
    q = reflected(packed, tau, identity(x, x.shape[-2], count))
    return x.new_zeros([0]) if mode == "r" else q, packed[..., :count, :].triu()


def orthogonal_columns(x: Tensor, carried: int = 0) -> Tensor:
    """`x @ V`, for the V of its singular value decomposition, by one-sided Jacobi rotations.

    The last `carried` rows are rotated along. Each step turns the pairs whose numbers have one sum.
    """
    size, height = x.shape[-1], x.shape[-2] - carried
    own = columns_of(x)

    def turn(count: Tensor, quiet: Tensor, a: Tensor) -> list[Tensor]:
        other = (count - own) % size
        b = take_along(a, -1, other)
        aa, bb, ab = (
            (p * q)[..., :height, :].sum(-2, keepdim=True) for p, q in ((a, a), (b, b), (a, b))
        )
        floor = 1e-30 * aa.amax(-1, keepdim=True)
        turns = (other != own) & (ab * ab > 1e-30 * aa * bb) & (torch.minimum(aa, bb) > floor)
        ratio = torch.where(own < other, bb - aa, aa - bb) / (2 * ab)
        tangent = torch.copysign(1 / (ratio.abs() + torch.sqrt(1 + ratio * ratio)), ratio)
        tangent = torch.where(turns, torch.where(own < other, -tangent, tangent), 0)
        quiet = torch.where(turns.any(), 0, quiet + 1)
        a = (a + tangent * b) * torch.rsqrt(1 + tangent * tangent)
        return [(quiet < size) & (count < 60 * size), count + 1, quiet, a]

    zero = number(0, torch.int64)
    return x if is_true(x.numel() == 0) else while_loop(turn, zero == 0, zero, zero, x)[-1]


def _by_length(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The singular values, `x @ V` and `V`, for no more columns than rows."""
    height, width = x.shape[-2:]
    both = orthogonal_columns(torch.cat([x, identity(x, width, width)], -2), width)
    values, order = torch.linalg.vector_norm(both[..., :height, :], 2, -2).sort(-1, descending=True)
    both = take_along(both, -1, order[..., None, :])
    return values, both[..., :height, :], both[..., height:, :]


def _signs(vectors: Tensor) -> Tensor:
    """Those that make each column's largest element positive."""
    largest = take_along(vectors, -2, vectors.abs().argmax(-2, keepdim=True))
    return torch.where(largest < 0, -1, 1)


@rule(aten._linalg_svd.default)
@in_double
def svd(x: Tensor, full: bool = False, compute_uv: bool = True, **_: object) -> tuple[Tensor, ...]:
    if x.shape[-2] < x.shape[-1]:
        right, values, left = svd(x.mT, full, compute_uv)
        return (left.mT, values, right.mT) if compute_uv else (left, values, right)
    height, width = x.shape[-2:]
    count = height if full else width
    if not compute_uv:
        values = torch.linalg.vector_norm(orthogonal_columns(x), 2, -2)
        return x.new_zeros([0]), values.sort(-1, descending=True)[0], x.new_zeros([0])
    if is_true(x.numel() == 0):
        return identity(x, height, count), x.sum(-2), identity(x, width, width)
    values, scaled, right = _by_length(x)
    signs = _signs(right)
    # Reflections find the directions of those columns too that have no length.
    packed, tau = reflectors(scaled * signs)
    turns = aten.constant_pad_nd(
        torch.where(diagonal(packed) < 0, -1.0, 1.0), [0, count - width], 1.0
    )
    left = reflected(packed, tau, identity(x, height, count)) * turns[..., None, :]
    return left, values, (right * signs).mT


def symmetric(x: Tensor, upper: bool = False) -> Tensor:
    x = x.mT if upper else x
    return torch.where(rows_of(x) >= columns_of(x), x, x.mT)


@rule(aten._linalg_eigh.default)
@in_double
def eigh(x: Tensor, triangle: str = "L", compute_v: bool = True) -> tuple[Tensor, Tensor]:
    """Shifted until all are well above zero, the eigenvalues are the singular values."""
    x = symmetric(x, triangle.upper() == "U")
    if is_true(x.numel() == 0):
        return x.sum(-2), x
    shift = 2 * torch.linalg.vector_norm(x, 2, (-2, -1), keepdim=True)
    shifted = x + shift * identity(x, *x.shape[-2:])
    if not compute_v:
        return svd(shifted, False, False)[1].flip(-1) - shift[..., 0], x.new_zeros([0])
    values, _, vectors = _by_length(shifted)
    return values.flip(-1) - shift[..., 0], (vectors * _signs(vectors)).flip(-1)
