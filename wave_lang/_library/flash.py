"""The flash attention loop: an online softmax over the keys, one tile of them at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from wave_lang._ir.dtypes import DataType, f32
from wave_lang._ir.graph import type_of
from wave_lang._language.ops import tiles
from wave_lang._language.ops.elementwise import cast, exp2, log2, select, tanh
from wave_lang._language.ops.loops import iterate
from wave_lang._language.symbols import IndexExpr, sym
from wave_lang._language.tracer import Tile
from wave_lang._library.gemms import mma_of
from wave_lang.errors import OptionError

LOG2E = math.log2(math.e)
# The maximum starts finite, so that a row masked with -inf never meets inf - inf.
LOWEST = torch.finfo(torch.float32).min


@dataclass(frozen=True)
class Softmax:
    """The state of an online softmax. `acc` is the weighted sum of values, not yet normalised."""

    rows: Sequence[IndexExpr]
    row_max: Tile
    row_sum: Tile
    acc: Tile
    bits_per_unit: float
    """A score of `s` weighs `2 ** (s * bits_per_unit)`."""
    is_thin: bool = False
    """Whether it has too few rows for a matmul to pay, so that it sums products along `D`."""
    precision: DataType | None = None
    """That of the model, if the tiles are wider."""

    @staticmethod
    def begin(
        rows: Sequence[IndexExpr], depth: IndexExpr, bits_per_unit: float = 1, is_thin: bool = False
    ) -> Softmax:
        row_max, row_sum = (tiles.register(rows, f32, x) for x in (LOWEST, 0.0))
        acc = tiles.register([*rows[:-1], depth, rows[-1]], f32, 0.0)
        return Softmax(rows, row_max, row_sum, acc, bits_per_unit, is_thin)

    def _weight(self, score: Tile) -> Tile:
        return exp2(score if self.bits_per_unit == 1 else score * self.bits_per_unit)

    def qk(self, axis: IndexExpr, keys: Tile, queries: Tile) -> Tile:
        if self.is_thin:
            return tiles.sum(keys * queries, dim=sym.D)
        zeros = tiles.register([*self.rows[:-1], axis, self.rows[-1]], f32, 0.0)
        return mma_of(self.precision, keys, queries, zeros, tag="mma_qk")

    def over(
        self,
        axis: IndexExpr,
        scores: Callable[[], Tile],
        values: Callable[[], Tile],
        gain: float = 1,
    ) -> Softmax:
        """Goes on through the keys along `axis`.

        Weights are rounded to the dtype of the values. A `gain` first spreads them over its range.
        """

        @iterate(axis, init_args=[self.row_max, self.row_sum, self.acc], tag="kv_loop")
        def state(old_max: Tile, old_sum: Tile, acc: Tile) -> tuple[Tile, Tile, Tile]:
            tile = scores()
            row_max = tiles.max(tile, old_max, dim=axis)
            rescale = self._weight(old_max - row_max)
            weights = self._weight(tile - row_max)
            weights = weights if gain == 1 else weights * gain
            row_sum = tiles.sum(weights, old_sum * rescale, dim=axis)
            value_tile = values()
            if self.is_thin:
                return row_max, row_sum, tiles.sum(value_tile * weights, acc * rescale, dim=axis)
            weights = cast(weights, dtype_of(value_tile))
            return (
                row_max,
                row_sum,
                mma_of(self.precision, value_tile, weights, acc * rescale, tag="mma_pv"),
            )

        return replace(self, row_max=state[0], row_sum=state[1], acc=state[2])

    def result(self) -> Tile:
        return self.acc * self.inverse_sum()

    def inverse_sum(self) -> Tile:
        """`1 / row_sum`, or 0 for a row that saw no key."""
        return select(self.row_sum == 0.0, 0.0, 1.0 / self.row_sum)

    def logsumexp(self) -> Tile:
        """In the unit of the scores."""
        logarithm = self.row_max + log2(self.row_sum) / self.bits_per_unit
        return select(self.row_sum == 0.0, LOWEST, logarithm)


def dtype_of(tile: Tile) -> DataType:
    return type_of(tile._node).dtype


def masked(is_seen: Tile, scores: Tile) -> Tile:
    return select(is_seen, scores, -math.inf)


def scaled_to_bits(products: Tile, scale: float, cap: float = 0.0) -> Tile:
    """Scores in base 2, soft-capped if `cap` is above 0."""
    if cap > 0:
        return tanh(products * (scale / cap)) * (cap * LOG2E)
    return products * (scale * LOG2E)


def heads_per_group(query_heads: int, kv_heads: int) -> int:
    if kv_heads < 1 or query_heads % kv_heads:
        raise OptionError(
            f"{query_heads} query heads cannot share {kv_heads} heads of keys and values",
            "make num_query_heads a multiple of num_kv_heads",
        )
    return query_heads // kv_heads
