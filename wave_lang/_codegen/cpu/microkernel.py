"""The loop nest of a matmul, and the microkernel at its centre, as in Goto's and BLIS's gemm.

A strip of rows stays in L1 while it meets each panel of the other operand, which comes from L2.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

from torch.fx import Node

from wave_lang._codegen.cpu import access, dot_instructions
from wave_lang._codegen.cpu.access import Point
from wave_lang._codegen.cpu.fusion import Stage
from wave_lang._codegen.cpu.loop_nests import Nest
from wave_lang._codegen.cpu.pack import Window, window_of
from wave_lang._codegen.cpu.prefetch import Prefetcher
from wave_lang._codegen.cpu.program import Program
from wave_lang._codegen.cpu.word_packing import bias_row
from wave_lang._codegen.mlir import arithmetic, vector_math
from wave_lang._codegen.mlir.code import Body, Value
from wave_lang._codegen.passes.summation import VERY_DEEP
from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.graph import op_as, op_of, operands_of, type_of
from wave_lang._ir.index import Expr

_UNROLL = 4
_LONG_DEPTH = 256  # from here on, the prefetches for a block's rows are spread over its k loop
_CHAINS = 8  # of sums that must be under way to hide the latency of a multiply-add
_DEEPEST = 2048  # a deeper tile is summed in runs, whose totals are added in f64
_RUN = 64  # iterations of the unrolled k loop

Sums = Sequence[Value]
"""An accumulator for each point of a register block."""


class MatmulNest(Nest):
    """Cuts the tile into strips of rows, and each strip into the microkernel's register blocks."""

    def __init__(self, program: Program, stage: Stage) -> None:
        super().__init__(program, stage)
        assert stage.mma is not None
        self.mma, op = stage.mma, op_as(ops.Mma, stage.mma)
        self.depth = op.dim
        self.limits[op.dim] = op.limit
        *self.operands, self.acc = operands_of(self.mma)
        self.in_lanes = [x for x in self.operands if stage.lane in type_of(x).dims]
        others = (dim for dim in stage.dims if dim != stage.lane)
        self.rows = max(others, key=self._merit_as_rows, default=None)
        self.dot, self.group = None, 1
        """The dot instruction, if any, and the elements of the depth that one step takes."""
        if isinstance(pack := op_of(self.operands[0]), ops.PackWords):
            self.dot, self.group = program.machine.dot_for(pack.dtype), pack.group
            self.operands.sort(key=self.in_lanes.__contains__)  # the broadcast one comes first
        self.window = window_of(program.kernel, self.mma)
        self.prefetcher = Prefetcher(program, stage, self.rows, self.depth)

    def _merit_as_rows(self, dim: str) -> tuple[bool, int]:
        """Rows that share the operand in the lanes share its loads."""
        shares = all(dim not in type_of(x).dims for x in self.in_lanes)
        return shares, self.program.kernel.dimensions[dim].tile

    def emit(self) -> None:
        self.outer_loops([self.rows], self._strips)

    def _strips(self, point: Point) -> None:
        """Of 6, 4 and 1 rows. Single rows are slow, so 6 + 2 is done as 4 + 4."""
        if self.rows is None:
            return self._strip(point, [{}])
        dim, count, most = self.rows, self.count(self.rows), self.program.machine.block_rows
        splits_last = index.equal(count % most // 2, 1) * index.less(most, count)
        full = self.code.abbreviate(index.maximum(count // most - splits_last, 0))
        rest = self.code.abbreviate(index.maximum(count - full * most, 0))

        def strip(first: Expr, height: int, i: Expr, _: object) -> None:
            self._strip(point, [{dim: first + i * height + row} for row in range(height)])

        done = index.ZERO
        for height, strips in ((most, full), (4, rest // 4), (1, rest % 4)):
            self.code.loop(strips, partial(strip, done, height))
            done += strips * height

    def _strip(self, point: Point, rows: list[dict[str, Expr]]) -> None:
        """The next step's operands are prefetched by strips or, if those are few, by blocks."""
        lane, program = self.stage.lane, self.program
        is_batch = len(self.in_lanes) == 2
        by_strips = self.rows and (
            is_batch or program.most(self.rows) > 2 * program.machine.block_rows
        )

        def block(columns: list[Point], _: object) -> None:
            if lane and not by_strips:
                corner = Point({**columns[0].at, **rows[0]})
                self.prefetcher.next_step(corner, lane, len(columns) * self.width)
            _Microkernel(self, rows, columns).emit()

        if self.rows and by_strips:
            self.prefetcher.next_step(Point({**point.at, **rows[0]}), self.rows, len(rows))
        # An operand in scratch memory is padded, so a mask costs the k loop nothing.
        is_padded = all(x in program.kernel.anchors for x in self.in_lanes)
        self.sweep(point, self._block_widths(), block, may_end_short=is_padded)

    def _block_widths(self) -> list[int]:
        """In vectors. Wide tiles are cut at any vector, so may end in three. Others are panels."""
        lane, machine = self.stage.lane, self.program.machine
        is_wide = lane and self.program.most(lane) > machine.panel
        widths = (4, 3, 2) if is_wide and not self.prefetcher.prepacked else (4, 2)
        return [width for width in widths if width <= machine.block_vectors]


class _Microkernel:
    """One register block: a k loop of outer products into its accumulators, then the epilogue."""

    def __init__(self, nest: MatmulNest, rows: list[dict[str, Expr]], columns: list[Point]) -> None:
        self.nest, self.program, self.code = nest, nest.program, nest.code
        self.dtype = type_of(nest.mma).dtype
        self.height, self.vectors = len(rows), len(columns)
        self.points = [Point({**c.at, **row}, c.lane, c.active) for row in rows for c in columns]
        self.is_full_width = self.vectors == self.program.machine.block_vectors
        self.sets = max(_CHAINS // len(self.points), 1) if self.is_full_width else 1
        """A small block rotates among several sets of accumulators, so as not to wait for each."""
        self.unroll = _UNROLL if len(self.points) > _CHAINS // 2 else self.sets
        if (window := nest.window) and (window.is_unrolled or window.run % self.unroll):
            counts = [window.run] if window.is_unrolled else (3, 5, 2, 1)
            self.sets, self.unroll = 1, next(n for n in counts if window.run % n == 0)
        self.steps = index.ceildiv(nest.count(nest.depth), nest.group)
        self.iterations = self.steps // self.unroll
        is_deep = self.program.most(nest.depth) > _DEEPEST * nest.group
        self.takes_runs = is_deep and dtypes.is_float(self.dtype)

    def emit(self) -> None:
        nest, depth = self.nest, self.program.most(self.nest.depth)
        spreads_prefetches = self.is_full_width and self.height > 1 and depth >= _LONG_DEPTH
        spreads_prefetches &= not nest.window
        if self.is_full_width and not spreads_prefetches:
            nest.prefetcher.before_rows(self.points[:: self.vectors], self.height)
        zeros = self._zeros()
        sums = self._if_in_order(lambda: self._less_bias(self._accumulator()), lambda: zeros)
        if (window := nest.window) and not window.is_unrolled:
            sums = self._k_loop(
                self.steps // window.run, partial(self._along_run, window.run), sums
            )
        elif self.takes_runs:
            sums = self._k_loop_in_runs()
        elif spreads_prefetches:
            sums = self._k_loop(index.wrap(self.height), self._share_of_row, sums)
        else:
            sums = self._k_loop(self.iterations, self._unrolled, sums)
        done = self.iterations * self.unroll
        rest = index.ZERO if nest.window else self.steps % self.unroll
        sums = self.code.loop(rest, lambda i, x: self._step(done + i, x), sums)
        totals = self._if_in_order(lambda: sums, lambda: self._accumulator(plus=sums))
        results = [arithmetic.rounded(self.code, x, self.dtype) for x in totals]
        self.program.in_last_step(
            nest.stage, partial(self._epilogue, results), partial(self._store, results)
        )

    def _if_in_order(self, then: Callable[[], Sums], otherwise: Callable[[], Sums]) -> Sums:
        """Whether each term goes straight onto the accumulator, which rounds it to its own size.

        Otherwise they meet it as a whole block. The error of narrow operands hides that rounding up
        to a great depth, and Wave's programs expect the order of IREE's own matmul.
        """
        if not dtypes.is_float(self.dtype):
            return then()
        is_narrow = type_of(self.nest.operands[0]).dtype.bitwidth() < 32
        extent = self.program.kernel.dimensions[self.nest.depth].extent
        is_shallow = index.less(extent, VERY_DEEP + 1)
        if self.takes_runs or not is_narrow or is_shallow == index.ZERO:
            return otherwise()
        if is_shallow == index.ONE:
            return then()
        return self.code.branch(self.code.holds(is_shallow), then, otherwise)

    def _zeros(self) -> Sums:
        zero = self.code.constant(0, arithmetic.register_type(self.dtype), self.nest.lanes)
        return [zero] * len(self.points)

    def _add(self, a: Value, b: Value) -> Value:
        return self.code.op("arith.addf" if dtypes.is_float(self.dtype) else "arith.addi", a, b)

    def _k_loop(self, count: Expr, body: Body, first: Sums) -> Sums:
        """Carries every set of accumulators, and adds the sets up afterwards."""
        spare = list(self._zeros()) * (self.sets - 1)
        sums, size = self.code.loop(count, body, [*first, *spare]), len(self.points)
        return [reduce(self._add, sums[i::size]) for i in range(size)]

    def _k_loop_in_runs(self) -> Sums:
        code, zeros = self.code, self._zeros()

        def widened(sums: Sums) -> Sums:
            return [code.convert("extf", x, "f64") for x in sums]

        def add_run(run: Expr, totals: Sums) -> Sums:
            count = index.minimum(self.iterations - run * _RUN, _RUN)
            sums = self._k_loop(count, lambda i, x: self._unrolled(run * _RUN + i, x), zeros)
            return list(map(self._add, totals, widened(sums)))

        totals = code.loop(index.ceildiv(self.iterations, _RUN), add_run, widened(zeros))
        return [code.convert("truncf", x, zeros[0].element) for x in totals]

    def _share_of_row(self, row: Expr, sums: Sums) -> Sums:
        """A burst of prefetches would stall, so each row's precede a share of the iterations."""
        dim, corner = self.nest.rows, self.points[0]
        assert dim is not None
        self.nest.prefetcher.before_rows([corner.moved(dim, corner.at[dim] + row)], self.height)
        share = index.ceildiv(self.iterations, self.height)
        count = index.minimum(share, self.iterations - row * share)
        return self.code.loop(count, lambda i, x: self._unrolled(row * share + i, x), sums)

    def _along_run(self, length: int, run: Expr, sums: Sums) -> Sums:
        """A division in the inner loop would make LLVM schedule it so that accumulators spill."""
        count, start = length // self.unroll, run * length
        return self.code.loop(
            index.wrap(count), lambda i, x: self._unrolled(run * count + i, x, start), sums
        )

    def _unrolled(self, iteration: Expr, sums: Sums, start: Expr | None = None) -> Sums:
        """Each step adds to the first set of accumulators, which then goes to the back."""
        size = len(self.points)
        if self.height > 1 and size >= _CHAINS:
            self.nest.prefetcher.next_block(self.points[0], iteration, self.iterations)
        for k in range(self.unroll):
            current, waiting = sums[:size], sums[size:]
            sums = [*waiting, *self._step(iteration * self.unroll + k, current, start)]
        return sums

    def _step(self, k: Expr, sums: Sums, start: Expr | None = None) -> Sums:
        """Adds the operands' outer product at one place of the depth, in the run from `start`."""
        nest, values, results = self.nest, self.nest.pinned_values(), []
        points = [point.moved(nest.depth, k) for point in self.points]
        nest.prefetcher.before_step(points[0], self.vectors * nest.width)
        for number, (point, acc) in enumerate(zip(points, sums, strict=True)):
            if nest.window and number % self.vectors == 0:
                values.set(nest.window.read, point, self._from_window(nest.window, point, start))
            a, b = (values.get(x, point) for x in nest.operands)
            results.append(self._multiply_add(a, b, acc))
        return results

    def _from_window(self, window: Window, point: Point, start: Expr | None) -> Value:
        """Neighbouring rows overlap. If LLVM saw that, it would keep their loads, and spill."""
        nest, op, k = self.nest, op_as(ops.Read, window.read), point.at[self.nest.depth]
        start = k if start is None else start
        row, run = (
            access.in_tensor(self.program, op, point.moved(nest.depth, x), (), nest.limits)
            for x in (index.ZERO, start)
        )
        address = self.code.opaque(row.address) + run.address - row.address + k - start
        return arithmetic.from_memory(self.code, replace(run, address=address).load(), op.dtype)

    def _multiply_add(self, a: Value, b: Value, acc: Value) -> Value:
        code, wide = self.code, dtypes.widened(self.dtype)
        if self.nest.dot:
            return dot_instructions.accumulate(code, self.nest.dot, acc, a, b)
        a, b = (
            arithmetic.cast(code, x, type_of(self.nest.operands[0]).dtype, wide) for x in (a, b)
        )
        if dtypes.is_float(wide):
            return vector_math.fma(code, a, b, acc)
        return code.op("arith.addi", code.op("arith.muli", a, b), acc)

    def _accumulator(self, plus: Sums = ()) -> Sums:
        """The mma's third operand. A contraction's first step takes its initial value instead."""
        nest, contraction = self.nest, self.nest.stage.contraction

        def load(node: Node) -> Sums:
            if plus and isinstance(op := op_of(node), ops.Constant) and not op.value:
                return plus
            values = nest.pinned_values()
            found = (self.code.splat(values.get(node, point), nest.lanes) for point in self.points)
            return list(map(self._add, found, plus) if plus else found)

        if contraction is None:
            return load(nest.acc)
        step, _ = self.program.steps[contraction.loop]
        is_first = self.code.holds(index.equal(step, 0))
        return self.code.branch(is_first, partial(load, contraction.first), partial(load, nest.acc))

    def _less_bias(self, sums: Sums) -> Sums:
        """Takes off what a dot instruction's unsigned operand will add."""
        nest = self.nest
        if not (nest.dot and nest.dot.is_biased):
            return sums
        values, panels = nest.pinned_values(), nest.operands[1]
        row = bias_row(self.program, panels)
        biases = (values.get(panels, point.moved(nest.depth, row)) for point in self.points)
        return [self.code.op("arith.subi", *pair) for pair in zip(sums, biases, strict=True)]

    def _store(self, sums: Sums) -> None:
        contraction = self.nest.stage.contraction
        assert contraction is not None
        for point, x in zip(self.points, sums, strict=True):
            access.store_tile(self.program, contraction.slot, point, x)

    def _epilogue(self, sums: Sums) -> None:
        """The stage's other nodes are computed from the registers."""
        stage, values = self.nest.stage, self.nest.pinned_values()
        results = list(stage.contraction.loop.users) if stage.contraction else []
        if not self.program.loaded.isdisjoint(results):
            self._store(sums)
        for point, x in zip(self.points, sums, strict=True):
            for node in (self.nest.mma, *results):
                values.set(node, point, x)
        values.run(stage, self.points)
