"""Loads and stores of one vector, or one scalar, of a tensor or of scratch memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce

from torch.fx import Node

from wave_lang.ir import dtypes, index, ops
from wave_lang.ir.graph import operands_of, type_of
from wave_lang.ir.index import Expr
from wave_lang.ir.types import Panels
from wave_lang.targets.cpu.layout import panel_address, strided_address
from wave_lang.targets.cpu.program import Program
from wave_lang.targets.cpu.schedule import holder
from wave_lang.targets.mlir import Code, MemRef, Value

_LANE = "$lane"


@dataclass(frozen=True)
class Point:
    """A vector's worth of a tile: from `at`, along `lane`. A dimension not in `at` is at 0."""

    at: Mapping[str, Expr] = field(default_factory=dict)
    lane: str | None = None
    active: Expr | None = None
    """At the edge of a tile, how many of the lanes count."""

    def moved(self, dim: str, position: Expr) -> Point:
        return replace(self, at={**self.at, dim: position})

    def positions(self) -> dict[str, Expr]:
        """The position of every lane."""
        return dict(
            self.moved(self.lane, self.at[self.lane] + index.var(_LANE)).at
            if self.lane
            else self.at
        )


def lanes_below(code: Code, count: Expr, lanes: int) -> Value:
    clamped = index.maximum(index.minimum(count, lanes), 0)
    limit = code.convert("index_cast", code.index(clamped), "i32")
    return code.compare("slt", code.lane_numbers("i32", lanes), limit)


@dataclass
class Target:
    """Addresses in one memory, and the conditions under which each is touched."""

    code: Code
    memory: MemRef
    address: Expr
    lanes: int
    local: dict[str, Value] = field(default_factory=dict)
    positive: list[Expr] = field(default_factory=list)
    """A lane takes part if all of these are above 0."""

    def _slope(self, expr: Expr) -> int | None:
        if any(self.local[name].lanes for name in expr.variables & self.local.keys() - {_LANE}):
            return None
        slope = expr.slope(_LANE)
        return None if slope is None else slope.value

    def _condition(self, expr: Expr) -> Value:
        if self._slope(expr) == -1:
            first = self.code.index(expr.substitute({_LANE: 0}), self.local)
            return lanes_below(self.code, self.code.variable(first, signed=True), self.lanes)
        return self.code.compare("sgt", self.code.index(expr, self.local), 0)

    def _mask(self) -> Value | None:
        conditions = [self._condition(e) for e in self.positive if e.interval()[0] <= 0]
        conditions.sort(key=lambda condition: condition.lanes)
        return reduce(partial(self.code.op, "arith.andi"), conditions) if conditions else None

    def _resolve(self) -> tuple[Value, int, Value | None]:
        """The first address or a vector of all, the width to access, and the mask if any."""
        code, slope, mask = self.code, self._slope(self.address), self._mask()
        if slope == 1 or (slope == 0 and not (mask and mask.lanes)):
            first = code.index(self.address.substitute({_LANE: 0}), self.local)
            return first, self.lanes * slope, mask
        addresses = code.splat(code.index(self.address, self.local), self.lanes)
        return addresses, self.lanes, code.splat(mask or code.constant(1, "i1"), self.lanes)

    def load(self, floor: int | None = None) -> Value:
        code, memory = self.code, self.memory
        at, lanes, mask = self._resolve()
        if mask is None:
            return code.load(memory, at, lanes, floor)
        if not mask.lanes:
            zero = code.constant(0, memory.element, lanes)
            return code.branch(mask, lambda: [code.load(memory, at, lanes)], lambda: [zero])[0]
        if at.lanes or memory.element[1:] in ("32", "64"):
            return code.masked_load(memory, at, mask)
        # Most CPUs have no masked access to narrow elements, so spare whole vectors the emulation.
        return code.branch(
            code.all_lanes(mask),
            lambda: [code.load(memory, at, lanes)],
            lambda: [code.masked_load(memory, at, mask)],
        )[0]

    def update(self, x: Value, change: Callable[[MemRef, Value, Value], Value]) -> Value:
        """`change(memory, address, element)` for each lane in turn. Returns what it returns."""
        code, mask = self.code, self._mask()
        addresses = code.index(self.address, self.local)

        def one(at: Value, element: Value, touched: Value | None) -> Value:
            if touched is None:
                return change(self.memory, at, element)
            zero = code.constant(0, x.element)
            return code.branch(touched, lambda: [change(self.memory, at, element)], lambda: [zero])[
                0
            ]

        if not x.lanes:
            return one(addresses, x, mask)

        def lane(i: Expr, found: Sequence[Value]) -> list[Value]:
            touched = mask and code.lane(mask, i)
            return [
                code.with_lane(found[0], i, one(code.lane(addresses, i), code.lane(x, i), touched))
            ]

        return code.loop(index.wrap(x.lanes), lane, [code.constant(0, x.element, x.lanes)])[0]

    def prefetch(self, ahead: int) -> None:
        self.code.prefetch(self.memory, self.code.index(self.address.substitute({_LANE: ahead})))

    def store(self, x: Value) -> None:
        code, memory = self.code, self.memory
        at, lanes, mask = self._resolve()
        x = code.first_lane(x) if x.lanes > lanes else code.splat(x, lanes)
        if mask is None:
            code.store(memory, at, x)
        elif not mask.lanes:
            code.branch(mask, lambda: code.store(memory, at, x))
        else:
            code.masked_store(memory, at, mask, x)


