"""Winograd's convolution F(m, 3), for images whose channels come last.

The image is cut into patches that each give m by m pixels. A kernel transforms the patches, a
batched matmul multiplies them by transformed filters, and a third kernel transforms the products.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch
import torch.nn.functional as F
from numpy.polynomial import polynomial
from torch import Tensor

from wave_lang._ir.dtypes import f32, i32
from wave_lang._language.annotations import Memory
from wave_lang._language.constraints import TilingConstraint, WorkgroupConstraint
from wave_lang._language.ops import tiles
from wave_lang._language.ops.control import conditional
from wave_lang._language.ops.elementwise import select
from wave_lang._language.ops.memory import read, write
from wave_lang._language.symbols import IndexExpr, sym
from wave_lang._language.tracer import Tile
from wave_lang._library.convolution import delinearize
from wave_lang._library.factory import fitted, make_operator
from wave_lang._library.formula import Inputs, OnTensors, OnTiles
from wave_lang._library.gemms import sum_over_k
from wave_lang._library.indexing import at, load, store
from wave_lang._library.terms import Term
from wave_lang._library.windows import Window
from wave_lang._torch.operator import KernelOperator

B, C, K, N, P, U, V = sym.B, sym.C, sym.K, sym.N, sym.P, sym.U, sym.V
Matrix = Sequence[Sequence[float]]
# Where the polynomials are evaluated, besides infinity. These round less than 1 and 2 do.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
PIXELS = tuple(_POINTS)
_CHECKED_TOGETHER = 128  # filters, or patches of fewer filters


@functools.cache
def _matrices(pixels: int) -> tuple[Matrix, Matrix, Matrix]:
    """Toom and Cook's, for the image, the filters and the products."""
    points = _POINTS[pixels]
    others = [[x for x in points if x != own] for own in points]
    image = [[*polynomial.polyfromroots(x).tolist(), 0] for x in others]
    scales = [math.prod(own - x for x in rest) for own, rest in zip(points, others, strict=True)]
    filters = [[own**i / by for i in range(3)] for own, by in zip(points, scales, strict=True)]
    products = [[*(x**i for x in points), i == pixels - 1] for i in range(pixels)]
    return [*image, polynomial.polyfromroots(points).tolist()], [*filters, [0, 0, 1]], products


def _combined(row: Sequence[float], values: Sequence[Any]) -> Any:
    """The even and the odd terms are summed apart, so that opposite points share both sums."""
    total = None
    for half in (0, 1):
        if pairs := [(c, x) for c, x in zip(row[half::2], values[half::2], strict=True) if c]:
            sign = math.copysign(1, pairs[-1][0])
            first, *rest = (x if c == sign else x * (c * sign) for c, x in pairs)
            own = sum(rest, first)
            if total is None:
                total = own if sign > 0 else -own
            else:
                total = total + own if sign > 0 else total - own
    return total


def _transformed(matrix: Matrix, square: Sequence[Sequence[Any]]) -> list[Any]:
    """`matrix @ square @ matrix.T`, flattened, of tiles or of tensors."""
    columns = [[_combined(own, row) for row in square] for own in matrix]
    return [_combined(own, column) for own in matrix for column in columns]


def transformed_filters(weight: Tensor, pixels: int) -> Tensor:
    """From `[N, C, 3, 3]` to `[P, N, C]`."""
    both = torch.tensor(np.kron(*[_matrices(pixels)[1]] * 2), device=weight.device)
    return (both @ weight.double().reshape(-1, 9).t()).float().reshape(-1, *weight.shape[:2])


