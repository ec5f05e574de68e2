"""Attention in two kernels, for few queries and many keys.

The first gives each split of the keys a workgroup, which writes its own result and the logarithm
of its weight. The second merges those.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import sympy

from wave_lang._ir.dtypes import i64
from wave_lang._jit.kernel import WaveKernel
from wave_lang._language.constraints import Constraint, TilingConstraint
from wave_lang._language.ops import tiles
from wave_lang._language.ops.control import set_symbol
from wave_lang._language.ops.elementwise import minimum
from wave_lang._language.ops.memory import read, write
from wave_lang._language.symbols import IndexExpr, sym
from wave_lang._language.tracer import Tile
from wave_lang._library import flash
from wave_lang._library.factory import Dims, block, hardware, make_kernel, shared_out
from wave_lang._library.indexing import Place, at, load, store

U, GROUP = sym.U, sym.GROUP
"""The splits, and the query heads that share a head of keys."""


@dataclass(frozen=True)
class SplitAttention:
    rows: Dims
    """The dimensions of the queries, less their depth. The last are the rows of the products."""
    keys: IndexExpr
    key_depth: IndexExpr
    value_depth: IndexExpr
    mma_type: Any
    adjust: Callable[[Tile], Tile] = lambda products: products
    heads: Place = field(default_factory=dict)
    """A query's head, if `rows` has a head of keys and `GROUP` in its place."""

    def split(
        self,
        q: Any,
        k: Any,
        v: Any,
        output: Any,
        output_max: Any,
        tokens: Callable[[], Place] = dict,
    ) -> None:
        """The body of the first kernel, after `choose_keys`."""
        rows, batch = self.rows, self.rows[:-1]
        queries = load(q, [*rows, self.key_depth], self.heads)
        softmax = flash.Softmax.begin(rows, self.value_depth)

        def factor(memory: Any, depth: IndexExpr) -> Tile:
            return load(memory, [*batch, self.keys, depth], tokens())

        softmax = softmax.over(
            self.keys,
            lambda: self.adjust(softmax.products(self.keys, factor(k, self.key_depth), queries)),
            lambda: factor(v, self.value_depth),
        )
        store(softmax.log_total(), output_max, [U, *rows], self.heads)
        store(softmax.result(), output, [U, *rows, self.value_depth], self.heads)

    def choose_keys(self, first: Any, end: Any, length: Any = None) -> None:
        """This workgroup's split of the keys from `first` to `end`: by default, an even share."""
        first, end = (x if isinstance(x, Tile) else tiles.scalar(x, i64) for x in (first, end))
        if length is None:
            length = tiles.apply_expr(end - first, lambda count: sympy.ceiling(count / U))
        start = first + tiles.self_index(U, flash.dtype_of(first)) * length
        set_symbol(sym.SPLIT_START, start)
        set_symbol(self.keys, minimum(start + length, end))

    def first_kernel(self, body: Callable[..., None], parameters: dict[str, Any]) -> WaveKernel:
        step = block(self.keys)
        steps = sympy.ceiling((self.keys - sym.SPLIT_START) / step)
        constraints: list[Constraint] = [
            *shared_out(*reversed(self.rows), self.value_depth, U),
            TilingConstraint(self.keys, step, iters=steps, start=sym.SPLIT_START),
            hardware(self.mma_type, [U]),
        ]
        return make_kernel(body, parameters, constraints)


def grouped_heads(kv_heads: IndexExpr) -> IndexExpr:
    return at(kv_heads) * GROUP + at(GROUP)


def merging_kernel(
    parameters: dict[str, Any], rows: Dims, depth: IndexExpr, mma_type: Any
) -> WaveKernel:
    """It is attention again, with the splits as keys and their logarithms as scores."""

    def phase_1(logits: Any, logits_max: Any, output: Any, **unused: Any) -> None:
        softmax = flash.Softmax.begin(rows, depth)
        write(softmax.over(U, lambda: read(logits_max), lambda: read(logits)).result(), output)

    constraints = [*shared_out(depth, *reversed(rows)), TilingConstraint(U, 16), hardware(mma_type)]
    return make_kernel(phase_1, parameters, constraints)
