"""Rids a gradient's kernel of its atomics, so that it is fast and gives the same sums in every run.

An axis of the grid along which workgroups would add to one element is *serialised*: it becomes a
loop. To keep the machine busy, that loop may be cut into a few *parts*, each of which adds to a
copy of its own. Those are summed afterwards. Where there is a tape, every axis is serialised, so
that the tape grows with the parts and not with the grid.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from torch import fx
from torch.fx import Node

from wave_lang._codegen.gradient import collisions
from wave_lang._codegen.gradient.prune import pruned
from wave_lang._codegen.gradient.replay import PROGRAM, PROGRAMS
from wave_lang._codegen.passes.building import KernelRewriter
from wave_lang._codegen.passes.coverage import writes_all_of
from wave_lang._codegen.passes.placement import shifted
from wave_lang._ir import functions, index, ops
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.graph import (
    axes_of,
    carried_of,
    domain_of,
    lets_in,
    map_ops,
    op_as,
    op_of,
    operands_of,
    type_of,
    walk,
    walk_nested,
    yielded_of,
)
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import Kernel, workgroup_id
from wave_lang._ir.types import Buffer

Parts = tuple[tuple[int, int], ...]
"""The serialised axes, outermost first, each with its number of parts."""
_COPIED_ELEMENTS, _LEAST_COPIES = 1 << 24, 4


class Schedule:
    """`gradients` are only added to. `shadows` are also read, so they cannot have copies."""

    def __init__(
        self, kernel: Kernel, gradients: Collection[str], shadows: Collection[str]
    ) -> None:
        self.kernel = kernel
        self.colliding: dict[str, list[int]] = {}
        """For each memory that will need no atomics, the axes along which it needs copies."""
        for name in (x for x in (*gradients, *shadows) if x in kernel.changed):
            accesses = collisions.accesses_of(kernel, name)
            axes = collisions.colliding_axes(kernel, accesses) if name in kernel.buffers else []
            collides = any(collisions.collides_within_tile(kernel, x) for x in accesses)
            if not collides and (name in gradients or not axes):
                self.colliding[name] = axes
        self.gradients = [name for name in gradients if name in self.colliding]
        summed = {axis for axes in self.colliding.values() for axis in axes}
        has_tape = any(str(PROGRAM) in expr.variables for expr in kernel.expressions())
        others = (
            x for x, n in enumerate(kernel.grid) if has_tape and x not in summed and n != index.ONE
        )
        self.axes = [*others, *sorted(summed)]

    def parts(self, sizes: Mapping[str, int], workgroups: int) -> Parts:
        """For about that many workgroups. Any parts are right, whatever the sizes."""
        counts = [max(count.substitute(sizes).offset, 1) for count in self.kernel.grid]
        busy = math.prod(n for axis, n in enumerate(counts) if axis not in self.axes)
        copies, found = dict.fromkeys(self.colliding, 1), []
        for axis in self.axes:
            names = [name for name, axes in self.colliding.items() if axis in axes]
            most = min([counts[axis], *(self._most_copies(x, sizes) // copies[x] for x in names)])
            parts = min(1 << (-(-workgroups // busy) - 1).bit_length(), 1 << most.bit_length() - 1)
            copies |= {name: copies[name] * parts for name in names}
            busy *= parts
            found.append((axis, parts))
        return tuple(found)

    def _most_copies(self, name: str, sizes: Mapping[str, int]) -> int:
        elements = index.product(self.kernel.buffers[name].shape).substitute(sizes).offset
        return max(_COPIED_ELEMENTS // max(elements, 1), _LEAST_COPIES)

    def applied(self, parts: Parts, dtypes: Mapping[str, DataType]) -> tuple[Kernel, set[str]]:
        """The kernel, and the gradients of which it writes every element once.

        A gradient with copies has an axis for them in front. One that is final when it is written
        has its dtype in `dtypes`.
        """
        kernel = _with_copies(_serialised(self.kernel, parts), dict(parts), self.colliding)
        kernel = _Promoter(kernel, self.gradients).rewritten()
        once = [name for name in self.gradients if _is_stored_once(kernel, name)]
        final = [name for name in once if kernel.buffers[name] == self.kernel.buffers[name]]
        lowerer = _Lowerer(kernel, self.colliding, once, {name: dtypes[name] for name in final})
        kernel = _with_final_grid(pruned(lowerer.lowered(), self.kernel.written))
        unscheduled = _Lowerer(self.kernel, final, final, {}).lowered()
        return kernel, {name for name in final if writes_all_of(unscheduled, name)}


def _is_stored_once(kernel: Kernel, memory: str) -> bool:
    first, *others = collisions.accesses_of(kernel, memory)
    loops = dict(walk_nested(kernel.body))[first]
    return not others and not collisions.collides_between_steps(kernel, first, loops)


class _Lowerer(KernelRewriter[Kernel]):
    """An atomic sum becomes a read and a write, or only the write."""

    def __init__(
        self,
        kernel: Kernel,
        memories: Collection[str],
        once: Collection[str],
        dtypes: Mapping[str, DataType],
    ) -> None:
        super().__init__(kernel)
        self.memories, self.once, self.dtypes = memories, once, dtypes

    def lowered(self) -> Kernel:
        own = (replace(p, dtype=self.dtypes.get(p.name, p.dtype)) for p in self.kernel.parameters)
        return replace(self.rewritten(), parameters=tuple(own))

    def visit(self, node: Node, operands: list[Node]) -> Node:
        op = op_of(node)
        if not isinstance(op, ops.Atomic) or not _is_sum(op, self.memories):
            return self.copy(node, op, operands)
        *dynamic, value = operands
        if op.memory not in self.once:
            value = self.apply(functions.ADD, self.add(op.as_read(), *dynamic), value)
        write = replace(op.as_write(), dtype=self.dtypes.get(op.memory, op.dtype))
        return self.add(write, *dynamic, self.cast(value, write.dtype))


def _is_sum(op: ops.Op, memories: Collection[str]) -> bool:
    return isinstance(op, ops.Atomic) and op.function == functions.ADD and op.memory in memories


def _serialised(kernel: Kernel, parts: Parts) -> Kernel:
    for axis, count in reversed(parts):
        kernel = _Serialiser(kernel, axis, count).serialised()
    return kernel


class _Serialiser(KernelRewriter[Kernel]):
    """The loop is over the dimension that the axis covers. Any other that it moves is shifted."""

    def __init__(self, kernel: Kernel, axis: int, parts: int) -> None:
        super().__init__(kernel)
        self.axis, self.parts, self.id = axis, parts, str(workgroup_id(axis))
        moved = [dim for dim in kernel.dimensions.values() if self.id in dim.start.variables]
        looped = axes_of(list(walk(kernel.body)))
        exact = next((x for x in moved if kernel.tiles_exactly(x) and x.name not in looped), None)
        share = index.ceildiv(total := kernel.grid[axis], parts)
        first = workgroup_id(axis) * share if parts > 1 else index.ZERO
        count = index.maximum(index.minimum(share, total - first), 0) if parts > 1 else total
        if exact:
            self.op = ops.Iterate(
                fx.Graph(), exact.name, exact.extent, 1, first * exact.tile, count
            )
        else:
            self.op = self.counted(count)
        self.position = {self.id: first + ops.step_number(self.op.axis)}
        self.offsets = {x.name: x.start.substitute(self.position) for x in moved if x is not exact}
        for dim in kernel.dimensions.values():
            if dim in moved or dim.axis == axis:
                self.dimensions[dim.name] = replace(dim, axis=None, start=index.ZERO)

    def serialised(self) -> Kernel:
        def body(_: list[Node]) -> list[Node]:
            self.visit_all(self.kernel.body.nodes)
            return []

        self.loop(self.op, [], body)
        grid = list(self.kernel.grid)
        grid[self.axis] = index.wrap(self.parts)
        supplied = tuple(x for x in self.kernel.supplied if self.dimensions[x].axis is not None)
        return replace(self.built(), grid=tuple(grid), supplied=supplied)

    def visit(self, node: Node, operands: list[Node]) -> Node:
        op = op_of(node).substitute(self.position)
        for dim in self.offsets.keys() & domain_of(node):
            op = shifted(op, dim, self.offsets[dim])
        if isinstance(op, ops.Iterate) and op.axis in self.offsets:
            op = replace(op, limit=op.limit - self.offsets[op.axis])
        return self.copy(node, op, operands)


def _with_copies(
    kernel: Kernel, parts: Mapping[int, int], colliding: Mapping[str, Sequence[int]]
) -> Kernel:
    buffers, copies = dict(kernel.buffers), {}
    for name, axes in colliding.items():
        if cut := [axis for axis in axes if parts[axis] > 1]:
            copies[name], count = _numbered(kernel, cut)
            buffer = buffers[name]
            dims, sizes = (f"{name}.copy", *buffer.dims), (count, *buffer.declared)
            buffers[name] = replace(buffer, dims=dims, declared=sizes)

    def in_own_copy(op: ops.Op) -> ops.Op:
        if isinstance(op, ops.Access) and op.memory in copies:
            return replace(op, index=(copies[op.memory], *op.index))
        return op

    parameters = tuple(buffers.get(p.name, p) for p in kernel.parameters)
    return replace(kernel, parameters=parameters, body=map_ops(kernel.body, in_own_copy))


def _numbered(kernel: Kernel, axes: Sequence[int]) -> tuple[Expr, Expr]:
    """A workgroup's number among those along these axes, and how many there are."""
    number, count = index.ZERO, index.ONE
    for axis in (x for x in axes if kernel.grid[x] != index.ONE):
        number, count = number + workgroup_id(axis) * count, count * kernel.grid[axis]
    return number, count


