"""The loop nest of a sort: by counting ranks where a row is short, and else a radix sort.

A partial sort keeps only the keys that beat its worst so far, and sorts those as they pile up. So a
long row costs little more than reading it, however many are wanted.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from wave_lang._codegen.cpu import access
from wave_lang._codegen.cpu.access import Point
from wave_lang._codegen.cpu.addressing import lanes_below
from wave_lang._codegen.cpu.fusion import Stage
from wave_lang._codegen.cpu.loop_nests import Carried, Nest
from wave_lang._codegen.cpu.program import Program
from wave_lang._codegen.cpu.scratch import SORT_CHUNK, SORT_DIGITS
from wave_lang._codegen.mlir import arithmetic
from wave_lang._codegen.mlir.code import Code, MemRef, Value
from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.graph import op_as, operands_of, type_of
from wave_lang._ir.index import ZERO, Expr

_SHORT = 128  # up to this many, comparing all pairs in vectors is quicker than moving digits
_DIGIT_BITS = SORT_DIGITS.bit_length() - 1


@dataclass(frozen=True)
class _Array:
    code: Code
    memory: MemRef
    offset: int

    def load(self, at: Expr, lanes: int = 0) -> Value:
        return self.code.load(self.memory, self.code.index(at + self.offset), lanes)

    def store(self, at: Expr, x: Value) -> None:
        self.code.store(self.memory, self.code.index(at + self.offset), x)


class SortNest(Nest):
    def __init__(self, program: Program, stage: Stage) -> None:
        super().__init__(program, stage)
        first = stage.nodes[0]
        self.op, self.key = op_as(ops.Sort, first), operands_of(first)[0]
        self.length = self.count(self.op.dim)
        workspaces = program.kernel.workspaces[first]
        self.keys, self.positions, self.counts = (
            _Array(self.code, program.arenas[x.dtype], x.offset) for x in workspaces
        )
        self.spare = workspaces[0].size // 2
        """Where the second half of the keys and of the positions begins."""

    def emit(self) -> None:
        self.outer_loops([self.op.ranked], self._row)

    def _row(self, row: Point) -> None:
        op = self.op
        if isinstance(op, ops.PartialSort):
            first, ranks = self.program.origins[op.into] + op.first, self._count_of(op.into)
            found = self._keep_smallest(row, index.minimum(first + ranks, op.count))
        else:
            first, ranks, found = ZERO, self.program.count(op.dim, self._demanded()), self.length
            self._vectors(row, ZERO, self.length, self._keep_all, ())
            self._sort(self.length)
        filled = self.code.abbreviate(index.maximum(index.minimum(found - first, ranks), 0))
        self.code.loop(filled, lambda i, _: self._give(row, i, first + i))
        self.code.loop(ranks - filled, lambda i, _: self._give(row, filled + i, None))

    def _count_of(self, dim: str) -> Expr:
        return self.count(dim) if dim in self.limits else index.ONE

    def _demanded(self) -> Expr | None:
        limits = {self.program.kernel.demanded.of(x, self.op.dim) for x in self.stage.nodes}
        return limits.pop() if len(limits) == 1 else None

    def _give(self, row: Point, position: Expr, rank: Expr | None) -> None:
        """Stores each payload's element with this rank, or 0."""
        values = self.pinned_values()
        source = rank and row.moved(self.op.dim, self._as_index(self.positions.load(rank)))
        for node in self.stage.nodes:
            zero = self.code.constant(0, arithmetic.register_type(type_of(node).dtype))
            x = values.get(operands_of(node)[1], source) if source else zero
            access.store_tile(self.program, node, row.moved(self.op.ranked, position), x)

    def _as_index(self, x: Value) -> Expr:
        return self.code.variable(self.code.convert("index_castui", x, "index"))

    def _as_i32(self, expr: Expr) -> Value:
        return self.code.convert("index_cast", self.code.index(expr), "i32")

    def _numbered_from(self, first: Expr) -> Value:
        return self.code.op(
            "arith.addi", self._as_i32(first), self.code.lane_numbers("i32", self.width)
        )

    # Reading the keys

    def _vectors(
        self,
        row: Point,
        first: Expr,
        count: Expr,
        body: Callable[[Point, Value, Carried], Carried],
        carried: Carried,
    ) -> Carried:
        """`body` gets each vector of keys in a stretch of the row."""
        dim, width = self.op.dim, self.width

        def vector(start: Expr, active: Expr | None, carried: Carried) -> Carried:
            point = replace(row.moved(dim, first + start), lane=dim, active=active)
            return body(point, self.code.splat(self.values().get(self.key, point), width), carried)

        whole, rest = count // width, count % width
        carried = self.code.loop(whole, lambda i, x: vector(i * width, None, x), carried)
        return self.code.loop(
            index.minimum(rest, 1), lambda _, x: vector(whole * width, rest, x), carried
        )

    def _keep_all(self, point: Point, keys: Value, _: Carried) -> Carried:
        at = point.at[self.op.dim]
        self.keys.store(at, keys)
        self.positions.store(at, self._numbered_from(at))
        return ()

    def _keep_smallest(self, row: Point, wanted: Expr) -> Expr:
        """Leaves at least that many in order, if the row has them. Returns their number."""
        code, chunks = self.code, index.ceildiv(self.length, SORT_CHUNK)
        wanted = code.abbreviate(index.maximum(wanted, 1))
        room = wanted + index.maximum(wanted, SORT_CHUNK // 2)

        def chunk(i: Expr, carried: Carried) -> Carried:
            count = index.minimum(self.length - i * SORT_CHUNK, SORT_CHUNK)
            held, worst = self._vectors(row, i * SORT_CHUNK, count, self._keep_better, carried)
            number = code.variable(held)

            def thin_out() -> Carried:
                self._sort(number)
                kept = index.minimum(number, wanted)
                last = self.keys.load(index.maximum(kept - 1, 0))
                return [code.index(kept), code.op("arith.subi", last, 1)]

            is_due = index.maximum(index.less(room, number), index.equal(i + 1, chunks))
            return code.branch(code.holds(is_due), thin_out, lambda: [held, worst])

        highest = code.constant(dtypes.limits(type_of(self.key).dtype)[1], self.keys.memory.element)
        return code.variable(code.loop(chunks, chunk, [code.index(0), highest])[0])

    def _keep_better(self, point: Point, keys: Value, carried: Carried) -> Carried:
        """What is carried is the number of keys that are held, and the worst that is welcome."""
        code, (held, worst) = self.code, carried
        is_better = code.compare("sle", keys, worst)
        if point.active is not None:
            is_better = code.op(
                "arith.andi", is_better, lanes_below(code, point.active, self.width)
            )

        def append() -> Carried:
            self.keys.store(ZERO + self.spare, keys)
            self.positions.store(ZERO + self.spare, code.convert("extui", is_better, "i32"))
            return code.loop(index.wrap(self.width), append_lane, [held])

        def append_lane(lane: Expr, carried: Carried) -> Carried:
            end = code.variable(carried[0])
            self.keys.store(end, self.keys.load(lane + self.spare))
            self.positions.store(end, self._as_i32(point.at[self.op.dim] + lane))
            return [code.index(end + self._as_index(self.positions.load(lane + self.spare)))]

        return [*code.branch(code.any_lane(is_better), append, lambda: [held]), worst]

    # Sorting them

    def _sort(self, count: Expr) -> None:
        """The first `count` keys, with their positions. Equal ones keep their order."""
        code = self.code
        if self.program.most(self.op.dim) <= _SHORT:
            half = self._by_rank(count)
        else:
            is_short = code.holds(index.less(count, _SHORT + 1))
            half = code.branch(
                is_short, lambda: self._by_rank(count), lambda: self._by_digits(count)
            )
        source = code.variable(half[0])

        def copy_back(i: Expr, _: object) -> None:
            for array in (self.keys, self.positions):
                array.store(i * self.width, array.load(source + i * self.width, self.width))

        code.loop(index.select(source, index.ceildiv(count, self.width), 0), copy_back)

    def _move(self, source: Expr, target: Expr) -> None:
        for array in (self.keys, self.positions):
            array.store(target, array.load(source))

    def _by_rank(self, count: Expr) -> Sequence[Value]:
        """Returns where the result begins."""
        code, width = self.code, self.width

        def vector(v: Expr, _: object) -> None:
            own, numbers = self.keys.load(v * width, width), self._numbered_from(v * width)

            def compare(j: Expr, ranks: Carried) -> Carried:
                other, is_before = self.keys.load(j), code.compare("slt", self._as_i32(j), numbers)
                wins_tie = code.op("arith.andi", code.compare("eq", other, own), is_before)
                is_first = code.op("arith.ori", code.compare("slt", other, own), wins_tie)
                return [code.op("arith.subi", ranks[0], code.convert("extsi", is_first, "i32"))]

            def move(lane: Expr, _: object) -> None:
                self._move(v * width + lane, self._as_index(self.counts.load(lane)) + self.spare)

            self.counts.store(ZERO, code.loop(count, compare, [code.constant(0, "i32", width)])[0])
            code.loop(index.minimum(count - v * width, width), move)

        code.loop(index.ceildiv(count, width), vector)
        return [code.index(self.spare)]

    def _by_digits(self, count: Expr) -> Sequence[Value]:
        """From the lowest. One that all keys share is skipped. Returns where the result begins."""
        code, dtype, counts = self.code, type_of(self.key).dtype, self.counts

        def sort_by(place: Expr, carried: Carried) -> Carried:
            source = code.variable(carried[0])
            shift = code.convert(
                "index_cast", code.index(place * _DIGIT_BITS), self.keys.memory.element
            )

            def digit(i: Expr) -> Expr:
                unsigned = code.op(
                    "arith.xori", self.keys.load(source + i), dtypes.limits(dtype)[0]
                )
                shifted = code.op("arith.shrui", unsigned, shift)
                return self._as_index(code.op("arith.andi", shifted, SORT_DIGITS - 1))

            def take_number(i: Expr) -> Value:
                number = counts.load(own := digit(i))
                counts.store(own, code.op("arith.addi", number, 1))
                return number

            def tally(i: Expr, _: object) -> None:
                take_number(i)

            def start_after(d: Expr, before: Carried) -> Carried:
                number = counts.load(d)
                counts.store(d, before[0])
                return [code.op("arith.addi", before[0], number)]

            def deal() -> Carried:
                target = self.spare - source
                code.loop(index.wrap(SORT_DIGITS), start_after, [self._as_i32(target)])
                code.loop(
                    count, lambda i, _: self._move(source + i, self._as_index(take_number(i)))
                )
                return [code.index(target)]

            zeros = code.constant(0, "i32", self.width)
            code.loop(
                index.wrap(SORT_DIGITS // self.width),
                lambda i, _: counts.store(i * self.width, zeros),
            )
            code.loop(count, tally)
            differs = code.compare("ne", counts.load(digit(ZERO)), self._as_i32(count))
            return code.branch(differs, deal, lambda: carried)

        return code.loop(index.wrap(dtype.bitwidth() // _DIGIT_BITS), sort_by, [code.index(0)])
