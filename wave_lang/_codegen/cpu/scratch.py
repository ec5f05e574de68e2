"""Memory planning: lays out and places the tiles that pass from one stage to another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields

from torch.fx import Node

from wave_lang._codegen.cpu.fusion import (
    FusedKernel,
    Loop,
    Stage,
    Step,
    fuse,
    stages_in,
    storage_of,
    stored_lane,
)
from wave_lang._codegen.cpu.layout import panel_address
from wave_lang._codegen.cpu.machine import Machine
from wave_lang._codegen.passes.liveness import Request, allocate, round_up
from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.graph import op_as, op_of, operands_of, type_of
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Dims, Panels

_LINE = 16  # elements of 32 bits in a cache line
SORT_CHUNK, SORT_DIGITS = 256, 256


def _scratch_dtype(dtype: DataType) -> DataType:
    """Tiles are kept in the form that arithmetic wants."""
    other = {dtypes.i1: dtypes.i32, dtypes.i4: dtypes.i8, dtypes.index: dtypes.i64}
    return other.get(dtype, dtypes.signless(dtypes.widened(dtype)))


@dataclass(eq=False)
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
            sizes[self.lane] = round_up(sizes[self.lane], self.width)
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


@dataclass(frozen=True, kw_only=True)
class PlannedKernel(FusedKernel):
    places: Mapping[Node, Place]
    workspaces: Mapping[Node, tuple[Place, ...]]
    """By its first node, what the stage of a sort needs while it runs."""
    arenas: Mapping[DataType, int]
    """The elements needed of each dtype."""

    @property
    def scratch_bytes(self) -> int:
        """What one thread needs for its tiles, and for the allocations with their alignment."""
        allocated = ((b.dtype, index.product(b.shape).offset + 64) for b in self.allocations)
        return sum(n * max(t.bitwidth() // 8, 1) for t, n in (*self.arenas.items(), *allocated))

    def remarks(self) -> Iterator[str]:
        yield from super().remarks()
        yield f"scratch {self.scratch_bytes} bytes"
        for node, place in self.places.items():
            layout = f"{place.dtype}{list(place.shape)} lane={place.lane} width={place.width}"
            yield f"place {self.names[node]}: {layout} offset={place.offset}"


def plan_scratch(kernel: FusedKernel, machine: Machine) -> PlannedKernel:
    """Needs stages. Gives a place to each tile that outlives its stage, by live intervals."""
    live = _LiveIntervals(kernel.steps)
    places = {node: _layout(kernel, machine, node) for node in live.first if node in live.last}
    sorts = (x.nodes[0] for x in stages_in(kernel.steps) if isinstance(x.alone, ops.Sort))
    workspaces = {node: _workspaces(kernel, machine, node) for node in sorts}
    intervals = {place: (live.first[node], live.last[node]) for node, place in places.items()}
    intervals |= {x: (live.first[node],) * 2 for node, own in workspaces.items() for x in own}
    arenas = {}
    for dtype in dict.fromkeys(place.dtype for place in intervals):
        requests = {x: Request(x.size, *span) for x, span in intervals.items() if x.dtype == dtype}
        offsets, arenas[dtype] = allocate(requests, _LINE)
        for place, offset in offsets.items():
            place.offset = offset
    inherited = {f.name: getattr(kernel, f.name) for f in fields(FusedKernel)}
    return PlannedKernel(**inherited, places=places, workspaces=workspaces, arenas=arenas)


def scratch_bytes_of(kernel: Kernel, machine: Machine) -> int:
    """What one thread would need, were the kernel's tiles final."""
    return plan_scratch(fuse(kernel, machine), machine).scratch_bytes


class _LiveIntervals:
    """When each anchor is first stored and last used, counted in steps."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self.first: dict[Node, int] = {}
        self.last: dict[Node, int] = {}
        self._time = 0
        self._visit(steps)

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
            self.first.setdefault(node, self._time)
        self.last.update(dict.fromkeys([*map(storage_of, stage.uses), *slots], self._time))

    def _visit_loop(self, loop: Loop) -> None:
        """What comes from outside must outlast the last step."""
        begin = self._time
        if loop.finish and loop.finish.contraction:
            self.first[loop.finish.contraction.slot] = begin
        self._visit(loop.steps)
        for node, time in self.last.items():
            if self.first[node] <= begin <= time:
                self.last[node] = self._time


def _workspaces(kernel: Kernel, machine: Machine, sort: Node) -> tuple[Place, ...]:
    """Keys and positions, each twice, to move between; and a count for each digit."""
    op, key = op_as(ops.Sort, sort), type_of(operands_of(sort)[0]).dtype
    room = kernel.dimensions[op.dim].tile
    if isinstance(op, ops.PartialSort) and (count := op.count.interval()[1]) < room:
        room = min(room, 2 * int(count) + 2 * SORT_CHUNK)
    size = 2 * (round_up(room, machine.lanes) + machine.lanes)
    sizes = (key, size), (dtypes.i32, size), (dtypes.i32, SORT_DIGITS)
    return tuple(Place(dtype, ("",), (n,), None, 1) for dtype, n in sizes)


def _layout(kernel: Kernel, machine: Machine, node: Node) -> Place:
    op, tile, lane = op_of(node), type_of(node), stored_lane(kernel, node)
    sizes = {dim: kernel.dimensions[dim].tile for dim in tile.dims}
    dtype, width = _scratch_dtype(tile.dtype), 1
    if isinstance(op, ops.PackWords):
        words = round_up(sizes[op.dim], op.group * machine.lanes) // op.group
        dtype, sizes[op.dim] = dtypes.i32, words + op.panels  # with a row for the bias
    if lane is not None:
        width = round_up(sizes[lane], machine.lanes)
        if isinstance(op, ops.Pack) and op.panels:
            width = min(width, machine.panel)
        elif width % 256 == 0:
            width += _LINE  # or the rows would compete for a few cache sets
    return Place(dtype, tile.dims, tuple(sizes.values()), lane, width)
