"""Software prefetching for loop nests.

The hardware follows a run to the end of its page, but a block's rows are short and lie far apart.
A prefetch cannot fault, so none of these addresses is checked.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch.fx import Node

from wave_lang._codegen.cpu import access
from wave_lang._codegen.cpu.access import Point
from wave_lang._codegen.cpu.addressing import Addresses
from wave_lang._codegen.cpu.fusion import Stage
from wave_lang._codegen.cpu.layout import consecutive_dim, stride_along
from wave_lang._codegen.cpu.pack import WORKERS, prepacked_reads, read_behind
from wave_lang._codegen.cpu.program import Program
from wave_lang._codegen.mlir import arithmetic
from wave_lang._codegen.mlir.code import Value
from wave_lang._ir import index, ops
from wave_lang._ir.graph import op_as, op_of, operands_of, type_of
from wave_lang._ir.index import Expr

_LINE_BYTES = 64
_STEP_ELEMENTS = 1 << 14  # more would push the current step's tiles out of the cache
_STREAM_BYTES = 2048  # how far ahead of the reader of a prepacked weight to run
_PANEL_BYTES = 512  # the same, for a panel that is in L2
_L1_BYTES = 32 << 10


def _unmasked(
    program: Program, op: ops.Access, point: Point, dynamic: Sequence[Value] = ()
) -> Addresses:
    return access.in_tensor(program, replace(op, bounds=(), when=index.ONE), point, dynamic, {})


def fetch_ahead(
    program: Program, nodes: Iterable[Node], points: Sequence[Point], distance: int, level: int
) -> None:
    """What lies `distance` bytes on, for each plain access to a tensor that may not fit in L2."""
    kernel, machine = program.kernel, program.machine
    for node in nodes:
        op = op_of(node)
        is_write = isinstance(op, ops.Write)
        if not isinstance(op, ops.Read | ops.Write) or len(operands_of(node)) > is_write:
            continue
        size = op.dtype.bitwidth() // 8 or 1
        count = index.product(kernel.memories[op.memory].shape).value
        if (
            (is_write or node not in program.kernel.anchors)
            and (count is None or count * size > machine.l2_bytes)
            and stride_along(kernel, node, points[0].lane or "") == index.ONE
        ):
            lines = {
                tuple(x.at.get(dim) for dim in op.dims): x
                for x in points
                if _starts_line(x, points[0], size)
            }
            for point in lines.values():
                _unmasked(program, op, point).prefetch(distance // size, level)


def fetch_streams(program: Program, reads: Iterable[Node], points: Sequence[Point]) -> None:
    """What a loop's next step will read here."""
    for op in (op for x in reads if isinstance(op := op_of(x), ops.Read) and not operands_of(x)):
        loops = ((op_as(ops.Iterate, x).axis, own) for x, own in program.steps.items())
        axis, (step, count) = next(
            (x for x in loops if x[0] in op.dims), ("", (index.ZERO, index.ZERO))
        )
        for point in points if axis and op.in_range else ():
            ahead = index.less(step + 1, count) * program.count(axis, None)
            later = point.moved(axis, point.at.get(axis, index.ZERO) + ahead)
            _unmasked(program, op, later).prefetch(0, 2)


def _starts_line(point: Point, first: Point, size: int) -> bool:
    assert point.lane
    return (point.at[point.lane] - first.at[point.lane]).offset * size % _LINE_BYTES == 0


@dataclass(frozen=True)
class _Stream:
    """An operand that each step of the loop over `axis` takes from other short rows."""

    read: Node
    axis: str
    along: str
    """The dimension of a row."""


