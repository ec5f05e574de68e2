"""From a kernel to the kernels that compute its gradients.

prepare        no waves, and only counted loops              `prepare.py`
differentiate  a forward sweep, and then a reverse one       `replay.py`, `sweep.py`, `rules.py`
prune          only what the wanted gradients need           `prune.py`
gather         shifted reads in place of scatters           `gathers.py`
split          a kernel of its own for each matmul           `matmuls.py`
schedule       loops in place of atomics, for a machine      `schedule.py`
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from wave_lang._codegen.gradient.gathers import as_gathers
from wave_lang._codegen.gradient.matmuls import split_matmuls
from wave_lang._codegen.gradient.memories import gradient_of, incoming
from wave_lang._codegen.gradient.prepare import prepared
from wave_lang._codegen.gradient.prune import pruned
from wave_lang._codegen.gradient.replay import PROGRAMS, working_copy
from wave_lang._codegen.gradient.rules import Rules
from wave_lang._codegen.gradient.schedule import Parts, Schedule
from wave_lang._codegen.passes.coverage import writes_all_of
from wave_lang._codegen.passes.simplify import simplify
from wave_lang._ir import index, ops
from wave_lang._ir.graph import map_ops, op_of, walk
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Buffer, Parameter, Scalar, size_source
from wave_lang._ir.verifier import verify


@dataclass(frozen=True, eq=False)
class Step:
    """Its parameters are the forward kernel's, those of `memories.py`, and earlier results."""

    kernel: Kernel
    updated: frozenset[str]
    """Those of `Plan.copies` that it changes. It makes the other tensors that it writes."""
    zeroed: frozenset[str]
    """Those of the others that must begin as zeros."""


class Plan:
    """Needs a traced kernel with plain sizes, and the names of inputs. May raise `NoGradient`."""

    def __init__(
        self,
        forward: Kernel,
        inputs: Collection[str],
        wanted: Sequence[str],
        has_cheap_atomics: bool,
    ) -> None:
        self._inputs = [p for p in forward.parameters if p.name in inputs]
        forward = prepared(forward, wanted, has_cheap_atomics)
        rules = Rules(forward, wanted)
        sweep, shadowed = rules.sweep, rules.memories.shadowed
        sweep.replay(forward.body)
        sweep.reverse(forward.body)
        parameters = (*forward.parameters, *sweep.buffers.values())
        kernel = replace(sweep.built(), parameters=parameters, checks_divisors=False)
        kernel = replace(kernel, name=f"{forward.name}_backward", logs=(), names_threads=False)
        self._gradients = [gradient_of(name) for name in wanted if name not in shadowed]
        self._dtypes = {gradient_of(name): forward.buffers[name].dtype for name in wanted}
        kernel = pruned(simplify(kernel), self._dtypes)
        kernel = pruned(simplify(as_gathers(kernel, self._gradients)), self._dtypes)
        for node in walk(kernel.body):
            if isinstance(op := op_of(node), ops.Read) and op.memory in sweep.refusals:
                raise sweep.refusals[op.memory]
        self.copies = {gradient_of(name): incoming(name) for name in shadowed}
        """The tensors that begin as a copy of another."""
        self.copies |= {working_copy(name): name for name in forward.written}
        kernels = split_matmuls(kernel, self._gradients, self._dtypes.keys() - self._gradients)
        shadows = [
            gradient_of(name) for name in (*shadowed, *(x.name for x in forward.allocations))
        ]
        self._schedules = [Schedule(x, self._gradients, shadows) for x in kernels if x.written]
        self._steps: dict[tuple[Schedule, Parts], Step] = {}

    def steps(self, sizes: Mapping[str, int], workgroups: int) -> list[Step]:
        """They suit these sizes, on a machine that wants that many workgroups, and work for any."""
        keys = [(schedule, schedule.parts(sizes, workgroups)) for schedule in self._schedules]
        for key in keys:
            if key not in self._steps:
                self._steps[key] = self._step(*key)
        return [self._steps[key] for key in keys]

    def _step(self, schedule: Schedule, parts: Parts) -> Step:
        kernel, covered = schedule.applied(parts, self._dtypes)
        kernel = replace(kernel, parameters=self._used_parameters(kernel))
        verify(kernel, after="differentiation")
        tapes = {b.name for b in schedule.kernel.buffers.values() if PROGRAMS in b.declared}
        unset = kernel.written - covered - tapes - self.copies.keys()
        zeroed = frozenset(name for name in unset if not writes_all_of(kernel, name))
        return Step(kernel, kernel.written.intersection(self.copies), zeroed)

    def _used_parameters(self, kernel: Kernel) -> tuple[Parameter, ...]:
        """With any input that is only there to give a size."""
        operations = list(map(op_of, walk(kernel.body)))
        used = {op.memory for op in operations if isinstance(op, ops.Access)}
        used.update(op.parameter for op in operations if isinstance(op, ops.Argument))
        used.update(p.name for p in kernel.parameters if isinstance(p, Scalar) and p.is_symbol)
        read = [p for p in kernel.parameters if p.name in used - kernel.written]
        for symbol in kernel.dynamic:
            if not size_source(read, symbol) and (source := size_source(self._inputs, symbol)):
                used.add(source[0].name)
        return tuple(p for p in kernel.parameters if p.name in used)


def with_plain_sizes(kernel: Kernel, differing: Collection[tuple[str, int]]) -> Kernel:
    """Gives every tensor its declared sizes, and each `differing` axis a symbol of its own."""
    values: dict[str, Expr] = {}

    def plain(buffer: Buffer) -> Buffer:
        sizes = tuple(
            index.var(own_size(buffer.name, axis)) if (buffer.name, axis) in differing else size
            for axis, size in enumerate(buffer.declared)
        )
        values.update((str(buffer.actual_size(axis)), size) for axis, size in enumerate(sizes))
        return replace(buffer, declared=sizes, own_size=False, physical=())

    parameters = tuple(plain(p) if isinstance(p, Buffer) else p for p in kernel.parameters)
    dynamic = (*kernel.dynamic, *(own_size(*axis) for axis in differing))
    body = map_ops(kernel.body, lambda op: op.substitute(values))
    return replace(kernel, parameters=parameters, dynamic=dynamic, body=body)


def own_size(tensor: str, axis: int) -> str:
    return f"{tensor}.extent{axis}"
