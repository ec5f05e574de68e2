"""Loads and stores of one vector, or one scalar, of a tensor or of scratch memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch.fx import Node

from wave_lang._codegen.cpu.addressing import LANE, Addresses
from wave_lang._codegen.cpu.fusion import storage_of
from wave_lang._codegen.cpu.layout import panel_address, strided_address
from wave_lang._codegen.cpu.program import Program
from wave_lang._codegen.mlir.code import Code, Value
from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.graph import operands_of, type_of
from wave_lang._ir.index import Expr
from wave_lang._ir.types import Dense, Panels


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
            self.moved(self.lane, self.at[self.lane] + index.var(LANE)).at if self.lane else self.at
        )


def index_variables(
    program: Program, point: Point, dims: Sequence[str], operands: Sequence[Value]
) -> tuple[dict[str, Expr], dict[str, Value]]:
    """What to substitute for the coordinates, and the values of the operands and the lane."""
    code, positions = program.code, point.positions()
    coordinates = {
        str(ops.coordinate(dim)): program.origins[dim] + positions.get(dim, index.ZERO)
        for dim in dims
    }
    local = {LANE: code.lane_numbers("index", program.machine.lanes)}
    for position, x in enumerate(operands):
        local[str(ops.operand(position))] = code.to_index(x)
    return coordinates, local


def _within_vector(expr: Expr, lanes: int) -> Expr:
    """Takes the lane out of each division that no vector can straddle."""
    lane = index.var(LANE)

    def call(function: str, *args: Expr | int) -> Expr:
        top, by = index.wrap(args[0]), index.wrap(args[-1]).value or 1
        if function in ("floordiv", "mod") and by % lanes == 0 and LANE in top.variables:
            first = top - lane
            if LANE not in first.variables and first.content % lanes == 0:
                return first // by if function == "floordiv" else first % by + lane
        return index.FUNCTIONS[function](*map(index.wrap, args))

    if LANE not in expr.variables or "(" not in expr.text:
        return expr
    return index.wrap(expr.fold(lambda x: index.var(x.name, x.signed), call))


def _conditions(predicate: Expr) -> list[Expr]:
    """Expressions that are all above 0 where it holds. A straight line among them is cheap."""
    if len(predicate.terms) != 1 or predicate.offset or predicate.terms[0][1] != 1:
        return [predicate]
    atoms = predicate.terms[0][0]
    tests = [x for x in atoms if isinstance(x, index.Call) and x.function == "lt"]
    rest = tuple(x for x in atoms if x not in tests)
    return [*(x.args[1] - x.args[0] for x in tests), *([Expr([(rest, 1)])] if rest else [])]


def in_tensor(
    program: Program,
    op: ops.Access,
    point: Point,
    dynamic: Sequence[Value],
    limits: Mapping[str, Expr | None],
) -> Addresses:
    """`limits` says where the loops around the point stop; those bounds need no mask."""
    buffer = program.kernel.memories[op.memory]
    coordinates, local = index_variables(program, point, op.dims, dynamic)
    lanes = program.machine.lanes
    at = [_within_vector(expr.substitute(coordinates), lanes) for expr in op.index]
    positive = [_within_vector(x.substitute(coordinates), lanes) for x in _conditions(op.when)]
    for dim, limit in op.bounds:
        whole = program.count(dim, None)
        is_uniform = limit.variables.isdisjoint({*coordinates, *local})
        is_full = is_uniform and whole.value and program.count(dim, limit) == whole
        if limits.get(dim) != limit and not is_full:
            positive.append((limit - ops.coordinate(dim)).substitute(coordinates))
    bounded = {(ops.coordinate(dim), limit) for dim, limit in op.bounds}
    known = {
        str(ops.coordinate(dim)): (program.origins[dim].interval()[0], limit.offset - 1)
        for dim, limit in op.bounds
        if not limit.terms
    }
    for expr, position, size in () if op.in_range else zip(op.index, at, buffer.shape, strict=True):
        low, high = expr.interval(known)
        if low < 0 or any(program.origins[d].interval()[0] < 0 for d in ops.coordinates_in(expr)):
            positive.append(position + 1)
        if (expr, size) not in bounded and high >= size.interval()[0]:
            positive.append(size - position)
    memory, positive = (
        program.bindings[op.memory],
        [x for x in positive if x not in program.assumed],
    )
    if isinstance(buffer.layout, Panels) and at[buffer.layout.axis].slope(LANE) != index.ONE:
        address = panel_address(buffer.shape, at, buffer.layout)
        return Addresses(program.code, memory, address, lanes, local, positive, point.active)
    if isinstance(buffer.layout, Panels):
        first = [position.substitute({LANE: 0}) for position in at]
        address = panel_address(buffer.shape, first, buffer.layout, index.var(LANE))
        return Addresses(program.code, memory, address, lanes, local, positive)
    address = _within_vector(strided_address(buffer, op.index).substitute(coordinates), lanes)
    active = point.active if point.lane in op.dims else None
    total = index.product(buffer.shape) if buffer.layout == Dense() else None
    return Addresses(program.code, memory, address, lanes, local, positive, active, total)


def in_scratch(program: Program, node: Node, point: Point) -> Addresses:
    """Rows are padded to whole vectors, so a vector along one needs no mask."""
    place, lanes = program.kernel.places[storage_of(node)], program.machine.lanes
    along_rows = point.lane is not None and point.lane == place.lane
    if along_rows:
        address = place.address(point.at) + index.var(LANE)
    else:
        address = place.address(point.positions())
    local = {LANE: program.code.lane_numbers("index", lanes)}
    addresses = Addresses(program.code, program.arenas[place.dtype], address, lanes, local)
    if point.active is not None and point.lane in place.dims and not along_rows:
        addresses.active = point.active
    return addresses


def load_tile(program: Program, node: Node, point: Point, floor: int | None) -> Value:
    x = in_scratch(program, node, point).load(floor)
    return program.code.compare("slt", x, 0) if type_of(node).dtype == dtypes.i1 else x


def take(program: Program, node: Node, op: ops.Take, point: Point) -> Value:
    """The operand is in scratch memory."""
    (source,) = operands_of(node)
    coordinates, local = index_variables(program, point, type_of(node).dims, ())
    positions, positive = point.positions(), list[Expr]()
    for dim, at in op.at:
        own = _within_vector(at.substitute(coordinates), program.machine.lanes)
        positions[dim] = own - program.origins[dim]
        positive += positions[dim] + 1, program.count(dim, None) - positions[dim]
    place = program.kernel.places[storage_of(source)]
    address = index.without_remainders(place.address(positions))
    arena = program.arenas[place.dtype]
    x = Addresses(
        program.code, arena, address, program.machine.lanes, local, positive, point.active
    ).load()
    return program.code.compare("slt", x, 0) if type_of(node).dtype == dtypes.i1 else x


def store_tile(
    program: Program, node: Node, point: Point, x: Value, positive: Sequence[Expr] = ()
) -> None:
    addresses = in_scratch(program, node, point)
    addresses.positive += positive
    addresses.store(program.code.convert("extsi", x, addresses.memory.element))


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
    if expr.variables & local.keys() != {LANE} or expr.slope(LANE) != index.ONE:
        return None
    first = code.convert("index_cast", code.index(expr.substitute({LANE: 0})), "i32")
    return code.op("arith.addi", first, code.lane_numbers("i32", local[LANE].lanes))
