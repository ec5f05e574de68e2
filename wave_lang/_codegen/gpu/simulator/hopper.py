"""Runs blocks of inline PTX: `wgmma`, TMA, mbarriers and their fences.

A copy lands only when a wait needs it to, and a producer runs as early as it can. So a wait or a
release that is out of place shows as an access to memory that is being filled. Sums that a block
leaves in flight are NaNs until they are waited for, whose bits say where the values are kept.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from wave_lang._codegen.gpu.simulator import formats, waves
from wave_lang._codegen.gpu.simulator.arithmetic import Array
from wave_lang._codegen.gpu.simulator.formats import TensorMap
from wave_lang._codegen.gpu.simulator.memory import OURS, THREADS, WGMMA, Access, Memory, fault
from wave_lang._codegen.gpu.simulator.program import Operation
from wave_lang.errors import CompileError

SHARED_BASE = 1040
"""The address of shared memory, which is promised to be a multiple of 16 and no more."""
_LANES, _TOKEN = 32, 0x7FD00000
_FORMS = {
    "map": r"cvta\.param\.u64 (\S+), tensor_map_(\d+)",
    "proxy_fence": r"fence\.proxy\.async\.shared::cta",
    "init": r"mbarrier\.init\.shared::cta\.b64 \[(\S+)\], (\S+)",
    "arrive": r"mbarrier\.arrive\.expect_tx\.shared::cta\.b64 _, \[(\S+)\], (\S+)",
    "release": r"mbarrier\.arrive\.shared::cta\.b64 _, \[(\S+)\]",
    "nothing": r"bar\.warp\.sync -1",
    "registers": r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32 \d+",
    "wait": r"again: mbarrier\.try_wait\.parity\.shared::cta\.b64 done, \[(\S+)\], (\S+) loop",
    "copy": r"cp\.async\.bulk\.tensor\.(\d)d\.shared::cluster\.global\.mbarrier::complete_tx::bytes"
    r" \[(\S+)\], \[(\S+), \{(.*)\}\], \[(\S+)\]",
    "fence": r"wgmma\.fence\.sync\.aligned",
    "multiply": r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(b?f16)\.\2"
    r" \{(.*?)\}, (\{.*\}|\S+), (\S+), ([01]), 1, 1((?:, [01])+)",
    "commit": r"wgmma\.commit_group\.sync\.aligned",
    "wait_group": r"wgmma\.wait_group\.sync\.aligned (\d+)(?: /\* (.*) \*/)?",
}


@functools.lru_cache(maxsize=256)
def _statements(text: str) -> list[tuple[str | None, str, tuple[str, ...]]]:
    """Each as its predicate, its form and its operands."""
    text = re.sub(r"^\{|\}$|\.reg \.pred done;", "", text.strip())
    found = []
    for line in map(str.strip, re.sub(r";\s*@!done bra again", " loop", text).split(";")):
        for name, form in _FORMS.items() if line else ():
            if match := re.fullmatch(form, re.sub(r"^@\S+ ", "", line)):
                found.append(
                    (line.split()[0][1:] if line[0] == "@" else None, name, match.groups())
                )
                break
        else:
            if line:
                raise CompileError(f"the simulator has no rule for {line[:80]}")
    return found


def registers_of(op: Operation, operands: Sequence[Array]) -> tuple[dict[str, Array], list[str]]:
    """Those of a block in MLIR, and the names of its results."""
    kinds = [x for x in op.attributes["constraints"].split(",") if not x.startswith("~")]
    results = [f"${i}" for i, kind in enumerate(kinds) if kind.startswith("=")]
    registers = dict.fromkeys(results, np.full((1, 1), np.nan, "f4"))
    for i, x in enumerate(operands, start=len(results)):
        registers[f"${kinds[i] if kinds[i].isdigit() else i}"] = x
    return registers, results


@dataclass
class _Mbarrier:
    count: int
    pending: int
    seen: Array
    """For each thread, how many phases it knows to have ended."""
    phase: int = 0
    expected: int = 0
    copies: list[tuple[Access, Array]] = field(default_factory=list)


class Hopper:
    """Its state is that of a batch of workgroups."""

    def __init__(
        self,
        shared: Memory,
        shape: tuple[int, int],
        tensors: Sequence[Memory],
        maps: Sequence[TensorMap],
    ) -> None:
        self.shared, self.shape, self.tensors, self.maps = shared, shape, tensors, maps
        self.mbarriers: dict[tuple[int, int], _Mbarrier] = {}
        self.consumers = shape[1]
        """The threads that are no producer's."""
        self.group, self.in_flight = 1, dict[int, Operation]()
        """The number of the next group of wgmmas, and those that are not waited for."""
        self.readers = np.zeros(len(shared.cells), "i4")
        """For each cell, the last group to read it."""
        self.tokens, self.kept = dict[tuple[Operation, str], int](), dict[int, Array]()
        shared.watch_fences()

    @property
    def has_producer(self) -> bool:
        return self.consumers < self.shape[1]

    def ready(self, text: str, registers: dict[str, Array], active: Array) -> Array:
        """The threads that the block would not keep waiting."""
        found = np.ones(self.shape, bool)
        for _, name, words in _statements(text):
            self.registers, self.active = registers, active
            for workgroup, thread, address, parity in self._each(*words) if name == "wait" else ():
                own = self.mbarriers.get((workgroup, address))
                found[workgroup, thread] = not (own and own.pending and parity == own.phase % 2)
        return found

    def execute(
        self, op: Operation, text: str, registers: dict[str, Array], active: Array, phases: Array
    ) -> None:
        """One block. It replaces the registers that it writes."""
        self.op, self.registers, self.phases, self.is_fenced = op, registers, phases, False
        for predicate, name, words in _statements(text):
            self.active = active & self._value(predicate) if predicate else active
            getattr(self, f"_{name}")(*words)
        totals = (words[2] for _, name, words in _statements(text) if name == "multiply")
        for name in next(totals).split(", ") if "mma_async" in text and self.in_flight else ():
            token = self.tokens.setdefault((op, name), _TOKEN + len(self.tokens))
            self.kept[token] = np.where(active, registers[name], self.kept.get(token, 0))
            registers[name] = np.full((1, 1), token, "u4").view("f4")

    def finish(self) -> None:
        for op in self.in_flight.values():
            raise fault(op, "the accumulator of this wgmma is used before its wait", OURS)
        for access, _ in (x for own in self.mbarriers.values() for x in own.copies):
            raise fault(access.op, "the kernel ends before the wait for this TMA copy", OURS)

    def _value(self, word: str) -> Array:
        x = self.registers[word] if word in self.registers else np.array(int(word))
        return np.broadcast_to(x, self.shape)

    def _access(self, workgroups: Array, threads: Array | int, at: Array, size: int) -> Access:
        """Each thread has a row of addresses, each of `size` bytes."""
        cell, each = self.shared.cells.itemsize, len(self.shared.cells) // self.shape[0]
        at = at.reshape(len(workgroups), -1) - SHARED_BASE
        if at.min() < 0 or at.max() + size > each * cell:
            raise fault(self.op, "an address out of range in shared memory", OURS)
        cells = (at // cell + workgroups[:, None] * each)[..., None] + np.arange(size // cell)
        stamps = self.phases[workgroups] * THREADS + threads
        return Access(self.op, cells.reshape(len(workgroups), -1), stamps[:, None])

    def _proxy_fence(self) -> None:
        self.shared.fence(
            self.active if self.active[:, -1].any() else self.active[:, : self.consumers]
        )

    # mbarriers. Their bytes are touched like any others, so races on them show.

    def _own_bytes(self, workgroup: int, threads: Array, address: int) -> Access:
        if address % 8:
            raise fault(self.op, "the address of an mbarrier is no multiple of 8", OURS)
        count = len(threads)
        return self._access(np.full(count, workgroup), threads, np.full(count, address), 8)

    def _mbarrier(self, workgroup: int, address: int) -> _Mbarrier:
        if (workgroup, address) not in self.mbarriers:
            raise fault(self.op, "this uses an mbarrier that is not initialised", OURS)
        return self.mbarriers[workgroup, address]

    def _each(self, *words: str) -> list[list[int]]:
        """For each active thread, its workgroup, its id and these operands."""
        columns = *np.nonzero(self.active), *(self._value(x)[self.active] for x in words)
        return np.stack(columns, 1).tolist()  # type: ignore[no-any-return]

    def _init(self, *words: str) -> None:
        for workgroup, thread, address, count in self._each(*words):
            access = self._own_bytes(workgroup, np.array([thread]), address)
            self.shared.store(access, np.zeros_like(access.cells))
            self.mbarriers[workgroup, address] = _Mbarrier(count, count, np.zeros(self.shape[1]))
            if self.shape[1] - count * _LANES in (_LANES, 128) and count >= 128 // _LANES:
                self.consumers = count * _LANES

    def _nothing(self) -> None: ...

    def _registers(self) -> None:
        self._warpgroups(self.shape[1])

    def _release(self, address: str) -> None:
        self._arrive(address, "0")

    def _arrive(self, *words: str) -> None:
        for workgroup, thread, address, count in self._each(*words):
            mbarrier = self._mbarrier(workgroup, address)
            if not self.has_producer:
                self.shared.claim(self._own_bytes(workgroup, np.array([thread]), address))
            if not mbarrier.pending:
                problem = "this begins an mbarrier's next phase before the wait for the last"
                raise fault(self.op, problem, OURS)
            mbarrier.pending, mbarrier.expected = mbarrier.pending - 1, mbarrier.expected + count

    def _wait(self, *words: str) -> None:
        for workgroup in np.flatnonzero(self.active.any(1)).tolist():
            threads = np.flatnonzero(self.active[workgroup])
            addresses, parities = (self._value(x)[workgroup, threads] for x in words)
            for address, parity in set(zip(addresses.tolist(), parities.tolist(), strict=True)):
                own = threads[(addresses == address) & (parities == parity)]
                mbarrier = self._mbarrier(workgroup, address)
                self.shared.load(self._own_bytes(workgroup, own, address), is_plain=False)
                if parity == mbarrier.phase % 2:
                    self._end_phase(mbarrier, workgroup, own)
                elif mbarrier.copies and (mbarrier.seen[own] == mbarrier.phase).any():
                    problem = f"a wait for the wrong phase of an mbarrier: {parity} ends it at once"
                    raise fault(self.op, problem, OURS)
                mbarrier.seen[own] = mbarrier.phase

    def _end_phase(self, mbarrier: _Mbarrier, workgroup: int, threads: Array) -> None:
        if mbarrier.pending:
            raise fault(self.op, "this waits for a phase of an mbarrier that never ends", OURS)
        if (copied := sum(values.nbytes for _, values in mbarrier.copies)) != mbarrier.expected:
            problem = f"an mbarrier expects {mbarrier.expected:,} bytes, but TMA brings {copied:,}"
            raise fault(self.op, problem, OURS)
        # Any thread that has not waited needs a barrier, as if one that has had written the bytes.
        phase = self.phases[workgroup] - (len(threads) == self.consumers)
        for access, values in mbarrier.copies:
            stamp = np.array([[max(phase, 0) * THREADS + threads[0]]])
            self.shared.land(Access(access.op, access.cells, stamp), values)
        mbarrier.phase, mbarrier.pending = mbarrier.phase + 1, mbarrier.count
        mbarrier.expected, mbarrier.copies = 0, []

    # TMA

    def _map(self, result: str, number: str) -> None:
        if int(number) >= len(self.maps):
            raise fault(self.op, f"the launch passes no tensor map {number}", OURS)
        for rule in self.maps[int(number)].faults():
            raise fault(self.op, f"a tensor map must have {rule}", OURS)
        self.registers[result] = np.array([[int(number)]])

    def _box(self, own: TensorMap, corner: Sequence[int]) -> Array:
        if corner[0] * own.element_bytes % 16:
            raise fault(self.op, "a TMA copy begins at no multiple of 16 bytes", OURS)
        offsets, inside = own.places(corner)
        at = offsets[inside] // own.element_bytes
        starting = (x.cells for x in self.tensors if x.cells.ctypes.data == own.address)
        cells = max(starting, key=lambda x: x.nbytes, default=np.zeros(0, "u1"))
        if len(at) and (at.max() + 1) * own.element_bytes > cells.nbytes:
            raise fault(self.op, "an address out of range: a tensor map overhangs its tensor", OURS)
        values = np.zeros(len(inside), f"u{own.element_bytes}")
        values[inside] = cells.view(values.dtype)[at]
        return values

    def _copy(self, rank: str, to: str, pointer: str, corner: str, signal: str) -> None:
        operands = self._each(to, pointer, signal, *corner.split(", "))
        for workgroup, thread, start, number, address, *at in operands:
            own, mbarrier = self.maps[number], self._mbarrier(workgroup, address)
            if not own.rank == int(rank) == len(at):
                raise fault(self.op, f"a {rank}-d copy has a tensor map of rank {own.rank}", OURS)
            if start % (alignment := 8 * own.span):
                problem = f"a TMA copy goes to an address that is no multiple of {alignment}"
                raise fault(self.op, problem, OURS)
            pieces = formats.swizzled(start + np.arange(0, own.bytes, 16), own.span)
            access = self._access(np.array([workgroup]), thread, pieces, 16)
            self.shared.reserve(access, self.has_producer)
            if np.isin(self.readers[access.cells], list(self.in_flight)).any():
                raise fault(self.op, "this writes shared memory that a wgmma in flight reads", OURS)
            self.shared.check_fenced(self._own_bytes(workgroup, np.array([thread]), address), False)
            mbarrier.copies.append((access, self._box(own, at).view(self.shared.cells.dtype)))

    # wgmma

    def _warpgroups(self, threads: int = 0) -> Array:
        """Which warpgroups take part, of those of the first `threads` or of the consumers."""
        threads = threads or self.consumers
        active = self.active[:, :threads].reshape(self.shape[0], -1, math.gcd(threads, 128))
        if threads % 128 or (active.any(2) != active.all(2)).any():
            raise fault(self.op, "only some of a group's 128 threads reach this wgmma", OURS)
        return np.asarray(active.all(2))

    def _held(self, words: str, warpgroups: Array) -> Array:
        """Warpgroups by threads by registers."""
        values = np.stack([self._value(x) for x in words.strip("{}").split(", ")], -1)
        return values[:, : self.consumers].reshape(*warpgroups.shape, 128, -1)[warpgroups]

    def _matrix(self, word: str, warpgroups: Array, rows: int, transposed: str) -> Array:
        descriptors = self._held(word, warpgroups)[..., 0]
        if (descriptors != descriptors[:, :1]).any():
            raise fault(self.op, "the threads of a group give wgmma different descriptors", OURS)
        if (descriptors >> 49 & 7).any():
            raise CompileError("the simulator has no rule for a descriptor's base offset")
        at = formats.matrix_addresses(descriptors[:, 0], rows, transposed == "1")
        access = self._access(np.nonzero(warpgroups)[0], WGMMA, at, 2)
        values = self.shared.load(access, is_plain=False)
        self.shared.check_fenced(access, False)
        self.readers[access.cells] = self.group
        return values.view("i2").reshape(at.shape)

    def _fence(self) -> None:
        self._warpgroups()
        self.is_fenced = True

    def _multiply(
        self, width: str, element: str, totals: str, a: str, b: str, adds: str, flags: str
    ) -> None:
        if not self.is_fenced:
            raise fault(self.op, "this wgmma has no wgmma.fence before it", OURS)
        warpgroups, transposed = self._warpgroups(), flags.split(", ")[1:]
        if a.startswith("{"):
            left = np.empty((warpgroups.sum(), 64, 16), "i2")
            left[:, *formats.group_fragment(16)] = self._held(a, warpgroups).view("i2")
        else:
            left = self._matrix(a, warpgroups, 64, transposed[0])
        right = self._matrix(b, warpgroups, int(width), transposed[-1])
        left, right = (
            waves.numbers(x.view("f2") if element == "f16" else x, element) for x in (left, right)
        )
        sums = (left @ right.swapaxes(1, 2))[:, *formats.group_fragment(int(width))]
        self._land(totals)
        found = np.zeros((*warpgroups.shape, *sums.shape[1:]), "f4")
        found[warpgroups] = sums + self._held(totals, warpgroups) if adds == "1" else sums
        columns = np.moveaxis(found.reshape(self.shape[0], self.consumers, -1), 2, 0)
        columns = np.pad(columns, ((0, 0), (0, 0), (0, self.shape[1] - self.consumers)))
        self.registers.update(zip(totals.split(", "), columns, strict=True))
        self.in_flight[self.group] = self.op

    def _land(self, totals: str) -> None:
        for name in totals.split(", ") if self.kept else ():
            bits = (x := self._value(name).astype("f4")).view("u4")
            for token in self.kept.keys() & np.unique(bits[np.isnan(x)]).tolist():
                self.registers[name] = x = np.where(bits == token, self.kept[token], x)

    def _commit(self) -> None:
        self.group += 1

    def _wait_group(self, pending: str, totals: str | None) -> None:
        self.in_flight = {n: x for n, x in self.in_flight.items() if n >= self.group - int(pending)}
        if totals and not int(pending):
            self._land(totals)
