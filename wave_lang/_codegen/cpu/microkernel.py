"""The loop nest of an mma: outer products into a block of accumulators held in registers.

A strip of rows stays in L1 while it meets each panel of the other factor, which comes from L2.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from torch.fx import Node

from wave_lang._codegen.cpu import access, dot_instructions
from wave_lang._codegen.cpu.access import Point
from wave_lang._codegen.cpu.fusion import Stage
from wave_lang._codegen.cpu.loop_nests import Nest
from wave_lang._codegen.cpu.prefetch import Prefetcher
from wave_lang._codegen.cpu.program import Program
from wave_lang._codegen.cpu.word_packing import bias_row
from wave_lang._codegen.mlir import arithmetic, vector_math
from wave_lang._codegen.mlir.code import Body, Value
from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.graph import op_of, operands_of, type_of
from wave_lang._ir.index import Expr

_UNROLL = 4
_LONG_DEPTH = 256
_CHAINS = 8  # of sums that must be under way to keep the multipliers busy
_DEEPEST, _RUN = 2048, 64  # a tile deeper than the first is added up in runs of so many turns


class MultiplyingNest(Nest):
    def __init__(self, program: Program, stage: Stage) -> None:
        super().__init__(program, stage)
        assert stage.mma is not None
        self.mma, op = stage.mma, op_of(stage.mma)
        assert isinstance(op, ops.Mma)
        self.depth = op.dim
        self.limits[op.dim] = op.limit
        *self.factors, self.acc = operands_of(self.mma)
        self.dtype = type_of(self.mma).dtype
        in_lanes = [type_of(x).dims for x in self.factors if stage.lane in type_of(x).dims]
        # Rows that share the factor in the lanes share its loads.
        self.rows = max(
            (dim for dim in stage.dims if dim != stage.lane),
            key=lambda d: (
                all(d not in dims for dims in in_lanes),
                program.kernel.dimensions[d].tile,
            ),
            default=None,
        )
        pack = op_of(self.factors[0])
        self.words = pack if isinstance(pack, ops.PackWords) else None
        self.factors.sort(key=lambda x: bool(self.words) and stage.lane in type_of(x).dims)
        self.prefetcher = Prefetcher(program, stage, self.rows, self.depth)

    def emit(self) -> None:
        lane, program = self.stage.lane, self.program
        # Wide blocks are cut at any vector, so each may end in three. Others are whole panels.
        is_wide = lane and program.most(lane) > program.machine.panel
        sizes = (4, 3, 2) if is_wide and not self.prefetcher.constants else (4, 2)
        groups = [size for size in sizes if size <= program.machine.block_vectors]

        # A factor in scratch memory is padded, so a mask would cost the inner loop nothing.
        in_lanes = (x for x in self.factors if self.stage.lane in type_of(x).dims)
        is_stored = all(x in self.program.plan.anchors for x in in_lanes)

        is_batch = all(lane in type_of(x).dims for x in self.factors)
        has_many_rows = self.rows and (
            is_batch or program.most(self.rows) > 2 * program.machine.block_rows
        )

        def plane(point: Point) -> None:
            def strip(rows: list[dict[str, Expr]]) -> None:
                def block(columns: list[Point], _: object) -> None:
                    if lane and not has_many_rows:
                        corner = Point({**columns[0].at, **rows[0]})
                        self.prefetcher.next_step(corner, lane, len(columns) * self.width)
                    self._block(rows, columns)

                if self.rows and has_many_rows:
                    self.prefetcher.next_step(Point({**point.at, **rows[0]}), self.rows, len(rows))
                self.sweep(point, groups, block, (), is_stored)

            self._row_blocks(strip)

        self.outer_loops([self.rows], plane)

    def _row_blocks(self, body: Callable[[list[dict[str, Expr]]], None]) -> None:
        """Blocks of 6, 4 and 1 rows. Single rows are slow, so 6 + 2 is done as 4 + 4."""
        dim, most = self.rows, self.program.machine.block_rows
        if dim is None:
            return body([{}])
        count = self.count(dim)
        lends = index.equal(count % most // 2, 1) * index.less(most, count)
        full = self.code.abbreviate(index.maximum(count // most - lends, 0))
        rest = self.code.abbreviate(index.maximum(count - full * most, 0))
        done = index.ZERO
        for size, blocks in ((most, full), (4, rest // 4), (1, rest % 4)):

            def block(i: Expr, _: object, first: Expr = done, size: int = size) -> None:
                body([{dim: first + i * size + row} for row in range(size)])

            self.code.loop(blocks, block)
            done += blocks * size

    def _block(self, rows: list[dict[str, Expr]], columns: list[Point]) -> None:
        points = [Point({**c.at, **row}, c.lane, c.active) for row in rows for c in columns]
        group = self.words.group if self.words else 1
        count = index.ceildiv(self.count(self.depth), group)
        is_large = len(points) >= _CHAINS
        # A small block takes turns among several sets of sums, so as not to wait for each.
        sets = (
            1
            if is_large or len(columns) < self.program.machine.block_vectors
            else _CHAINS // len(points)
        )
        unroll = _UNROLL if is_large or len(points) > _CHAINS // 2 else sets
        whole = count // unroll

        def step(k: Expr, totals: Sequence[Value]) -> Sequence[Value]:
            self.prefetcher.before_step(points[0].moved(self.depth, k), len(columns) * self.width)
            return self._outer_product(points, k, totals)

        def steps(i: Expr, totals: Sequence[Value]) -> Sequence[Value]:
            if len(rows) > 1 and is_large:
                self.prefetcher.next_block(points[0], i, whole)
            for k in range(unroll):
                totals = [*totals[len(points) :], *step(i * unroll + k, totals[: len(points)])]
            return totals

        def share(row: Expr, totals: Sequence[Value]) -> Sequence[Value]:
            """A burst of prefetches would stall, so each row's precede a share of the steps."""
            assert self.rows
            start = points[0].moved(self.rows, points[0].at[self.rows] + row)
            self.prefetcher.before_rows([start], len(rows), self._in_last_step)
            size = index.ceildiv(whole, len(rows))
            count = index.minimum(size, whole - row * size)
            return self.code.loop(count, lambda i, t: steps(row * size + i, t), totals)

        is_full = len(columns) == self.program.machine.block_vectors
        shares = is_full and len(rows) > 1 and self.program.most(self.depth) >= _LONG_DEPTH
        if is_full and not shares:
            self.prefetcher.before_rows(points[:: len(columns)], len(rows), self._in_last_step)
        is_float, lanes = dtypes.is_float(self.dtype), self.width if self.stage.lane else 0
        zeros = [self.code.constant(0, arithmetic.register_type(self.dtype), lanes)] * len(points)

        def sums(turns: Expr, body: Body, first: Sequence[Value]) -> Sequence[Value]:
            parts = self.code.loop(turns, body, [*first, *zeros * (sets - 1)])
            return [reduce(self._add, parts[i :: len(points)]) for i in range(len(points))]

        def add_run(run: Expr, totals: Sequence[Value]) -> list[Value]:
            turns = index.minimum(whole - run * _RUN, _RUN)
            parts = sums(turns, lambda i, parts: steps(run * _RUN + i, parts), zeros)
            return list(map(self._add, totals, self._converted("extf", parts, "f64")))

        # Floats meet the accumulator only as a whole block, or each would be rounded to its size.
        first = zeros if is_float else self._less_bias(points, self._accumulator(points))
        if is_float and self.program.most(self.depth) > _DEEPEST * group:
            runs = index.ceildiv(whole, _RUN)
            wide = self.code.loop(runs, add_run, self._converted("extf", zeros, "f64"))
            totals = self._converted("truncf", wide, zeros[0].element)
        elif shares:
            totals = sums(index.wrap(len(rows)), share, first)
        else:
            totals = sums(whole, steps, first)
        totals = self.code.loop(count % unroll, lambda i, t: step(whole * unroll + i, t), totals)
        totals = self._accumulator(points, totals) if is_float else totals
        self._finish(points, [arithmetic.rounded(self.code, t, self.dtype) for t in totals])

    def _add(self, a: Value, b: Value) -> Value:
        return self.code.op("arith.addf" if dtypes.is_float(self.dtype) else "arith.addi", a, b)

    def _converted(self, how: str, values: Sequence[Value], element: str) -> Sequence[Value]:
        return [self.code.convert(how, x, element) for x in values]

    def _in_last_step(
        self, then: Callable[[], None], otherwise: Callable[[], None] = lambda: None
    ) -> None:
        if self.stage.contraction is None:
            return then()
        step, count = self.program.steps[self.stage.contraction.loop]
        self.code.branch(self.code.holds(index.equal(step + 1, count)), then, otherwise)

    def _accumulator(self, points: list[Point], sums: Sequence[Value] = ()) -> Sequence[Value]:
        """Its values, plus the sums if there are any."""

        def tile(node: Node) -> Sequence[Value]:
            if sums and isinstance(op := op_of(node), ops.Constant) and not op.value:
                return sums
            values, lanes = self.pinned_values(), self.width if self.stage.lane else 0
            found = (self.code.splat(values.get(node, point), lanes) for point in points)
            return list(map(self._add, found, sums) if sums else found)

        contraction = self.stage.contraction
        if contraction is None:
            return tile(self.acc)
        step, _ = self.program.steps[contraction.loop]
        is_first = self.code.holds(index.equal(step, 0))
        return self.code.branch(is_first, lambda: tile(contraction.first), lambda: tile(self.acc))

    def _less_bias(self, points: list[Point], totals: Sequence[Value]) -> Sequence[Value]:
        if not (self.words and self.program.machine.dot_for(self.words.dtype).is_biased):
            return totals
        values, panels = self.pinned_values(), self.factors[1]
        row = bias_row(self.program, panels)
        biases = (values.get(panels, point.moved(self.depth, row)) for point in points)
        return [self.code.op("arith.subi", *pair) for pair in zip(totals, biases, strict=True)]

    def _outer_product(self, points: list[Point], k: Expr, totals: Sequence[Value]) -> list[Value]:
        code, values, results = self.code, self.pinned_values(), []
        wide = dtypes.widened(self.dtype)
        for point, total in zip(points, totals, strict=True):
            a, b = (values.get(x, point.moved(self.depth, k)) for x in self.factors)
            if self.words:
                dot = self.program.machine.dot_for(self.words.dtype)
                results.append(dot_instructions.accumulate(code, dot, total, a, b))
                continue
            a, b = (arithmetic.cast(code, x, type_of(self.factors[0]).dtype, wide) for x in (a, b))
            if dtypes.is_float(wide):
                results.append(vector_math.fma(code, a, b, total))
            else:
                results.append(code.op("arith.addi", code.op("arith.muli", a, b), total))
        return results

    def _finish(self, points: list[Point], totals: list[Value]) -> None:
        stage, contraction = self.stage, self.stage.contraction
        results = list(contraction.loop.users) if contraction else []

        def keep() -> None:
            assert contraction is not None
            for point, total in zip(points, totals, strict=True):
                access.store_tile(self.program, contraction.slot, point, total)

        def epilogue() -> None:
            if not self.program.loaded.isdisjoint(results):
                keep()
            values = self.pinned_values()
            for point, total in zip(points, totals, strict=True):
                for node in (self.mma, *results):
                    values.set(node, point, total)
            values.run(stage, points)

        self._in_last_step(epilogue, keep)
