"""A plain `mm` or `bmm`, of which every size may be dynamic."""

import functools

from wave_lang._ir.dtypes import DataType
from wave_lang._language.annotations import Memory
from wave_lang._language.ops.elementwise import cast
from wave_lang._language.ops.memory import read, write
from wave_lang._language.symbols import index_symbol
from wave_lang._language.tracer import Tile
from wave_lang._library.factory import make_operator
from wave_lang._library.gemms import mma_of, sum_over_k
from wave_lang._torch.operator import KernelOperator


@functools.cache
def product_operator(
    left: str, right: str, dtype: DataType, precision: DataType | None
) -> KernelOperator:
    """An operand's axes are like `BMK` or `NK`. The `precision` holds their values exactly."""
    axes = "BMN"[-len(left) :]

    def product(a: Memory, b: Memory, out: Memory) -> None:
        def step(acc: Tile) -> Tile:
            return mma_of(precision, read(a), read(b), acc)

        write(cast(sum_over_k(step, list(map(index_symbol, axes))), dtype), out)

    parameters = {"a": (left, dtype), "b": (right, dtype), "out": (axes, dtype)}
    return make_operator(product, None, parameters)
