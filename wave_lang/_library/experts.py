"""A grouped matmul: each run of rows has the weight of its own expert."""

import functools
from collections.abc import Callable

from wave_lang._ir.dtypes import DataType, f32, i32
from wave_lang._language.annotations import Memory
from wave_lang._language.constraints import TilingConstraint, WorkgroupConstraint
from wave_lang._language.ops.control import set_symbol
from wave_lang._language.ops.elementwise import cast, clamp
from wave_lang._language.ops.loops import iterate
from wave_lang._language.ops.memory import read
from wave_lang._language.ops.tiles import mma, scalar
from wave_lang._language.symbols import sym
from wave_lang._language.tracer import Tile
from wave_lang._library.factory import make_operator
from wave_lang._library.gemms import sum_over_k
from wave_lang._library.indexing import at, load, store
from wave_lang._torch.operator import KernelOperator

E, K, M, N, R, FIRST = sym.E, sym.K, sym.M, sym.N, sym.R, sym.FIRST_ROW


@functools.cache
def experts_operator(dtype: DataType, reference: Callable[..., object]) -> KernelOperator:
    """`ends` has where each expert's rows end. An idle expert's weight is not read."""

    def experts(x: Memory, weight: Memory, ends: Memory, out: Memory) -> None:
        first, end = (clamp(load(ends, [E], {E: at(E) - i}), 0, scalar(M, i32)) for i in (1, 0))
        set_symbol(FIRST, first)
        set_symbol(R, clamp(end - first, 0))
        rows = {M: FIRST + at(R)}

        def step(acc: Tile) -> Tile:
            return mma(cast(load(x, [E, R, K], rows), f32), cast(read(weight), f32), acc)

        @iterate(R, [])
        def each_block() -> None:
            store(cast(sum_over_k(step, [E, R, N]), dtype), out, [E, R, N], rows)

    parameters = {
        "x": ("MK", dtype),
        "weight": ("ENK", dtype),
        "ends": ("E", i32),
        "out": ("MN", dtype),
    }
    constraints = [
        WorkgroupConstraint(N, 64, 0),
        WorkgroupConstraint(E, 1, 1),
        TilingConstraint(R, 48),
    ]
    operator = make_operator(experts, reference, parameters, constraints)
    operator.is_for_cpus = True
    return operator
