"""Replaces GPU-sized tiles by blocks that suit the caches, along the dimensions that allow it.

A block's capacity is fixed here. Its span is worked out at run time, so that the blocks of any
extent come out even, and so that every thread gets the same number of them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from wave_lang._codegen.cpu.fusion import schedule
from wave_lang._codegen.cpu.gemv import FEW_ROWS
from wave_lang._codegen.cpu.lanes import lane_of, resizable_dims
from wave_lang._codegen.cpu.layout import consecutive_dim
from wave_lang._codegen.cpu.machine import Machine
from wave_lang._codegen.cpu.pack import WORKERS, packed_constants
from wave_lang._codegen.cpu.scratch import Scratch
from wave_lang._codegen.passes.simplify import inline_single_steps
from wave_lang._codegen.passes.summation import compensate_sums
from wave_lang._ir import index, ops
from wave_lang._ir.graph import domain_of, map_ops, op_of, operands_of, type_of, walk
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import THREADS, Kernel, workgroup_id
from wave_lang._ir.types import Panels

_PACKED_DEPTH = 1536  # with no packing to keep in cache, fewer steps spare the accumulators
_ROWS = 1024
_PANEL_ELEMENTS = 1 << 14
_STREAMING_LANES = 64
_L1_ELEMENTS = 2048
_TRANSPOSED_LANES = 32
_SHORT_ROWS = 64


@dataclass
class _Block:
    capacity: int
    granule: int = 1
    """The span is a multiple of this."""
    least: int = 0
    """If not 0, the span shrinks as far as this to give every thread work."""
    wanted: Expr | None = None
    """The span, where that is not to follow from the dimension's own extent."""


