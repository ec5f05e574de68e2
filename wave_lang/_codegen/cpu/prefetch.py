"""Asks early for the memory that a nest will need.

The hardware follows a run to the end of its page, but a block's rows are short and lie far apart.
A prefetch cannot fault, so none of these addresses is checked.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from torch.fx import Node

from wave_lang._codegen.cpu import access
from wave_lang._codegen.cpu.access import Point
from wave_lang._codegen.cpu.addressing import Target
from wave_lang._codegen.cpu.fusion import Stage
from wave_lang._codegen.cpu.layout import consecutive_dim, stride_along
from wave_lang._codegen.cpu.pack import WORKERS, packed_constants, read_behind
from wave_lang._codegen.cpu.program import Program
from wave_lang._codegen.mlir import arithmetic
from wave_lang._codegen.mlir.code import Value
from wave_lang._ir import index, ops
from wave_lang._ir.graph import op_of, operands_of, type_of
from wave_lang._ir.index import Expr

_LINE_BYTES = 64
_STEP_ELEMENTS = 1 << 14  # more would push the current step's tiles out of the cache
_STREAM_BYTES = 2048  # how far ahead of a packed constant's reader to run
_PANEL_BYTES = 512  # the same, for a panel that is in L2
_L1_BYTES = 32 << 10


def _unmasked(
    program: Program, op: ops.Access, point: Point, dynamic: Sequence[Value] = ()
) -> Target:
    return access.tensor_target(program, replace(op, bounds=(), when=index.ONE), point, dynamic, {})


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
            (is_write or node not in program.plan.anchors)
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


def _starts_line(point: Point, first: Point, size: int) -> bool:
    assert point.lane
    return (point.at[point.lane] - first.at[point.lane]).offset * size % _LINE_BYTES == 0


class Prefetcher:
    def __init__(self, program: Program, stage: Stage, rows: str | None, depth: str) -> None:
        assert stage.mma is not None
        self.program, self.stage, self.rows, self.depth = program, stage, rows, depth
        kernel = program.kernel
        self.constants = packed_constants(kernel, stage.mma)
        self.panels = [
            x
            for x in operands_of(stage.mma)[:2]
            if isinstance(op := op_of(x), ops.Pack)
            and op.panels
            and program.places[x].size * 4 > _L1_BYTES
        ]
        self.broadcast = [
            op
            for x in operands_of(stage.mma)[:2]
            if isinstance(op := op_of(x), ops.Read)
            and stage.lane not in op.dims
            and stride_along(kernel, x, depth) == index.ONE
        ]
        self.writes = [
            op for x in stage.nodes if isinstance(op := op_of(x), ops.Write) and op.is_permutation
        ]

        self.streams = [
            (read, axis, along)
            for x in operands_of(stage.mma)[:2]
            if (read := read_behind(x)) and (along := consecutive_dim(kernel, read))
            for axis in program.open_axes
            if self._is_stream(read, axis, along)
        ]
        """Factors that each step of a loop takes from other short rows, the loop's axis, and the
        dimension of a row."""

    def _is_stream(self, read: Node, axis: str, along: str) -> bool:
        kernel, dims = self.program.kernel, type_of(read).dims
        others = (d for d in dims if d not in (axis, along) and kernel.dimensions[d].tile > 1)
        sources = [op_of(x) for x in operands_of(read)]
        return (
            axis in dims
            and axis != along
            and kernel.dimensions[axis].tile * kernel.dimensions[along].tile <= _STEP_ELEMENTS
            and stride_along(kernel, read, axis) != kernel.dimensions[along].extent
            and all(dim in self.stage.dims for dim in others)
            and all(isinstance(op, ops.Read) and not op.reads & kernel.changed for op in sources)
            and not any(map(operands_of, operands_of(read)))
        )

    def next_step(self, point: Point, dim: str, size: int) -> None:
        """The share of the next step's rows that goes with `size` positions of `dim`."""
        for stream in self.streams:
            self._next_rows(*stream, point, dim, size)

    def _next_rows(
        self, read: Node, axis: str, along: str, point: Point, dim: str, size: int
    ) -> None:
        program, op, lane = self.program, op_of(read), self.stage.lane
        assert isinstance(op, ops.Read)
        span, whole = program.count(axis, None), program.most(dim)
        first, end = (span * (point.at[dim] + n) // whole for n in (0, size))
        width = op.dtype.bitwidth() // 8 or 1

        def row(i: Expr, _: object) -> None:
            at = {**point.at, axis: span + first + i, along: index.ZERO}
            if lane in op.dims and lane not in (axis, along):
                program.code.loop(program.count(lane, None), lambda j, _: fetch({**at, lane: j}))
            else:
                fetch(at)

        def fetch(at: dict[str, Expr]) -> None:
            ahead = Point(at)
            indices = [
                arithmetic.from_memory(
                    program.code, _unmasked(self.program, x, ahead).load(), x.dtype
                )
                for x in map(op_of, operands_of(read))
                if isinstance(x, ops.Read)
            ]
            target = _unmasked(self.program, op, ahead, indices)
            for offset in range(0, program.most(along) * width, _LINE_BYTES):
                target.prefetch(offset // width)

        program.code.loop(index.minimum(end, span) - first, row)

    def _lines(self, target: Target, ahead_bytes: int = 0, level: int = 2, width: int = 0) -> None:
        """`width` elements, or a panel's."""
        size = int(target.memory.element[1:]) // 8
        for offset in range(0, (width or self.program.machine.panel) * size, _LINE_BYTES):
            target.prefetch((ahead_bytes + offset) // size, level)

    def before_step(self, corner: Point, width: int) -> None:
        """Panels are read in order: a constant's straight from memory, and others from L2."""
        for op in self.constants:
            self._lines(_unmasked(self.program, op, corner), _STREAM_BYTES, 1, width)
        for x in self.panels:
            self._lines(access.scratch_target(self.program, x, corner), _PANEL_BYTES, 1, width)

    def next_block(self, corner: Point, step: Expr, steps: Expr) -> None:
        """A share of the constants that this thread is likely to need after these.

        All the rows pass over the present ones, and each of their `steps` fetches a little.
        """
        program, lane, rows = self.program, self.stage.lane, self.rows
        if lane is None or rows is None:
            return
        goes_on, depth = index.ZERO, program.count(self.depth, None)
        if self.stage.contraction:
            now, count = program.steps[self.stage.contraction.loop]
            goes_on = index.less(now + 1, count)
        at = {
            lane: corner.at[lane] + (1 - goes_on) * WORKERS * program.count(lane, None),
            self.depth: goes_on * depth - (1 - goes_on) * program.origins[self.depth],
        }
        strip = corner.at[rows] // program.machine.block_rows
        for op in self.constants:
            target = _unmasked(self.program, op, Point({**corner.at, **at}))
            line = _LINE_BYTES // (op.dtype.bitwidth() // 8)
            whole = depth * program.machine.panel
            strips = index.ceildiv(
                program.count(rows, program.kernel.dimensions[rows].extent),
                program.machine.block_rows,
            )
            stride = index.minimum(index.ceildiv(whole, index.maximum(strips * steps * 2, 1)), line)
            stride = program.code.abbreviate(stride)
            for half in (0, 1):
                target.prefetch(((strip * steps + step) * 2 + half) * stride)

    def before_rows(
        self, starts: Sequence[Point], height: int, in_last_step: Callable[..., None]
    ) -> None:
        """`starts` has the first vector of some of a block's `height` rows."""
        lane, rows, contraction = self.stage.lane, self.rows, self.stage.contraction
        if lane is None or rows is None:
            return
        for start in starts:
            # Each block along a strip fetches the matching stretch of the next strip's factor.
            ahead = {**start.at, rows: start.at[rows] + height, self.depth: start.at[lane]}
            for op in self.broadcast:
                self._lines(_unmasked(self.program, op, Point(ahead)))

        def sums(slot: Node) -> None:
            for start in starts:
                following = start.moved(lane, start.at[lane] + self.program.machine.panel)
                self._lines(access.scratch_target(self.program, slot, following))

        if contraction:
            code, (_, steps) = self.program.code, self.program.steps[contraction.loop]
            code.branch(code.holds(index.less(1, steps)), partial(sums, contraction.slot))

        def results() -> None:
            for op in self.writes:
                for start in starts:
                    self._lines(_unmasked(self.program, op, start))

        in_last_step(results)
