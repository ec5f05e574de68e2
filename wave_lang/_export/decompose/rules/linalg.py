"""Linear systems, inverses and determinants, from the factorisations."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.rules import factorisations as factors
from wave_lang._export.decompose.rules.common import (
    aten,
    in_double,
    iota,
    is_true,
    number,
    rule,
    take_along,
)
from wave_lang._export.decompose.rules.factorisations import (
    column,
    diagonal,
    identity,
    row,
    rows_of,
)
from wave_lang._export.decompose.rules.indexing import checked
from wave_lang._export.decompose.tracer import for_loop, while_loop


@rule(aten._linalg_check_errors)
def check_errors(info: Tensor, name: str, *, is_matrix: bool) -> None:
    problem = "not positive-definite" if name.endswith(("cholesky", "cholesky_ex")) else "singular"
    primitives.require((info == 0).all(), f"{name}: a matrix is {problem}")


def _batched_like(x: Tensor, *others: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(*(y.shape[:-2] for y in (x, *others)))
    return x.expand([*batch, *x.shape[-2:]])


@rule(aten.linalg_solve_triangular)
@in_double
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT

    def step(i: Tensor, x: Tensor) -> list[Tensor]:
        k = (a.shape[-1] - 1) - i if upper else i
        solved = row(x, k) if unitriangular else row(x, k) / row(column(a, k), k)
        is_pending = rows_of(x) < k if upper else rows_of(x) > k
        rest = torch.where(is_pending, x - column(a, k) * solved, x)
        return [torch.where(rows_of(x) == k, solved, rest)]

    b = _batched_like(b, a)
    return b if is_true(b.numel() == 0) else for_loop(a.shape[-1], step, b)[0]


@rule(aten.triangular_solve.default)
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, ...]:
    matrix = a.mT if transpose else a
    x = solve_triangular(matrix, b, upper=upper != transpose, unitriangular=unitriangular)
    return x, _batched_like(a, b)


@rule(aten.cholesky_solve)
@in_double
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return solve_triangular(lower.mT, solve_triangular(lower, b, upper=False), upper=True)


rule(aten.cholesky_inverse)(
    lambda x, upper=False: cholesky_solve(identity(x, *x.shape[-2:]), x, upper)
)
if hasattr(aten, "cholesky"):  # PyTorch 2.14 lacks it
    rule(aten.cholesky)(
        lambda x, upper=False: factors.cholesky(x, upper=upper, check_errors=True)[0]
    )


def _row_order(pivots: Tensor, size: int) -> Tensor:
    """As a column for each matrix."""
    order = iota(size, 0, 2).expand([*pivots.shape[:-1], size, 1])
    if is_true(pivots.numel() == 0):
        return order
    others = checked(pivots - 1, size)[..., None]
    return for_loop(pivots.shape[-1], lambda k, x: [factors.swapped(x, k, row(others, k))], order)[
        0
    ]


@rule(aten.lu_unpack.default)
def lu_unpack(
    lu: Tensor, pivots: Tensor, with_data: bool = True, with_pivots: bool = True
) -> tuple[Tensor, ...]:
    size, count = lu.shape[-2], factors.shorter(lu)
    permutation = (_row_order(pivots, size).mT == iota(size, 0, 2)).to(lu.dtype)
    lower = lu[..., :count].tril(-1) + identity(lu, size, count)
    return permutation, lower, lu[..., :count, :].triu()


rule(aten.linalg_lu.default)(
    lambda x, pivot=True: lu_unpack(*factors.lu_factor(x, pivot=pivot)[:2])
)


@rule(aten.linalg_lu_solve)
def lu_solve(
    lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return lu_solve(lu, pivots, b.mT, adjoint=not adjoint).mT
    dtype, lu, b = b.dtype, lu.double(), _batched_like(b, lu).double()
    order = _row_order(pivots, lu.shape[-1])
    if adjoint:
        x = solve_triangular(lu.mT, b, upper=False)
        x = solve_triangular(lu.mT, x, upper=True, unitriangular=True)
        return take_along(x, -2, order.argsort(-2)).to(dtype)
    x = solve_triangular(lu, take_along(b, -2, order), upper=False, unitriangular=True)
    return solve_triangular(lu, x, upper=True).to(dtype)


@rule(aten._linalg_solve_ex.default)
@in_double
def solve(
    a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False
) -> tuple[Tensor, ...]:
    is_vector = b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])
    lu, pivots, info = factors.lu_factor(a, check_errors=check_errors)
    x = lu_solve(lu, pivots, b[..., None] if is_vector else b, left=left)
    return x[..., 0] if is_vector else x, lu, pivots, info


@rule(aten.linalg_inv_ex.default)
def inverse(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, ...]:
    return solve(a, identity(a, *a.shape[-2:]), check_errors=check_errors)[::3]


def _determinant_parts(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    lu, pivots, _ = factors.lu_factor(a)
    return torch.where(pivots == iota(a.shape[-1]) + 1, diagonal(lu), -diagonal(lu)), lu, pivots


@rule(aten._linalg_det.default)
@in_double
def determinant(a: Tensor) -> tuple[Tensor, ...]:
    parts, lu, pivots = _determinant_parts(a)
    return parts.prod(-1), lu, pivots


@rule(aten._linalg_slogdet.default)
@in_double
def log_determinant(a: Tensor) -> tuple[Tensor, ...]:
    parts, lu, pivots = _determinant_parts(a)
    return parts.sign().prod(-1), parts.abs().log().sum(-1), lu, pivots


@rule(aten.linalg_pinv.atol_rtol_tensor)
def pseudoinverse(
    a: Tensor, *, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False
) -> Tensor:
    height, width = a.shape[-2:]
    if height < width:
        return pseudoinverse(a.mT, atol=atol, rtol=rtol).mT
    atol = number(0 if atol is None else atol, torch.float64)
    usual = torch.finfo(a.dtype).eps * height
    rtol = torch.where(atol > 0, 0, usual) if rtol is None else rtol
    x = (factors.symmetric(a) if hermitian else a).double()
    both = factors.orthogonal_columns(torch.cat([x, identity(x, width, width)], -2), width)
    scaled, v = both[..., :height, :], both[..., height:, :]
    values = torch.linalg.vector_norm(scaled, 2, -2)
    least = torch.maximum(atol, rtol * values.amax(-1))[..., None]
    return ((v * torch.where(values > least, values**-2, 0)[..., None, :]) @ scaled.mT).to(a.dtype)


@rule(aten.linalg_matrix_exp)
@in_double
def matrix_exp(a: Tensor) -> Tensor:
    """A series of the matrix halved until it is small, then squared as often."""
    norm = a.abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    halvings = torch.where(norm < math.inf, (torch.log2(norm).ceil() + 1).clamp(min=0), 0)
    small, one = a * torch.exp2(-halvings), identity(a, *a.shape[-2:])
    (series,) = for_loop(16, lambda k, total: [one + small @ total / (16 - k)], one)

    def square(left: Tensor, x: Tensor) -> list[Tensor]:
        return [(left > 1).any(), left - 1, torch.where(left > 0, x @ x, x)]

    return while_loop(square, (halvings > 0).any(), halvings, series)[-1]
