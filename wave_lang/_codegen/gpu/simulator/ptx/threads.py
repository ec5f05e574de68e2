"""The registers of a batch of threads, and what each instruction does to them and to memory.

A register is an array of bits, with one element if all the threads agree.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wave_lang._codegen.gpu.simulator.arithmetic import Array
from wave_lang._codegen.gpu.simulator.copies import Copies
from wave_lang._codegen.gpu.simulator.hopper import Hopper
from wave_lang._codegen.gpu.simulator.ptx import numbers, scalar, warps
from wave_lang._codegen.gpu.simulator.ptx.numbers import decoded, storage_of
from wave_lang._codegen.gpu.simulator.ptx.spaces import WINDOWS, Spaces
from wave_lang._codegen.gpu.simulator.ptx.syntax import Entry, Instruction, bytes_of, unknown
from wave_lang._codegen.gpu.simulator.ptx.warps import LANES
from wave_lang._codegen.gpu.simulator.waves import deal_matrices

_NO_EFFECT = ("fence", "membar", "nanosleep", "prefetch")
_UNDEFINED = "0xFDFDFDFDFDFDFDFD"
_rule_for = functools.lru_cache(1 << 16)(scalar.rule_for)
_literal = functools.lru_cache(1 << 12)(numbers.literal)


def _listed(operand: str) -> list[str]:
    return operand.strip("{}").split(",")


class Shape(NamedTuple):
    """A launch's."""

    grid: Sequence[int]
    block: Sequence[int]
    shared_bytes: int


