"""Scatters along one axis. Threads share out the others, so the order of updates is kept."""

import functools

import torch
from torch import Tensor

from wave_lang._ir import functions, ops
from wave_lang._ir.dtypes import DataType
from wave_lang._language.annotations import Memory
from wave_lang._language.constraints import TilingConstraint, WorkgroupConstraint
from wave_lang._language.ops.loops import iterate
from wave_lang._language.symbols import get_workgroup_symbol, index_symbol, sym
from wave_lang._library.factory import make_operator
from wave_lang._library.formula import Inputs, OnTensors, OnTiles
from wave_lang._library.indexing import load, store
from wave_lang._library.terms import Term
from wave_lang._torch.operator import KernelOperator

COMBINERS = {
    "sum": functions.ADD,
    "prod": functions.MUL,
    "amax": functions.MAXIMUM,
    "amin": functions.MINIMUM,
}


@functools.cache
def scatter_operator(
    inputs: Inputs, places: Term, values: Term, dims: str, dtype: DataType, combiner: str | None
) -> KernelOperator:
    """Along the dimension `P`. A place that is out of range is passed over."""
    stored, tile = dims.replace("P", "L"), list(map(index_symbol, dims))
    # Along the last axis, vectors would span rows, so each row gets a workgroup.
    rows = tile[:-1] if dims[-1] == "P" else []
    row = {dim: get_workgroup_symbol(axis) for axis, dim in enumerate(rows)}

    def scatter(target: Memory, **given: Memory) -> None:
        @iterate(sym.P, [])
        def each_place() -> None:
            own = OnTiles(inputs, given, "P")
            place, new = {**row, sym.L: own(places)}, own.spread(own(values), dims)
            if combiner:
                old = load(target, tile, place)
                new = own.computed(ops.Elementwise(COMBINERS[combiner]), [old, new])
            store(new, target, tile, place)

    def reference(target: Tensor, **given: Tensor) -> Tensor:
        own, axis = OnTensors(inputs, given, dims), dims.index("P")
        own.sizes |= dict(zip(stored, target.shape, strict=True))
        where, new = (own.whole(own(x), dims) for x in (places, values))
        where = where.long().clamp(0, target.shape[axis] - 1)
        if combiner:
            return torch.scatter_reduce(target, axis, where, new, combiner)
        return torch.scatter(target, axis, where, new)

    parameters = {**inputs.parameters(), "target": (stored, dtype)}
    grid = (WorkgroupConstraint(dim, 1, axis) for axis, dim in enumerate(rows))
    steps, subs = [*grid, TilingConstraint(sym.P, 1)], dict(inputs.sizes)
    operator = make_operator(scatter, reference, parameters, steps, subs=subs, updated=["target"])
    operator.is_for_cpus = True
    return operator
