"""Asks early for the memory that an mma's next blocks will need.

The hardware follows long runs by itself, but a block's rows are short runs that lie far apart.
A prefetch cannot fault, so none of these addresses is checked.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from wave_lang.ir import index, ops
from wave_lang.ir.graph import op_of, operands_of
from wave_lang.targets.cpu import access
from wave_lang.targets.cpu.access import Point, Target
from wave_lang.targets.cpu.layout import stride_along
from wave_lang.targets.cpu.pack import packed_constants
from wave_lang.targets.cpu.program import Program
from wave_lang.targets.cpu.schedule import Stage

_LINE_BYTES = 64
_STREAM_BYTES = 2048  # how far ahead of a packed constant's reader to run


class Prefetcher:
    def __init__(self, program: Program, stage: Stage, rows: str | None, depth: str) -> None:
        assert stage.mma is not None
        self.program, self.stage, self.rows, self.depth = program, stage, rows, depth
        kernel = program.kernel
        self.constants = packed_constants(kernel, stage.mma)
        self.broadcast = [
            op
            for x in operands_of(stage.mma)[:2]
            if isinstance(op := op_of(x), ops.Read)
            and stage.lane not in op.dims
            and stride_along(kernel, x, depth) == index.ONE
        ]
        self.writes = [
            op for x in stage.nodes if isinstance(op := op_of(x), ops.Write) and op.is_permutation
        ]

    def _lines(self, target: Target, ahead_bytes: int = 0) -> None:
        """A panel's width of elements."""
        size = int(target.memory.element[1:]) // 8
        for offset in range(0, self.program.machine.panel * size, _LINE_BYTES):
            target.prefetch((ahead_bytes + offset) // size)

    def _tensor(self, op: ops.Access, point: Point) -> Target:
        unmasked = replace(op, bounds=(), when=index.ONE)
        return access.tensor_target(self.program, unmasked, point, [], {})

    def before_step(self, corner: Point) -> None:
        """A constant in panels comes straight from memory, and is read in order."""
        for op in self.constants:
            self._lines(self._tensor(op, corner), _STREAM_BYTES)

    def before_block(self, starts: Sequence[Point], in_last_step: Callable[..., None]) -> None:
        """`starts` has the first vector of each of the block's rows."""
        lane, rows, contraction = self.stage.lane, self.rows, self.stage.contraction
        if lane is None or rows is None:
            return
        for start in starts:
            # Each block along a strip fetches the matching stretch of the next strip's factor.
            ahead = {**start.at, rows: start.at[rows] + len(starts), self.depth: start.at[lane]}
            for op in self.broadcast:
                self._lines(self._tensor(op, Point(ahead)))
            if contraction:
                following = start.moved(lane, start.at[lane] + self.program.machine.panel)
                self._lines(access.scratch_target(self.program, contraction.slot, following))

        def results() -> None:
            for op in self.writes:
                for start in starts:
                    self._lines(self._tensor(op, start))

        in_last_step(results)