class Threads:
    def __init__(
        self, entry: Entry, spaces: Spaces, launch: Shape, workgroups: range, hopper: Hopper | None
    ) -> None:
        self.entry, self.spaces, self.hopper = entry, spaces, hopper
        self.shape = len(workgroups), spaces.threads
        self.count, self.copies = len(workgroups) * spaces.threads, Copies(self.shape)
        workgroup, thread = np.indices(self.shape, "u4").reshape(2, -1)
        self.registers: dict[str, Array] = {"%laneid": thread % LANES}
        for name, number, sizes in (
            ("tid", thread, launch.block),
            ("ctaid", workgroup + workgroups.start, launch.grid),
        ):
            for axis, size in zip("xyz", sizes, strict=True):
                number, self.registers[f"%{name}.{axis}"] = np.divmod(number, size)
                self.registers[f"%n{name}.{axis}"] = np.array([size], "u4")
        self.mask: Array | None = None
        """The threads that run the instruction, if not all do."""

    @property
    def active(self) -> Array:
        return np.ones(self.count, bool) if self.mask is None else self.mask

    def execute(self, x: Instruction) -> None:
        name = x.words[0]
        if method := getattr(self, f"_{name}", None):
            method(x, *x.operands)
        elif name not in _NO_EFFECT:
            self._compute(x, *x.operands)

    # Operands

    def read(self, operand: str, kind: str) -> Array:
        if (bits := self.registers.get(operand)) is not None:
            return bits.astype(storage_of(kind), copy=False)
        if operand[0] == "{":
            width = f"b{8 * bytes_of(kind) // len(_listed(operand))}"
            return numbers.joined([self.read(x, width) for x in _listed(operand)])
        if operand[0] == "!":
            return ~self.read(operand[1:], kind)
        if operand in self.spaces.symbols:
            return _literal(str(self.spaces.symbols[operand]), kind)
        return _literal(_UNDEFINED if self.entry.type_of(operand) else operand, kind)

    def write(self, operand: str, bits: Array, kind: str = "b") -> None:
        """A register that is wider than the value gets it extended as its `kind` says."""
        if operand[0] == "{" or "|" in operand:
            names = re.split(r"[,|]", operand.strip("{}"))
            is_pair = bits.dtype == bool
            parts = [bits, ~bits] if is_pair else numbers.parts_of(bits, len(names))
            for name, part in zip(names, parts, strict=True):
                self.write(name, part)
        elif operand != "_":
            if (declared := self.entry.type_of(operand)) is None:
                raise unknown(f"the operand {operand}")
            bits = decoded(bits, kind) if kind[0] == "s" else bits
            bits = bits.astype(storage_of(declared), copy=False)
            if self.mask is not None:
                bits = np.where(self.mask, bits, self.read(operand, declared))
            self.registers[operand] = bits

    def _own(self, bits: Array) -> Array:
        """Of each active thread."""
        bits = np.broadcast_to(bits, self.count)
        return bits if self.mask is None else bits[self.mask]

    def _spread(self, rows: Array) -> Array:
        """Undoes `_own`."""
        if self.mask is None:
            return rows
        whole = np.zeros((self.count, *rows.shape[1:]), rows.dtype)
        whole[self.mask] = rows
        return whole

    def _addresses(self, operand: str, space: str | None) -> Array:
        base, _, offset = operand.strip("[]").partition("+")
        kind = self.entry.type_of(base) or "u64"
        space = self.entry.variables[base].space if base in self.entry.variables else space
        at = self.read(base, kind) + _literal(offset or "0", f"b{8 * bytes_of(kind)}")
        return np.asarray(self._own(at).astype("i8") + WINDOWS.get(space or "", 0))

    def _compute(self, x: Instruction, result: str = "", *operands: str) -> None:
        rule = _rule_for(x)
        self.write(result, rule.function(*map(self.read, operands, rule.operands)), rule.result)

    # Memory

    def _cvta(self, x: Instruction, result: str, address: str) -> None:
        if x.space == "param" and self.hopper:
            return self._hopper(x)
        window = WINDOWS.get(x.space or "", 0) * (-1 if "to" in x.words else 1)
        self.write(result, self.read(address, x.types[0]) + _literal(str(window), x.types[0]))

    def _ld(self, x: Instruction, result: str, address: str, *_: str) -> None:
        kind, names, threads = x.types[0], _listed(result), np.flatnonzero(self.active)
        at, size = self._addresses(address, x.space), bytes_of(kind) * len(names)
        if x.space == "param" and (at == at[0]).all():
            data = self.spaces.load(x, at[:1], threads[:1], size)
        else:
            data = self._spread(self.spaces.load(x, at, threads, size, "relaxed" in x.words))
        for name, bits in zip(names, data.view(storage_of(kind)).T.copy(), strict=True):
            self.write(name, bits, kind)

    def _st(self, x: Instruction, address: str, value: str, *_: str) -> None:
        data = np.stack([self._own(self.read(name, x.types[0])) for name in _listed(value)], 1)
        at, threads = self._addresses(address, x.space), np.flatnonzero(self.active)
        self.spaces.store(x, at, threads, data.view("u1"))

    def _atom(self, x: Instruction, result: str, address: str, *operands: str) -> None:
        """In rounds, in each of which an address has one thread."""
        kind, change = x.types[0], _atomic_rule(x)
        at, threads = self._addresses(address, x.space), np.flatnonzero(self.active)
        given = [self._own(self.read(y, kind)) for y in operands]
        found, waiting = np.zeros(len(at), storage_of(kind)), np.arange(len(at))
        while len(waiting):
            now = waiting[np.unique(at[waiting], return_index=True)[1]]
            old = self.spaces.load(x, at[now], threads[now], found.itemsize, True)
            found[now] = old.view(found.dtype)[:, 0]
            new = change(found[now], *(y[now] for y in given))
            self.spaces.store(x, at[now], threads[now], new[:, None].view("u1"), True)
            waiting = np.setdiff1d(waiting, now)
        self.write(result, self._spread(found))

    def _red(self, x: Instruction, *operands: str) -> None:
        self._atom(x, "_", *operands)

    def _cp(self, x: Instruction, *operands: str) -> None:
        active = self.active.reshape(self.shape)
        if x.words[2] in ("commit_group", "wait_all"):
            self.copies.commit(active)
        if x.words[2] in ("wait_group", "wait_all"):
            self.copies.wait(int(operands[0]) if operands else 0, active, self.spaces.phases)
        elif x.words[2] in ("ca", "cg"):
            self._copy(x, *operands)
        elif x.words[2] != "commit_group":
            raise unknown(x.text)

    def _copy(self, x: Instruction, to: str, source: str, size: str, taken: str = "") -> None:
        """Zeros follow the bytes that are `taken`."""
        at, threads = self._addresses(source, None), np.flatnonzero(self.active)
        data, counts = (
            np.zeros((len(at), int(size)), "u1"),
            self._own(self.read(taken or size, "u32")),
        )
        for count in filter(None, np.unique(counts).tolist()):
            own = np.flatnonzero(counts == count)
            for memory, access, chosen in self.spaces.accesses(
                x, at[own], threads[own], count, int(size)
            ):
                data[own[chosen], :count] = memory.load(access)
        ((memory, access, _),) = self.spaces.accesses(
            x, self._addresses(to, "shared"), threads, int(size)
        )
        self.copies.begin(memory, access, data, self.active.reshape(self.shape))

    # Warps. All the lanes of one have come to the instruction.

    def _by_warp(self, operand: str) -> Array:
        return np.broadcast_to(self.read(operand, "b32"), self.count).reshape(-1, LANES)

    def _shfl(self, x: Instruction, result: str, *operands: str) -> None:
        *given, members = map(self._by_warp, operands)
        if x.words[1] != "sync" or (self._own(members.ravel()) != 2**LANES - 1).any():
            raise unknown(f"{x.text}, with lanes left out")
        for name, bits in zip(result.split("|"), warps.shuffled(x.words[2], *given), strict=False):
            self.write(name, bits.ravel())

    def _write_all(self, result: str, values: Sequence[Array]) -> None:
        for name, bits in zip(_listed(result), values, strict=True):
            self.write(name, bits.ravel())

    def _mma(self, x: Instruction, result: str, *operands: str) -> None:
        fragments = (list(map(self._by_warp, _listed(y))) for y in operands)
        self._write_all(result, warps.multiplied(x, *fragments))

    def _ldmatrix(self, x: Instruction, result: str, address: str) -> None:
        count, threads = len(_listed(result)), np.flatnonzero(self.active)
        fetches, rows = threads % LANES < 8 * count, np.zeros((self.count, 16), "u1")
        at = self._addresses(address, x.space)[fetches]
        rows[threads[fetches]] = self.spaces.load(x, at, threads[fetches], 16)
        dealt = deal_matrices(rows.view("u2").reshape(-1, LANES, 8), count, "trans" in x.words)
        self._write_all(result, list(np.moveaxis(np.ascontiguousarray(dealt).view("u4"), 2, 0)))

    def _registers_of(self, x: Instruction) -> dict[str, Array]:
        listed = re.findall(r"(?:mma_async\S* \{|/\* )(.*?)(?:\}| \*/)", x.text)
        sums = {y for own in listed for y in own.split(", ")}

        def value(name: str) -> Array:
            kind = self.entry.type_of(name) or ""
            kind = "f32" if name in sums else kind if kind == "pred" else f"s{kind[1:]}"
            found = decoded(self.read(name, kind), kind)
            return np.broadcast_to(found, self.count).reshape(self.shape)

        return {name: value(name) for name in re.findall(r"%\w+", x.text)}

    def ready(self, x: Instruction, mask: Array) -> Array:
        """Which of these threads a wait for an mbarrier would let on."""
        assert self.hopper is not None
        return self.hopper.ready(x.text, self._registers_of(x), mask.reshape(self.shape)).ravel()

    def _hopper(self, x: Instruction, *_: str) -> None:
        assert self.hopper is not None
        given = self._registers_of(x)
        registers, active = dict(given), self.active.reshape(self.shape)
        self.hopper.execute(x.op, x.text, registers, active, self.spaces.phases)
        for name, own in registers.items():
            if own is not given[name]:
                self.write(name, np.ascontiguousarray(own).view(f"u{own.itemsize}").ravel())


def _atomic_rule(x: Instruction) -> scalar.Function:
    if "exch" in x.words:
        return lambda old, new: new
    if "cas" in x.words:
        return lambda old, expected, new: np.asarray(np.where(old == expected, new, old))
    for name in {"add", "min", "max", "and", "or", "xor"} & {*x.words}:
        flushes = ["ftz"] * (x.types[0] == "f32" and x.space != "shared")
        return scalar.rule_for(Instruction(x.text, "", (name, *flushes, *x.types), ())).function
    raise unknown(x.text)
