"""What the code of one workgroup has in hand: its memory, and where its tiles lie."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from torch.fx import Node

from wave_lang._codegen.cpu.fusion import Stage, stages_in
from wave_lang._codegen.cpu.machine import Machine
from wave_lang._codegen.cpu.scratch import PlannedKernel
from wave_lang._codegen.mlir.code import Code, MemRef, Value
from wave_lang._ir import index, ops
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.index import Expr


class Program:
    def __init__(
        self,
        code: Code,
        kernel: PlannedKernel,
        machine: Machine,
        bindings: Mapping[str, MemRef],
        scalars: Mapping[str, Value],
        arenas: Mapping[DataType, MemRef],
    ) -> None:
        self.code, self.kernel, self.machine = code, kernel, machine
        self.bindings, self.scalars, self.arenas = bindings, scalars, arenas
        self.loaded = {node for stage in stages_in(kernel.steps) for node in stage.uses}
        dimensions = self.kernel.dimensions.values()
        self.origins = {dim.name: code.abbreviate(dim.origin) for dim in dimensions}
        self.steps: dict[Node, tuple[Expr, Expr]] = {}
        """The current step and the number of steps of each open loop."""
        self.open_axes: dict[str, Expr] = {}
        """The axis of each open loop, and the limit past which its carried values stay."""
        self.assumed: frozenset[Expr] = frozenset()
        """What the code around has found to be above 0."""
        self._spans = {dim.name: code.abbreviate(dim.span) for dim in dimensions}
        self._inside = {dim.name: self.kernel.tiles_exactly(dim) for dim in dimensions}
        """Whether a tile is sure to begin before its dimension's extent."""

    def most(self, dim: str) -> int:
        """How many elements a tile is likely to have."""
        tiled = self.kernel.dimensions[dim]
        return min(tiled.tile, tiled.extent.value or tiled.tile)

    def count(self, dim: str, limit: Expr | None) -> Expr:
        """How many of the current tile's coordinates are below `limit`."""
        span = self._spans[dim]
        if limit is None:
            return span
        divides = span.value and limit % span == index.ZERO
        if divides and self._inside[dim] and limit == self.kernel.dimensions[dim].extent:
            return span
        # A common factor stays in sight, to spare the code for ragged ends.
        left = limit - self.origins[dim]
        unit = math.gcd(span.content, left.content) or 1
        count = index.maximum(index.minimum(span // unit, left // unit), 0)
        return self.code.abbreviate(count) * unit

    def in_last_step(
        self, stage: Stage, then: Callable[[], None], otherwise: Callable[[], None] = lambda: None
    ) -> None:
        """Branches on whether a matmul's accumulators are complete after this step."""
        if stage.contraction is None:
            return then()
        step, count = self.steps[stage.contraction.loop]
        self.code.branch(self.code.holds(index.equal(step + 1, count)), then, otherwise)

    @contextmanager
    def step(self, loop: Node, op: ops.Iterate, step: Expr) -> Iterator[None]:
        """Moves the tile of the loop's axis for the length of one step."""
        axis = op.axis
        before = self.origins[axis], self._inside[axis]
        position = index.maximum(op.count - 1 - step, 0) if op.reverse else step
        offset = op.start + position * self._spans[axis] * op.step
        self.origins[axis] = self.code.abbreviate(before[0] + offset)
        self._inside[axis] = self.kernel.steps_exactly(op)
        self.steps[loop] = step, op.count
        self.code.variables[op.counter] = self.code.index(position)
        self.open_axes[axis] = op.limit
        yield
        del self.open_axes[axis], self.steps[loop]
        self.origins[axis], self._inside[axis] = before
