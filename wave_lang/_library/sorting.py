"""Stable sorts of rows."""

import functools

from torch import Tensor

from wave_lang._ir.dtypes import DataType, i64
from wave_lang._language.annotations import Memory
from wave_lang._language.ops import sorting
from wave_lang._language.ops.elementwise import cast
from wave_lang._language.ops.memory import read, write
from wave_lang._language.symbols import sym
from wave_lang._library.factory import make_operator
from wave_lang._torch.operator import KernelOperator


@functools.cache
def sort_operator(
    dtype: DataType, length: int, descending: bool, count: int | None
) -> KernelOperator:
    """The values and their indices. With a `count`, so many of the largest."""

    def sort(x: Memory, values: Memory, indices: Memory) -> None:
        if count is None:
            found, places = sorting.sort(read(x), sym.N, descending)
        else:
            found, places = sorting.topk(read(x), sym.K, sym.N)
        write(found, values)
        write(cast(places, i64), indices)

    def reference(x: Tensor) -> tuple[Tensor, ...]:
        return tuple(y[:, :count] for y in x.sort(stable=True, descending=descending))

    dims, subs = ("MN", {"N": length}) if count is None else ("MK", {"N": length, "K": count})
    parameters = {"x": ("MN", dtype), "values": (dims, dtype), "indices": (dims, i64)}
    name = "sort" if count is None else "topk"
    operator = make_operator(sort, reference, parameters, subs=subs, name=name)
    operator.is_for_cpus = True
    return operator
