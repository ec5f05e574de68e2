"""Where the gradient of each memory is kept, and the reverse of the accesses to it.

A read adds to the memory's gradient, at first by an atomic, which `schedule.py` does away with. A
write takes its value's gradient from there. Where another store may reach the same place, it also
clears it, and the gradient is then a *shadow*: a copy of what the caller passed, which changes.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.gradient import collisions
from wave_lang._codegen.gradient.activity import NoGradient, behind, is_float
from wave_lang._codegen.gradient.sweep import Sweep
from wave_lang._ir import dtypes, functions, index, ops
from wave_lang._ir.graph import op_as, op_of, operands_of, sources_in
from wave_lang._ir.kernel import workgroup_id
from wave_lang._ir.types import Buffer


def gradient_of(memory: str) -> str:
    return f"{memory}.gradient"


def incoming(memory: str) -> str:
    """The caller's gradient of a result."""
    return f"{memory}.incoming"


def final(memory: str) -> str:
    """A result itself."""
    return f"{memory}.final"


class Memories:
    def __init__(self, sweep: Sweep, wanted: Sequence[str]) -> None:
        self.sweep, self.kernel = sweep, sweep.kernel
        self.shadowed: list[str] = []
        self.gradients: dict[str, Buffer] = {}
        for name, buffer in self.kernel.memories.items():
            if name in sweep.activity.memories and dtypes.is_float(buffer.dtype):
                self._add_gradient(buffer, name in wanted)

    def _add_gradient(self, buffer: Buffer, is_wanted: bool) -> None:
        name, sweep = buffer.name, self.sweep
        own = replace(buffer, name=gradient_of(name), dtype=dtypes.widened(buffer.dtype))
        if name not in self.kernel.buffers:
            whole = tuple(sweep.new_dimension(name, size.offset) for size in buffer.shape)
            self.gradients[name] = sweep.allocations[own.name] = own
            sweep.store(replace(own, dims=whole), sweep.constant(0, own.dtype))
            return
        if name in self.kernel.written and (is_wanted or not self._is_written_once(name)):
            self.shadowed.append(name)
        elif name in self.kernel.written:
            own = replace(buffer, name=incoming(name))
        self.gradients[name] = sweep.buffers[own.name] = replace(own, shared=False)

    def _is_written_once(self, memory: str) -> bool:
        """Whether nothing reads it, and each of its elements is stored at most once."""
        accesses = collisions.accesses_of(self.kernel, memory)
        pairs = itertools.combinations(accesses, 2)
        return all(map(self._writes_once, accesses)) and not any(
            collisions.may_meet(self.kernel, *pair) for pair in pairs
        )

    def _writes_once(self, node: Node) -> bool:
        kernel, loops = self.kernel, self.sweep.around[node]
        return (
            isinstance(op_of(node), ops.Write)
            and not collisions.collides_within_tile(kernel, node)
            and not collisions.collides_between_steps(kernel, node, loops)
            and all(self._repeats(node, x) for x in collisions.colliding_axes(kernel, [node]))
        )

    def _repeats(self, write: Node, axis: int) -> bool:
        """Whether the workgroups along the axis all write to just the same places."""
        kernel, op = self.kernel, op_as(ops.Write, write)
        around = [op_of(x) for x in self.sweep.around[write]]
        exprs = [x for own in (op, *around) for x in own.expressions()]
        exprs += (kernel.dimensions[dim].start for dim in op.dims)
        others = {str(workgroup_id(x)) for x in range(len(kernel.grid)) if x != axis}
        plain = {*kernel.dynamic, *others}
        return all(x in plain or x.startswith(("@", "$step.")) for x in index.variables_in(exprs))

    def _like(self, node: Node) -> tuple[ops.Access, list[Node]]:
        """The same access to the memory's gradient, and its dynamic values."""
        op = op_as(ops.Access, node).substitute(self.sweep.variables)
        own = self.gradients[op.memory]
        dynamic = [self.sweep.new[x] for x in operands_of(node)[: -1 if op.writes else None]]
        access = ops.Access(own.name, own.dtype, op.dims, op.index, op.bounds, when=op.when)
        return replace(access, may_stray=True, in_range=op.in_range), dynamic

    def reverse_read(self, node: Node, g: Node) -> None:
        sweep, (op, dynamic) = self.sweep, self._like(node)
        addressed = collisions.addressed_dims(op, dynamic)
        demanded = ((dim, limit) for dim, limit in sweep.domain(node).items() if limit)
        bounds = dict.fromkeys([*op_as(ops.Read, node).bounds, *demanded])
        for dim in (d for d in op.dims if d not in addressed):
            limits = [limit for own, limit in bounds if own == dim]
            for limit in limits[1:]:
                g = sweep.masked(g, dim, limit)
            g = sweep.summed(g, dim, limits[0] if limits else None)
        dims = tuple(dim for dim in op.dims if dim in addressed)
        kept = tuple((dim, sweep.renamed(limit)) for dim, limit in bounds if dim in addressed)
        op = replace(op, dims=dims, bounds=kept)
        sweep.add(op.as_atomic(functions.ADD), *dynamic, g)

    def reverse_store(self, node: Node) -> None:
        store, sweep = op_as(ops.Store, node), self.sweep
        if store.memory not in self.gradients:
            raise NoGradient("takes the bits of a float", node)
        op, dynamic = self._like(node)
        function = store.function if isinstance(store, ops.Atomic) else None
        if function == functions.ADD:
            g = sweep.add(op.as_read(), *dynamic)
        elif function is not None:
            g = self._taken_by_winner(node, op, dynamic)
        elif op.memory == incoming(store.memory):
            repeating = map(workgroup_id, collisions.colliding_axes(self.kernel, [node]))
            when = op.when * index.product(index.less(x, 1) for x in repeating)
            g = sweep.add(replace(op, when=when).as_read(), *dynamic)
        else:
            g = self._taken(node, op, dynamic)
        g = sweep.cast(g, dtypes.widened(op.dtype))
        sweep.contribute(operands_of(node)[-1], g, sweep.domain(node))

    def _taken(self, node: Node, op: ops.Access, dynamic: Sequence[Node]) -> Node:
        """Of the elements that go to one place, only one gets its gradient."""
        kernel, sweep = self.kernel, self.sweep
        zero, is_own = sweep.constant(0, op.dtype), op.memory in sweep.allocations
        is_shared = not is_own and collisions.colliding_axes(kernel, [node])
        is_atomic = isinstance(op_of(node), ops.Atomic)
        if is_atomic or is_shared or collisions.collides_within_tile(kernel, node):
            return sweep.add(op.as_atomic(functions.EXCHANGE), *dynamic, zero)
        found = sweep.add(op.as_read(), *dynamic)
        sweep.add(op.as_write(), *dynamic, zero)
        return found

    def _taken_by_winner(self, node: Node, op: ops.Access, dynamic: Sequence[Node]) -> Node:
        """An atomic minimum or maximum gives the gradient to a value that equals the result."""
        kernel, sweep, atomic = self.kernel, self.sweep, op_as(ops.Atomic, node)
        value = operands_of(node)[-1]
        stores = [x for x in collisions.accesses_of(kernel, atomic.memory) if op_of(x).writes]
        is_exact = not any(map(_may_round_otherwise, behind(sources_in(kernel.body), [value])))
        if atomic.expected or stores != [node] or atomic.memory not in kernel.buffers:
            raise NoGradient(f"does not show which value of this {atomic.name} stays", node)
        if not is_exact:
            raise NoGradient(
                f"gives {atomic.name} a sum, which may round otherwise next time", node
            )
        result = replace(kernel.buffers[atomic.memory], name=final(atomic.memory))
        sweep.buffers[result.name] = result
        read = replace(op, memory=result.name, dtype=result.dtype).as_read()
        wins = sweep.apply(functions.EQ, sweep.new[value], sweep.add(read, *dynamic))
        when = op.when * index.less(0, ops.operand(len(dynamic)))
        return self._taken(node, replace(op, when=when), [*dynamic, wins])


def _may_round_otherwise(node: Node) -> bool:
    op = op_of(node)
    adds = isinstance(op, ops.Elementwise) and op.function in (functions.ADD, functions.SUB)
    return is_float(node) and (adds or isinstance(op, ops.ReductionLike))
