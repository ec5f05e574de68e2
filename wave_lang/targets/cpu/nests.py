"""The loop nest of a stage: plain, transposing, reducing or scanning."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch.fx import Node

from wave_lang.ir import functions, index, ops
from wave_lang.ir.graph import op_of, operands_of, type_of
from wave_lang.ir.index import Expr
from wave_lang.targets import arithmetic
from wave_lang.targets.cpu import access
from wave_lang.targets.cpu.access import Point
from wave_lang.targets.cpu.addressing import lanes_below
from wave_lang.targets.cpu.layout import runs_along, strided_address
from wave_lang.targets.cpu.program import Program
from wave_lang.targets.cpu.schedule import Stage
from wave_lang.targets.cpu.values import Values
from wave_lang.targets.mlir import Value

Sweep = Callable[[list[Point], Sequence[Value]], Sequence[Value] | None]

_SHARING_ROWS = 8
_CHAINS = 4  # independent accumulators, to hide the latency of combining


class Nest:
    """Loops stop at the edge of the data, so only the last vector of a row is masked."""

    def __init__(self, program: Program, stage: Stage) -> None:
        self.program, self.stage, self.code = program, stage, program.code
        self.width = program.machine.lanes
        self.limits = {dim: program.plan.limit(stage, dim) for dim in stage.dims}
        self._floor = self.code.depth

    def emit(self) -> None:
        def row(point: Point) -> None:
            self.sweep(point, [2], lambda points, _: self.values().run(self.stage, points))

        rows = max(set(self.stage.dims) - {self.stage.lane}, key=self._length, default=None)
        if rows is None or not self._divides_along_lane():
            return self.outer_loops([], row)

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

    def _length(self, dim: str) -> tuple[int, str]:
        return self.program.most(dim), dim

    def _divides_along_lane(self) -> bool:
        """Whether each vector's addresses take divisions, which several rows had better share."""
        kernel, stage = self.program.kernel, self.stage
        roots = [x for node in stage.nodes for x in operands_of(node)]
        sources = [
            x for x in self.program.plan.sources(roots) if x not in self.program.plan.anchors
        ]
        addresses = (
            strided_address(kernel.memories[op.memory], op.index)
            for op in map(op_of, (*sources, *stage.nodes))
            if isinstance(op, ops.Read)
        )
        lane = str(ops.coordinate(stage.lane or ""))
        runs = filter(None, (runs_along(address, lane) for address in addresses))
        return any(run.length.bit_count() > 1 for run in runs)

    def values(self) -> Values:
        return Values(self.program, self.limits, self._floor)

    def pinned_values(self) -> Values:
        """For loads that should stay where they are."""
        return Values(self.program, self.limits, None)

    def count(self, dim: str) -> Expr:
        return self.program.count(dim, self.limits[dim])

    def outer_loops(self, inner: Sequence[str | None], body: Callable[[Point], None]) -> None:
        """Loops over every dimension but the lane and `inner`."""
        lanes = self.program.kernel.lanes
        dims = [dim for dim in self.stage.dims if dim != self.stage.lane and dim not in inner]
        dims.sort(key=lambda dim: lanes.index(dim) if dim in lanes else len(lanes))

        def enter(point: Point, rest: list[str]) -> None:
            if not rest:
                return body(point)
            dim = rest[-1]
            self.code.loop(self.count(dim), lambda i, _: enter(point.moved(dim, i), rest[:-1]))

        enter(Point(), dims)

    def sweep(
        self,
        point: Point,
        groups: Sequence[int],
        body: Sweep,
        carried: Sequence[Value] = (),
        may_end_short: bool = False,
    ) -> Sequence[Value]:
        """Covers the lane with groups of vectors, largest first, and then with single ones.

        Only those are masked, unless a group `may_end_short`.
        """
        lane, width = self.stage.lane, self.width
        if lane is None:
            return body([point], carried) or ()
        count, done = self.count(lane), index.ZERO
        point, is_ragged = replace(point, lane=lane), count % width != index.ZERO
        may_end_short &= is_ragged
        covered = index.round_up(count, width) if may_end_short else count
        for size in groups:
            first = done

            def group(
                i: Expr, carried: Sequence[Value], first: Expr = first, size: int = size
            ) -> Sequence[Value] | None:
                points = [point.moved(lane, first + (i * size + j) * width) for j in range(size)]
                if may_end_short:
                    points[-1] = replace(points[-1], active=count - points[-1].at[lane])
                return body(points, carried)

            whole = covered // (size * width)
            carried = self.code.loop(whole - first // (size * width), group, carried)
            done = whole * size * width

        def edge(i: Expr, carried: Sequence[Value]) -> Sequence[Value] | None:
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

        def plane(point: Point) -> None:
            self.sweep(point, [1], strip)

        self.outer_loops([across], plane)

    def _block(self, point: Point, across: str, start: Expr) -> None:
        stage, plan, values = self.stage, self.program.plan, self.values()
        assert stage.lane is not None
        rows = [point.moved(across, start + i) for i in range(self.width)]
        corner = replace(rows[0], lane=across)
        columns = [corner.moved(stage.lane, point.at[stage.lane] + i) for i in range(self.width)]

        def is_transposed(node: Node, stored: bool) -> bool:
            return plan.across(node, stage.lane, stored) == across

        def turn(node: Node, vectors: list[Value]) -> None:
            for row, value in zip(rows, access.transpose(self.code, vectors), strict=True):
                values.set(node, row, value)

        roots = [x for node in stage.nodes for x in operands_of(node)]
        roots += (value for _, value in stage.updates)
        for node in plan.sources(roots):
            if node not in stage.nodes and is_transposed(node, node in plan.anchors):
                turn(node, [values.get(node, column) for column in columns])
        accesses = [node for node in stage.nodes if is_transposed(node, stored=False)]
        writes = [node for node in accesses if isinstance(op_of(node), ops.Write)]
        for node in accesses:
            if node not in writes:
                turn(node, [values.compute(node, column) for column in columns])
        values.run(stage, rows, skip=writes)
        for node in writes:
            results = [values.get(operands_of(node)[-1], row) for row in rows]
            for column, value in zip(columns, access.transpose(self.code, results), strict=True):
                values.write(node, column, value)


class ReducingNest(Nest):
    def __init__(self, program: Program, stage: Stage) -> None:
        super().__init__(program, stage)
        assert stage.fold is not None
        self.dim = stage.fold.dim
        self.folds = {n: op for n in stage.nodes if isinstance(op := op_of(n), ops.Reduce)}

    def emit(self) -> None:
        if self.dim == self.stage.lane:
            self.outer_loops([], self._across_lanes)
            return

        def row(point: Point) -> None:
            self.sweep(point, [_CHAINS], lambda points, _: self._within_lanes(points))

        self.outer_loops([self.dim], row)

    def _identity(self, node: Node) -> Value:
        dtype, lanes = type_of(node).dtype, self.width if self.stage.lane else 0
        identity = self.folds[node].reduction.identity(dtype)
        return self.code.constant(identity, arithmetic.register_type(dtype), lanes)

    def _combine(self, node: Node, total: Value, part: Value) -> Value:
        function = self.folds[node].reduction.combine
        return arithmetic.apply(self.code, function, type_of(node).dtype, [total, part])

    def _accumulate(self, points: list[Point], totals: Sequence[Value]) -> list[Value]:
        """`totals` has one accumulator for each fold, for each point, and may have spare ones."""
        values, result = self.values(), list(totals)
        values.run(self.stage, points)
        for i, point in enumerate(points):
            for j, node in enumerate(self.folds, start=i * len(self.folds)):
                part = values.get(operands_of(node)[0], point)
                if point.active is not None and point.lane == self.dim:
                    counts = lanes_below(self.code, point.active, self.width)
                    part = self.code.select(counts, part, self._identity(node))
                result[j] = self._combine(node, totals[j], part)
        return result

    def _store(self, node: Node, point: Point, total: Value) -> None:
        total = arithmetic.rounded(self.code, total, type_of(node).dtype)
        access.store_tile(self.program, node, point, total)

    def _within_lanes(self, points: list[Point]) -> None:
        totals = self.code.loop(
            self.count(self.dim),
            lambda i, totals: self._accumulate([p.moved(self.dim, i) for p in points], totals),
            [self._identity(node) for _ in points for node in self.folds],
        )
        pairs = ((node, point) for point in points for node in self.folds)
        for (node, point), total in zip(pairs, totals, strict=True):
            self._store(node, point, total)

    def _across_lanes(self, point: Point) -> None:
        identities = [self._identity(node) for _ in range(_CHAINS) for node in self.folds]
        totals = self.sweep(point, [_CHAINS], self._accumulate, identities)
        for j, node in enumerate(self.folds):
            parts = list(totals[j :: len(self.folds)])
            while len(parts) > 1:
                parts = [*parts[2:], self._combine(node, parts[0], parts[1])]
            (total,), distance = parts, self.width
            while distance := distance // 2:
                picks = [lane ^ distance for lane in range(self.width)]
                total = self._combine(node, total, self.code.shuffle(total, total, picks))
            self._store(node, point, self.code.first_lane(total))


class ScanningNest(Nest):
    def __init__(self, program: Program, stage: Stage) -> None:
        super().__init__(program, stage)
        (self.node,) = stage.nodes
        op = op_of(self.node)
        assert isinstance(op, ops.Scan)
        self.op, self.dtype = op, type_of(self.node).dtype
        lanes = self.width if stage.lane else 0
        self.zero = self.code.constant(0, arithmetic.register_type(self.dtype), lanes)

    def emit(self) -> None:
        dim = self.op.dim

        def along_lanes(point: Point) -> None:
            self.sweep(point, [1], lambda points, total: self._step(points[0], total), [self.zero])

        def column(points: list[Point], _: object) -> None:
            self.code.loop(
                self.count(dim),
                lambda i, total: self._step(points[0].moved(dim, i), total),
                [self.zero],
            )

        def within_lanes(point: Point) -> None:
            self.sweep(point, [1], column)

        self.outer_loops([dim], along_lanes if dim == self.stage.lane else within_lanes)

    def _add(self, a: Value, b: Value) -> Value:
        return arithmetic.apply(self.code, functions.ADD, self.dtype, [a, b])

    def _step(self, point: Point, carried: Sequence[Value]) -> list[Value]:
        code, dim, width = self.code, self.op.dim, self.width
        x = code.splat(self.values().get(operands_of(self.node)[0], point), self.zero.lanes)
        if self.limits[dim] != self.op.limit:
            left = self.op.limit - self.program.origins[dim] - point.at.get(dim, index.ZERO)
            counts = (
                lanes_below(code, left, width)
                if dim == point.lane
                else code.holds(index.less(0, left))
            )
            x = code.select(counts, x, self.zero)
        distance = 1
        while dim == point.lane and distance < width:
            x = self._add(
                x, code.shuffle(self.zero, x, range(width - distance, 2 * width - distance))
            )
            distance *= 2
        total = self._add(carried[0], x)
        access.store_tile(
            self.program, self.node, point, arithmetic.rounded(code, total, self.dtype)
        )
        return [code.shuffle(total, total, [width - 1] * width) if dim == point.lane else total]
