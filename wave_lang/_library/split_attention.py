"""Attention in two kernels, for few queries and many keys.

The first gives each split of the keys a workgroup, which writes its own result and its
logsumexp. The second merges those.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import sympy

from wave_lang._ir.dtypes import i64
from wave_lang._jit.kernel import WaveKernel
from wave_lang._language.annotations import Memory
from wave_lang._language.constraints import Constraint, MMAHint, TilingConstraint
from wave_lang._language.ops import tiles
from wave_lang._language.ops.control import set_symbol
from wave_lang._language.ops.elementwise import minimum
from wave_lang._language.ops.memory import read, write
from wave_lang._language.symbols import IndexExpr, IndexLike, sym
from wave_lang._language.tracer import Tile
from wave_lang._library import flash
from wave_lang._library.factory import Dims, Parameters, block, hardware, make_kernel, shared_out
from wave_lang._library.indexing import Place, at, load, store

U, GROUP = sym.U, sym.GROUP
"""The splits, and the query heads that share a head of keys."""


@dataclass(frozen=True)
class SplitAttention:
    rows: Dims
    """The dimensions of the queries, less their depth. The last are the rows of the matmuls."""
    keys: IndexExpr
    key_depth: IndexExpr
    value_depth: IndexExpr
    mma_type: MMAHint
    adjust: Callable[[Tile], Tile] = lambda products: products
    heads: Place = field(default_factory=dict)
    """A query's head, if `rows` has a head of keys and `GROUP` in its place."""

    def split(
        self,
        q: Memory,
        k: Memory,
        v: Memory,
        output: Memory,
        output_max: Memory,
        tokens: Callable[[], Place] = dict,
    ) -> None:
        """The body of the first kernel, after `choose_keys`."""
        rows, batch = self.rows, self.rows[:-1]
        queries = load(q, [*rows, self.key_depth], self.heads)
        softmax = flash.Softmax.begin(rows, self.value_depth)

        def operand(memory: Memory, depth: IndexExpr) -> Tile:
            return load(memory, [*batch, self.keys, depth], tokens())

        softmax = softmax.over(
            self.keys,
            lambda: self.adjust(softmax.qk(self.keys, operand(k, self.key_depth), queries)),
            lambda: operand(v, self.value_depth),
        )
        store(softmax.logsumexp(), output_max, [U, *rows], self.heads)
        store(softmax.result(), output, [U, *rows, self.value_depth], self.heads)

    def choose_keys(
        self, first: IndexLike | Tile, end: IndexLike | Tile, length: IndexExpr | Tile | None = None
    ) -> None:
        """This workgroup's split of the keys from `first` to `end`: by default, an even share."""
        first, end = (x if isinstance(x, Tile) else tiles.scalar(x, i64) for x in (first, end))
        if length is None:
            length = tiles.apply_expr(end - first, lambda count: sympy.ceiling(count / U))
        start = first + tiles.self_index(U, flash.dtype_of(first)) * length
        set_symbol(sym.SPLIT_START, start)
        set_symbol(self.keys, minimum(start + length, end))

    def first_kernel(self, body: Callable[..., None], parameters: Parameters) -> WaveKernel:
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
    parameters: Parameters, rows: Dims, depth: IndexExpr, mma_type: MMAHint
) -> WaveKernel:
    """It is attention again, with the splits as keys and their logsumexps as scores."""

    def phase_1(logits: Memory, logits_max: Memory, output: Memory, **unused: Memory) -> None:
        softmax = flash.Softmax.begin(rows, depth)
        write(softmax.over(U, lambda: read(logits_max), lambda: read(logits)).result(), output)

    constraints = [*shared_out(depth, *reversed(rows)), TilingConstraint(U, 16), hardware(mma_type)]
    return make_kernel(phase_1, parameters, constraints)
