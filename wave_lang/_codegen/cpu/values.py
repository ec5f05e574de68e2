"""Computes nodes at one point of a stage, loading anchors and recomputing the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce, singledispatchmethod

from torch.fx import Node

from wave_lang._codegen.cpu import access
from wave_lang._codegen.cpu.access import Point
from wave_lang._codegen.cpu.block_dots import accumulators_for, block_dots
from wave_lang._codegen.cpu.fusion import Stage
from wave_lang._codegen.cpu.program import Program
from wave_lang._codegen.mlir import arithmetic, atomics
from wave_lang._codegen.mlir.code import Code, Value
from wave_lang._ir import dots, dtypes, functions, ops
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.graph import location_of, op_as, op_of, operands_of, type_of
from wave_lang._ir.index import Expr
from wave_lang._ir.types import TileType
from wave_lang.errors import UnsupportedError

_INTERLEAVED = 4
_Pointwise = ops.Constant | ops.Elementwise | ops.Select | ops.Cast | ops.Bitcast


def pointwise(
    code: Code, op: ops.Op, types: Sequence[TileType], operands: Sequence[Value]
) -> Value:
    """Of an operation that needs nothing but its operands."""
    if isinstance(op, ops.Constant):
        return code.constant(op.value, arithmetic.register_type(op.dtype))
    if isinstance(op, ops.Select):
        return code.select(*operands)
    if isinstance(op, ops.Cast | ops.Bitcast):
        convert = arithmetic.cast if isinstance(op, ops.Cast) else arithmetic.bitcast
        return convert(code, operands[0], types[0].dtype, op.dtype)
    if isinstance(op, ops.Index):
        local = {str(ops.operand(i)): code.to_index(x) for i, x in enumerate(operands)}
        return _narrowed(code, code.index(op.expr, local), op.dtype)
    assert isinstance(op, ops.Elementwise)
    result = arithmetic.apply(code, op.function, types[0].dtype, operands)
    return arithmetic.rounded(code, result, op.result(types).dtype)


def _narrowed(code: Code, value: Value, dtype: DataType) -> Value:
    return arithmetic.cast(code, code.convert("index_cast", value, "i64"), dtypes.i64, dtype)


def _is_long(node: Node) -> bool:
    op = op_of(node)
    return isinstance(op, ops.Elementwise) and arithmetic.is_long(op.function, type_of(node).dtype)


def _only_for(choice: Node, among: Sequence[Node]) -> list[Node]:
    """The choice first, and then the arithmetic of its shape that nothing else needs."""
    (select, *others), found = choice.users, list[Node]()
    for node in () if others else reversed(among):
        is_own = all(x in found for x in node.users) if found else node is choice
        is_plain = is_own and isinstance(op_of(node), _Pointwise)
        if is_plain and set(type_of(node).dims) == set(type_of(select).dims):
            found.append(node)
    return found


class Values:
    """Remembers what it has computed, so it must not outlive the scope that it is made in."""

    def __init__(
        self,
        program: Program,
        limits: Mapping[str, Expr | None],
        floor: int | None,
        is_crowded: bool = False,
    ) -> None:
        self.program, self.code = program, program.code
        self.limits, self.floor = limits, floor
        self._avoids_branches = is_crowded and program.machine.has_masked_loads
        self._known: dict[tuple[object, ...], Value] = {}

    def _key(self, node: Node, point: Point) -> tuple[object, ...]:
        dims = type_of(node).dims
        return node, point.lane if point.lane in dims else None, *map(point.at.get, dims)

    def set(self, node: Node, point: Point, value: Value) -> None:
        self._known[self._key(node, point)] = value

    def get(self, node: Node, point: Point) -> Value:
        key = self._key(node, point)
        if key not in self._known:
            if node in self.program.kernel.anchors:
                self._known[key] = access.load_tile(self.program, node, point, self.floor)
            else:
                self._known[key] = self._located(node, point)
        return self._known[key]

    def compute(self, anchor: Node, point: Point) -> Value:
        key = self._key(anchor, point)
        if key not in self._known:
            self._known[key] = self._located(anchor, point)
        return self._known[key]

    def _located(self, node: Node, point: Point) -> Value:
        with self.code.at(location_of(node)):
            return self._rule(op_of(node), node, point)

    def _operands(self, node: Node, point: Point) -> list[Value]:
        return [self.get(operand, point) for operand in operands_of(node)]

    def write(self, node: Node, point: Point, value: Value) -> None:
        op = op_as(ops.Write, node)
        dynamic = [self.get(operand, point) for operand in operands_of(node)[:-1]]
        with self.code.at(location_of(node)):
            addresses = access.in_tensor(self.program, op, point, dynamic, self.limits)
            addresses.store(arithmetic.to_memory(self.code, value, op.dtype))

    def run(self, stage: Stage, points: Sequence[Point], skip: Sequence[Node] = ()) -> None:
        """The stage's elementwise work. Carried values change last, when nothing needs them."""
        for first in range(0, len(points), _INTERLEAVED):
            group = points[first : first + _INTERLEAVED]
            for node in stage.nodes:
                if node not in skip:
                    self._skip_unwanted(node, group)
                    self._interleave(node, group)
                    for point in group:
                        self._run_node(node, point)
            for point in group:
                updates = [(slot, self.get(value, point)) for slot, value in stage.updates]
                for slot, value in updates:
                    access.update_tile(self.program, slot, point, value, self.limits)

    def run_jammed(self, stage: Stage, points: Sequence[Point]) -> None:
        """Each node for all the points in turn, so that a load that they share dies soon."""
        for root in stage.nodes:
            for node in self._needed_for(root):
                for point in points if node is not root else ():
                    self.get(node, point)
            for point in points:
                self._run_node(root, point)

    def accumulators_of(self, node: Node) -> int:
        """0, unless it is a dot that the machine has instructions for."""
        kind = isinstance(op := op_of(node), ops.Elementwise) and dots.KINDS.get(op.function)
        return accumulators_for(self.program.machine, kind) if kind else 0

    def dots_in(self, stage: Stage) -> list[Node]:
        needed = dict.fromkeys(x for root in stage.nodes for x in self._needed_for(root))
        return [x for x in needed if stage.lane in type_of(x).dims and self.accumulators_of(x)]

    def run_dots(self, nodes: Sequence[Node], points: Sequence[Point]) -> None:
        def operand(node: Node, point: Point, position: int) -> Value:
            return self.get(operands_of(node)[position], point)

        work = [(node, point) for point in points for node in nodes]
        jobs = [
            (dots.KINDS[op_as(ops.Elementwise, x).function], partial(operand, x, at))
            for x, at in work
        ]
        for own, found in zip(work, block_dots(self.code, self.program.machine, jobs), strict=True):
            self.set(*own, found)

    def _run_node(self, node: Node, point: Point) -> None:
        op = op_of(node)
        if isinstance(op, ops.Write):
            self.write(node, point, self.get(operands_of(node)[-1], point))
        elif isinstance(op, ops.Reduce):
            self.get(operands_of(node)[0], point)  # before an update can overwrite it
        else:
            value = self.compute(node, point)
            if node in self.program.kernel.places:
                access.store_tile(self.program, node, point, value)

    def _skip_unwanted(self, root: Node, points: Sequence[Point]) -> None:
        """A choice of a select that takes a long function is computed only if a lane wants it."""
        needed = [] if isinstance(op_of(root), ops.Mma) else self._needed_for(root)
        for select in (x for x in needed if isinstance(op_of(x), ops.Select)):
            condition, *choices = operands_of(select)
            for choice, is_first in zip(choices, (True, False), strict=True):
                own = _only_for(choice, needed)
                is_new = all(self._key(choice, point) not in self._known for point in points)
                if is_new and any(map(_is_long, own)) and operands_of(select).count(choice) == 1:
                    self._if_wanted(own, condition, is_first, points)

    def _if_wanted(
        self, own: Sequence[Node], condition: Node, wanted: bool, points: Sequence[Point]
    ) -> None:
        code, choice = self.code, own[0]
        shared = dict.fromkeys(x for node in own for x in operands_of(node) if x not in own)
        for node in (x for x in (*shared, condition) if x not in self.program.kernel.anchors):
            self._interleave(node, points)
        given = [(node, point, self.get(node, point)) for node in shared for point in points]
        masks = [self.get(condition, point) for point in points]
        mask = reduce(partial(code.op, "arith.ori" if wanted else "arith.andi"), masks)
        if mask.lanes:
            mask = code.any_lane(mask) if wanted else code.all_lanes(mask)
        known, lanes = dict(self._known), self.program.machine.lanes if points[0].lane else 0

        def computed() -> list[Value]:
            for node, point, x in given:  # or the work on them would move out of the branch
                self.set(node, point, replace(x, depth=code.depth) if x.depth else x)
            self._interleave(choice, points)
            return [code.splat(self.get(choice, point), lanes) for point in points]

        def skipped() -> list[Value]:
            element = arithmetic.register_type(type_of(choice).dtype)
            return [code.constant(0, element, lanes)] * len(points)

        found = code.branch(mask, *((computed, skipped) if wanted else (skipped, computed)))
        self._known = known
        for point, x in zip(points, found, strict=True):
            self.set(choice, point, x)

    def _interleave(self, root: Node, points: Sequence[Point]) -> None:
        """Computes each long function that the root needs on all the points' vectors joined.

        Its instructions then alternate between them, so that one's latency hides in the others.
        """
        if len(points) not in (2, 4) or isinstance(op_of(root), ops.Mma):
            return
        for node in filter(_is_long, self._needed_for(root, points[0])):
            op, dtype = op_as(ops.Elementwise, node), type_of(node).dtype
            keys = {self._key(node, point) for point in points}
            if (
                len(keys - self._known.keys()) < len(points)
                or points[0].lane not in type_of(node).dims
            ):
                continue
            lanes = self.program.machine.lanes
            with self.code.at(location_of(node)):
                columns = zip(*(self._operands(node, point) for point in points), strict=True)
                joined = [self.code.join([self.code.splat(x, lanes) for x in c]) for c in columns]
                wide = arithmetic.apply(self.code, op.function, dtype, joined)
                for i, point in enumerate(points):
                    part = self.code.shuffle(wide, wide, range(i * lanes, (i + 1) * lanes))
                    self.set(node, point, arithmetic.rounded(self.code, part, dtype))

    def _needed_for(self, root: Node, new_at: Point | None = None) -> list[Node]:
        """The nodes that are computed where the root is, operands first.

        With a point, they end at those that are known there.
        """
        found: dict[Node, None] = {}

        def visit(node: Node) -> None:
            for x in operands_of(node):
                is_known = new_at is not None and self._key(x, new_at) in self._known
                if x not in found and x not in self.program.kernel.anchors and not is_known:
                    visit(x)
            found[node] = None

        visit(root)
        return [node for node in found if node.meta["type"]]

    @singledispatchmethod
    def _rule(self, op: ops.Op, node: Node, point: Point) -> Value:
        raise UnsupportedError(
            f"the cpu target has no rule for {op.name}",
            'use target="interpreter"',
            location_of(node),
        )

    @_rule.register
    def _pointwise(self, op: _Pointwise, node: Node, point: Point) -> Value:
        if point.lane in type_of(node).dims and self.accumulators_of(node):
            self.run_dots([node], [point])
            return self._known[self._key(node, point)]
        types = list(map(type_of, operands_of(node)))
        return pointwise(self.code, op, types, self._operands(node, point))

    @_rule.register
    def _argument(self, op: ops.Argument, node: Node, point: Point) -> Value:
        return self.program.scalars[op.parameter]

    @_rule.register
    def _index(self, op: ops.Index, node: Node, point: Point) -> Value:
        operands = self._operands(node, point)
        dims = ops.coordinates_in(op.expr)
        coordinates, local = access.index_variables(self.program, point, dims, operands)
        expr = op.expr.substitute(coordinates)
        if op.dtype == dtypes.i32 and (narrow := access.consecutive(self.code, expr, local)):
            return narrow
        return _narrowed(self.code, self.code.index(expr, local), op.dtype)

    @_rule.register
    def _same(self, op: ops.Broadcast | ops.Squeeze | ops.Pack, node: Node, point: Point) -> Value:
        return self.get(operands_of(node)[0], point)

    @_rule.register
    def _read(self, op: ops.Read, node: Node, point: Point) -> Value:
        dynamic = self._operands(node, point)
        addresses = access.in_tensor(self.program, op, point, dynamic, self.limits)
        addresses.avoids_branches = self._avoids_branches
        key = op.memory, addresses.address, addresses.active, *addresses.positive
        if dynamic or op.memory in self.program.kernel.changed or key not in self._known:
            self._known[key] = arithmetic.from_memory(self.code, addresses.load(), op.dtype)
        return self._known[key]

    @_rule.register
    def _atomic(self, op: ops.Atomic, node: Node, point: Point) -> Value:
        code, (*dynamic, value) = self.code, self._operands(node, point)
        addresses = access.in_tensor(self.program, op, point, dynamic, self.limits)
        memory, is_private = addresses.memory, op.memory not in self.program.kernel.buffers

        def change(at: Value, x: Value, expected: Value | None = None) -> Value:
            stored = arithmetic.to_memory(code, x, op.dtype)

            def combined(old: Value) -> Value:
                if op.function == functions.EXCHANGE:
                    return atomics.swapped(code, old, stored, expected) if expected else stored
                old = arithmetic.from_memory(code, old, op.dtype)
                new = arithmetic.apply(code, op.function, op.dtype, [old, x])
                return arithmetic.to_memory(code, arithmetic.rounded(code, new, op.dtype), op.dtype)

            if is_private:
                old = code.load(memory, at, 0)
                code.store(memory, at, combined(old))
            elif instruction := atomics.instruction_for(op):
                old = code.atomic(instruction, memory, at, stored)
            else:
                old = code.atomic_update(memory, at, combined)
            return arithmetic.from_memory(code, old, op.dtype)

        values = [code.splat(value, addresses.lanes if point.lane else 0)]
        if op.expected:
            values.append(code.index(op.expected, addresses.local))
        return addresses.update(values, change, unroll=is_private)

    @_rule.register
    def _take(self, op: ops.Take, node: Node, point: Point) -> Value:
        if node not in self.program.kernel.shuffles:
            return access.take(self.program, node, op, point)
        assert op.reduced_dims == (point.lane,)
        x = self.code.splat(self._operands(node, point)[0], self.program.machine.lanes)
        return self.code.shuffle(x, x, [lane ^ op.distance for lane in range(x.lanes)])
