"""The loop nest that packs a narrow operand into words, for a dot instruction.

A word holds neighbours along the depth, and zeros past its end. In the packed tile, positions
along the depth count words. Where the instruction wants one operand unsigned, the broadcast one
gets 128 added, and the other gets one more row: what that adds to each of its columns' results.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

from torch.fx import Node

from wave_lang._codegen.cpu import access, dot_instructions
from wave_lang._codegen.cpu.access import Point
from wave_lang._codegen.cpu.addressing import lanes_below
from wave_lang._codegen.cpu.fusion import Stage
from wave_lang._codegen.cpu.loop_nests import Nest
from wave_lang._codegen.cpu.program import Program
from wave_lang._codegen.mlir import arithmetic
from wave_lang._codegen.mlir.code import Value
from wave_lang._ir import index, ops
from wave_lang._ir.graph import op_as, operands_of
from wave_lang._ir.index import Expr


def bias_row(program: Program, node: Node) -> Expr:
    op, place = op_as(ops.PackWords, node), program.kernel.places[node]
    return index.wrap(place.shape[place.dims.index(op.dim)] - 1)


class WordNest(Nest):
    def __init__(self, program: Program, stage: Stage) -> None:
        super().__init__(program, stage)
        (self.node,) = stage.nodes
        op = op_as(ops.PackWords, self.node)
        self.op, self.depth, self.dot = op, op.dim, program.machine.dot_for(op.dtype)
        self.limits[op.dim] = op.limit

    def emit(self) -> None:
        def row(point: Point) -> None:
            def run(word: Expr, is_last: bool) -> None:
                start = replace(point.moved(self.depth, word), lane=self.depth)
                self._store(start, self._along_depth(start, is_last))

            self._runs(self.width, run)

        def columns(point: Point) -> None:
            self.sweep(point, [], lambda points, _: self._columns(points[0]))

        self.outer_loops([self.depth], row if self.stage.lane == self.depth else columns)

    def _runs(self, words: int, body: Callable[[Expr, bool], None]) -> None:
        """`body(first word, whether the depth ends among them)` for each run of that many."""
        count, size = self.count(self.depth), words * self.op.group
        whole = count // size
        self.code.loop(whole, lambda i, _: body(i * words, False))
        self.code.loop(index.ceildiv(count % size, size), lambda i, _: body(whole * words, True))

    def _elements(self, point: Point) -> Value:
        x = self.pinned_values().get(operands_of(self.node)[0], point)
        return self.code.splat(arithmetic.to_memory(self.code, x, self.op.dtype), self.width)

    def _along_depth(self, start: Point, is_last: bool) -> Value:
        code, width = self.code, self.width

        def part(first: Expr) -> Value:
            point, left = start.moved(self.depth, first), self.count(self.depth) - first
            if not is_last:
                return self._elements(point)

            zero = code.constant(0, arithmetic.memory_type(self.op.dtype), width)
            counts = lanes_below(code, left, width)
            return code.branch(
                code.holds(index.less(0, left)),
                lambda: [code.select(counts, self._elements(replace(point, active=left)), zero)],
                lambda: [zero],
            )[0]

        first = start.at[self.depth] * self.op.group
        joined = code.join([part(first + i * width) for i in range(self.op.group)])
        text = f"vector.bitcast {joined} : {joined.type} to vector<{width}xi32>"
        return code.pure(text, "i32", width, joined)

    def _along_lane(self, point: Point, word: Expr, is_last: bool) -> None:
        code, count, parts = self.code, self.count(self.depth), []
        for i in range(self.op.group):
            k = word * self.op.group + i
            x = self._elements(
                point.moved(self.depth, index.minimum(k, count - 1) if is_last else k)
            )
            x = code.op("arith.shli", code.convert("extui", x, "i32"), i * 32 // self.op.group)
            parts.append(code.select(code.holds(index.less(k, count)), x, 0) if is_last else x)
        self._store(point.moved(self.depth, word), reduce(partial(code.op, "arith.ori"), parts))

    def _transposed(self, point: Point, word: Expr, is_last: bool) -> None:
        """A square block is filled row by row, and then transposed where it lies."""
        lane, program = self.stage.lane, self.program
        assert lane is not None

        def row(i: Expr, _: object) -> None:
            start = Point({**point.at, lane: point.at[lane] + i, self.depth: word}, self.depth)
            self._store(point.moved(self.depth, word + i), self._along_depth(start, is_last))

        self.code.loop(index.minimum(point.active or self.width, self.width), row)
        block = [point.moved(self.depth, word + i) for i in range(self.width)]
        rows = [access.load_tile(program, self.node, at, None) for at in block]
        for at, x in zip(block, access.transpose(self.code, rows), strict=True):
            access.store_tile(program, self.node, at, x)

    def _columns(self, point: Point) -> None:
        if self.stage.across == self.depth:
            self._runs(self.width, partial(self._transposed, point))
        else:
            self._runs(1, partial(self._along_lane, point))
        if self.dot.is_biased and self.op.panels:
            self._store_bias(point)

    def _store(self, point: Point, words: Value) -> None:
        if self.dot.is_biased and not self.op.panels:
            words = self.code.op("arith.xori", words, dot_instructions.SIGN_BITS)
        access.store_tile(self.program, self.node, point, words)

    def _store_bias(self, point: Point) -> None:
        code, program = self.code, self.program
        bias = code.constant(dot_instructions.SIGN_BITS, "i32")

        def step(word: Expr, totals: Sequence[Value]) -> list[Value]:
            words = access.load_tile(program, self.node, point.moved(self.depth, word), None)
            return [
                *totals[1:],
                dot_instructions.accumulate(code, self.dot, totals[0], bias, words),
            ]

        count = index.ceildiv(self.count(self.depth), self.op.group)
        totals = code.loop(count, step, [code.constant(0, "i32", self.width)] * 4)
        total = reduce(partial(code.op, "arith.addi"), totals)
        self._store(point.moved(self.depth, bias_row(program, self.node)), total)