def index_variables(
    program: Program, point: Point, dims: Sequence[str], operands: Sequence[Value]
) -> tuple[dict[str, Expr], dict[str, Value]]:
    """What to substitute for the coordinates, and the values of the operands and the lane."""
    code, positions = program.code, point.positions()
    coordinates = {
        str(ops.coordinate(dim)): program.origins[dim] + positions.get(dim, index.ZERO)
        for dim in dims
    }
    local = {_LANE: code.lane_numbers("index", program.machine.lanes)}
    for position, x in enumerate(operands):
        local[str(ops.operand(position))] = code.to_index(x)
    return coordinates, local


def tensor_target(
    program: Program,
    op: ops.Access,
    point: Point,
    dynamic: Sequence[Value],
    limits: Mapping[str, Expr | None],
) -> Target:
    """`limits` says where the loops around the point stop; those bounds need no mask."""
    buffer = program.kernel.memories[op.memory]
    coordinates, local = index_variables(program, point, op.dims, dynamic)
    at = [expr.substitute(coordinates) for expr in op.index]
    positive = [op.when.substitute(coordinates)]
    for dim, limit in op.bounds:
        whole = program.count(dim, None)
        is_uniform = limit.variables.isdisjoint({*coordinates, *local})
        is_full = is_uniform and whole.value and program.count(dim, limit) == whole
        if limits.get(dim) != limit and not is_full:
            positive.append((limit - ops.coordinate(dim)).substitute(coordinates))
    bounded = {(ops.coordinate(dim), limit) for dim, limit in op.bounds}
    for expr, position, size in zip(op.index, at, buffer.shape, strict=True):
        positive.append(position + 1)
        if (expr, size) not in bounded:
            positive.append(size - position)
    if isinstance(buffer.layout, Panels):
        first = [position.substitute({_LANE: 0}) for position in at]
        address = panel_address(buffer.shape, first, buffer.layout, index.var(_LANE))
    else:
        address = strided_address(buffer, at)
        if point.active is not None and point.lane in op.dims:
            positive.append(point.active - index.var(_LANE))
    memory = program.bindings[op.memory]
    return Target(program.code, memory, address, program.machine.lanes, local, positive)


