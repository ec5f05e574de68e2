"""The flash attention loop: a softmax over the keys, one tile of them at a time."""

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
from wave_lang._language.symbols import IndexExpr
from wave_lang._language.tracer import Tile
from wave_lang.errors import OptionError

LOG2E = math.log2(math.e)
# The maximum starts finite, so that a row masked with -inf never meets inf - inf.
_LOWEST = torch.finfo(torch.float32).min


@dataclass(frozen=True)
class Softmax:
    """A running softmax of each row's scores, and the sum of values that it weighs."""

    rows: Sequence[IndexExpr]
    highest: Tile
    total: Tile
    weighed: Tile
    bits_per_unit: float
    """A score of `s` weighs `2 ** (s * bits_per_unit)`."""

    @staticmethod
    def begin(rows: Sequence[IndexExpr], depth: IndexExpr, bits_per_unit: float = 1) -> Softmax:
        highest, total = (tiles.register(rows, f32, x) for x in (_LOWEST, 0.0))
        weighed = tiles.register([*rows[:-1], depth, rows[-1]], f32, 0.0)
        return Softmax(rows, highest, total, weighed, bits_per_unit)

    def _weight(self, score: Tile) -> Tile:
        return exp2(score if self.bits_per_unit == 1 else score * self.bits_per_unit)

    def products(self, axis: IndexExpr, keys: Tile, queries: Tile) -> Tile:
        zeros = tiles.register([*self.rows[:-1], axis, self.rows[-1]], f32, 0.0)
        return tiles.mma(keys, queries, zeros, tag="mma_qk")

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

        @iterate(axis, init_args=[self.highest, self.total, self.weighed], tag="kv_loop")
        def state(old_highest: Tile, old_total: Tile, weighed: Tile) -> tuple[Tile, Tile, Tile]:
            tile = scores()
            highest = tiles.max(tile, old_highest, dim=axis)
            decay, weights = self._weight(old_highest - highest), self._weight(tile - highest)
            weights = weights if gain == 1 else weights * gain
            total = tiles.sum(weights, old_total * decay, dim=axis)
            factor = values()
            weights = cast(weights, dtype_of(factor))
            return highest, total, tiles.mma(factor, weights, weighed * decay, tag="mma_pv")

        return replace(self, highest=state[0], total=state[1], weighed=state[2])

    def result(self) -> Tile:
        """Zeros for a row that saw no key."""
        return self.weighed * self.share()

    def share(self) -> Tile:
        """Of a row's weight, what a key with the highest score has."""
        return select(self.total == 0.0, 0.0, 1.0 / self.total)

    def log_total(self) -> Tile:
        """The score that weighs as much as all of a row's together."""
        logarithm = self.highest + log2(self.total) / self.bits_per_unit
        return select(self.total == 0.0, _LOWEST, logarithm)


def dtype_of(tile: Tile) -> DataType:
    return type_of(tile._node).dtype


def hidden_unless(is_seen: Tile, scores: Tile) -> Tile:
    return select(is_seen, scores, -math.inf)


def scaled_to_bits(products: Tile, scale: float, cap: float = 0.0) -> Tile:
    """With a cap, scores are squeezed smoothly to within it."""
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
