"""Tiling legality: which tile sizes can change with no effect on results, rounding aside."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.passes.dependence import dependent_dims
from wave_lang._ir import index, ops
from wave_lang._ir.graph import (
    axes_of,
    body_of,
    carried_of,
    domain_of,
    map_ops,
    op_of,
    operands_of,
    type_of,
    walk,
    walk_nested,
    yielded_of,
)
from wave_lang._ir.kernel import AnyKernel, Kernel, workgroup_id
from wave_lang._ir.types import CHECKS


def exposed_dims(kernel: Kernel) -> set[str]:
    """The dimensions along which a value past the declared extent can reach memory."""
    exposed = set()
    for op in map(op_of, walk(kernel.body)):
        if isinstance(op, ops.Store) and op.memory != CHECKS:
            exposed |= {d for d in op.dims if (d, kernel.dimensions[d].extent) not in op.bounds}
        elif isinstance(op, ops.Squeeze | ops.Take):
            exposed.update(op.reduced_dims)
        elif isinstance(op, ops.ReductionLike) and op.limit != kernel.dimensions[op.dim].extent:
            exposed.add(op.dim)
        elif isinstance(op, ops.Iterate) and op.limit != kernel.dimensions[op.axis].extent:
            exposed.add(op.axis)
    return exposed


def passes_data_along(kernel: Kernel, dim: str) -> bool:
    """Whether an element may read from memory what another along the dimension has stored."""
    accesses = [op for op in map(op_of, walk(kernel.body)) if isinstance(op, ops.Access)]
    for name in kernel.changed:
        first, *others = same = [op for op in accesses if op.memory == name]
        is_own = ops.coordinate(dim) in first.index and all(x.index == first.index for x in others)
        if others and any(op.reads for op in same) and not is_own:
            return True
    return False


def free_grid_dims(kernel: Kernel) -> list[str]:
    """Those that the grid covers exactly, with no reduction, dependence or use of their id."""
    nodes = list(walk(kernel.body))
    pinned = exposed_dims(kernel).union(axes_of(nodes), *(op_of(x).reduced_dims for x in nodes))
    if kernel.allocations or kernel.waits:
        return []
    # Programs that differ only along a dimension that an atomic lacks each apply it.
    for op in map(op_of, nodes):
        pinned |= kernel.dimensions.keys() - op.dims if isinstance(op, ops.Atomic) else set()
    free = []
    for name, dim in kernel.dimensions.items():
        if dim.axis is None or name in pinned or not kernel.tiles_exactly(dim):
            continue
        others = [d for d in kernel.dimensions.values() if d is not dim]
        exprs = [*kernel.expressions(), *(d.start for d in others)]
        exprs += (d.extent for d in kernel.dimensions.values())
        used = str(workgroup_id(dim.axis)) in index.variables_in(exprs)
        if not used and all(d.axis != dim.axis for d in others):
            free.append(name)
    dependent = dependent_dims(kernel.body, free)
    return [name for name in free if name not in dependent]


def with_tiles(kernel: AnyKernel, tiles: Mapping[str, int]) -> AnyKernel:
    """For some of `resizable_dims`."""
    grid, dimensions = list(kernel.grid), dict(kernel.dimensions)
    for name, tile in tiles.items():
        dimensions[name] = dim = replace(dimensions[name], tile=tile, span=index.wrap(tile))
        if dim.axis is not None:
            dimensions[name] = replace(dim, start=workgroup_id(dim.axis) * tile)
            grid[dim.axis] = index.ceildiv(dim.extent, tile)

    def count_steps(op: ops.Op) -> ops.Op:
        if not isinstance(op, ops.Iterate) or op.axis not in tiles:
            return op
        return replace(op, count=index.ceildiv(dimensions[op.axis].extent, tiles[op.axis]))

    has_loops = any(dimensions[name].axis is None for name in tiles)
    body = map_ops(kernel.body, count_steps) if has_loops else kernel.body
    return replace(kernel, dimensions=dimensions, grid=tuple(grid), body=body)


def resizable_dims(kernel: Kernel) -> list[str]:
    """The free dimensions, less the batch dimensions of a kernel that multiplies matrices."""
    multiplies = any(isinstance(op_of(node), ops.Mma) for node in walk(kernel.body))
    grid = [d for d in free_grid_dims(kernel) if not multiplies or kernel.dimensions[d].tile > 1]
    return grid + free_loop_dims(kernel)


def free_loop_dims(kernel: Kernel) -> list[str]:
    """Those whose every loop covers them exactly and only accumulates along them."""
    candidates = dict.fromkeys(axes_of(list(walk(kernel.body))))
    pinned = exposed_dims(kernel)
    for node, loops in walk_nested(kernel.body):
        op = op_of(node)
        pinned.update(set(domain_of(node)) - set(axes_of(loops)))
        if isinstance(op, ops.Iterate) and not _steps_can_merge(kernel, node, op):
            pinned.add(op.axis)
    return [dim for dim in candidates if dim not in pinned]


def _steps_can_merge(kernel: Kernel, loop: Node, op: ops.Iterate) -> bool:
    if not kernel.steps_exactly(op) or op.reads & op.writes:
        return False
    accumulating: set[Node] = set()
    for slot, last in zip(carried_of(loop), yielded_of(loop), strict=True):
        reductions = _accumulation(slot, last, op.axis)
        if reductions is None or op.axis in type_of(slot).dims:
            return False
        accumulating |= reductions
    written = []
    for node in walk(body_of(loop)):
        inner = op_of(node)
        if op.axis in inner.reduced_dims and node not in accumulating:
            return False
        if op.counter in inner.variables:
            return False
        if isinstance(inner, ops.Write) and inner.memory != CHECKS:
            if op.axis not in inner.dims or not inner.is_permutation or inner.memory in written:
                return False
            written.append(inner.memory)
    return True


def _only_user(node: Node) -> Node | None:
    uses = [user for user in node.users for operand in operands_of(user) if operand is node]
    return uses[0] if len(uses) == 1 else None


def _accumulation(slot: Node, last: Node, axis: str) -> set[Node] | None:
    """The reductions along `axis` that lead from `slot` to `last`, if none is seen on the way."""
    reductions: set[Node] = set()
    combiners: set[str] = set()
    value = slot
    while (user := _only_user(value)) is not None and user.graph is slot.graph:
        op = op_of(user)
        if value is last:
            return reductions if isinstance(op, ops.Yield) and len(combiners) <= 1 else None
        if isinstance(op, ops.Mma) and op.dim == axis and operands_of(user)[2] is value:
            reductions.add(user)
            combiners.add("add")
        elif isinstance(op, ops.Elementwise) and len(operands_of(user)) == 2:
            (part,) = (x for x in operands_of(user) if x is not value)
            reduce = op_of(part)
            if not isinstance(reduce, ops.Reduce) or _only_user(part) is not user:
                return None
            if (reduce.dim, reduce.reduction.combine) != (axis, op.function):
                return None
            reductions.add(part)
            combiners.add(op.name)
        else:
            return None
        value = user
    return None
