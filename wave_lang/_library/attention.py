"""Flash attention, whose queries, keys, values and scores are formulas.

B is the batch, H the heads, Q the queries, K the keys, D the depth of queries and keys, and V the
depth of values.
"""

import functools
import math
from dataclasses import dataclass

import sympy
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
from wave_lang._library.terms import Term
from wave_lang._torch.operator import KernelOperator

_MOST = 64
_TILE = fitted(_MOST)


@dataclass(frozen=True)
class Attention:
    inputs: Inputs
    query: Term
    key: Term
    value: Term
    scores: Term
    """Of the product of a query and a key."""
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

    def attention(self, out: Memory, ends: Memory | None = None, **given: Memory) -> None:
        def operand(term: Term, dims: str) -> Tile:
            values = OnTiles(self.inputs, given, dims[0])
            return values.spread(values(term), dims)

        def scores() -> Tile:
            products = softmax.qk(sym.K, operand(self.key, "KD"), queries)
            tile: Tile = OnTiles(self.inputs, given, "Q")(self.scores, products)
            if not self.is_causal:
                return tile
            is_past = tiles.self_index(sym.K, i32) <= tiles.self_index(sym.Q, i32)
            return flash.masked(is_past, tile)

        if self.ends is not None:
            assert ends is not None
            self._skip_masked_keys(ends, self.ends)
        queries = operand(self.query, "QD")
        softmax = flash.Softmax.begin([*map(index_symbol, self.batch), sym.Q], sym.V, flash.LOG2E)
        last = softmax.over(sym.K, scores, lambda: operand(self.value, "KV"))
        write(last.result() if self.is_safe else last.acc * (1.0 / last.row_sum), out)

    def reference(self, ends: Tensor | None = None, **given: Tensor) -> Tensor:
        def operand(term: Term, dims: str) -> Tensor:
            values = OnTensors(self.inputs, given, self.batch + dims)
            return values.whole(values(term), self.batch + dims)

        values = OnTensors(self.inputs, given, self.batch + "QK")
        scores = values(self.scores, operand(self.query, "QD") @ operand(self.key, "DK"))
        if self.is_causal:
            scores = scores.masked_fill(values.coordinate("K") > values.coordinate("Q"), -math.inf)
        weights = scores.softmax(-1)
        if self.is_safe:
            weights = weights.masked_fill(scores.amax(-1, keepdim=True) == -math.inf, 0.0)
        result: Tensor = weights @ operand(self.value, "KV")
        order = [(self.batch + "QV").index(dim) for dim in self.out]
        return result.permute(order).to(to_torch(self.dtype))


@functools.cache
def attention_operator(form: Attention) -> KernelOperator:
    steps, subs = None, dict(form.inputs.sizes)
    parameters: dict[str, Declaration] = dict(form.inputs.parameters())
    if form.is_causal:
        steps = sympy.Min(get_workgroup_symbol(0) + 1, sympy.ceiling(sym.K / _TILE))
    elif form.ends is not None:
        steps, subs["T"] = sympy.ceiling(sym.SEEN / _TILE), _MOST if "Q" in form.ends else 1
        parameters["ends"] = form.ends.replace("Q", "") + "E", i32
    constraints = [
        WorkgroupConstraint(sym.Q, _TILE, 0),
        WorkgroupConstraint(sym.V, _TILE, 1),
        *(WorkgroupConstraint(index_symbol(d), 1, 2 + i) for i, d in enumerate(form.batch[::-1])),
        TilingConstraint(sym.K, _TILE, iters=steps),
    ]
    parameters["out"] = form.out, form.dtype
    return make_operator(form.attention, form.reference, parameters, constraints, subs=subs)
