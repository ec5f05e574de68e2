"""The forward sweep of a gradient's kernel, which computes the kernel's values again.

A loop that is about to be reversed writes its carried values to a *tape* at each step, and so does
a read of memory that will have changed by then. What turns out not to be needed is pruned later.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from torch import fx
from torch.fx import Node

from wave_lang._codegen.gradient.activity import NoGradient
from wave_lang._codegen.passes.building import KernelRewriter, storable
from wave_lang._codegen.passes.demanded_elements import DemandedElements
from wave_lang._ir import index, ops
from wave_lang._ir.graph import (
    carried_of,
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

PROGRAM, PROGRAMS = index.var("$program"), index.var("$programs")
"""Stand for a workgroup's number and for how many there are, until the grid is final."""
_CHUNK_ELEMENTS, _LEAST_CHUNK = 1 << 18, 16


def working_copy(memory: str) -> str:
    return f"{memory}.working"


class Renamer(KernelRewriter[Kernel]):
    """It can copy a region several times, as each copy's variables get names of their own."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.variables: dict[str, Expr] = {}

    def renamed(self, expr: Expr) -> Expr:
        return expr.substitute(self.variables)

    def let(self, stem: str, value: Node) -> Expr:
        name = self.unused(stem, self.variables)
        self.variables[name] = index.var(name, signed=True)
        self.add(ops.Let(name), value)
        return self.variables[name]

    def visit(self, node: Node, operands: list[Node]) -> Node | None:
        op = op_of(node).substitute(self.variables)
        if not isinstance(op, ops.Let):
            return self.copy(node, op, operands)
        self.variables[op.variable] = self.let(op.variable, operands[0])
        return None


class Replayer(Renamer):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.demanded = DemandedElements(kernel)
        self.around = dict(walk_nested(kernel.body))
        self.buffers: dict[str, Buffer] = {}
        """The tensors that the gradient's kernel has beyond the forward one's."""
        self.refusals: dict[str, NoGradient] = {}
        """By tape, why it cannot be kept. That matters only if it turns out to be needed."""
        self._order = {node: time for time, node in enumerate(self.around)}
        self._tapes: dict[Node, Buffer] = {}
        self._results: dict[Node, list[Node]] = {}
        self._most_steps = _most_steps(kernel)
        self._is_first, self._to_reverse = True, kernel.body

    def replay(self, graph: fx.Graph) -> None:
        """Just before the region is reversed. Only the first sweep, of the whole body, stores."""
        self._is_first, self._to_reverse = graph is self.kernel.body, graph
        self._visit_body(graph)

    def _visit_body(self, graph: fx.Graph) -> None:
        self.visit_all(x for x in graph.nodes if not isinstance(x.target, ops.Carried | ops.Yield))

    def visit(self, node: Node, operands: list[Node]) -> Node | None:
        op = op_of(node)
        if isinstance(op, ops.Result) and operands_of(node)[0] in self._results:
            return self._results[operands_of(node)[0]][op.position]
        if isinstance(op, ops.Iterate):
            keeps = node.graph is self._to_reverse and self.chunk(node) is None
            results = self._results[node] = self._loop(node, self.own_op(node), keeps)
            return results[0] if results else None
        if isinstance(op, ops.Access) and op.memory in self.kernel.changed:
            return self._changing(node, op.substitute(self.variables), operands)
        return super().visit(node, operands)

    # Loops

    def chunk(self, loop: Node) -> int | None:
        """If data decides how long the loop is, how many steps' values its tape holds."""
        if self._most_steps.get(loop):
            return None
        held = sum(math.prod(map(self.tile, type_of(x).dims)) for x in carried_of(loop))
        return max(_CHUNK_ELEMENTS // max(held, 1), _LEAST_CHUNK)

    def own_op(self, loop: Node) -> ops.Iterate:
        return op_as(ops.Iterate, loop).substitute(self.variables)

    @contextmanager
    def some_steps(self, op: ops.Iterate, first: Expr, end: Expr) -> Iterator[ops.Iterate]:
        """Gives a loop of only these, in whose body each still has its old number."""
        self.variables[op.counter] = ops.step_number(op.axis) + first
        start = op.start + first * self.dimensions[op.axis].span * op.step
        yield replace(op, start=start, count=index.minimum(end, op.count) - first)
        del self.variables[op.counter]

    def keep_chunk(self, loop: Node, first: Expr, end: Expr) -> None:
        """Runs the loop again, and stops when the tape has these steps."""
        self._is_first, self._to_reverse, op = False, loop.graph, self.own_op(loop)
        with self.some_steps(op, *((first, op.count) if op.reverse else (index.ZERO, end))) as part:
            self._loop(loop, part, keeps=True)

    def _loop(self, loop: Node, op: ops.Iterate, keeps: bool) -> list[Node]:
        slots, step, chunk = carried_of(loop), ops.step_number(op.axis), self.chunk(loop)

        def body(carried: list[Node]) -> list[Node]:
            self.new.update(zip(slots, carried, strict=True))
            for slot in slots if keeps else ():
                self._write_tape(slot, [step % chunk if chunk else step])
            self._visit_body(op.body)
            return [self.new[x] for x in yielded_of(loop)]

        first = [self.new[x] for x in operands_of(loop)]
        return self.loop(op, first, body, list(map(type_of, slots)))

    def restore(self, loop: Node) -> None:
        """The carried values at the start of the step that is being reversed."""
        step = ops.step_number(op_as(ops.Iterate, loop).axis)
        for slot in carried_of(loop):
            self.new[slot] = self._read_tape(slot, [step])

    # Memory that changes

    def _changing(self, node: Node, op: ops.Access, operands: list[Node]) -> Node | None:
        """A tensor is changed in a working copy, and only if the kernel reads it afterwards."""
        if isinstance(op, ops.Read) and not self._is_stored(node, op.memory, before=True):
            return self.add(op, *operands)
        if op.memory in self.kernel.buffers:
            copy = replace(self.kernel.buffers[op.memory], name=working_copy(op.memory))
            self.buffers[copy.name], op = copy, replace(op, memory=copy.name)
        if isinstance(op, ops.Store):
            if self._is_first:
                self.add(op, *operands)
            reason = "uses what an atomic found in memory, which may differ from run to run"
            return self._refused(node, reason) if node.users else None
        if not self.around[node] or not self._is_stored(node, op_as(ops.Read, node).memory, False):
            return self.add(op, *operands)
        if any(self.chunk(loop) for loop in self.around[node]):
            return self._refused(node, "reads what it overwrites, in a loop whose length is data")
        steps = [ops.step_number(op_as(ops.Iterate, x).axis) for x in self.around[node]]
        if not self._is_first:
            return self._read_tape(node, steps)
        self.new[node] = self.add(op, *operands)
        self._write_tape(node, steps)
        return self.new[node]

    def _is_stored(self, read: Node, memory: str, before: bool) -> bool:
        """Whether a store may run before the read, or else after it."""
        outermost = (*self.around[read], read)[0]
        for node in self.kernel.body.nodes:
            is_earlier = self._order[node] < self._order[outermost]
            if memory in op_of(node).writes and (node is outermost or is_earlier == before):
                return True
        return False

    def _refused(self, node: Node, reason: str) -> Node:
        found = self._read_tape(node, [index.ZERO] * len(self.around[node]))
        self.refusals[self._tapes[node].name] = NoGradient(reason, node)
        return found

    # Tapes

    def _tape(self, node: Node) -> Buffer:
        """It has an axis for the workgroups, for the steps of each loop, and for each dimension."""
        if node not in self._tapes:
            loops = self.around[node][-1 if isinstance(op_of(node), ops.Carried) else 0 :]
            steps = (self._most_steps.get(x) or index.wrap(self.chunk(x) or 0) for x in loops)
            tile, name = type_of(node), f"tape.{len(self._tapes)}"
            sizes = (PROGRAMS, *steps, *(index.wrap(self.tile(dim)) for dim in tile.dims))
            axes = tuple(f"{name}.{axis}" for axis in range(len(sizes)))
            buffer = Buffer(name, axes, sizes, storable(tile.dtype))
            self._tapes[node] = self.buffers[name] = buffer
        return self._tapes[node]

    def _on_tape(self, node: Node, steps: Sequence[Expr]) -> ops.Access:
        tape, dims = self._tape(node), type_of(node).dims
        is_carried = isinstance(op_of(node), ops.Carried)
        whole = op_as(ops.Iterate, self.around[node][-1]).axis if is_carried else None
        limits = ((dim, self.demanded.of(node, dim)) for dim in dims if dim != whole)
        bounds = tuple((dim, self.renamed(limit)) for dim, limit in limits if limit)
        at = (PROGRAM, *steps, *map(self.local, dims))
        return ops.Access(tape.name, tape.dtype, dims, at, bounds, in_range=True)

    def _write_tape(self, node: Node, steps: Sequence[Expr]) -> None:
        op = self._on_tape(node, steps).as_write()
        self.add(op, self.cast(self.new[node], op.dtype))

    def _read_tape(self, node: Node, steps: Sequence[Expr]) -> Node:
        read = self.add(self._on_tape(node, steps).as_read())
        return self.cast(read, type_of(node).dtype)


def _most_steps(kernel: Kernel) -> dict[Node, Expr | None]:
    """For each counted loop, a bound on its steps in terms of the sizes, if there is one."""
    highest = {name: index.var(name) for name in kernel.dynamic}
    highest |= {str(workgroup_id(axis)): count - 1 for axis, count in enumerate(kernel.grid)}
    found: dict[Node, Expr | None] = {}
    for node in walk(kernel.body):
        if isinstance(op := op_of(node), ops.Iterate):
            most = _upper_bound(op.count, highest, frozenset(kernel.dynamic))
            found[node] = most and index.maximum(most, 0)
            highest.pop(op.counter, None)
            highest |= {op.counter: most - 1} if most else {}
    return found


def _upper_bound(expr: Expr, highest: Mapping[str, Expr], sizes: frozenset[str]) -> Expr | None:
    def of_atom(atom: index.Atom) -> Expr | None:
        if isinstance(atom, index.Var):
            return highest.get(atom.name)
        bounds = [_upper_bound(x, highest, sizes) for x in atom.args[-2:]]
        known = list(filter(None, bounds))
        if atom.function == "min" and known:
            return index.minimum(known[0], known[-1])
        if atom.function in ("max", "select") and len(known) == 2:
            return index.maximum(*known)
        if atom.function == "floordiv" and bounds[0] and (atom.args[1].value or 0) > 0:
            return bounds[0] // atom.args[1]
        return None

    total = index.wrap(expr.offset)
    for atoms, factor in expr.terms:
        term = Expr([(atoms, factor)])
        if term.variables <= sizes:
            total += term
        elif math.isfinite(high := term.interval()[1]):
            total += int(high)
        elif len(atoms) == 1 and factor > 0 and (bound := of_atom(atoms[0])):
            total += bound * factor
        else:
            return None
    return total
