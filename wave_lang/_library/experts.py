"""A grouped matmul: each run of rows has the weight of its own expert."""

import functools
from collections.abc import Callable, Mapping

from torch import Tensor

from wave_lang._ir.dtypes import DataType, f32, i32, to_torch
from wave_lang._language.annotations import Memory
from wave_lang._language.constraints import TilingConstraint, WorkgroupConstraint
from wave_lang._language.ops.control import set_symbol
from wave_lang._language.ops.elementwise import cast, clamp
from wave_lang._language.ops.loops import iterate
from wave_lang._language.ops.memory import read
from wave_lang._language.ops.tiles import scalar
from wave_lang._language.symbols import sym
from wave_lang._language.tracer import Tile
from wave_lang._library import blocks
from wave_lang._library.factory import Declaration, make_operator
from wave_lang._library.gemms import mma_of, sum_over_k
from wave_lang._library.indexing import at, load, store
from wave_lang._library.input_rounding import unrounded
from wave_lang._library.quantised import Format
from wave_lang._torch.operator import KernelOperator

E, K, M, N, R, FIRST = sym.E, sym.K, sym.M, sym.N, sym.R, sym.FIRST_ROW
GroupedMatmul = Callable[[Tensor, Tensor, Tensor], Tensor]


def _operator(
    product: Callable[..., Tile],
    reference: Callable[..., object],
    operands: Mapping[str, Declaration],
    dtype: DataType,
    subs: Mapping[str, int],
) -> KernelOperator:
    """`ends` has where each expert's rows end. An idle expert's weight is not read."""

    def experts(ends: Memory, out: Memory, **given: Memory) -> None:
        first, end = (clamp(load(ends, [E], {E: at(E) - i}), 0, scalar(M, i32)) for i in (1, 0))
        set_symbol(FIRST, first)
        set_symbol(R, clamp(end - first, 0))

        @iterate(R, [])
        def each_block() -> None:
            store(cast(product(**given), dtype), out, [E, R, N], {M: FIRST + at(R)})

    parameters = {**operands, "ends": ("E", i32), "out": ("MN", dtype)}
    constraints = [
        WorkgroupConstraint(N, 64, 0),
        WorkgroupConstraint(E, 1, 1),
        TilingConstraint(R, 48),
    ]
    return make_operator(experts, reference, parameters, constraints, subs=subs)


@functools.cache
def experts_operator(
    dtype: DataType, weights: DataType, grouped_mm: GroupedMatmul
) -> KernelOperator:
    def product(x: Memory, weight: Memory) -> Tile:
        def step(acc: Tile) -> Tile:
            rows = load(x, [E, R, K], {M: FIRST + at(R)})
            return mma_of(dtype, cast(rows, f32), cast(read(weight), f32), acc)

        return sum_over_k(step, [E, R, N])

    def reference(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        return grouped_mm(x, weight.to(x.dtype).transpose(1, 2), ends)

    return _operator(
        product, reference, {"x": ("MK", dtype), "weight": ("ENK", weights)}, dtype, {}
    )


@functools.cache
def block_experts_operator(
    weight: Format, shape: tuple[int, int, int], dtype: DataType, grouped_mm: GroupedMatmul
) -> KernelOperator:
    """Of an input that is rounded, and of all the experts' rows as one matrix in blocks."""
    count, width, depth = shape

    def product(x: Memory, **given: Memory) -> Tile:
        return weight.product(x, i32, 0, given, depth, [E, R], {M: FIRST + at(R)}, at(E) * width)

    def reference(x: Tensor, ends: Tensor, **given: Tensor) -> Tensor:
        rows = blocks.dequantised(*weight.tensors(0, given))[: count * width]
        found = grouped_mm(unrounded(x), rows.unflatten(0, (count, width)).transpose(1, 2), ends)
        return found.to(to_torch(dtype))

    operands = {"x": ("MGW", i32), **weight.parameters(0)}
    operator = _operator(product, reference, operands, dtype, {"N": width})
    operator.is_for_cpus = True
    return operator
