"""Attention in which every sequence of a batch has the same length."""

from collections.abc import Callable
from dataclasses import dataclass, field

import sympy
import torch

from wave_lang._ir import dtypes
from wave_lang._ir.dtypes import DataType, f16, f32, i32
from wave_lang._jit.kernel import WaveKernel
from wave_lang._language.annotations import ExactLayout, Memory, MemoryType
from wave_lang._language.constraints import (
    MMAHint,
    TilingConstraint,
    WaveConstraint,
    WorkgroupConstraint,
)
from wave_lang._language.ops.elementwise import cast, select
from wave_lang._language.ops.memory import read, write
from wave_lang._language.ops.tiles import self_index
from wave_lang._language.symbols import IndexExpr, get_workgroup_symbol
from wave_lang._language.tracer import Tile
from wave_lang._library import flash
from wave_lang._library.arguments import check_counts
from wave_lang._library.factory import (
    Dims,
    Parameters,
    any_length,
    block,
    fitted,
    hardware,
    make_kernel,
    shared_out,
    tensor,
)
from wave_lang._library.indexing import Place, load
from wave_lang.errors import OptionError, UnsupportedError


@dataclass(frozen=True)
class DenseAttention:
    """Each tensor is given as its dimensions. The last of `q` is the one that scores sum over."""

    q: Dims
    k: Dims
    v: Dims
    c: Dims
    queries: IndexExpr
    keys: IndexExpr
    mma_type: MMAHint
    bits_per_product: float = 1
    """A product `p` of a query and a key weighs `2 ** (p * bits_per_product)`."""
    dtype: DataType = f16
    output_dtype: DataType = f32
    is_causal: bool = False
    window: int = -1
    """If above 0, how many earlier keys a query sees."""
    shared_heads: Place = field(default_factory=dict)
    """Where the keys and values of a query head are, if they have heads of their own."""
    quantized: DataType | None = None
    value_scale: float = 1
    extra: Parameters = field(default_factory=dict)
    """The annotations of parameters that come before the result."""
    adjust: Callable[..., Tile] = lambda scores: scores
    """Takes the scores, and those parameters by keyword."""
    waves: int = 4

    def __post_init__(self) -> None:
        check_counts(num_waves=self.waves)

    def kernel(self) -> WaveKernel:
        if self.window == 0:
            raise OptionError("sliding_window_size is 0", "give at least 1, or -1 for no window")
        if self.window > 0 and not self.is_causal:
            raise UnsupportedError("a sliding window needs causal attention", "pass is_causal=True")
        batch = [dim for dim in self.q[:-1] if dim != self.queries]
        (depth,) = set(self.c) - set(self.q)

        def operand(memory: Memory, last: IndexExpr, tag: str) -> Tile:
            return self._narrowed(load(memory, [*batch, self.keys, last], self.shared_heads, tag))

        def attention(q: Memory, k: Memory, v: Memory, c: Memory, **extra: Memory) -> None:
            queries = self._narrowed(read(q, tag="read_q"))
            softmax = flash.Softmax.begin([*batch, self.queries], depth)

            def scores() -> Tile:
                tile = softmax.qk(self.keys, operand(k, self.q[-1], "read_k"), queries)
                tile = tile if self.bits_per_product == 1 else tile * self.bits_per_product
                return self._masked(self.adjust(tile, **extra))

            gain = torch.finfo(dtypes.to_torch(self.quantized)).max if self.quantized else 1
            last = softmax.over(self.keys, scores, lambda: operand(v, depth, "read_v"), gain)
            result = last.result()
            write(result if self.value_scale == 1 else result * self.value_scale, c)

        parameters = {
            "q": tensor(self.q, self.dtype),
            "k": tensor(self.k, self.dtype, staged=True),
            "v": tensor(self.v, self.dtype, staged=True),
            **self.extra,
            "c": tensor(self.c, self.output_dtype),
        }
        constraints = [
            WorkgroupConstraint(self.queries, self._query_tile, 0),
            *shared_out(self.queries, depth, *reversed(batch))[1:],
            WaveConstraint(self.queries, self._query_tile / self.waves),
            self._visible_keys(),
            hardware(self.mma_type),
        ]
        return make_kernel(attention, parameters, constraints)

    @property
    def _query_tile(self) -> IndexExpr:
        return fitted(block(self.queries), self.waves)

    def _narrowed(self, x: Tile) -> Tile:
        return cast(x, self.quantized) if self.quantized else x

    def _masked(self, scores: Tile) -> Tile:
        if not self.is_causal:
            return scores
        queries, keys = self_index(self.queries, i32), self_index(self.keys, i32)
        is_seen = keys <= queries
        if self.window > 0:
            is_seen &= keys + min(self.window, 2**30) >= queries
        return flash.masked(is_seen, scores)

    def _visible_keys(self) -> TilingConstraint:
        """Tiles of keys that no query of the workgroup sees are skipped."""
        step = fitted(block(self.keys))
        if not self.is_causal:
            return TilingConstraint(self.keys, step)
        first_query = get_workgroup_symbol(0) * self._query_tile
        last = sympy.ceiling(sympy.Min(first_query + self._query_tile, self.keys) / step)
        first = sympy.Max(first_query - self.window, 0) // step if self.window > 0 else 0
        return TilingConstraint(self.keys, step, iters=last - first, start=first * step)


def relative_bias(
    table: Memory,
    queries: IndexExpr,
    keys: IndexExpr,
    reach: int,
    first_query: IndexExpr | None = None,
) -> Tile:
    """T5's: `table[d]` for a key that is `d < reach` before its query, else `table[reach]`."""
    distance = self_index(queries, i32) - self_index(keys, i32)
    if first_query is not None:
        distance += first_query
    position = select((distance >= 0) & (distance < reach), distance, reach)
    return load(table, [queries, keys], {keys: position})


def bias_table(keys: IndexExpr, reach: int) -> MemoryType:
    check_counts(0, max_rpe_context_length=reach)
    return any_length([keys], f32, ExactLayout([reach + 1]))
