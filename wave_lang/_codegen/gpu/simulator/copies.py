"""Asynchronous copies to shared memory, which land only when a wait needs them to."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from wave_lang._codegen.gpu.simulator.arithmetic import Array
from wave_lang._codegen.gpu.simulator.memory import THREADS, Access, Memory


@dataclass
class _Copy:
    """It is in the `group`th of each thread's groups."""

    memory: Memory
    access: Access
    values: Array
    threads: tuple[Array, ...]
    group: Array

    def of(self, chosen: Array) -> _Copy:
        threads = tuple(x[chosen] for x in self.threads)
        own = self.access.of(chosen), self.values[chosen], threads, self.group[chosen]
        return _Copy(self.memory, *own)


class Copies:
    """Those of a batch of workgroups. Masks are workgroups by threads."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self._groups, self._pending = np.zeros(shape, int), list[_Copy]()

    def begin(self, memory: Memory, access: Access, values: Array, active: Array) -> None:
        memory.claim(access)
        memory.awaited[access.cells], threads = True, np.nonzero(active)
        self._pending.append(_Copy(memory, access, values, threads, self._groups[threads] + 1))

    def commit(self, active: Array) -> None:
        self._groups += active

    def wait(self, pending: int, active: Array, phases: Array) -> None:
        """`phases` has one for each workgroup, or for each thread."""
        left, phases = [], np.broadcast_to(phases.reshape(len(active), -1), active.shape)
        for copy in self._pending:
            done = active[copy.threads] & (copy.group <= self._groups[copy.threads] - pending)
            if done.any():
                landed = copy.of(done)
                stamps = phases[landed.threads] * THREADS + landed.threads[1]
                copy.memory.awaited[landed.access.cells] = False
                access = Access(copy.access.op, landed.access.cells, stamps[:, None])
                copy.memory.store(access, landed.values)
            if not done.all():
                left.append(copy.of(~done) if done.any() else copy)
        self._pending = left
