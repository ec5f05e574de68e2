"""The loop nest of a stage: plain or transposing."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from torch.fx import Node

from wave_lang._codegen.cpu import access
from wave_lang._codegen.cpu.access import Point
from wave_lang._codegen.cpu.fusion import Stage
from wave_lang._codegen.cpu.layout import runs_along, strided_address
from wave_lang._codegen.cpu.prefetch import fetch_ahead, fetch_streams
from wave_lang._codegen.cpu.program import Program
from wave_lang._codegen.cpu.stencils import JAMMED, stencil_dim
from wave_lang._codegen.cpu.values import Values
from wave_lang._codegen.mlir.code import Value
from wave_lang._ir import index, ops
from wave_lang._ir.graph import op_as, op_of, operands_of
from wave_lang._ir.index import Expr

Carried = Sequence[Value]
Sweep = Callable[[list[Point], Carried], Carried | None]

_SHARING_ROWS, _MANY_CHECKS, _WIDE = 8, 3, 16
_CROWD, _MANY_READS = 8, 24
_BLOCKS_AHEAD, _WRITES_AHEAD = 256, 2048  # bytes to prefetch by


class Nest:
    """Loops stop at the edge of the data, so only the last vector of a row is masked."""

    def __init__(self, program: Program, stage: Stage) -> None:
        self.program, self.stage, self.code = program, stage, program.code
        self.width = program.machine.lanes
        self.lanes = self.width if stage.lane else 0
        """Of its values: 0 if they are scalars."""
        self.limits = {dim: program.kernel.limit(stage, dim) for dim in stage.dims}
        self._floor, self._is_crowded = self.code.depth, False

    def emit(self) -> None:
        def vectors(points: list[Point], _: object) -> None:
            if len(points) > 1:
                writes = [x for x in self.stage.nodes if isinstance(op_of(x), ops.Write)]
                fetch_ahead(self.program, writes, points, _WRITES_AHEAD, level=1)
            self.values().run(self.stage, points)

        reads = self._reads()
        self._is_crowded = len(reads) >= _CROWD
        jammed = stencil_dim(self.program.kernel, reads, self.stage.lane)
        if (
            jammed in self.stage.dims
            and not self.stage.updates
            and self.program.most(jammed) >= JAMMED
        ):
            return self.outer_loops([jammed], partial(self._jammed, jammed))
        row = partial(self.sweep, groups=[2] * (len(reads) < _MANY_READS), body=vectors)
        rows = max(set(self.stage.dims) - {self.stage.lane}, key=self._length, default=None)
        if rows is None or not self._divides_along_lane():
            return self.outer_loops([], lambda x: self._interior_or_edge([x], partial(row, x)))

        def together(point: Point, first: Expr) -> None:
            def column(points: list[Point], _: object) -> None:
                block = [points[0].moved(rows, first + i) for i in range(_SHARING_ROWS)]
                self.values().run(self.stage, block)

            self.sweep(point, [1], column)

        def plane(point: Point) -> None:
            count = self.count(rows)
            done = count // _SHARING_ROWS * _SHARING_ROWS
            self.code.loop(count // _SHARING_ROWS, lambda i, _: together(point, i * _SHARING_ROWS))
            self.code.loop(count - done, lambda i, _: row(point.moved(rows, done + i)))

        self.outer_loops([rows], plane)

    def _jammed(self, dim: str, point: Point) -> None:
        """What is left after the whole blocks goes together too, if its size is known."""
        count, extent = self.count(dim), self.program.kernel.dimensions[dim].extent.value
        span = self.program.count(dim, None)
        is_regular = (
            extent and span % JAMMED == index.ZERO and self.limits[dim] == index.wrap(extent)
        )
        rest = extent % JAMMED if extent and is_regular else 1

        def block(first: Expr, size: int, i: Expr, _: object) -> None:
            rows = [point.moved(dim, first + i * size + j) for j in range(size)]

            def column(points: list[Point], _: object) -> None:
                jammed = [points[0].moved(dim, row.at[dim]) for row in rows]
                self.values().run_jammed(self.stage, jammed)

            row = partial(self.sweep, point, [], column)
            has_interior = size == JAMMED and (extent or _WIDE) >= _WIDE
            self._interior_or_edge(rows if has_interior else [], row)

        self.code.loop(count // JAMMED, partial(block, index.ZERO, JAMMED))
        if rest:
            self.code.loop(count % JAMMED // rest, partial(block, count // JAMMED * JAMMED, rest))

    def _reads(self) -> list[Node]:
        kernel = self.program.kernel
        return [x for x in kernel.sources(self.stage.roots) if x not in kernel.anchors]

    def _interior_or_edge(self, points: Sequence[Point], row: Callable[[], object]) -> None:
        """Rows whose reads are all in range, as far as that is the same along them, check none."""
        program, code, anywhere = self.program, self.code, index.var("$anywhere")
        probes = [point.moved(self.stage.lane or "", anywhere) for point in points]
        reads = (x for x in self._reads() if self.stage.lane and not operands_of(x))
        doubts = dict[Expr, None]()
        for op, probe in itertools.product((op_as(ops.Read, x) for x in reads), probes):
            positive = access.in_tensor(program, op, probe, (), self.limits).positive
            doubts |= {
                x: None
                for x in positive
                if x.interval()[0] <= 0 and str(anywhere) not in x.variables
            }
        if len(doubts) < _MANY_CHECKS:
            row()
            return

        def checking(assumed: Iterable[Expr]) -> None:
            program.assumed = frozenset(assumed)
            row()

        is_interior = code.holds(index.product(index.less(0, x) for x in doubts))
        code.branch(is_interior, partial(checking, doubts), partial(checking, ()))

    def _length(self, dim: str) -> tuple[int, str]:
        return self.program.most(dim), dim

    def _divides_along_lane(self) -> bool:
        """Whether each vector's addresses take divisions, which several rows had better share."""
        kernel, stage = self.program.kernel, self.stage
        roots = [x for node in stage.nodes for x in operands_of(node)]
        sources = [x for x in kernel.sources(roots) if x not in kernel.anchors]
        addresses = (
            strided_address(kernel.memories[op.memory], op.index)
            for op in map(op_of, (*sources, *stage.nodes))
            if isinstance(op, ops.Read)
        )
        lane = str(ops.coordinate(stage.lane or ""))
        runs = filter(None, (runs_along(address, lane) for address in addresses))
        return any(run.length.bit_count() > 1 for run in runs)

    def values(self) -> Values:
        return Values(self.program, self.limits, self._floor, self._is_crowded)

    def pinned_values(self) -> Values:
        """For loads that should stay where they are."""
        return Values(self.program, self.limits, None)

    def count(self, dim: str) -> Expr:
        return self.program.count(dim, self.limits[dim])

    def outer_loops(self, inner: Sequence[str | None], body: Callable[[Point], object]) -> None:
        """Loops over every dimension but the lane and `inner`."""
        lanes = self.program.kernel.lanes
        dims = [dim for dim in self.stage.dims if dim != self.stage.lane and dim not in inner]
        dims.sort(key=lambda dim: lanes.index(dim) if dim in lanes else len(lanes))

        def enter(point: Point, rest: list[str]) -> None:
            if not rest:
                body(point)
                return
            dim = rest[-1]
            self.code.loop(self.count(dim), lambda i, _: enter(point.moved(dim, i), rest[:-1]))

        enter(Point(), dims)

    def sweep(
        self,
        point: Point,
        groups: Sequence[int],
        body: Sweep,
        carried: Carried = (),
        may_end_short: bool = False,
    ) -> Carried:
        """Covers the lane with groups of vectors, largest first, and then with single ones.

        Only those are masked, unless a group `may_end_short`.
        """
        lane, width = self.stage.lane, self.width
        if lane is None:
            return body([point], carried) or ()
        count, done = self.count(lane), index.ZERO
        point, is_ragged = replace(point, lane=lane), count % width != index.ZERO
        may_end_short &= is_ragged
        left = index.ceildiv(count, width) if may_end_short else count // width

        def group(first: Expr, size: int, i: Expr, carried: Carried) -> Carried | None:
            points = [point.moved(lane, first + (i * size + j) * width) for j in range(size)]
            if may_end_short:
                points[-1] = replace(points[-1], active=count - points[-1].at[lane])
            return body(points, carried)

        for size in groups:
            carried = self.code.loop(left // size, partial(group, done, size), carried)
            done, left = done + left // size * size * width, left % size

        def edge(i: Expr, carried: Carried) -> Carried | None:
            start = done + i * width
            active = count - start if is_ragged else None
            return body([replace(point.moved(lane, start), active=active)], carried)

        return self.code.loop(index.ceildiv(count - done, width), edge, carried)


class TransposingNest(Nest):
    """Whole square blocks are transposed in registers. The edges are gathered."""

    def emit(self) -> None:
        across = self.stage.across
        assert across is not None
        count = self.count(across)

        def strip(points: list[Point], _: object) -> None:
            (point,) = points
            blocks = count // self.width if point.active is None else index.ZERO
            done = blocks * self.width
            self.code.loop(blocks, lambda i, _: self._block(point, across, i * self.width))
            self.code.loop(
                count - done,
                lambda i, _: self.values().run(self.stage, [point.moved(across, done + i)]),
            )

        self.outer_loops([across], lambda point: self.sweep(point, [1], strip))

    def _block(self, point: Point, across: str, start: Expr) -> None:
        stage, kernel, values = self.stage, self.program.kernel, self.values()
        assert stage.lane is not None
        rows = [point.moved(across, start + i) for i in range(self.width)]
        corner = replace(rows[0], lane=across)
        columns = [corner.moved(stage.lane, point.at[stage.lane] + i) for i in range(self.width)]

        def is_transposed(node: Node, stored: bool) -> bool:
            return kernel.across(node, stage.lane, stored) == across

        def transpose(node: Node, vectors: list[Value]) -> None:
            for row, value in zip(rows, access.transpose(self.code, vectors), strict=True):
                values.set(node, row, value)

        for node in kernel.sources(stage.roots):
            if node not in stage.nodes and is_transposed(node, node in kernel.anchors):
                fetch_ahead(self.program, [node], columns, _BLOCKS_AHEAD, level=2)
                transpose(node, [values.get(node, column) for column in columns])
        accesses = [node for node in stage.nodes if is_transposed(node, stored=False)]
        writes = [node for node in accesses if isinstance(op_of(node), ops.Write)]
        for node in accesses:
            if node not in writes:
                fetch_streams(self.program, [node], columns)
                transpose(node, [values.compute(node, column) for column in columns])
        values.run(stage, rows, skip=writes)
        for node in writes:
            results = [values.get(operands_of(node)[-1], row) for row in rows]
            for column, value in zip(columns, access.transpose(self.code, results), strict=True):
                values.write(node, column, value)
