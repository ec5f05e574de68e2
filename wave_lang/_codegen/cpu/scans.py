"""The loop nest of a scan or a reduction by the author's function, which need not commute."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from wave_lang._codegen.cpu import access
from wave_lang._codegen.cpu.access import Point
from wave_lang._codegen.cpu.addressing import lanes_below
from wave_lang._codegen.cpu.fusion import Stage
from wave_lang._codegen.cpu.loop_nests import Nest
from wave_lang._codegen.cpu.program import Program
from wave_lang._codegen.cpu.values import Values, pointwise
from wave_lang._codegen.mlir import arithmetic
from wave_lang._codegen.mlir.code import Value
from wave_lang._ir import index, ops
from wave_lang._ir.graph import op_as, operands_of, type_of
from wave_lang._ir.index import Expr
from wave_lang._ir.types import TileType

Tuple = Sequence[Value]
_CHAINS = 4  # columns side by side, to hide the latency of combining


class CombiningNest(Nest):
    def __init__(self, program: Program, stage: Stage) -> None:
        super().__init__(program, stage)
        self.op = op = op_as(ops.Combining, stage.nodes[0])
        operands = operands_of(stage.nodes[0])
        self.own, self.captured = operands[: op.combiner.width], operands[op.combiner.width :]
        self.is_scan = isinstance(op, ops.AssociativeScan)
        self.reverse = isinstance(op, ops.AssociativeScan) and op.reverse
        self.length = self.count(op.dim)

    def emit(self) -> None:
        across = partial(self.sweep, groups=[_CHAINS], body=self._columns)
        self.outer_loops([self.op.dim], self._row if self.op.dim == self.stage.lane else across)

    def _zeros(self) -> Tuple:
        elements = (arithmetic.register_type(type_of(x).dtype) for x in self.own)
        return [self.code.constant(0, element, self.lanes) for element in elements]

    def _load(self, values: Values, point: Point) -> Tuple:
        return [self.code.splat(values.get(x, point), self.lanes) for x in self.own]

    def _combined(self, values: Values, point: Point, earlier: Tuple, later: Tuple) -> Tuple:
        def apply(op: ops.Op, operands: list[tuple[Value, TileType]]) -> tuple[Value, TileType]:
            types = [kind for _, kind in operands]
            kind = op.result(types)
            assert kind is not None
            return pointwise(self.code, op, types, [x for x, _ in operands]), kind

        arguments = *earlier, *later, *(values.get(x, point) for x in self.captured)
        types = map(type_of, (*self.own, *self.own, *self.captured))
        found = self.op.combiner.combine(list(zip(arguments, types, strict=True)), apply)
        return [self.code.splat(x, self.lanes) for x, _ in found]

    def _chosen(self, condition: Value, a: Tuple, b: Tuple) -> Tuple:
        return [self.code.select(condition, x, y) for x, y in zip(a, b, strict=True)]

    def _store(self, point: Point, results: Tuple) -> None:
        for node in self.stage.nodes:
            x = results[op_as(ops.Combining, node).position]
            access.store_tile(self.program, node, point, x)

    def _columns(self, points: list[Point], _: object) -> None:
        """Each lane goes through a column of its own, one element after another."""
        width = self.op.combiner.width

        def step(i: Expr, carried: Tuple, is_first: bool) -> Tuple:
            values, following = self.values(), list[Value]()
            for n, column in enumerate(points):
                point = column.moved(self.op.dim, self.length - 1 - i if self.reverse else i)
                found = self._load(values, point)
                if not is_first:
                    found = self._combined(values, point, carried[n * width :][:width], found)
                if self.is_scan:
                    self._store(point, found)
                following += found
            return following

        zeros = list(self._zeros()) * len(points)
        first = self.code.loop(index.minimum(self.length, 1), partial(step, is_first=True), zeros)
        last = self.code.loop(self.length - 1, lambda i, x: step(i + 1, x, False), first)
        for n, point in enumerate(() if self.is_scan else points):
            self._store(point, last[n * width :][:width])

    def _row(self, row: Point) -> None:
        """Each vector is scanned by itself, and then combined with all that came before it."""
        code, width, dim = self.code, self.width, self.op.dim
        whole, rest = self.length // width, self.length % width
        row = replace(row, lane=dim)

        def full(i: Expr, carried: Tuple) -> Tuple:
            return self._vector(
                row.moved(dim, (whole - 1 - i if self.reverse else i) * width), carried
            )

        def edge(_: Expr, carried: Tuple) -> Tuple:
            return self._vector(replace(row.moved(dim, whole * width), active=rest), carried)

        parts = [(whole, full), (index.minimum(rest, 1), edge)]
        carried: Tuple = [code.constant(0, "i1"), *self._zeros()]
        for count, body in reversed(parts) if self.reverse else parts:
            carried = code.loop(count, body, carried)
        if not self.is_scan:
            self._store(replace(row, lane=None), [code.first_lane(x) for x in carried[1:]])

    def _vector(self, point: Point, carried: Tuple) -> Tuple:
        """What is carried is whether any vector came before, and then their total in every lane."""
        code, width, values = self.code, self.width, self.values()
        active = point.active or index.wrap(width)
        found = self._load(values, point)
        for distance in (1 << n for n in range(width.bit_length() - 1)):
            if self.reverse:
                picks = [min(lane + distance, width - 1) for lane in range(width)]
                has_earlier = lanes_below(code, active - distance, width)
            else:
                picks = [max(lane - distance, 0) for lane in range(width)]
                has_earlier = code.compare("sge", code.lane_numbers("i32", width), distance)
            earlier = [code.shuffle(x, x, picks) for x in found]
            found = self._chosen(has_earlier, self._combined(values, point, earlier, found), found)
        found = self._chosen(carried[0], self._combined(values, point, carried[1:], found), found)
        if self.is_scan:
            self._store(point, found)
        last = index.ZERO if self.reverse else active - 1
        return [code.constant(1, "i1"), *(code.splat(code.lane(x, last), width) for x in found)]