class Prefetcher:
    """For a matmul whose register blocks span `rows` and the stage's lane."""

    def __init__(self, program: Program, stage: Stage, rows: str | None, depth: str) -> None:
        assert stage.mma is not None
        self.program, self.stage, self.rows, self.depth = program, stage, rows, depth
        kernel, operands = program.kernel, operands_of(stage.mma)[:2]
        self.prepacked = prepacked_reads(kernel, stage.mma)
        self.large_panels = [
            x
            for x in operands
            if isinstance(op := op_of(x), ops.Pack)
            and op.panels
            and kernel.places[x].size * 4 > _L1_BYTES
        ]
        self.broadcast = [
            op
            for x in operands
            if isinstance(op := op_of(x), ops.Read)
            and stage.lane not in op.dims
            and stride_along(kernel, x, depth) == index.ONE
        ]
        self.writes = [
            op for x in stage.nodes if isinstance(op := op_of(x), ops.Write) and op.is_permutation
        ]
        self.streams = [
            _Stream(read, axis, along)
            for x in operands
            if (read := read_behind(x)) and (along := consecutive_dim(kernel, read))
            for axis in program.open_axes
            if self._is_stream(read, axis, along)
        ]

    def _is_stream(self, read: Node, axis: str, along: str) -> bool:
        kernel, dims = self.program.kernel, type_of(read).dims
        others = (d for d in dims if d not in (axis, along) and kernel.dimensions[d].tile > 1)
        tables = [op_of(x) for x in operands_of(read)]
        return (
            axis in dims
            and axis != along
            and kernel.dimensions[axis].tile * kernel.dimensions[along].tile <= _STEP_ELEMENTS
            and stride_along(kernel, read, axis) != kernel.dimensions[along].extent
            and all(dim in self.stage.dims for dim in others)
            and all(isinstance(op, ops.Read) and not op.reads & kernel.changed for op in tables)
            and not any(map(operands_of, operands_of(read)))
        )

    def next_step(self, point: Point, dim: str, size: int) -> None:
        """The share of the next step's rows that goes with `size` positions of `dim`."""
        for stream in self.streams:
            span, whole = self.program.count(stream.axis, None), self.program.most(dim)
            first, end = (span * (point.at[dim] + n) // whole for n in (0, size))
            start = Point({**point.at, stream.axis: span + first, stream.along: index.ZERO})
            count = index.minimum(end, span) - first
            self.program.code.loop(count, partial(self._next_rows, stream, start))

    def _next_rows(self, stream: _Stream, start: Point, i: Expr, _: object) -> None:
        """One row, or one for each lane."""
        lane, row = self.stage.lane, start.moved(stream.axis, start.at[stream.axis] + i)
        if lane in type_of(stream.read).dims and lane not in (stream.axis, stream.along):
            count = self.program.count(lane, None)
            self.program.code.loop(count, lambda j, _: self._row(stream, row.moved(lane, j)))
        else:
            self._row(stream, row)

    def _row(self, stream: _Stream, start: Point) -> None:
        """An indirect read's indices, such as a page table's entries, are really loaded."""
        program, op = self.program, op_as(ops.Read, stream.read)
        tables = (op_as(ops.Read, x) for x in operands_of(stream.read))
        loaded = ((_unmasked(program, x, start).load(), x.dtype) for x in tables)
        indices = [arithmetic.from_memory(program.code, x, dtype) for x, dtype in loaded]
        row, size = _unmasked(program, op, start, indices), op.dtype.bitwidth() // 8 or 1
        for offset in range(0, program.most(stream.along) * size, _LINE_BYTES):
            row.prefetch(offset // size)

    def _lines(
        self, start: Addresses, ahead_bytes: int = 0, level: int = 2, width: int = 0
    ) -> None:
        """`width` elements, or a panel's."""
        size = int(start.memory.element[1:]) // 8
        for offset in range(0, (width or self.program.machine.panel) * size, _LINE_BYTES):
            start.prefetch((ahead_bytes + offset) // size, level)

    def before_step(self, corner: Point, width: int) -> None:
        """Panels are read in order: a weight's straight from memory, and others from L2."""
        for op in self.prepacked:
            self._lines(_unmasked(self.program, op, corner), _STREAM_BYTES, 1, width)
        for x in self.large_panels:
            self._lines(access.in_scratch(self.program, x, corner), _PANEL_BYTES, 1, width)

    def next_block(self, corner: Point, iteration: Expr, iterations: Expr) -> None:
        """A share of the prepacked panel that this thread is likely to need after this one.

        Every strip passes over the present panel, and each iteration prefetches twice.
        """
        program, machine, lane, rows = (
            self.program,
            self.program.machine,
            self.stage.lane,
            self.rows,
        )
        if lane is None or rows is None or program.kernel.dimensions[lane].axis is None:
            return
        depth = program.count(self.depth, None)
        following = self._next_panel(corner, lane, depth)
        position = corner.at[rows] // machine.block_rows * iterations + iteration
        for op in self.prepacked:
            panel = _unmasked(program, op, following)
            height = program.count(rows, program.kernel.dimensions[rows].extent)
            prefetches = index.ceildiv(height, machine.block_rows) * iterations * 2
            share = index.ceildiv(depth * machine.panel, index.maximum(prefetches, 1))
            line = _LINE_BYTES // (op.dtype.bitwidth() // 8)
            stride = program.code.abbreviate(index.minimum(share, line))
            for half in (0, 1):
                panel.prefetch((position * 2 + half) * stride)

    def _next_panel(self, corner: Point, lane: str, depth: Expr) -> Point:
        """That of the contraction's next step or, after its last, of the thread's next block."""
        program, goes_on = self.program, index.ZERO
        if self.stage.contraction:
            now, count = program.steps[self.stage.contraction.loop]
            goes_on = index.less(now + 1, count)
        column = corner.at[lane] + (1 - goes_on) * WORKERS * program.count(lane, None)
        row = goes_on * depth - (1 - goes_on) * program.origins[self.depth]
        return Point({**corner.at, lane: column, self.depth: row})

    def before_rows(self, starts: Sequence[Point], height: int) -> None:
        """`starts` has the first vector of some of a block's `height` rows."""
        program, lane, rows = self.program, self.stage.lane, self.rows
        if lane is None or rows is None:
            return
        for start in starts:
            # Each block along a strip fetches the matching stretch of the next strip's operand.
            ahead = {**start.at, rows: start.at[rows] + height, self.depth: start.at[lane]}
            for op in self.broadcast:
                self._lines(_unmasked(program, op, Point(ahead)))
        if contraction := self.stage.contraction:
            _, steps = program.steps[contraction.loop]
            accumulators = partial(self._next_accumulators, contraction.slot, starts, lane)
            program.code.branch(program.code.holds(index.less(1, steps)), accumulators)
        program.in_last_step(self.stage, partial(self._results, starts))

    def _next_accumulators(self, slot: Node, starts: Sequence[Point], lane: str) -> None:
        for start in starts:
            following = start.moved(lane, start.at[lane] + self.program.machine.panel)
            self._lines(access.in_scratch(self.program, slot, following))

    def _results(self, starts: Sequence[Point]) -> None:
        for op in self.writes:
            for start in starts:
                self._lines(_unmasked(self.program, op, start))
