"""The loop nests of reductions and scans."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.cpu import access
from wave_lang._codegen.cpu.access import Point
from wave_lang._codegen.cpu.addressing import lanes_below
from wave_lang._codegen.cpu.fusion import Stage
from wave_lang._codegen.cpu.gemv import FEW_ROWS
from wave_lang._codegen.cpu.loop_nests import Nest
from wave_lang._codegen.cpu.prefetch import fetch_ahead
from wave_lang._codegen.cpu.program import Program
from wave_lang._codegen.mlir import arithmetic
from wave_lang._codegen.mlir.code import Code, Value
from wave_lang._ir import dtypes, functions, index, ops
from wave_lang._ir.graph import op_of, operands_of, type_of
from wave_lang._ir.index import ZERO, Expr

_CHAINS = 4  # independent accumulators, to hide the latency of combining
_SUMS_AHEAD = 4096  # bytes to prefetch by
_RUN = 32  # the most floats that an accumulator adds up, before its sum is moved to one in f64


def _narrowed(code: Code, node: Node, total: Value) -> Value:
    """In the node's dtype, from that or from f64."""
    dtype = type_of(node).dtype
    total = code.convert("truncf", total, arithmetic.register_type(dtype))
    return arithmetic.rounded(code, total, dtype)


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

    def _tree(self, node: Node, parts: Sequence[Value]) -> Value:
        while len(parts) > 1:
            parts = [*parts[2:], self._combine(node, parts[0], parts[1])]
        return parts[0]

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
        access.store_tile(self.program, node, point, _narrowed(self.code, node, total))

    def _is_rounded(self, node: Node) -> bool:
        return self.folds[node].reduction == functions.SUM and dtypes.is_float(type_of(node).dtype)

    def _is_long(self, step: int) -> bool:
        """Whether a sum that takes this many elements at a time is done in runs."""
        return self.program.most(self.dim) > step * _RUN and any(map(self._is_rounded, self.folds))

    def _widened(self, node: Node, x: Value) -> Value:
        return self.code.convert("extf", x, "f64") if self._is_rounded(node) else x

    def _with_run(self, node: Node, total: Value, run: Value) -> Value:
        return self._combine(node, total, self._widened(node, run))

    def _within_lanes(self, points: list[Point]) -> None:
        results = [(node, point) for point in points for node in self.folds]
        nodes, count = [node for node, _ in results], self.count(self.dim)

        def run(first: Expr, length: Expr) -> Sequence[Value]:
            def step(i: Expr, totals: Sequence[Value]) -> list[Value]:
                return self._accumulate([p.moved(self.dim, first + i) for p in points], totals)

            return self.code.loop(length, step, list(map(self._identity, nodes)))

        def add_run(i: Expr, totals: Sequence[Value]) -> list[Value]:
            length = index.minimum(count - i * _RUN, _RUN) if count % _RUN != ZERO else _RUN
            return list(map(self._with_run, nodes, totals, run(i * _RUN, index.wrap(length))))

        if self._is_long(1):
            first = [self._widened(node, self._identity(node)) for node in nodes]
            totals = self.code.loop(index.ceildiv(count, _RUN), add_run, first)
        else:
            totals = run(ZERO, count)
        for (node, point), total in zip(results, totals, strict=True):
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

        nodes = [node for node, _ in results]
        identities = [self._identity(node) for _ in range(chains) for node in nodes]

        def joined(totals: Sequence[Value]) -> list[Value]:
            """One vector for each result, of all its chains."""
            return [self._tree(node, totals[j :: len(nodes)]) for j, node in enumerate(nodes)]

        def run_or_step(columns: list[Point], totals: Sequence[Value]) -> Sequence[Value]:
            """The sums of whole runs are carried after the chains."""
            partial, earlier = totals[: len(identities)], totals[len(identities) :]
            if len(columns) <= chains:
                return [*step(columns, partial), *earlier]

            def within(i: Expr, partial: Sequence[Value]) -> list[Value]:
                ahead = i * chains * self.width
                return step(
                    [x.moved(self.dim, x.at[self.dim] + ahead) for x in columns[:chains]], partial
                )

            run = joined(self.code.loop(index.wrap(_RUN), within, identities))
            return [*partial, *map(self._with_run, nodes, earlier, run)]

        if self._is_long(chains * self.width):
            first = [self._widened(node, self._identity(node)) for node in nodes]
            found = self.sweep(point, [chains * _RUN, chains], run_or_step, [*identities, *first])
            rest, earlier = joined(found[: len(identities)]), found[len(identities) :]
            totals = list(map(self._with_run, nodes, earlier, rest))
        else:
            totals = joined(self.sweep(point, [chains], step, identities))
        for (node, row), total in zip(results, totals, strict=True):
            distance = self.width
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
        steps = program.most(op.dim) // (self.width if op.dim == stage.lane else 1)
        is_long = dtypes.is_float(self.dtype) and steps > _RUN
        self.start = self.code.constant(0, "f64", lanes) if is_long else self.zero
        """What is carried from each vector to the next."""

    def emit(self) -> None:
        dim = self.op.dim

        def along_lanes(point: Point) -> None:
            self.sweep(point, [1], lambda points, total: self._step(points[0], total), [self.start])

        def column(points: list[Point], _: object) -> None:
            self.code.loop(
                self.count(dim),
                lambda i, total: self._step(points[0].moved(dim, i), total),
                [self.start],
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
            left = self.op.limit - self.program.origins[dim] - point.at.get(dim, ZERO)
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
        total = self._add(carried[0], code.convert("extf", x, self.start.element))
        access.store_tile(self.program, self.node, point, _narrowed(code, self.node, total))
        return [code.shuffle(total, total, [width - 1] * width) if dim == point.lane else total]
