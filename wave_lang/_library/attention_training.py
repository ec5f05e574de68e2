"""Flash attention on `[B, H, tokens, depth]` with its backward pass, in linear memory."""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import sympy
import torch
from torch import Tensor

from wave_lang._ir.dtypes import DataType, f32, i32
from wave_lang._language.annotations import Memory
from wave_lang._language.constraints import TilingConstraint, WorkgroupConstraint
from wave_lang._language.ops import tiles
from wave_lang._language.ops.control import set_symbol
from wave_lang._language.ops.elementwise import exp2
from wave_lang._language.ops.loops import iterate
from wave_lang._language.ops.memory import read, write
from wave_lang._language.symbols import IndexExpr, get_workgroup_symbol, sym
from wave_lang._language.tracer import Tile
from wave_lang._library import flash
from wave_lang._library.factory import fitted, make_operator
from wave_lang._library.gemms import accumulate, mma_of
from wave_lang._library.training import wide
from wave_lang._torch.operator import KernelOperator
from wave_lang._torch.torch_op import make_shardable

B, H, Q, K, D, V, FIRST = sym.B, sym.H, sym.Q, sym.K, sym.D, sym.V, sym.FIRST
_TILE = fitted(64)


@dataclass(frozen=True)
class _Attention:
    dtype: DataType
    scale: float
    is_causal: bool

    def _scores(self, products: Tile, mask: Memory | None) -> Tile:
        scores = products + wide(mask) if mask else products
        is_past = tiles.self_index(K, i32) <= tiles.self_index(Q, i32)
        return flash.masked(is_past, scores) if self.is_causal else scores

    def attention(
        self,
        query: Memory,
        key: Memory,
        value: Memory,
        out: Memory,
        highest: Memory,
        share: Memory,
        mask: Memory | None = None,
    ) -> None:
        """`highest` is `row_max` and `share` is `1 / row_sum`: apart, as scores may be huge."""
        queries, softmax = wide(query) * self.scale, flash.Softmax.begin([B, H, Q], V, flash.LOG2E)
        softmax = replace(softmax, precision=self.dtype)
        last = softmax.over(
            K,
            lambda: self._scores(softmax.qk(K, wide(key), queries), mask),
            lambda: wide(value),
        )
        write(last.result(), out)
        write(last.row_max, highest)
        write(last.inverse_sum(), share)

    def _weights_and_gradient(
        self, x: Mapping[str, Memory], queries: Tile, keys: Tile, gradient: Tile, values: Tile
    ) -> tuple[Tile, Tile]:
        """The second is that of the scores. One of the first two tiles has the scale."""
        scores = self._scores(self._product(queries, keys, _zeros(Q, K)), x.get("mask"))
        weights = exp2((scores - read(x["highest"])) * flash.LOG2E) * read(x["share"])
        return weights, weights * (self._product(gradient, values, _zeros(Q, K)) - read(x["mean"]))

    def _product(self, a: Tile, b: Tile, acc: Tile) -> Tile:
        return mma_of(self.dtype, a, b, acc)

    def attention_to_keys(self, **x: Memory) -> None:
        """Of one tile of them. It adds to `grad_query` too, if it is given that."""
        keys, values = wide(x["key"]) * self.scale, wide(x["value"])
        if self.is_causal:
            set_symbol(FIRST, tiles.min(tiles.self_index(K, i32), dim=K))

        @iterate(Q, init_args=[_zeros(K, D), _zeros(K, V)])
        def sums(grad_keys: Tile, grad_values: Tile) -> tuple[Tile, Tile]:
            queries, gradient = wide(x["query"]), wide(x["grad_out"])
            weights, grad_scores = self._weights_and_gradient(x, queries, keys, gradient, values)
            if total := x.get("grad_query"):
                write(self._product(grad_scores, keys, read(total)), total)
            grad_keys = self._product(grad_scores, queries, grad_keys)
            return grad_keys, self._product(weights, gradient, grad_values)

        write(sums[0] * self.scale, x["grad_key"])
        write(sums[1], x["grad_value"])

    def attention_to_queries(self, **x: Memory) -> None:
        queries, gradient = wide(x["query"]) * self.scale, wide(x["grad_out"])

        def step(acc: Tile) -> Tile:
            keys, values = wide(x["key"]), wide(x["value"])
            _, grad_scores = self._weights_and_gradient(x, queries, keys, gradient, values)
            return self._product(grad_scores, keys, acc)

        write(accumulate(K, [B, H, Q, D], step) * self.scale, x["grad_query"])

    def attention_backward(self, **x: Memory) -> None:
        """A workgroup has a whole head, so that it alone adds to the gradient of its queries."""

        @iterate(K, init_args=[])
        def each_tile_of_keys() -> None:
            self.attention_to_keys(**x)


