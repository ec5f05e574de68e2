"""The loop nests of reductions and scans."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch.fx import Node

from wave_lang._codegen.cpu import access
from wave_lang._codegen.cpu.access import Point
from wave_lang._codegen.cpu.addressing import lanes_below
from wave_lang._codegen.cpu.contractions import ROWS, sharing_of
from wave_lang._codegen.cpu.fusion import Stage
from wave_lang._codegen.cpu.gemv import FEW_ROWS
from wave_lang._codegen.cpu.loop_nests import Nest
from wave_lang._codegen.cpu.prefetch import fetch_ahead, fetch_streams
from wave_lang._codegen.cpu.program import Program
from wave_lang._codegen.mlir import arithmetic
from wave_lang._codegen.mlir.code import Code, Value
from wave_lang._ir import dots, dtypes, functions, index, ops
from wave_lang._ir.graph import op_as, op_of, operands_of, type_of
from wave_lang._ir.index import ZERO, Expr

_CHAINS = 4  # independent accumulators, to hide the latency of combining
_SUMS_AHEAD = 4096  # bytes to prefetch by
_RUN = 32  # the most floats that an accumulator adds up, before its sum is moved to one in f64


def _narrowed(code: Code, node: Node, total: Value) -> Value:
    """In the node's dtype, from that or from f64."""
    dtype = type_of(node).dtype
    total = code.convert("truncf", total, arithmetic.register_type(dtype))
    return arithmetic.rounded(code, total, dtype)


class _ReductionNest(Nest):
    def __init__(self, program: Program, stage: Stage) -> None:
        super().__init__(program, stage)
        assert stage.reduction is not None
        self.dim = stage.reduction.dim
        self.reductions = {
            node: op.reduction for node in stage.nodes if isinstance(op := op_of(node), ops.Reduce)
        }

    def _identity(self, node: Node) -> Value:
        dtype = type_of(node).dtype
        identity = self.reductions[node].identity(dtype)
        return self.code.constant(identity, arithmetic.register_type(dtype), self.lanes)

    def _combine(self, node: Node, total: Value, part: Value) -> Value:
        function = self.reductions[node].combine
        return arithmetic.apply(self.code, function, type_of(node).dtype, [total, part])

    def _accumulate(self, points: list[Point], totals: Sequence[Value]) -> list[Value]:
        """`totals` has an accumulator for each reduction, for each point, and maybe spare ones."""
        values, result = self.values(), list(totals)
        values.run_dots(values.dots_in(self.stage), points)
        values.run(self.stage, points)
        for i, (point, node) in enumerate(itertools.product(points, self.reductions)):
            part = values.get(operands_of(node)[0], point)
            if point.active is not None and point.lane == self.dim:
                counts = lanes_below(self.code, point.active, self.width)
                part = self.code.select(counts, part, self._identity(node))
            result[i] = self._combine(node, totals[i], part)
        return result

    def _store(self, node: Node, point: Point, total: Value) -> None:
        access.store_tile(self.program, node, point, _narrowed(self.code, node, total))

    def _is_float_sum(self, node: Node) -> bool:
        return self.reductions[node] == functions.SUM and dtypes.is_float(type_of(node).dtype)

    def _takes_runs(self, step: int) -> bool:
        """Whether a sum of this many elements at a time is long enough to be done in runs."""
        is_long = self.program.most(self.dim) > step * _RUN
        return is_long and any(map(self._is_float_sum, self.reductions))

    def _widened(self, node: Node, x: Value) -> Value:
        return self.code.convert("extf", x, "f64") if self._is_float_sum(node) else x

    def _with_run(self, node: Node, total: Value, run: Value) -> Value:
        return self._combine(node, total, self._widened(node, run))


