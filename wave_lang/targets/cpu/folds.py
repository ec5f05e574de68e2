"""The loop nests of reductions and scans."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch.fx import Node

from wave_lang.ir import functions, index, ops
from wave_lang.ir.graph import op_of, operands_of, type_of
from wave_lang.ir.index import Expr
from wave_lang.targets import arithmetic
from wave_lang.targets.cpu import access
from wave_lang.targets.cpu.access import Point
from wave_lang.targets.cpu.addressing import lanes_below
from wave_lang.targets.cpu.nests import Nest
from wave_lang.targets.cpu.prefetch import fetch_ahead
from wave_lang.targets.cpu.program import Program
from wave_lang.targets.cpu.schedule import Stage
from wave_lang.targets.cpu.thin import FEW_ROWS
from wave_lang.targets.mlir import Value

_CHAINS = 4  # independent accumulators, to hide the latency of combining
_SUMS_AHEAD = 4096  # bytes to prefetch by


class ReducingNest(Nest):
    def __init__(self, program: Program, stage: Stage) -> None:
        super().__init__(program, stage)
        assert stage.fold is not None
        self.dim = stage.fold.dim
        self.folds = {n: op for n in stage.nodes if isinstance(op := op_of(n), ops.Reduce)}

    def emit(self) -> None:
        if self.dim == self.stage.lane:
            counts = {dim: self.count(dim).value or 0 for dim in self.stage.dims if dim != self.dim}
            few = [dim for dim, count in counts.items() if 1 < count <= FEW_ROWS][:1]
            rows = [{dim: index.wrap(i)} for dim in few for i in range(counts[dim])]
            self.outer_loops(few, lambda point: self._across_lanes(point, rows or [{}]))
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

    def _across_lanes(self, point: Point, rows: list[dict[str, Expr]]) -> None:
        """The rows go side by side, and so share their loads."""
        chains = min(_CHAINS, 2 * _CHAINS // len(rows))
        results = [(node, Point({**point.at, **row})) for row in rows for node in self.folds]
        roots = [x for node in self.stage.nodes for x in operands_of(node)]

        def step(columns: list[Point], totals: Sequence[Value]) -> list[Value]:
            points = [replace(x, at={**x.at, **row}) for x in columns for row in rows]
            if len(columns) > 1:
                sources = self.program.plan.sources(roots)
                fetch_ahead(self.program, sources, points, _SUMS_AHEAD, level=1)
            return self._accumulate(points, totals)

        identities = [self._identity(node) for _ in range(chains) for node, _ in results]
        totals = self.sweep(point, [chains], step, identities)
        for j, (node, row) in enumerate(results):
            parts = list(totals[j :: len(results)])
            while len(parts) > 1:
                parts = [*parts[2:], self._combine(node, parts[0], parts[1])]
            (total,), distance = parts, self.width
            while distance := distance // 2:
                picks = [lane ^ distance for lane in range(self.width)]
                total = self._combine(node, total, self.code.shuffle(total, total, picks))
            self._store(node, row, self.code.first_lane(total))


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