def _with_final_grid(kernel: Kernel) -> Kernel:
    number, count = _numbered(kernel, range(len(kernel.grid)))
    values = {str(PROGRAM): number, str(PROGRAMS): count}
    parameters = tuple(
        replace(p, declared=tuple(x.substitute(values) for x in p.declared))
        if isinstance(p, Buffer)
        else p
        for p in kernel.parameters
    )
    body = map_ops(kernel.body, lambda op: op.substitute(values))
    return replace(kernel, parameters=parameters, body=body)


class _Promoter(KernelRewriter[Kernel]):
    """What every step of a loop adds to the same place is carried, and added once afterwards."""

    def __init__(self, kernel: Kernel, gradients: Collection[str]) -> None:
        super().__init__(kernel)
        self.gradients, self.around = gradients, dict(walk_nested(kernel.body))
        self.totals: dict[Node, Node] = {}
        """By atomic, the sum so far in the innermost loop that carries it."""
        self.results: dict[Node, list[Node]] = {}

    def _is_invariant(self, atomic: Node, loop: Node) -> bool:
        """In this loop, and in all that lie between."""
        own, op = op_as(ops.Iterate, loop), op_as(ops.Atomic, atomic)
        moving = set(axes_of(self.around[atomic][self.around[atomic].index(loop) :]))
        varying = {*lets_in(own.body), *(str(ops.step_number(axis)) for axis in moving)}
        is_given = all(loop not in self.around[x] for x in operands_of(atomic)[:-1])
        return is_given and moving.isdisjoint(op.dims) and varying.isdisjoint(op.variables)

    def visit(self, node: Node, operands: list[Node]) -> Node | None:
        op = op_of(node)
        if isinstance(op, ops.Result) and operands_of(node)[0] in self.results:
            return self.results[operands_of(node)[0]][op.position]
        if node in self.totals:
            self.totals[node] = self.apply(functions.ADD, self.totals[node], operands[-1])
            return None
        if not isinstance(op, ops.Iterate):
            return self.copy(node, op, operands)
        inner = (x for x in walk(op.body) if _is_sum(op_of(x), self.gradients))
        sums = [x for x in inner if self._is_invariant(x, node)]
        slots, outer = carried_of(node), dict(self.totals)

        def body(carried: list[Node]) -> list[Node]:
            self.new.update(zip(slots, carried, strict=False))
            self.totals.update(zip(sums, carried[len(slots) :], strict=True))
            self.visit_all(list(op.body.nodes)[len(slots) : -1])
            return [*(self.new[x] for x in yielded_of(node)), *(self.totals.pop(x) for x in sums)]

        first = [outer.get(x) or self.constant(0, type_of(x).dtype) for x in sums]
        results = self.loop(op, [*operands, *first], body, [*map(type_of, (*slots, *sums))])
        for atomic, total in zip(sums, results[len(slots) :], strict=True):
            if atomic in outer:
                self.totals[atomic] = total
            else:
                self.add(op_of(atomic), *(self.new[x] for x in operands_of(atomic)[:-1]), total)
        self.results[node] = results
        return results[0] if results else None