def coarsen(kernel: Kernel, machine: Machine) -> Kernel:
    resizable = resizable_dims(kernel)
    multiplies = any(isinstance(op_of(node), ops.Mma) for node in walk(kernel.body))
    wanted = (_matrix_blocks if multiplies else _row_blocks)(kernel, machine, resizable)
    blocks = {dim: block for dim, block in wanted.items() if dim in resizable}
    for name, block in blocks.items():
        if tuned := dict(machine.blocks).get(name):
            block.capacity = _round_up(tuned, block.granule)
        extent = kernel.dimensions[name].extent.value
        if extent is not None:
            block.capacity = min(block.capacity, _round_up(max(extent, 1), block.granule))
    while True:
        # Only now is it known how many steps a sum takes, and its remainder needs room too.
        coarse = compensate_sums(inline_single_steps(_retile(kernel, blocks)), sums_blocks=True)
        shrinkable = [block for block in blocks.values() if block.capacity >= 2 * block.granule]
        if not shrinkable or Scratch(schedule(coarse), machine).bytes <= machine.scratch_bytes:
            return coarse
        largest = max(shrinkable, key=lambda block: block.capacity)
        largest.capacity = _round_up(largest.capacity // 2, largest.granule)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _depth(machine: Machine) -> int:
    """Long rows are packed sooner and spare the accumulators, but leave L2 room for fewer."""
    return 768 if machine.l2_bytes >= 1 << 20 else 256


def _matrix_blocks(kernel: Kernel, machine: Machine, resizable: list[str]) -> dict[str, _Block]:
    """The packed factor fills half of L2, and is used for as many rows as possible.

    A loop that cannot be coarsened sweeps its tiles again in each short step. Then the lanes are
    kept few, and those tiles near L1.
    """
    operations = [op_of(node) for node in walk(kernel.body)]
    streams = any(isinstance(op, ops.Iterate) and op.axis not in resizable for op in operations)
    streams |= any(isinstance(op, ops.Reduce) for op in operations)
    lanes: dict[str, _Block] = {}
    others: dict[str, _Block] = {}
    for node in walk(kernel.body):
        op, lane = op_of(node), lane_of(kernel, node)
        if not isinstance(op, ops.Mma):
            continue
        depth = kernel.dimensions[op.dim].tile
        pack = op_of(operands_of(node)[0])
        group = pack.group if isinstance(pack, ops.PackWords) else 1
        if op.dim in resizable:
            most = _PACKED_DEPTH if packed_constants(kernel, node) else _depth(machine) * group
            depth = min(kernel.dimensions[op.dim].extent.value or most, most)
            others[op.dim] = _Block(most, machine.lanes * group)
        depth = -(-depth // group)
        factors = [type_of(x).dims for x in operands_of(node)[:2]]
        for dim in op.dims:
            if all(dim in dims for dims in factors) and dim != lane:
                others.setdefault(dim, _Block(1))
            elif dim != lane:
                rows = _ROWS // 4 if streams else _ROWS
                others.setdefault(dim, _Block(rows, 2, 4 * machine.block_rows))
        if lane is not None:
            width = min(machine.l2_bytes // 2 // (4 * depth), _ROWS)
            # An mma that lacks the dimension is repeated for each of its blocks.
            if streams and all(lane in x.dims for x in operations if isinstance(x, ops.Mma)):
                width = _STREAMING_LANES
            # With nothing to copy, narrow blocks cost no more, and are easier to share out.
            copies = any(isinstance(op_of(x), ops.Pack) for x in operands_of(node))
            if packed_constants(kernel, node) and not copies:
                width = min(width, max(_PANEL_ELEMENTS // depth, _STREAMING_LANES))
            width = max(width // machine.panel, 1) * machine.panel
            granule = machine.panel if streams or packed_constants(kernel, node) else machine.lanes
            lanes.setdefault(lane, _Block(width, granule, machine.panel))
    # Threads split the first dimension that they can, and each packs the factor that lacks it.
    extents = {name: dim.extent.value for name, dim in kernel.dimensions.items()}
    widest = max((extents[dim] or math.inf for dim in lanes), default=math.inf)
    others = {dim: block for dim, block in others.items() if dim not in lanes}
    tall = {dim: block for dim, block in others.items() if (extents[dim] or 0) >= 4 * widest}
    return tall | lanes | others


def _row_blocks(kernel: Kernel, machine: Machine, resizable: list[str]) -> dict[str, _Block]:
    """The largest tile fits in L1 several times over, and grows along the lanes first."""
    nodes, dimensions = list(walk(kernel.body)), kernel.dimensions
    widest = max(nodes, key=lambda node: len(domain_of(node)))
    lane, dims = lane_of(kernel, widest), set(domain_of(widest))
    accesses = (n for n in nodes if isinstance(op_of(n), ops.Access) and set(domain_of(n)) == dims)
    consecutive = {consecutive_dim(kernel, node) for node in accesses}
    has_loop = any(isinstance(op_of(node), ops.Iterate) for node in nodes)

    sizes = {name: 1 if name in resizable else dim.tile for name, dim in dimensions.items()}
    blocks: dict[str, _Block] = {}
    for name in sorted(
        (dim for dim in kernel.lanes if dim in resizable),
        key=lambda dim: (dim != lane, dim not in consecutive, dimensions[dim].axis or 0),
    ):
        domains = [domain for domain in map(domain_of, nodes) if name in domain]
        held = max((math.prod(sizes[d] for d in domain) for domain in domains), default=1)
        granule = machine.lanes if name == lane or name in consecutive else 1
        block = _Block(max(_L1_ELEMENTS // held // granule, 1) * granule, granule)
        is_shared_out = dimensions[name].axis is not None
        if name == lane and consecutive - {lane, None}:
            block.capacity = min(block.capacity, _TRANSPOSED_LANES)
        if name == lane and is_shared_out and has_loop:
            block.least = 4 * granule
        if _is_held_whole(kernel, name, resizable):
            block.capacity = max(block.capacity, FEW_ROWS)
        sizes[name] = min(block.capacity, dimensions[name].extent.value or block.capacity)
        if lane is not None and list(blocks) == [lane] and is_shared_out and granule == 1:
            # Rows of a dynamic length may turn out far shorter than their capacity.
            room = block.capacity * sizes[lane]
            if dimensions[lane].extent.value is None and block.capacity < _SHORT_ROWS:
                length = index.minimum(dimensions[lane].extent, sizes[lane])
                block = _Block(_SHORT_ROWS, wanted=index.wrap(room) // length)
        blocks[name] = block
    return blocks


def _is_held_whole(kernel: Kernel, name: str, resizable: list[str]) -> bool:
    """A few rows that share a read stay together, if there is a longer dimension to share out."""

    def is_short(dim: str) -> bool:
        return (kernel.dimensions[dim].extent.value or math.inf) <= FEW_ROWS

    long = {d for d in resizable if kernel.dimensions[d].axis is not None and not is_short(d)}
    reads = (op for op in map(op_of, walk(kernel.body)) if isinstance(op, ops.Read))
    shared = (set(op.dims) for op in reads if name not in op.dims and len(op.dims) > 1)
    return is_short(name) and any(dims & long for dims in shared)


def _retile(kernel: Kernel, blocks: dict[str, _Block]) -> Kernel:
    dimensions, grid, derived = dict(kernel.dimensions), list(kernel.grid), dict(kernel.derived)
    if any(isinstance(buffer.layout, Panels) for buffer in kernel.buffers.values()):
        derived[str(WORKERS)] = THREADS

    def let(name: str, expr: Expr) -> Expr:
        """A variable for the expression, or 1 if that is more."""
        if expr.value is None:
            derived[name], expr = expr, index.var(name)
        return index.maximum(expr, 1)

    for name, block in blocks.items():
        if (axis := dimensions[name].axis) is not None:
            grid[axis] = index.ceildiv(dimensions[name].extent, block.capacity)
    for name, block in blocks.items():
        dim = dimensions[name]
        count = index.ceildiv(dim.extent, block.capacity)
        span = index.wrap(block.capacity)
        if dim.axis is not None and block.least:
            others = index.product(n for axis, n in enumerate(grid) if axis != dim.axis)
            count = _shared_count(dim.extent, count, others, block)
        if dim.axis is None or block.least:
            granules = index.ceildiv(dim.extent, let(f"${name}.blocks", count) * block.granule)
            span = let(f"${name}.granules", granules) * block.granule
        elif block.wanted is not None:
            span = let(f"${name}.span", index.minimum(block.wanted, block.capacity))
        dim = replace(dim, tile=span.value or block.capacity, span=span)
        if dim.axis is not None:
            grid[dim.axis] = index.ceildiv(dim.extent, span)
            dim = replace(dim, start=workgroup_id(dim.axis) * span)
        dimensions[name] = dim

    def count_steps(op: ops.Op) -> ops.Op:
        if not isinstance(op, ops.Iterate) or op.axis not in blocks:
            return op
        # A step over nothing changes nothing, and with one step assured the first can start
        # the accumulators and the last can finish them.
        dim = dimensions[op.axis]
        return replace(op, count=index.maximum(index.ceildiv(dim.extent, dim.span), 1))

    return replace(
        kernel,
        dimensions=dimensions,
        grid=tuple(grid),
        derived=derived,
        body=map_ops(kernel.body, count_steps),
        lanes=tuple(dim for dim in kernel.lanes if dimensions[dim].tile > 1),
    )


def _shared_count(extent: Expr, needed: Expr, others: Expr, block: _Block) -> Expr:
    """At least `needed` blocks, and more if the threads would otherwise get uneven shares."""
    total = needed * others
    is_even = index.maximum(index.equal(total % THREADS, 0), index.less(8 * THREADS, total))
    more = index.minimum(index.round_up(needed, THREADS), extent // block.least)
    return index.select(is_even, needed, index.maximum(needed, more))
