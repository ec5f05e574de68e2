"""Finds the reads that TMA can make, and describes the tensor maps that a launch must supply.

TMA copies a box of a tensor, with zeros for what lies outside the tensor's extents. So a guard
on a coordinate must be an extent that is known at the launch.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from wave_lang._codegen.gpu import guards
from wave_lang._codegen.gpu.hardware import byte_size
from wave_lang._codegen.gpu.kernel import GpuKernel, SharedTile
from wave_lang._codegen.gpu.ops import TmaCopy
from wave_lang._ir import index, ops
from wave_lang._ir.graph import op_of, walk
from wave_lang._ir.index import Expr
from wave_lang._ir.types import Dims

MOST_MAPS = 12
"""With more, a launch's parameters might not fit in 4 KiB."""
MOST_EXTENT = 1 << 30
"""Coordinates have 32 bits, and one that is clamped to this must lie outside."""
_MOST_STRIDE, _MOST_SIDE, _MOST_AXES = (1 << 40) - 1, 256, 5


@dataclass(frozen=True)
class TmaMap:
    """Each tuple begins with the axis along which elements are neighbours."""

    memory: str
    axes: tuple[int, ...]
    sizes: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    """In bytes, of all axes but the first."""
    box: tuple[int, ...]

    def faults(self) -> Iterator[Expr]:
        """A map can be made if all of these are 0."""
        for exprs, most in ((self.sizes, MOST_EXTENT), (self.strides, _MOST_STRIDE)):
            for expr in exprs:
                yield from (index.less(expr, 1), index.less(most, expr))


def _axis_of(op: ops.Access, dim: str) -> int:
    return next(axis for axis, at in enumerate(op.index) if dim in ops.coordinates_in(at))


def _map_of(kernel: GpuKernel, op: TmaCopy, tile: SharedTile) -> TmaMap:
    """A box is one panel wide, and has as many of the tile's rows as it may."""
    row, column = (_axis_of(op, dim) for dim in tile.dims[-2:])
    axes = (column, *(axis for axis in reversed(range(len(op.index))) if axis != column))
    rows = max(n for n in range(8, _MOST_SIDE + 1, 8) if tile.sizes[-2] % n == 0)
    strides = kernel.buffers[op.memory].strides
    return TmaMap(
        op.memory,
        axes,
        tuple(op.extents[axis] for axis in axes),
        tuple(strides[axis] * byte_size(op.dtype) for axis in axes[1:]),
        tuple({column: tile.panel, row: rows}.get(axis, 1) for axis in axes),
    )


def maps_of(kernel: GpuKernel) -> dict[str, TmaMap]:
    """For each tile that TMA fills, in the order of the launch's parameters."""
    copies = (op for op in map(op_of, walk(kernel.body)) if isinstance(op, TmaCopy))
    return {op.tile: _map_of(kernel, op, kernel.shared[op.tile]) for op in copies}


def _is_box(kernel: GpuKernel, op: ops.Read, tile: SharedTile) -> bool:
    """Whether each dimension runs along one axis, and each row begins on a multiple of 16 bytes."""
    along = [(dim, at) for at in op.index for dim in ops.coordinates_in(at)]
    if (
        not 2 <= len(op.index) <= _MOST_AXES
        or sorted(dim for dim, _ in along) != sorted(tile.dims)
        or any(ops.coordinates_in(at - ops.coordinate(dim)) for dim, at in along)
    ):
        return False
    axis, strides = _axis_of(op, tile.dims[-1]), list(kernel.strides[op.memory])
    corner = op.index[axis] - ops.coordinate(tile.dims[-1])
    address = index.wrap(kernel.multiples.get(f"{op.memory}.address", 1))
    unit = 16 // byte_size(op.dtype)
    return strides.pop(axis) == index.ONE and all(
        x % unit == index.ZERO for x in (address, corner, *strides)
    )


def tma_copy(
    kernel: GpuKernel, op: ops.Read, dynamic: Sequence[Dims], name: str, tile: SharedTile
) -> TmaCopy | None:
    """`dynamic` has the dimensions of each dynamic value. The tile must be in panels."""
    if any(dynamic) or op.memory not in kernel.buffers or not _is_box(kernel, op, tile):
        return None
    extents, uniform = list(kernel.buffers[op.memory].shape), []
    at_launch = {*kernel.dynamic, *kernel.actual_sizes}
    for guard in guards.split(op.when):
        if not (dims := ops.coordinates_in(guard)):
            uniform.append(guard)
        elif guard != -op.index[axis := _axis_of(op, dims[0])] - 1:
            extent = op.index[axis] - guard
            if not extent.variables <= at_launch:
                return None
            extents[axis] = index.minimum(extents[axis], extent.substitute(kernel.quotients))
    access, when = (op.memory, op.dtype, op.dims, op.index, ()), guards.predicate(uniform)
    copy = TmaCopy(*access, name, 1, tuple(extents), when=when)
    return None if index.ONE in _map_of(kernel, copy, tile).faults() else copy
