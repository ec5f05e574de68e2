"""Attention over sequences of different lengths, whose tokens lie one after another."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import sympy

from wave_lang._ir.dtypes import DataType, i8, i32, i64
from wave_lang._jit.kernel import WaveKernel
from wave_lang._language.annotations import Memory, SymbolBind
from wave_lang._language.constraints import (
    Constraint,
    MMAHint,
    TilingConstraint,
    WaveConstraint,
    WorkgroupConstraint,
)
from wave_lang._language.ops.control import set_symbol
from wave_lang._language.ops.elementwise import minimum
from wave_lang._language.ops.loops import iterate
from wave_lang._language.ops.memory import read
from wave_lang._language.ops.tiles import scalar, self_index
from wave_lang._language.symbols import IndexExpr, IndexLike, get_workgroup_symbol, sym
from wave_lang._language.tracer import Tile
from wave_lang._library import flash
from wave_lang._library.arguments import check_counts, check_shape, scale_or_default
from wave_lang._library.dense_attention import bias_table, relative_bias
from wave_lang._library.factory import (
    Parameters,
    Subs,
    any_length,
    block,
    fitted,
    hardware,
    make_kernel,
    plain,
    settings,
)
from wave_lang._library.indexing import at, load, store
from wave_lang._library.shapes import D_KV, D_Q, H_KV, N_KV, N_Q, AttentionShape, H

S, FIRST, LONGEST = sym.S, sym.FIRST_TOKEN, sym.MAX_EXTEND_SEQ_LEN
SKIPPED, LENGTH = sym.SKIPPED_QUERIES, sym.SEQUENCE_LENGTH
"""How many of its sequence's queries come before the grid's first, and how many it has."""
Shape = Sequence[int]


@dataclass(frozen=True)
class RaggedAttention:
    shape: AttentionShape
    mma_type: MMAHint
    q_shape: Shape
    k_shape: Shape
    v_shape: Shape
    o_shape: Shape
    dtype: DataType
    output_dtype: DataType
    size_dtype: DataType
    waves: int = 4

    def __post_init__(self) -> None:
        shape = self.shape
        check_counts(num_waves=self.waves)
        check_shape("q_shape", self.q_shape, [0, shape.num_query_heads, shape.head_size])
        tokens = self.q_shape[0] if isinstance(self.q_shape[0], int) else 0
        check_shape("o_shape", self.o_shape, [tokens, shape.num_query_heads, shape.head_size_kv])

    def subs(self, queries: int = 64) -> Subs:
        shape = self.shape
        sizes = {H: shape.num_query_heads, H_KV: shape.num_kv_heads}
        sizes |= {D_Q: shape.head_size, D_KV: shape.head_size_kv}
        tiles = {N_Q: math.lcm(queries, self.waves), N_KV: 96, D_KV: shape.head_size_kv}
        return settings(sizes, {**tiles, H: 1, S: 1})

    @property
    def _query_tile(self) -> IndexExpr:
        return fitted(block(N_Q), self.waves)

    @property
    def _first_query(self) -> IndexExpr:
        return get_workgroup_symbol(0) * self._query_tile

    def _query_tiles(self, longest: IndexExpr) -> IndexExpr:
        return sympy.Max(sympy.ceiling(longest / self._query_tile), 1)

    def _tokens(self) -> Parameters:
        return {
            "q": any_length([N_Q, H, D_Q], self.dtype, self.q_shape),
            **self._keys_and_values("k", "v", self.k_shape, self.v_shape),
        }

    def _keys_and_values(self, k: str, v: str, k_shape: Shape, v_shape: Shape) -> Parameters:
        shape = self.shape
        check_shape(f"{k}_shape", k_shape, [0, shape.num_kv_heads, shape.head_size])
        check_shape(f"{v}_shape", v_shape, [0, shape.num_kv_heads, shape.head_size_kv])
        return {
            k: any_length([N_KV, H_KV, D_Q], self.dtype, k_shape, staged=True),
            v: any_length([N_KV, H_KV, D_KV], self.dtype, v_shape, staged=True),
        }

    def _kernel(
        self,
        body: Callable[..., None],
        inputs: Parameters,
        longest: IndexExpr,
        sequences: IndexExpr,
    ) -> WaveKernel:
        constraints: list[Constraint] = [
            WorkgroupConstraint(N_Q, self._query_tile, 0, iters=self._query_tiles(longest)),
            WorkgroupConstraint(D_KV, block(D_KV), 1),
            WorkgroupConstraint(H, block(H), 2),
            WorkgroupConstraint(S, block(S), 3, iters=sequences),
            WaveConstraint(N_Q, self._query_tile / self.waves),
            TilingConstraint(N_KV, fitted(block(N_KV))),
            hardware(self.mma_type, [H, S]),
        ]
        result = any_length([N_Q, H, D_KV], self.output_dtype, self.o_shape)
        return make_kernel(body, {**self._tokens(), **inputs, "c": result}, constraints)

    def _sequence(
        self,
        q: Memory,
        c: Memory,
        first: Tile,
        length: Tile,
        longest: IndexExpr,
        attend: Callable[[flash.Softmax, Tile], flash.Softmax],
    ) -> None:
        """`attend(softmax, queries)` takes a tile of the sequence's queries through its keys.

        The grid covers the `longest` sequence that was announced, and sweeps a longer one again.
        """
        set_symbol(FIRST, first)
        set_symbol(LENGTH, length)
        tokens = {N_Q: FIRST + SKIPPED + at(N_Q)}

        @iterate(SKIPPED, [], start=0, condition=SKIPPED + self._first_query < LENGTH)
        def sweep() -> None:
            set_symbol(N_Q, scalar(LENGTH - SKIPPED, i64))
            queries = load(q, [H, N_Q, D_Q], tokens)
            softmax = attend(flash.Softmax.begin([H, N_Q], D_KV), queries)
            store(softmax.result(), c, [H, N_Q, D_KV], tokens)
            covered = self._query_tiles(longest) * self._query_tile
            set_symbol(SKIPPED, scalar(SKIPPED + covered, i64))

    def _through(
        self,
        softmax: flash.Softmax,
        queries: Tile,
        keys_and_values: tuple[Memory, Memory],
        count: Tile,
        token: Callable[[], IndexExpr | Tile] = lambda: FIRST + at(N_KV),
        adjust: Callable[[Tile], Tile] = lambda products: products,
    ) -> flash.Softmax:
        group = flash.heads_per_group(self.shape.num_query_heads, self.shape.num_kv_heads)
        k, v = keys_and_values

        def operand(memory: Memory, depth: IndexExpr) -> Tile:
            return load(memory, [H, N_KV, depth], {N_KV: token(), H_KV: at(H) // group})

        set_symbol(N_KV, count)
        return softmax.over(
            N_KV,
            lambda: adjust(softmax.qk(N_KV, operand(k, D_Q), queries)),
            lambda: operand(v, D_KV),
        )

    def prefill(self) -> WaveKernel:
        """Each token sees its whole sequence. The queries come scaled to bits."""

        def prefill_attention(
            q: Memory, k: Memory, v: Memory, offsets: Memory, sequence_lengths: Memory, c: Memory
        ) -> None:
            length = read(sequence_lengths)
            attend = functools.partial(self._through, keys_and_values=(k, v), count=length)
            self._sequence(q, c, read(offsets), length, sym.MAX_SEQ_LEN, attend)

        sizes = dict.fromkeys(["offsets", "sequence_lengths"], plain([S], self.size_dtype))
        return self._kernel(prefill_attention, sizes, sym.MAX_SEQ_LEN, S)

    def extend(
        self,
        cache_shapes: tuple[Shape, Shape],
        is_causal: bool,
        scale: float | None,
        cap: float = 0.0,
        has_mask: bool = False,
        reach: int | None = None,
    ) -> WaveKernel:
        """New tokens see their sequence's cached ones, and then each other."""
        scale = scale_or_default(scale, self.shape.head_size)

        def span(pointers: Memory) -> tuple[Tile, Tile]:
            first = read(pointers)
            return first, load(pointers, [S], {S: at(S) + 1}) - first

        def extend_attention(q: Memory, k: Memory, v: Memory, c: Memory, **more: Memory) -> None:
            (first, new), (first_cached, cached) = span(more["qo_indptr"]), span(more["kv_indptr"])
            set_symbol(sym.FIRST_CACHED, first_cached)
            if has_mask:
                set_symbol(sym.FIRST_MASK, read(more["mask_offsets"]))
                set_symbol(sym.CACHED, cached)

            def cached_token() -> Tile:
                return load(more["kv_indices"], [N_KV], {N_KV: sym.FIRST_CACHED + at(N_KV)})

            def any_scores(products: Tile, earlier_keys: IndexLike = 0) -> Tile:
                scores = flash.scaled_to_bits(products, scale, cap)
                if not has_mask:
                    return scores
                row = sym.FIRST_MASK + (SKIPPED + at(N_Q)) * (sym.CACHED + LENGTH)
                place = row + earlier_keys + at(N_KV)
                is_seen = load(more["custom_mask"], [N_Q, N_KV], {sym.MASK_LEN: place}) != 0
                return flash.masked(is_seen, scores)

            def new_scores(products: Tile) -> Tile:
                scores = any_scores(products, sym.CACHED)
                if reach is not None:
                    scores += relative_bias(more["rpe"], N_Q, N_KV, reach, SKIPPED) * flash.LOG2E
                is_past = self_index(N_KV, i32) <= self_index(N_Q, i32) + SKIPPED
                return flash.masked(is_past, scores) if is_causal else scores

            def attend(softmax: flash.Softmax, queries: Tile) -> flash.Softmax:
                caches = more["k_cache"], more["v_cache"]
                softmax = self._through(softmax, queries, caches, cached, cached_token, any_scores)
                end = SKIPPED + self._first_query + self._query_tile
                seen = minimum(new, end) if is_causal else new
                return self._through(softmax, queries, (k, v), seen, adjust=new_scores)

            self._sequence(q, c, first, new, LONGEST, attend)

        inputs = {
            **self._keys_and_values("k_cache", "v_cache", *cache_shapes),
            "qo_indptr": any_length([S], self.size_dtype),
            "kv_indptr": any_length([S], self.size_dtype),
            "kv_indices": any_length([N_KV], self.size_dtype),
            "custom_mask": any_length([sym.MASK_LEN], i8) if has_mask else None,
            "mask_offsets": any_length([S], self.size_dtype) if has_mask else None,
            "rpe": None if reach is None else bias_table(N_KV, reach),
            LONGEST.name: SymbolBind(i32),
        }
        return self._kernel(extend_attention, inputs, LONGEST, S - 1)
