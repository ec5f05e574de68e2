"""Flash attention, whose queries, keys, values and scores are formulas.

B is the batch, H the heads, Q the queries, K the keys, D the depth of queries and keys, and V the
depth of values. L has the later keys, if they lie apart from a cache.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import sympy
import torch
from torch import Tensor

from wave_lang._ir.dtypes import DataType, i32, to_torch
from wave_lang._language.annotations import Memory
from wave_lang._language.constraints import TilingConstraint, WorkgroupConstraint
from wave_lang._language.ops import tiles
from wave_lang._language.ops.control import set_symbol
from wave_lang._language.ops.memory import write
from wave_lang._language.symbols import get_workgroup_symbol, index_symbol, sym
from wave_lang._language.tracer import Tile
from wave_lang._library import flash
from wave_lang._library.factory import Declaration, fitted, make_operator
from wave_lang._library.formula import Inputs, OnTensors, OnTiles
from wave_lang._library.indexing import at, load
from wave_lang._library.terms import Below, Term, parts_of
from wave_lang._torch.operator import KernelOperator

_MOST = 64
_TILE = fitted(_MOST)


class Segment(NamedTuple):
    dim: str
    key: Term
    value: Term
    scores: Term
    """Of the product of a query and a key."""


@dataclass(frozen=True)
class Attention:
    inputs: Inputs
    query: Term
    segments: tuple[Segment, ...]
    out: str
    dtype: DataType
    is_safe: bool
    """Whether a row that sees no key gives zeros, and not NaN."""
    is_causal: bool = False
    ends: str | None = None
    """The dimensions of a tensor that says after how many keys all scores are -inf."""

    @property
    def batch(self) -> str:
        return "".join(dim for dim in "BH" if dim in self.out)

    def _skip_masked_keys(self, ends: Memory, dims: str) -> None:
        own = [index_symbol(dim) for dim in dims.replace("Q", "T")]
        place = {sym.E: get_workgroup_symbol(0) * _TILE + at(sym.T)}
        tile_dims = [sym.T, *(dim for dim in own if dim != sym.T)]
        end = load(ends, tile_dims, place if "Q" in dims else {sym.E: 0})
        set_symbol(sym.SEEN, tiles.max(end, dim=sym.T))

    def attended(
        self, softmax: flash.Softmax, given: Mapping[str, Memory], rows: str
    ) -> flash.Softmax:
        """After all the keys. `rows` has the dimensions of a head's queries."""

        def evaluated(term: Term, dims: str, *products: Tile) -> Tile:
            is_plain = not any(isinstance(x.op, Below) for x in parts_of(term))
            values = OnTiles(self.inputs, given, dims[0], in_range=is_plain)
            return values.spread(values(term, *products), dims)

        def scores(own: Segment) -> Tile:
            products = softmax.qk(index_symbol(own.dim), evaluated(own.key, own.dim + "D"), queries)
            tile = evaluated(own.scores, rows[0], products)
            if not self.is_causal:
                return tile
            is_past = tiles.self_index(sym.K, i32) <= tiles.self_index(sym.Q, i32)
            return flash.masked(is_past, tile)

        queries = evaluated(self.query, rows)
        for own in self.segments:
            values = functools.partial(evaluated, own.value, own.dim + "V")
            softmax = softmax.over(index_symbol(own.dim), functools.partial(scores, own), values)
        return softmax

    def attention(self, out: Memory, ends: Memory | None = None, **given: Memory) -> None:
        if self.ends is not None:
            assert ends is not None
            self._skip_masked_keys(ends, self.ends)
        start = flash.Softmax.begin([*map(index_symbol, self.batch), sym.Q], sym.V, flash.LOG2E)
        last = self.attended(replace(start, precision=self.dtype), given, "QD")
        write(last.result() if self.is_safe else last.acc * (1.0 / last.row_sum), out)

    def scores_and_values(
        self, given: Mapping[str, Tensor], batch: str, rows: str
    ) -> tuple[Tensor, Tensor]:
        def evaluated(term: Term, dims: str, *products: Tensor) -> Tensor:
            values = OnTensors(self.inputs, given, batch + dims)
            return values.whole(values(term, *products), batch + dims)

        query, scores, values = evaluated(self.query, rows + "D"), [], []
        for own in self.segments:
            products = query @ evaluated(own.key, "D" + own.dim)
            scores.append(evaluated(own.scores, rows + own.dim, products))
            values.append(evaluated(own.value, own.dim + "V"))
        if len(self.segments) == 1:
            return scores[0], values[0]
        return torch.cat(scores, -1), torch.cat(values, -2)

    def reference(self, ends: Tensor | None = None, **given: Tensor) -> Tensor:
        scores, values = self.scores_and_values(given, self.batch, "Q")
        if self.is_causal:
            queries, keys = map(torch.arange, scores.shape[-2:])
            scores = scores.masked_fill(keys > queries[:, None], -math.inf)
        weights = scores.softmax(-1)
        if self.is_safe:
            weights = weights.masked_fill(scores.amax(-1, keepdim=True) == -math.inf, 0.0)
        result: Tensor = weights @ values
        order = [(self.batch + "QV").index(dim) for dim in self.out]
        return result.permute(order).to(to_torch(self.dtype))


@functools.cache
def attention_operator(form: Attention) -> KernelOperator:
    steps, later, subs = None, None, dict(form.inputs.sizes)
    parameters: dict[str, Declaration] = dict(form.inputs.parameters())
    if form.is_causal:
        steps = sympy.Min(get_workgroup_symbol(0) + 1, sympy.ceiling(sym.K / _TILE))
    elif form.ends is not None:
        seen = sympy.Min(sym.SEEN, sym.K) if form.segments[1:] else sym.SEEN
        steps, later = (sympy.ceiling(x / _TILE) for x in (seen, sympy.Max(sym.SEEN - sym.K, 0)))
        subs["T"] = _MOST if "Q" in form.ends else 1
        parameters["ends"] = form.ends.replace("Q", "") + "E", i32
    constraints = [
        WorkgroupConstraint(sym.Q, _TILE, 0),
        WorkgroupConstraint(sym.V, _TILE, 1),
        *(WorkgroupConstraint(index_symbol(d), 1, 2 + i) for i, d in enumerate(form.batch[::-1])),
        TilingConstraint(sym.K, _TILE, iters=steps),
        *(TilingConstraint(sym.L, _TILE, iters=later) for _ in form.segments[1:]),
    ]
    parameters["out"] = form.out, form.dtype
    return make_operator(form.attention, form.reference, parameters, constraints, subs=subs)