@dataclass(frozen=True)
class Patches:
    window: Window
    pixels: int
    """Along each side of a patch's part of the result."""
    spare: int = 0
    """Patches of zeros, which keep a patch's points out of the same sets of the cache."""

    @property
    def side(self) -> int:
        return self.pixels + 2

    @property
    def counts(self) -> list[IndexExpr]:
        return [B, *((n + self.pixels - 1) // self.pixels for n in self.window.result)]

    @property
    def dim(self) -> IndexExpr:
        return math.prod(self.counts) + self.spare

    def corner(self) -> list[IndexExpr]:
        """The image that a patch is from, and its first pixel in the result."""
        batch, *place = delinearize(at(self.dim), self.counts)
        return [batch, *(x * self.pixels for x in place)]


@functools.cache
def patches_operator(patches: Patches) -> KernelOperator:
    """From the image to `[P, T, C]`: each point of each transformed patch."""
    window, side, dims = patches.window, patches.side, [patches.dim, C]
    matrix = _matrices(patches.pixels)[0]

    def winograd_patches(image: Memory, out: Memory) -> None:
        batch, *corner = patches.corner()
        square = [
            [load(image, dims, {B: batch, **window.place(corner, (y, x))}) for x in range(side)]
            for y in range(side)
        ]
        for point, found in enumerate(_transformed(matrix, square)):
            store(found, out, dims, {P: sympy.Integer(point)})

    def reference(image: Tensor) -> Tensor:
        step, x = patches.pixels, window.padded(image, 0)
        x = F.pad(x, (0, 0, 0, step - 1, 0, step - 1))
        for axis in (-2, -3):
            count = (x.shape[axis] - 2) // step
            places = torch.arange(count) * step
            x = torch.stack(
                [
                    _combined(row, [x.index_select(axis, places + i) for i in range(side)])
                    for row in matrix
                ]
            )
        return F.pad(x.reshape(side * side, -1, x.shape[-1]), (0, 0, 0, patches.spare))

    parameters = {"image": ([B, *window.image, C], f32), "out": ([P, *dims], f32)}
    operator = make_operator(winograd_patches, reference, parameters, subs={"P": side * side})
    operator.writes_all = True
    return operator


@functools.cache
def products_operator() -> KernelOperator:
    def winograd_products(patches: Memory, filters: Memory, out: Memory) -> None:
        def step(acc: Tile) -> Tile:
            return tiles.mma(read(patches), read(filters), acc)

        write(sum_over_k(step, [P, sym.M, N]), out)

    def reference(patches: Tensor, filters: Tensor) -> Tensor:
        return torch.bmm(patches, filters.transpose(1, 2))

    parameters = {"patches": ("PMK", f32), "filters": ("PNK", f32), "out": ("PMN", f32)}
    return make_operator(winograd_products, reference, parameters)


@functools.cache
def pixels_operator(
    patches: Patches, channels: int, filters: int, inputs: Inputs, epilogue: Term
) -> KernelOperator:
    """From the products to `[B, Y, X, N]`.

    A NaN or an infinity would spread over its patch, so patches that have one are convolved
    directly, with the `weight`, which is `[K, N]`.
    """
    window, side, dims = patches.window, patches.side, [patches.dim, U, V, N]
    rows, columns = window.result
    aliases = {"Y": rows, "X": columns}

    def coefficients(dim: IndexExpr) -> list[Tile]:
        first, *others = _matrices(patches.pixels)[2]
        found = [tiles.scalar(float(x), f32) for x in first]
        for number, row in enumerate(others, 1):
            is_own = tiles.self_index(dim, i32) == number
            found = [select(is_own, float(x), y) for x, y in zip(row, found, strict=True)]
        return found

    def weighted(factors: Sequence[Tile], values: Sequence[Tile]) -> Tile:
        return functools.reduce(
            Tile.__add__, itertools.starmap(Tile.__mul__, zip(values, factors, strict=True))
        )

    def winograd_pixels(
        products: Memory, image: Memory, weight: Memory, out: Memory, **given: Memory
    ) -> None:
        points = [load(products, [patches.dim, N], {P: sympy.Integer(i)}) for i in range(side**2)]
        down, across = coefficients(U), coefficients(V)
        acc = weighted(across, [weighted(down, points[x::side]) for x in range(side)])
        acc = tiles.broadcast(acc, dims)
        batch, top, left = patches.corner()
        pixel = [top + at(U), left + at(V)]
        *tap, channel = delinearize(at(K), [3, 3, channels])

        def step(total: Tile) -> Tile:
            place = {B: batch, **window.place(pixel, tap), C: channel}
            return tiles.sum(load(image, [*dims[:3], K], place) * read(weight), total, dim=K)

        total = acc
        for dim in (V, U, patches.dim, N):
            total = tiles.sum(total, dim=dim)
        acc = conditional(total - total != 0.0, [acc])(lambda: sum_over_k(step, dims))
        places = dict(zip("BYX", [batch, *pixel], strict=True))
        values = OnTiles(inputs, given, "N", aliases, places, dims)
        store(values(epilogue, acc), out, dims, {B: batch, rows: pixel[0], columns: pixel[1]})

    def reference(products: Tensor, image: Tensor, weight: Tensor, **given: Tensor) -> Tensor:
        acc = window.convolved(image, weight.reshape(3, 3, channels, -1).permute(3, 2, 0, 1), 1)
        return OnTensors(inputs, given, "BYXN")(epilogue, acc)  # type: ignore[no-any-return]

    parameters = {
        "products": ([P, patches.dim, N], f32),
        "image": ([B, *window.image, C], f32),
        "weight": ("KN", f32),
        **inputs.parameters(),
        "out": ("BYXN", f32),
    }
    constraints = [
        WorkgroupConstraint(N, fitted(min(filters, _CHECKED_TOGETHER)), 0),
        WorkgroupConstraint(patches.dim, max(_CHECKED_TOGETHER // filters, 1), 1),
        TilingConstraint(K, 32),
    ]
    subs = {"U": patches.pixels, "V": patches.pixels}
    operator = make_operator(
        winograd_pixels, reference, parameters, constraints, subs=subs, aliases=aliases
    )
    operator.writes_all = True
    return operator
