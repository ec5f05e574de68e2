"""Means and variances of f32 tiles, which keep their digits when the mean dwarfs the spread."""

import functools
import operator
from collections.abc import Iterable

import torch

from wave_lang._ir.dtypes import f32, f64
from wave_lang._language.ops import tiles
from wave_lang._language.ops.elementwise import cast, maximum, minimum
from wave_lang._language.symbols import IndexExpr
from wave_lang._language.tracer import Tile

_LARGEST = torch.finfo(torch.float32).max


def mean(x: Tile, dim: IndexExpr) -> Tile:
    """It is rounded once, so that of equal elements is their value."""
    return cast(tiles.sum(cast(x, f64), dim=dim) / dim, f32)


def moments(x: Tile, dim: IndexExpr) -> tuple[Tile, Tile]:
    """The mean and the variance for a norm, by the corrected two-pass algorithm, which is faster.

    The second pass also finds how far off the first one's mean was. Neither result is NaN for
    equal elements, however large.
    """
    rough = tiles.sum(x * (1.0 / tiles.scalar(dim, f32)), dim=dim)
    rough = maximum(minimum(rough, _LARGEST), -_LARGEST)
    centred = x - rough
    error, squares = (tiles.sum(y, dim=dim) / dim for y in (centred, centred * centred))
    return rough + error, maximum(squares - minimum(error * error, _LARGEST), 0.0)


def added(parts: Iterable[Tile]) -> Tile:
    return functools.reduce(operator.add, parts)
