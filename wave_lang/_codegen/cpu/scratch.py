"""Lays out and places the tiles that pass from one stage to another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch.fx import Node

from wave_lang._codegen.cpu.fusion import Loop, Schedule, Stage, Step, holder, schedule, stored_lane
from wave_lang._codegen.cpu.layout import panel_address
from wave_lang._codegen.cpu.machine import Machine
from wave_lang._codegen.passes.liveness import Request, allocate
from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.graph import op_of, type_of
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Dims, Panels

_LINE = 16  # elements of 32 bits in a cache line


def scratch_dtype(dtype: DataType) -> DataType:
    """Tiles are kept in the form that arithmetic wants."""
    other = {dtypes.i1: dtypes.i32, dtypes.i4: dtypes.i8, dtypes.index: dtypes.i64}
    return other.get(dtype, dtypes.signless(dtypes.widened(dtype)))


@dataclass
class Place:
    """A tile in panels along its lane. With one panel, that is row-major with padded rows."""

    dtype: DataType
    dims: Dims
    shape: tuple[int, ...]
    lane: str | None
    width: int
    offset: int = 0

    @property
    def size(self) -> int:
        sizes = dict(zip(self.dims, self.shape, strict=True))
        if self.lane is not None:
            sizes[self.lane] = -(-sizes[self.lane] // self.width) * self.width
        return math.prod(sizes.values())

    def address(self, at: Mapping[str, Expr]) -> Expr:
        positions = [at.get(dim, index.ZERO) for dim in self.dims]
        if self.lane is not None and self.width < self.shape[self.dims.index(self.lane)]:
            layout = Panels(self.dims.index(self.lane), self.width)
            return panel_address(self.shape, positions, layout) + self.offset
        address = index.ZERO
        for dim, size, position in zip(self.dims, self.shape, positions, strict=True):
            if dim != self.lane:
                address = address * size + position
        return address * self.width + at.get(self.lane or "", index.ZERO) + self.offset


def scratch_bytes_of(kernel: Kernel, machine: Machine) -> int:
    """What one thread would need for the kernel's tiles."""
    return Scratch(schedule(kernel), machine).bytes


class Scratch:
    def __init__(self, plan: Schedule, machine: Machine) -> None:
        self._kernel, self._machine = plan.kernel, machine
        self._time = 0
        self._born: dict[Node, int] = {}
        self._dies: dict[Node, int] = {}
        self._visit(plan.steps)
        self.places = {node: self._layout(node) for node in self._born if node in self._dies}
        self.sizes: dict[DataType, int] = {}
        """The elements needed of each dtype."""
        for dtype in dict.fromkeys(place.dtype for place in self.places.values()):
            requests = {
                node: Request(place.size, self._born[node], self._dies[node])
                for node, place in self.places.items()
                if place.dtype == dtype
            }
            offsets, self.sizes[dtype] = allocate(requests, _LINE)
            for node, offset in offsets.items():
                self.places[node].offset = offset

    @property
    def bytes(self) -> int:
        sizes = [(b.dtype, index.product(b.shape).offset) for b in self._kernel.allocations]
        sizes = [(dtype, size + 64) for dtype, size in sizes]  # each is aligned
        return sum(size * max(t.bitwidth() // 8, 1) for t, size in (*self.sizes.items(), *sizes))

    def _visit(self, steps: Iterable[Step]) -> None:
        for step in steps:
            self._time += 1
            if isinstance(step, Loop):
                self._visit_loop(step)
            else:
                self._visit_stage(step)

    def _visit_stage(self, stage: Stage) -> None:
        slots = [slot for slot, _ in stage.updates]
        for node in (*stage.nodes, *slots):
            self._born.setdefault(node, self._time)
        self._dies.update(dict.fromkeys([*map(holder, stage.uses), *slots], self._time))

    def _visit_loop(self, loop: Loop) -> None:
        """What comes from outside must outlast the last step."""
        begin = self._time
        if loop.finish and loop.finish.contraction:
            self._born[loop.finish.contraction.slot] = begin
        self._visit(loop.steps)
        for node, time in self._dies.items():
            if self._born[node] <= begin <= time:
                self._dies[node] = self._time

    def _layout(self, node: Node) -> Place:
        op, tile, lane = op_of(node), type_of(node), stored_lane(self._kernel, node)
        sizes = {dim: self._kernel.dimensions[dim].tile for dim in tile.dims}
        dtype, width, lanes = scratch_dtype(tile.dtype), 1, self._machine.lanes
        if isinstance(op, ops.PackWords):
            words = -(-sizes[op.dim] // (op.group * lanes)) * lanes
            dtype, sizes[op.dim] = dtypes.i32, words + op.panels  # with a row for the bias
        if lane is not None:
            width = -(-sizes[lane] // lanes) * lanes
            if isinstance(op, ops.Pack) and op.panels:
                width = min(width, self._machine.panel)
            elif width % 256 == 0:
                width += _LINE  # or the rows would compete for a few cache sets
        return Place(dtype, tile.dims, tuple(sizes.values()), lane, width)