def _zeros(*dims: IndexExpr) -> Tile:
    return tiles.register([B, H, *dims], f32, 0.0)


def _has_few_threads(x: Tensor) -> bool:
    """Then heads alone keep them busy, and one kernel spares two of seven products."""
    return x.is_cpu


def attention_mean(out: Memory, grad_out: Memory, mean: Memory) -> None:
    """Of the gradients of a row's weights, by those weights."""
    write(tiles.sum(wide(out) * wide(grad_out), dim=V), mean)


@functools.cache
def attention_layer(
    dtype: DataType, scale: float, is_causal: bool, has_mask: bool
) -> KernelOperator:
    """The mask is `[B, H, Q, K]`, is added, and gets no gradient. The first result counts."""
    form, row, result = _Attention(dtype, scale, is_causal), ("BHQ", f32), ("BHQV", dtype)
    inputs = {"query": ("BHQD", dtype), "key": ("BHKD", dtype), "value": ("BHKV", dtype)}
    given = {**inputs, "mask": ("BHQK", dtype) if has_mask else None}
    rows = dict.fromkeys(["highest", "share"], row)
    steps = sympy.Min(get_workgroup_symbol(0) + 1, sympy.ceiling(K / _TILE)) if is_causal else None
    heads = [WorkgroupConstraint(H, 1, 1), WorkgroupConstraint(B, 1, 2)]
    by_queries = [WorkgroupConstraint(Q, _TILE, 0), *heads, TilingConstraint(K, _TILE, iters=steps)]
    forward = make_operator(form.attention, None, {**given, "out": result, **rows}, by_queries)
    mean = make_operator(attention_mean, None, {"out": result, "grad_out": result, "mean": row})
    needed = {**given, **rows, "mean": row, "grad_out": result}
    of_keys = {"grad_key": inputs["key"], "grad_value": inputs["value"]}

    def queries(step: IndexExpr) -> TilingConstraint:
        later = {"start": FIRST, "iters": sympy.ceiling((Q - FIRST) / step)} if is_causal else {}
        return TilingConstraint(Q, step, **later)

    whole = make_operator(
        form.attention_backward,
        None,
        {**needed, "grad_query": ("BHQD", f32), **of_keys},
        [
            WorkgroupConstraint(H, 1, 0),
            WorkgroupConstraint(B, 1, 1),
            TilingConstraint(K, _TILE),
            queries(_TILE),
        ],
    )
    by_keys = [WorkgroupConstraint(K, _TILE, 0), *heads, queries(fitted(32))]  # it has two sums
    to_keys = make_operator(form.attention_to_keys, None, needed | of_keys, by_keys)
    to_queries = make_operator(
        form.attention_to_queries, None, {**needed, "grad_query": inputs["query"]}, by_queries
    )

    def backward(known: dict[str, object], wanted: Collection[str]) -> dict[str, Tensor]:
        query, known = known["query"], {**known, **mean.call(known)}
        assert isinstance(query, Tensor)
        if not _has_few_threads(query):
            return to_keys.call(known) | to_queries.call(known)
        zeros = torch.zeros_like(query, dtype=torch.float32, memory_format=torch.contiguous_format)
        return whole.call({**known, "grad_query": zeros})

    forward.backward, forward.saved = backward, {*given, *rows, "out"}
    make_shardable(forward, mean, whole, to_keys, to_queries)
    return forward


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -math.inf)
