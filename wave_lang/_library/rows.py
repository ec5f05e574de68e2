"""Kernels without a matmul: norms and softmax, lookups, and updates of a cache."""

import functools

import torch
from torch import Tensor

from wave_lang._ir.dtypes import DataType, i64, to_torch
from wave_lang._language.annotations import Memory
from wave_lang._language.ops.memory import read, write
from wave_lang._language.symbols import index_symbol, sym
from wave_lang._library.factory import make_operator
from wave_lang._library.formula import Inputs, OnTensors, OnTiles
from wave_lang._library.indexing import load, store
from wave_lang._library.terms import Term
from wave_lang._torch.operator import KernelOperator


@functools.cache
def rows_operator(inputs: Inputs, result: Term, dtype: DataType) -> KernelOperator:
    """A matrix `[M, N]`, whose term may reduce `N`."""

    def rows(out: Memory, **given: Memory) -> None:
        values = OnTiles(inputs, given, "N")
        write(values.spread(values(result), "MN"), out)

    def reference(**given: Tensor) -> Tensor:
        values = OnTensors(inputs, given, "MN")
        return values.whole(values(result), "MN").to(to_torch(dtype))

    parameters = {**inputs.parameters(), "out": ("MN", dtype)}
    return make_operator(rows, reference, parameters, subs=dict(inputs.sizes))


@functools.cache
def lookup_operator(dtype: DataType, out_dtype: DataType) -> KernelOperator:
    """The rows of a table. One that is out of range is zeros."""

    def lookup(table: Memory, rows: Memory, out: Memory) -> None:
        write(load(table, [sym.M, sym.K], {sym.N: read(rows)}), out)

    def reference(table: Tensor, rows: Tensor) -> Tensor:
        return table[rows.clamp(0, table.shape[0] - 1)].to(to_torch(out_dtype))

    parameters = {"table": ("NK", dtype), "rows": ("M", i64), "out": ("MK", out_dtype)}
    operator = make_operator(lookup, reference, parameters)
    operator.takes_any_layout = True
    return operator


@functools.cache
def update_operator(inputs: Inputs, values: Term, dims: str, dtype: DataType) -> KernelOperator:
    """`index_copy` along the dimension `P`, which changes only the places that it names."""
    stored = dims.replace("P", "L")

    def update(cache: Memory, places: Memory, **given: Memory) -> None:
        tiles = OnTiles(inputs, given, "P")
        new = tiles.spread(tiles(values), dims)
        store(new, cache, list(map(index_symbol, dims)), {sym.L: read(places)})

    def reference(cache: Tensor, places: Tensor, **given: Tensor) -> Tensor:
        tensors, axis = OnTensors(inputs, given, dims), dims.index("P")
        tensors.sizes |= {**dict(zip(stored, cache.shape, strict=True)), "P": places.shape[0]}
        new = tensors.whole(tensors(values), dims).to(cache.dtype)
        inside = places.clamp(0, cache.shape[axis] - 1)
        return torch.ops.aten.index_put(cache, [*[None] * axis, inside], new)  # type: ignore[no-any-return]

    parameters = {**inputs.parameters(), "places": ("P", i64), "cache": (stored, dtype)}
    return make_operator(update, reference, parameters, subs=dict(inputs.sizes), updated=["cache"])
