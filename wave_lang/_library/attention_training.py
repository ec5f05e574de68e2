"""Flash attention on `[B, H, tokens, depth]` with its backward pass, in linear memory."""

import functools
import math
from collections.abc import Collection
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
from wave_lang._library.gemms import mma_of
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

    def attention_backward(self, mask: Memory | None = None, **x: Memory) -> None:
        """A workgroup has a whole head, so that it alone adds to the gradient of its queries."""

        def zeros(*dims: IndexExpr) -> Tile:
            return tiles.register([B, H, *dims], f32, 0.0)

        @iterate(K, init_args=[])
        def each_tile_of_keys() -> None:
            keys, values = wide(x["key"]) * self.scale, wide(x["value"])
            if self.is_causal:
                set_symbol(FIRST, tiles.min(tiles.self_index(K, i32), dim=K))

            @iterate(Q, init_args=[zeros(K, D), zeros(K, V)])
            def sums(grad_keys: Tile, grad_values: Tile) -> tuple[Tile, Tile]:
                queries, gradient = wide(x["query"]), wide(x["grad_out"])
                scores = self._scores(mma_of(self.dtype, queries, keys, zeros(Q, K)), mask)
                weights = exp2((scores - read(x["highest"])) * flash.LOG2E) * read(x["share"])
                grad_scores = weights * (
                    mma_of(self.dtype, gradient, values, zeros(Q, K)) - read(x["mean"])
                )
                write(mma_of(self.dtype, grad_scores, keys, read(x["grad_query"])), x["grad_query"])
                grad_keys = mma_of(self.dtype, grad_scores, queries, grad_keys)
                return grad_keys, mma_of(self.dtype, weights, gradient, grad_values)

            write(sums[0] * self.scale, x["grad_key"])
            write(sums[1], x["grad_value"])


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
    forward = make_operator(
        form.attention,
        None,
        {**given, "out": result, **rows},
        [
            WorkgroupConstraint(Q, _TILE, 0),
            WorkgroupConstraint(H, 1, 1),
            WorkgroupConstraint(B, 1, 2),
            TilingConstraint(K, _TILE, iters=steps),
        ],
    )
    mean = make_operator(attention_mean, None, {"out": result, "grad_out": result, "mean": row})
    found = {"grad_query": ("BHQD", f32), "grad_key": inputs["key"], "grad_value": inputs["value"]}
    later = {"start": FIRST, "iters": sympy.ceiling((Q - FIRST) / _TILE)} if is_causal else {}
    main = make_operator(
        form.attention_backward,
        None,
        {**given, **rows, "mean": row, "grad_out": result, **found},
        [
            WorkgroupConstraint(H, 1, 0),
            WorkgroupConstraint(B, 1, 1),
            TilingConstraint(K, _TILE),
            TilingConstraint(Q, _TILE, **later),
        ],
    )

    def backward(known: dict[str, object], wanted: Collection[str]) -> dict[str, Tensor]:
        query = known["query"]
        assert isinstance(query, Tensor)
        zeros = torch.zeros_like(query, dtype=torch.float32, memory_format=torch.contiguous_format)
        return main.call({**known, **mean.call(known), "grad_query": zeros})

    forward.backward, forward.saved = backward, {*given, *rows, "out"}
    make_shardable(forward, mean, main)
    return forward


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -math.inf)
