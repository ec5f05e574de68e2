"""Cache blocking: replaces GPU-sized tiles by blocks that suit the caches, where that is legal.

A block's capacity is fixed here. Its span is worked out at run time, so that the blocks of any
extent come out even, and so that every thread gets the same number of them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from torch.fx import Node

from wave_lang._codegen.cpu.contractions import ROWS, sharing_of
from wave_lang._codegen.cpu.gemv import FEW_ROWS
from wave_lang._codegen.cpu.lanes import lane_of
from wave_lang._codegen.cpu.layout import consecutive_dim
from wave_lang._codegen.cpu.machine import Machine
from wave_lang._codegen.cpu.pack import WORKERS, prepacked_reads, window_of
from wave_lang._codegen.cpu.scratch import scratch_bytes_of
from wave_lang._codegen.cpu.stencils import JAMMED, stencil_dim
from wave_lang._codegen.passes.liveness import round_up
from wave_lang._codegen.passes.simplify import inline_single_steps
from wave_lang._codegen.passes.summation import compensate_sums
from wave_lang._codegen.passes.tiling_legality import resizable_dims
from wave_lang._ir import index, ops
from wave_lang._ir.graph import domain_of, map_ops, op_of, operands_of, type_of, walk
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import THREADS, Dimension, Kernel, workgroup_id
from wave_lang._ir.types import Panels

_PREPACKED_DEPTH = 1536  # with no packing to keep in cache, fewer steps spare the accumulators
_ROWS = 1024
_PANEL_ELEMENTS = 1 << 14
_STREAMING_LANES = 64
L1_ELEMENTS = 2048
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


def coarsen(kernel: Kernel, machine: Machine, elements: int = L1_ELEMENTS) -> Kernel:
    """Needs lanes and packed operands. Gives final tiles, shrunk until their scratch fits.

    Without matmuls, the largest has about that many `elements`.
    """
    blocks = _Blocking(kernel, machine, elements).choose()
    while True:
        # Only now is it known how many steps a sum takes, and its remainder needs room too.
        coarse = compensate_sums(inline_single_steps(_retile(kernel, blocks)), sums_blocks=True)
        shrinkable = [block for block in blocks.values() if block.capacity >= 2 * block.granule]
        if not shrinkable or scratch_bytes_of(coarse, machine) <= machine.scratch_bytes:
            return coarse
        largest = max(shrinkable, key=lambda block: block.capacity)
        largest.capacity = round_up(largest.capacity // 2, largest.granule)


class _Blocking:
    def __init__(self, kernel: Kernel, machine: Machine, elements: int) -> None:
        self.elements = elements
        self.kernel, self.machine, self.dimensions = kernel, machine, kernel.dimensions
        self.resizable = resizable_dims(kernel)
        self.extents = {name: dim.extent.value for name, dim in kernel.dimensions.items()}
        self.ops = {node: op_of(node) for node in walk(kernel.body)}
        self.matmuls = {node: op for node, op in self.ops.items() if isinstance(op, ops.Mma)}
        self.loops = [op for op in self.ops.values() if isinstance(op, ops.Iterate)]
        reduces = any(isinstance(op, ops.Reduce) for op in self.ops.values())
        self.streams = reduces or any(loop.axis not in self.resizable for loop in self.loops)
        """Whether tiles are swept again in short steps, as in attention, so must stay near L1."""

    def choose(self) -> dict[str, _Block]:
        """Threads split the first dimension that they can."""
        sharing = next(filter(None, (sharing_of(self.kernel, x) for x in self.ops)), None)
        if self.matmuls:
            wanted = self._for_matmuls()
        elif sharing and {sharing.lane, sharing.rows} == set(self.resizable):
            wanted = {sharing.lane: _Block(128, 32, 32), sharing.rows: _Block(64, ROWS, 2 * ROWS)}
        else:
            wanted = self._for_rows()
        blocks = {dim: block for dim, block in wanted.items() if dim in self.resizable}
        for name, block in blocks.items():
            if tuned := dict(self.machine.blocks).get(name):
                block.capacity = round_up(tuned, block.granule)
            if (extent := self.extents[name]) is not None:
                block.capacity = min(block.capacity, round_up(max(extent, 1), block.granule))
        return blocks

    def _for_matmuls(self) -> dict[str, _Block]:
        """The packed operand fills half of L2, and is used for as many rows as possible."""
        columns: dict[str, _Block] = {}
        others: dict[str, _Block] = {}
        for node, op in self.matmuls.items():
            lane, depth = lane_of(self.kernel, node), self.dimensions[op.dim].tile
            pack = op_of(operands_of(node)[0])
            group = pack.group if isinstance(pack, ops.PackWords) else 1
            if op.dim in self.resizable:
                others[op.dim] = block = self._depth_block(node, group)
                depth = min(self.extents[op.dim] or block.capacity, block.capacity)
            for dim in op.dims:
                if dim != lane:
                    others.setdefault(dim, self._row_block(node, dim))
                else:
                    columns.setdefault(dim, self._column_block(node, dim, -(-depth // group)))
        # Each thread packs the operand that lacks the dimension it splits: the smaller, if tall.
        widest = max((self.extents[dim] or math.inf for dim in columns), default=math.inf)
        others = {dim: block for dim, block in others.items() if dim not in columns}
        tall = {dim: x for dim, x in others.items() if (self.extents[dim] or 0) >= 4 * widest}
        return tall | columns | others

    def _depth_block(self, mma: Node, group: int) -> _Block:
        """Long rows are packed sooner and spare the accumulators, but leave L2 room for fewer."""
        steps = 768 if self.machine.l2_bytes >= 1 << 20 else 256
        capacity = _PREPACKED_DEPTH if prepacked_reads(self.kernel, mma) else steps * group
        if window := window_of(self.kernel, mma):
            return _Block(max(capacity // window.run, 1) * window.run, window.run)
        return _Block(capacity, self.machine.lanes * group)

    def _row_block(self, mma: Node, dim: str) -> _Block:
        if all(dim in type_of(x).dims for x in operands_of(mma)[:2]):
            return _Block(1)  # a batch dimension
        # With whole, prepacked weights, only the rows can be shared out, and nothing is copied.
        is_alone = (
            prepacked_reads(self.kernel, mma) and lane_of(self.kernel, mma) not in self.resizable
        )
        least = FEW_ROWS if is_alone else 4 * self.machine.block_rows
        return _Block(_ROWS // 4 if self.streams else _ROWS, 2, least)

    def _column_block(self, mma: Node, lane: str, steps: int) -> _Block:
        machine, is_prepacked = self.machine, bool(prepacked_reads(self.kernel, mma))
        width = min(machine.l2_bytes // 2 // (4 * steps), _ROWS)
        # An mma that lacks the dimension is repeated for each of its blocks.
        if self.streams and all(lane in op.dims for op in self.matmuls.values()):
            width = _STREAMING_LANES
        # With nothing to copy, narrow blocks cost no more, and are easier to share out.
        if is_prepacked and not any(isinstance(op_of(x), ops.Pack) for x in operands_of(mma)):
            width = min(width, max(_PANEL_ELEMENTS // steps, _STREAMING_LANES))
        granule = machine.panel if self.streams or is_prepacked else machine.lanes
        return _Block(max(width // machine.panel, 1) * machine.panel, granule, machine.panel)

    def _for_rows(self) -> dict[str, _Block]:
        """The largest tile fits in L1 several times over, and grows along the lanes first."""
        widest = max(self.ops, key=lambda node: len(domain_of(node)))
        lane, dims = lane_of(self.kernel, widest), set(domain_of(widest))
        accesses = (n for n, op in self.ops.items() if isinstance(op, ops.Access))
        consecutive = {
            consecutive_dim(self.kernel, n) for n in accesses if set(domain_of(n)) == dims
        }

        jammed = stencil_dim(self.kernel, self.ops, lane)

        def priority(dim: str) -> tuple[bool, bool, bool, int]:
            return (
                dim != lane,
                dim not in consecutive,
                dim != jammed,
                self.dimensions[dim].axis or 0,
            )

        sizes = {d: 1 if d in self.resizable else dim.tile for d, dim in self.dimensions.items()}
        blocks: dict[str, _Block] = {}
        for name in sorted((d for d in self.kernel.lanes if d in self.resizable), key=priority):
            granule = self.machine.lanes if name == lane or name in consecutive else 1
            granule = JAMMED if name == jammed and granule == 1 else granule
            block = self._filling_l1(name, granule, sizes)
            is_shared_out = self.dimensions[name].axis is not None
            if name == lane and consecutive - {lane, None}:
                block.capacity = min(block.capacity, _TRANSPOSED_LANES)
            if name == lane and is_shared_out and self.loops:
                block.least = 4 * granule
            if self._is_held_whole(name):
                block.capacity = max(block.capacity, FEW_ROWS)
            sizes[name] = min(block.capacity, self.extents[name] or block.capacity)
            if lane is not None and list(blocks) == [lane] and is_shared_out and granule == 1:
                block = self._with_short_rows(block, lane, sizes[lane])
            blocks[name] = block
        return blocks

    def _filling_l1(self, name: str, granule: int, sizes: dict[str, int]) -> _Block:
        domains = (domain for domain in map(domain_of, self.ops) if name in domain)
        held = max((math.prod(sizes[d] for d in domain) for domain in domains), default=1)
        return _Block(max(self.elements // held // granule, 1) * granule, granule)

    def _with_short_rows(self, rows: _Block, lane: str, longest: int) -> _Block:
        """Rows of a dynamic length may turn out far shorter than their capacity."""
        if self.extents[lane] is not None or rows.capacity >= _SHORT_ROWS:
            return rows
        length = index.minimum(self.dimensions[lane].extent, longest)
        return _Block(_SHORT_ROWS, wanted=index.wrap(rows.capacity * longest) // length)

    def _is_held_whole(self, name: str) -> bool:
        """A few rows that share a read stay together, if a longer dimension is shared out."""
        short = {dim for dim, extent in self.extents.items() if extent and extent <= FEW_ROWS}
        long = {d for d in self.resizable if self.dimensions[d].axis is not None} - short
        reads = (op for op in self.ops.values() if isinstance(op, ops.Read))
        shared = (op.dims for op in reads if name not in op.dims and len(op.dims) > 1)
        return name in short and any(long.intersection(dims) for dims in shared)


def _retile(kernel: Kernel, blocks: dict[str, _Block]) -> Kernel:
    dimensions, grid, derived = dict(kernel.dimensions), list(kernel.grid), dict(kernel.derived)
    if any(isinstance(buffer.layout, Panels) for buffer in kernel.buffers.values()):
        derived[str(WORKERS)] = THREADS
    for name, block in blocks.items():
        if (axis := dimensions[name].axis) is not None:
            grid[axis] = index.ceildiv(dimensions[name].extent, block.capacity)
    for name, block in blocks.items():
        span = _span(dimensions[name], block, grid, derived)
        dim = replace(dimensions[name], tile=span.value or block.capacity, span=span)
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


def _span(dim: Dimension, block: _Block, grid: list[Expr], derived: dict[str, Expr]) -> Expr:
    """Adds to `derived` what each launch must compute for it."""

    def let(what: str, expr: Expr) -> Expr:
        """A variable for the expression, or 1 if that is more."""
        if expr.value is None:
            name = f"${dim.name}.{what}"
            while name in derived:  # another version of the kernel has it
                name += "'"
            derived[name], expr = expr, index.var(name)
        return index.maximum(expr, 1)

    count = index.ceildiv(dim.extent, block.capacity)
    if dim.axis is not None:
        if not block.least:
            if block.wanted is None:
                return index.wrap(block.capacity)
            return let("span", index.minimum(block.wanted, block.capacity))
        others = index.product(n for axis, n in enumerate(grid) if axis != dim.axis)
        count = _shared_count(dim.extent, count, others, block)
    granules = index.ceildiv(dim.extent, let("blocks", count) * block.granule)
    return let("granules", granules) * block.granule


def _shared_count(extent: Expr, needed: Expr, others: Expr, block: _Block) -> Expr:
    """At least `needed` blocks, and more if the threads would otherwise get uneven shares."""
    total = needed * others
    is_even = index.maximum(index.equal(total % THREADS, 0), index.less(8 * THREADS, total))
    more = index.minimum(index.round_up(needed, THREADS), extent // block.least)
    return index.select(is_even, needed, index.maximum(needed, more))
