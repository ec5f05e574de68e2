"""Memory that remembers who touched each cell last, and so notices what a barrier should part."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import numpy as np

from wave_lang._codegen.gpu.simulator.arithmetic import Array
from wave_lang._codegen.gpu.simulator.program import Operation
from wave_lang.errors import KernelWarning, SimulationError

THREADS = 2048
"""A stamp is a phase times this, plus a thread. A phase is a workgroup between two barriers."""
PHASES = 1 << 30
_MANY = THREADS - 1
WGMMA = THREADS - 2
"""The thread in the stamps of its reads, which race with the writes of all."""
OURS = "if this is the kernel's own MLIR, it is a bug in wave_lang"
_BARRIER = f"{OURS}; else add a gpu.barrier"


def fault(op: Operation, problem: str, cure: str) -> SimulationError:
    return SimulationError(problem, cure, op.location)


@dataclass(frozen=True)
class Access:
    """Of one operation: for each thread that takes part, its stamp and its cells."""

    op: Operation
    cells: Array
    stamps: Array
    """A column."""

    @property
    def workgroups(self) -> Array:
        return np.asarray(self.stamps // THREADS // PHASES)

    def of(self, chosen: Array | slice) -> Access:
        return Access(self.op, self.cells[chosen], self.stamps[chosen])


class _History:
    def __init__(self, size: int) -> None:
        self.stamps, self.ops = np.full(size, -THREADS), np.zeros(size, "i4")

    def rivals(self, access: Access) -> Array:
        """Where another thread has been in the same phase or, if it runs late, in the next."""
        before = self.stamps[access.cells]
        ahead = before // THREADS - access.stamps // THREADS
        return (before != access.stamps) & (ahead >> 1 == 0)  # type: ignore[no-any-return]

    def record(self, access: Access, number: int) -> None:
        is_shared, before = self.rivals(access), self.stamps[access.cells]
        self.stamps[access.cells], self.ops[access.cells] = access.stamps, number
        last = self.stamps[access.cells]
        if (is_either := is_shared | (last != access.stamps)).any():
            latest = np.where(is_shared, np.maximum(before, last), last)
            self.stamps[access.cells[is_either]] = latest[is_either] | _MANY


class _Workgroups:
    """For each cell, the workgroup that has been there: none, one, or several."""

    _NONE, _SEVERAL = -1, -2

    def __init__(self, size: int) -> None:
        self.ids, self.ops = np.full(size, self._NONE, "i4"), np.zeros(size, "i4")

    def others(self, access: Access) -> Array:
        before = self.ids[access.cells]
        return (before != self._NONE) & (before != access.workgroups)  # type: ignore[no-any-return]

    def one_other(self, access: Access) -> Array:
        return self.others(access) & (self.ids[access.cells] != self._SEVERAL)  # type: ignore[no-any-return]

    def record(self, access: Access, number: int) -> None:
        is_shared = self.others(access)
        self.ids[access.cells], self.ops[access.cells] = access.workgroups, number
        is_shared |= self.others(access)
        self.ids[access.cells[is_shared]] = self._SEVERAL


class Memory:
    """A tensor, or the shared memory of a batch of workgroups. A cell is its smallest element."""

    def __init__(self, name: str, cells: Array, is_shared: bool, may_change: bool = True) -> None:
        self.name, self.cells, self.is_shared, self.may_change = name, cells, is_shared, may_change
        size = len(cells) * may_change
        self.reads, self.writes = _History(size), _History(size)
        self.readers, self.writers = (_Workgroups(size * (not is_shared)) for _ in range(2))
        self.is_changed = np.zeros(size * (not is_shared), bool)
        self.is_fenced = False
        """Whether the kernel has volatile accesses, by which workgroups may pass data."""
        self.awaited = np.zeros(size * is_shared, bool)
        self.ops: dict[Operation, int] = {}
        self.warned: set[Operation] = set()
        self.takes_turns = False
        """Whether workgroups overwrite each other's values on purpose."""
        self.unfenced: dict[_History, Array] = {}
        """Where threads have read, and have written, since their last proxy fence."""

    def _number(self, op: Operation) -> int:
        return self.ops.setdefault(op, len(self.ops))

    def _race(self, access: Access, verb: str, where: Array, history: _History) -> SimulationError:
        row, column = np.argwhere(where)[0]
        cell, stamp = access.cells[row, column], int(access.stamps[row, 0])
        other, op = history.stamps[cell] % THREADS, list(self.ops)[history.ops[cell]]
        who = {_MANY: "other threads have", WGMMA: "a wgmma has"}.get(other, f"thread {other} has")
        subject = "a wgmma" if stamp % THREADS == WGMMA else f"thread {stamp % THREADS}"
        return fault(
            access.op,
            f"a race: {subject} of workgroup {stamp // THREADS // PHASES} {verb} "
            f"{self.name} that {who} {'read' if history is self.reads else 'written'} "
            f"at {op.location or op.name}, and the barrier between them is missing",
            _BARRIER,
        )

    def _check_workgroups(self, access: Access, where: Array, earlier: _Workgroups) -> None:
        """Nothing orders two workgroups, so one must not read what another changes."""
        if not self.is_fenced and where.any():
            row, column = np.argwhere(where)[0]
            op = list(self.ops)[earlier.ops[access.cells[row, column]]]
            ours, theirs = ("changes", "reads") if earlier is self.readers else ("reads", "changes")
            raise fault(
                access.op,
                f"a race: workgroup {access.workgroups[row, 0]} {ours} an element of {self.name} "
                f"that another workgroup {theirs} at {op.location or op.name}",
                "write the result to another tensor, or let one workgroup's tile hold both places",
            )

    def _check_arrived(self, access: Access, verb: str) -> None:
        if self.is_shared and self.awaited[access.cells].any():
            raise fault(
                access.op,
                f"this {verb} shared memory that an asynchronous copy is to fill, before its wait",
                "wait for the copy first",
            )

    def load(self, access: Access, is_atomic: bool = False, is_plain: bool = True) -> Array:
        """It is not plain if `wgmma` or an mbarrier's wait makes it."""
        if self.may_change:
            self._check_arrived(access, "reads")
            rivals = self.writes.rivals(access)
            if is_atomic and rivals.any():
                are_plain = np.array(["atomic" not in op.name for op in self.ops])
                rivals &= are_plain[self.writes.ops[access.cells]]
            if rivals.any():
                raise self._race(access, "reads", rivals, self.writes)
            if self.is_shared and (self.writes.stamps[access.cells] < 0).any():
                raise fault(
                    access.op, "this reads uninitialised shared memory", "write all of it first"
                )
            if not is_atomic and not self.is_shared:
                rivals = self.writers.one_other(access) & self.is_changed[access.cells]
                self._check_workgroups(access, rivals, self.writers)
                self.readers.record(access, self._number(access.op))
            if not is_atomic:
                self.reads.record(access, self._number(access.op))
                if self.unfenced and is_plain:
                    self.unfenced[self.reads][access.cells] = True
        return self.cells[access.cells]

    def claim(self, access: Access) -> None:
        """Checks that the cells may be written now."""
        if not self.may_change:
            raise fault(access.op, f"this writes {self.name}, an input", "declare it written")
        self._check_arrived(access, "writes")
        if (rivals := self.reads.rivals(access)).any():
            raise self._race(access, "writes", rivals, self.reads)

    def store(self, access: Access, values: Array, is_atomic: bool = False) -> None:
        self.claim(access)
        before, earlier = self.cells[access.cells], self.writes.stamps[access.cells]
        rivals = self.writes.rivals(access)
        if not self.is_shared and not self.takes_turns:
            rivals |= (earlier >= 0) & (earlier // THREADS // PHASES != access.workgroups)
        if not self.is_shared:
            changes = before != values
            self._check_workgroups(access, self.readers.others(access) & changes, self.readers)
            self.writers.record(access, self._number(access.op))
            self.is_changed[access.cells[changes]] = True
        self.cells[access.cells] = values
        rivals = (rivals & (before != values)) | (self.cells[access.cells] != values)
        if rivals.any() and not is_atomic:
            problem = f"a race: threads write different values to one place in {self.name}"
            if self.is_shared:
                raise fault(access.op, problem, "give each its own, or part them by a barrier")
            if access.op not in self.warned and (at := access.op.location):
                self.warned.add(access.op)
                warnings.warn_explicit(problem, KernelWarning, at.file, at.line)
        self.writes.record(access, self._number(access.op))
        if self.unfenced:
            self.unfenced[self.writes][access.cells] = True

    # The asynchronous proxy, by which wgmma and TMA reach shared memory

    def watch_fences(self) -> None:
        self.unfenced = {x: np.zeros(len(self.cells), bool) for x in (self.reads, self.writes)}

    def fence(self, active: Array) -> None:
        """It covers the accesses of the threads that take part, which are by workgroup."""
        are_all = np.asarray(active.all(1))
        for history, unfenced in self.unfenced.items():
            cells = np.flatnonzero(unfenced)
            own, threads = cells * len(active) // len(unfenced), history.stamps[cells] % THREADS
            is_one = threads < active.shape[1]
            unfenced[cells] = ~np.where(is_one, active[own, threads * is_one], are_all[own])

    def check_fenced(self, access: Access, is_write: bool) -> None:
        for history in (self.writes, self.reads)[: 1 + is_write]:
            for cell in access.cells[self.unfenced[history][access.cells]][:1]:
                op = list(self.ops)[history.ops[cell]]
                problem = (
                    f"this uses shared memory that a thread has used at {op.location or op.name}"
                )
                raise fault(access.op, f"{problem}, with no fence.proxy.async after that", OURS)

    def reserve(self, access: Access, is_ordered: bool) -> None:
        """For a TMA copy that begins. A producer's is ordered by mbarriers, and not by phases."""
        self._check_arrived(access, "writes")
        for history in () if is_ordered else (self.reads, self.writes):
            if (rivals := history.rivals(access)).any():
                raise self._race(access, "writes", rivals, history)
        self.check_fenced(access, is_write=True)
        self.awaited[access.cells] = True

    def land(self, access: Access, values: Array) -> None:
        self.cells[access.cells], self.awaited[access.cells] = values, False
        self.writes.stamps[access.cells] = access.stamps
        self.writes.ops[access.cells] = self._number(access.op)
