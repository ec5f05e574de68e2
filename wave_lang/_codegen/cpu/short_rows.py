"""Joins the rows of dense tensors into one long row, where a kernel treats all elements alike.

A row shorter than a vector would otherwise be one masked vector, and every row has a ragged end.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from wave_lang._codegen.passes.tiling_legality import free_grid_dims
from wave_lang._ir import index, ops
from wave_lang._ir.graph import domain_of, map_ops, op_of, walk
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Dense

_LONG_ROW = 256


def join_short_rows(kernel: Kernel) -> Kernel:
    """Needs merged waves. Gives the inner of two such dimensions the elements of both."""
    for outer, inner in itertools.permutations(free_grid_dims(kernel), 2):
        if (kernel.dimensions[inner].extent.value or 0) < _LONG_ROW and _can_join(
            kernel, outer, inner
        ):
            return join_short_rows(_joined(kernel, outer, inner))
    return kernel


def _can_join(kernel: Kernel, outer: str, inner: str) -> bool:
    pair, is_used = {outer, inner}, False
    for node in walk(kernel.body):
        op, own = op_of(node), pair.intersection(domain_of(node))
        if own and (
            own != pair or op.is_structural or isinstance(op, ops.Mma | ops.Index | ops.Take)
        ):
            return False
        if own and isinstance(op, ops.Access) and not _are_rows(kernel, op, outer, inner):
            return False
        is_used |= bool(own)
    return is_used


def _are_rows(kernel: Kernel, op: ops.Access, outer: str, inner: str) -> bool:
    buffer, extents = kernel.memories[op.memory], {d: kernel.dimensions[d].extent for d in op.dims}
    axes = [(at, size) for at, size in zip(op.index, buffer.shape, strict=True) if at != index.ZERO]
    sizes = {ops.coordinate(dim): extent for dim, extent in extents.items()}
    is_plain = op.in_range or (op.is_permutation and all(sizes[at] == size for at, size in axes))
    neighbours = itertools.pairwise(at for at, _ in axes)
    return (
        is_plain
        and buffer.layout == Dense()
        and op.when == index.ONE
        and set(op.bounds) == set(extents.items())
        and (ops.coordinate(outer), ops.coordinate(inner)) in neighbours
    )


def _joined(kernel: Kernel, outer: str, inner: str) -> Kernel:
    """An address runs on past the end of its axis, into the next row."""
    rows, row = kernel.dimensions[outer], kernel.dimensions[inner]
    assert rows.axis is not None and row.axis is not None
    extent, grid = rows.extent * row.extent, list(kernel.grid)
    grid[rows.axis], grid[row.axis] = index.ONE, index.ceildiv(extent, row.span)

    def joined(op: ops.Op) -> ops.Op:
        if not isinstance(op, ops.Access) or outer not in op.dims:
            return op
        bounds = ((d, extent if d == inner else limit) for d, limit in op.bounds if d != outer)
        op = replace(op, dims=tuple(d for d in op.dims if d != outer), bounds=tuple(bounds))
        return replace(op.substitute({str(ops.coordinate(outer)): 0}), in_range=True)

    dimensions = {name: dim for name, dim in kernel.dimensions.items() if name != outer}
    dimensions[inner] = replace(row, extent=extent)
    return replace(
        kernel, dimensions=dimensions, grid=tuple(grid), body=map_ops(kernel.body, joined)
    )