class VerticalReduction(_ReductionNest):
    """The reduced dimension is not the lane, so each lane reduces a column of its own."""

    def emit(self) -> None:
        sharings = [sharing_of(self.program.kernel, node) for node in self.reductions]
        rows = first.rows if (first := sharings[0]) and first.rows in self.stage.dims else None
        self._streams = [x for own in sharings if own and rows for x in own.reads]
        if rows:
            return self.outer_loops([self.dim, rows], partial(self._by_rows, rows))
        self.outer_loops([self.dim], lambda point: self.sweep(point, [_CHAINS], self._columns))

    def _by_rows(self, dim: str, point: Point) -> None:
        """Several at a time, and what is left one by one, with more columns."""
        count = self.count(dim)
        most = count.value if count.value and count.value < 2 * ROWS else ROWS
        values = self.values()
        held = sum(map(values.accumulators_of, values.dots_in(self.stage))) or len(self.reductions)
        room = self.program.machine.registers // 2 // held
        most = min(most, max(room, 2))

        def rows(first: Expr, height: int, i: Expr, _: object) -> None:
            def columns(points: list[Point], _: object) -> None:
                block = [
                    x.moved(dim, first + i * height + j) for j in range(height) for x in points
                ]
                self._columns(block, None)

            self.sweep(point, [2] * (room >= 2 * height), columns)

        self.code.loop(count // most, partial(rows, ZERO, most))
        self.code.loop(count % most, partial(rows, count // most * most, 1))

    def _columns(self, points: list[Point], _: object) -> None:
        nodes, count = list(self.reductions) * len(points), self.count(self.dim)

        def add_run(i: Expr, totals: Sequence[Value]) -> list[Value]:
            length = index.minimum(count - i * _RUN, _RUN) if count % _RUN != ZERO else _RUN
            run = self._run(points, i * _RUN, index.wrap(length))
            return list(map(self._with_run, nodes, totals, run))

        # Rounding its factors has cost a dot far more than a long sum can.
        if self._takes_runs(dots.BLOCK if self.values().dots_in(self.stage) else 1):
            first = [self._widened(node, self._identity(node)) for node in nodes]
            totals = self.code.loop(index.ceildiv(count, _RUN), add_run, first)
        else:
            totals = self._run(points, ZERO, count)
        results = itertools.product(points, self.reductions)
        for (point, node), total in zip(results, totals, strict=True):
            self._store(node, point, total)

    def _run(self, points: list[Point], first: Expr, length: Expr) -> Sequence[Value]:
        def step(i: Expr, totals: Sequence[Value]) -> list[Value]:
            moved = [point.moved(self.dim, first + i) for point in points]
            fetch_streams(self.program, self._streams, moved[:1])
            return self._accumulate(moved, totals)

        return self.code.loop(
            length, step, list(map(self._identity, self.reductions)) * len(points)
        )


class HorizontalReduction(_ReductionNest):
    """The reduced dimension is the lane. A few rows go side by side, and so share their loads."""

    def __init__(self, program: Program, stage: Stage) -> None:
        super().__init__(program, stage)
        counts = {dim: self.count(dim).value or 0 for dim in stage.dims if dim != self.dim}
        self.unrolled = [dim for dim, count in counts.items() if 1 < count <= FEW_ROWS][:1]
        rows = [{dim: index.wrap(i)} for dim in self.unrolled for i in range(counts[dim])]
        self.rows = rows or [{}]
        self.chains = min(_CHAINS, 2 * _CHAINS // len(self.rows))
        self.nodes = list(self.reductions) * len(self.rows)
        """The node of each result. Each chain has an accumulator for each."""

    def emit(self) -> None:
        self.outer_loops(self.unrolled, self._reduce_rows)

    def _reduce_rows(self, point: Point) -> None:
        chains = self._empty_chains()
        if self._takes_runs(self.chains * self.width):
            of_runs = [self._widened(node, self._identity(node)) for node in self.nodes]
            groups = [self.chains * _RUN, self.chains]
            carried = self.sweep(point, groups, self._run_or_step, [*chains, *of_runs])
            rest = self._joined(carried[: len(chains)])
            totals = list(map(self._with_run, self.nodes, carried[len(chains) :], rest))
        else:
            totals = self._joined(self.sweep(point, [self.chains], self._step, chains))
        results = itertools.product(self.rows, self.reductions)
        for (row, node), total in zip(results, totals, strict=True):
            self._store(node, Point({**point.at, **row}), self._butterfly(node, total))

    def _empty_chains(self) -> list[Value]:
        return list(map(self._identity, self.nodes)) * self.chains

    def _step(self, columns: list[Point], chains: Sequence[Value]) -> list[Value]:
        points = [replace(x, at={**x.at, **row}) for x in columns for row in self.rows]
        if len(columns) > 1:
            roots = [x for node in self.stage.nodes for x in operands_of(node)]
            sources = self.program.kernel.sources(roots)
            fetch_ahead(self.program, sources, points, _SUMS_AHEAD, level=1)
        return self._accumulate(points, chains)

    def _run_or_step(self, columns: list[Point], carried: Sequence[Value]) -> list[Value]:
        """The chains are carried first, and then the totals of whole runs."""
        chains, of_runs = carried[: -len(self.nodes)], carried[-len(self.nodes) :]
        if len(columns) <= self.chains:
            return [*self._step(columns, chains), *of_runs]

        def step(i: Expr, chains: Sequence[Value]) -> list[Value]:
            ahead = i * self.chains * self.width
            moved = [x.moved(self.dim, x.at[self.dim] + ahead) for x in columns[: self.chains]]
            return self._step(moved, chains)

        run = self._joined(self.code.loop(index.wrap(_RUN), step, self._empty_chains()))
        return [*chains, *map(self._with_run, self.nodes, of_runs, run)]

    def _joined(self, chains: Sequence[Value]) -> list[Value]:
        """One vector for each result, of all its chains."""
        return [self._tree(node, chains[i :: len(self.nodes)]) for i, node in enumerate(self.nodes)]

    def _tree(self, node: Node, parts: Sequence[Value]) -> Value:
        while len(parts) > 1:
            parts = [*parts[2:], self._combine(node, parts[0], parts[1])]
        return parts[0]

    def _butterfly(self, node: Node, x: Value) -> Value:
        """Reduces the lanes of one vector to a scalar."""
        distance = self.width
        while distance := distance // 2:
            picks = [lane ^ distance for lane in range(self.width)]
            x = self._combine(node, x, self.code.shuffle(x, x, picks))
        return self.code.first_lane(x)


class ScanNest(Nest):
    def __init__(self, program: Program, stage: Stage) -> None:
        super().__init__(program, stage)
        (self.node,) = stage.nodes
        op = op_as(ops.Scan, self.node)
        self.op, self.dtype = op, type_of(self.node).dtype
        self.zero = self.code.constant(0, arithmetic.register_type(self.dtype), self.lanes)
        steps = program.most(op.dim) // (self.width if op.dim == stage.lane else 1)
        is_long = dtypes.is_float(self.dtype) and steps > _RUN
        self.start = self.code.constant(0, "f64", self.lanes) if is_long else self.zero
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

        within_lanes = partial(self.sweep, groups=[1], body=column)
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
        distance = 1  # Hillis and Steele's scan, within the vector
        while dim == point.lane and distance < width:
            shifted = code.shuffle(self.zero, x, range(width - distance, 2 * width - distance))
            x = self._add(x, shifted)
            distance *= 2
        total = self._add(carried[0], code.convert("extf", x, self.start.element))
        access.store_tile(self.program, self.node, point, _narrowed(code, self.node, total))
        return [code.shuffle(total, total, [width - 1] * width) if dim == point.lane else total]