def scratch_target(program: Program, node: Node, point: Point) -> Target:
    """Rows are padded to whole vectors, so a vector along one needs no mask."""
    place, lanes = program.places[holder(node)], program.machine.lanes
    along_rows = point.lane is not None and point.lane == place.lane
    if along_rows:
        address = place.address(point.at) + index.var(_LANE)
    else:
        address = place.address(point.positions())
    local = {_LANE: program.code.lane_numbers("index", lanes)}
    target = Target(program.code, program.arenas[place.dtype], address, lanes, local)
    if point.active is not None and point.lane in place.dims and not along_rows:
        target.positive.append(point.active - index.var(_LANE))
    return target


def load_tile(program: Program, node: Node, point: Point, floor: int | None) -> Value:
    x = scratch_target(program, node, point).load(floor)
    return program.code.compare("slt", x, 0) if type_of(node).dtype == dtypes.i1 else x


def take(program: Program, node: Node, op: ops.Take, point: Point) -> Value:
    """The operand is in scratch memory."""
    (source,) = operands_of(node)
    coordinates, local = index_variables(program, point, ops.coordinates_in(op.at), ())
    position = op.at.substitute(coordinates) - program.origins[op.dim]
    place = program.places[holder(source)]
    address = place.address({**point.positions(), op.dim: position})
    positive = [position + 1, program.count(op.dim, None) - position]
    if point.active is not None:
        positive.append(point.active - index.var(_LANE))
    arena = program.arenas[place.dtype]
    x = Target(program.code, arena, address, program.machine.lanes, local, positive).load()
    return program.code.compare("slt", x, 0) if type_of(node).dtype == dtypes.i1 else x


def store_tile(
    program: Program, node: Node, point: Point, x: Value, positive: Sequence[Expr] = ()
) -> None:
    target = scratch_target(program, node, point)
    target.positive += positive
    target.store(program.code.convert("extsi", x, target.memory.element))


def update_tile(
    program: Program, slot: Node, point: Point, x: Value, limits: Mapping[str, Expr | None]
) -> None:
    """Stores a carried value, but not its padding along the axis of an open loop."""
    positions = point.positions()
    positive = [
        limit - program.origins[axis] - positions.get(axis, index.ZERO)
        for axis, limit in program.open_axes.items()
        if axis in type_of(slot).dims
        and (limits.get(axis) != limit or (axis == point.lane and point.active is not None))
    ]
    store_tile(program, slot, point, x, positive)


def transpose(code: Code, rows: Sequence[Value]) -> list[Value]:
    """A square block: first in groups of four lanes, where shuffles are cheap, then by groups."""
    lanes = len(rows)

    def interleave(vectors: Sequence[Value], unit: int) -> list[Value]:
        count = len(vectors)
        group, half = unit * count, count // 2
        low = [
            side + base + k * unit + i
            for base in range(0, lanes, group)
            for k in range(half)
            for side in (0, lanes)
            for i in range(unit)
        ]
        high = [pick + half * unit for pick in low]
        for _ in range(count.bit_length() - 1):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [code.shuffle(a, b, picks) for a, b in pairs for picks in (low, high)]
        return list(vectors)

    rows = [code.splat(row, lanes) for row in rows]
    quads = [interleave(rows[first : first + 4], 1) for first in range(0, lanes, 4)]
    columns = [interleave(same_column, 4) for same_column in zip(*quads, strict=True)]
    return [columns[i % 4][i // 4] for i in range(lanes)]


def consecutive(code: Code, expr: Expr, local: Mapping[str, Value]) -> Value | None:
    """The expression in 32 bits, if it just counts up along the lanes."""
    if expr.variables & local.keys() != {_LANE} or expr.slope(_LANE) != index.ONE:
        return None
    first = code.convert("index_cast", code.index(expr.substitute({_LANE: 0})), "i32")
    return code.op("arith.addi", first, code.lane_numbers("i32", local[_LANE].lanes))
