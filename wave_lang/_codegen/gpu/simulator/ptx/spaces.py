"""The state spaces of a batch of workgroups, as windows of one range of addresses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from wave_lang._codegen.gpu.simulator.arithmetic import Array
from wave_lang._codegen.gpu.simulator.hopper import SHARED_BASE
from wave_lang._codegen.gpu.simulator.memory import OURS, PHASES, THREADS, Access, Memory, fault
from wave_lang._codegen.gpu.simulator.ptx.numbers import literal
from wave_lang._codegen.gpu.simulator.ptx.syntax import Entry, Instruction, bytes_of

_WINDOW_BITS = 40
WINDOWS = {
    name: i + 1 << _WINDOW_BITS for i, name in enumerate(["param", "shared", "local", "const"])
}
"""What makes a generic address of one in each space. A global one is generic already."""
_GARBAGE = 0xFD


def address_of(number: int, tensor: Memory) -> int:
    """It is as aligned as the tensor is, and far from any other."""
    return (len(WINDOWS) + 1 + number << _WINDOW_BITS) + int(tensor.cells.ctypes.data) % 256


class Spaces:
    """Cells are bytes. `parameters` has the values of the first of the entry's."""

    def __init__(
        self,
        entry: Entry,
        tensors: Sequence[Memory],
        parameters: Sequence[int],
        workgroups: range,
        threads: int,
        shared_bytes: int,
    ) -> None:
        self.threads, self.phases = threads, np.array(workgroups) * PHASES
        self.symbols: dict[str, int] = {}
        contents, given = {name: bytearray() for name in WINDOWS}, iter(parameters)
        for name, own in sorted(entry.variables.items(), key=lambda x: x[1].count is None):
            is_global = own.space == "global"
            data, base = (
                contents["const" if is_global else own.space],
                SHARED_BASE * (own.space == "shared"),
            )
            data += bytes(-(base + len(data)) % own.alignment)
            self.symbols[name] = base + len(data) + WINDOWS["const"] * is_global
            values = [str(next(given, 0))] if own.space == "param" else own.values
            size = shared_bytes if own.count is None else own.count * bytes_of(own.kind)
            first = b"".join(literal(x, own.kind).tobytes() for x in values)
            data += first.ljust(size, bytes([_GARBAGE * (own.space == "local")]))
        copies = {"shared": len(workgroups), "local": len(workgroups) * threads}
        self._windows: list[tuple[Memory, int, int]] = []
        """Each memory, with its first address and the size of one copy of it."""
        for name, data in contents.items():
            cells = np.tile(np.frombuffer(data, "u1"), copies.get(name, 1))
            memory = Memory(f"{name} memory", cells, name == "shared", name in copies)
            first_address = WINDOWS[name] + SHARED_BASE * (name == "shared")
            self._windows.append((memory, first_address, len(data)))
        self._windows += ((x, address_of(i, x), len(x.cells)) for i, x in enumerate(tensors))
        self.shared, self._local = self._windows[1][0], self._windows[2][0]

    def accesses(
        self, x: Instruction, addresses: Array, threads: Array, size: int, alignment: int = 0
    ) -> Iterator[tuple[Memory, Access, Array]]:
        """For each memory, with which of these threads of the batch reach it."""
        addresses = addresses.astype("i8")
        windows = (addresses + (1 << _WINDOW_BITS - 1) >> _WINDOW_BITS) - 1
        for window in np.unique(windows).tolist():
            if not 0 <= window < len(self._windows):
                raise fault(x.op, f"an address out of range: {x.op.name} is in no tensor", OURS)
            (memory, first, length), chosen = self._windows[window], windows == window
            start, (workgroups, own) = (
                addresses[chosen] - first,
                np.divmod(threads[chosen], self.threads),
            )
            # LLVM widens an aligned load that ends a tensor, as it stays in the same page.
            needed = 1 if x.words[0] == "ld" and window >= len(WINDOWS) else size
            for stray in start[(start < 0) | (start > length - needed)][:1]:
                place = f"byte {stray} of {length} in {memory.name}"
                raise fault(x.op, f"an address out of range: {place}, for {x.op.name}", OURS)
            if (addresses[chosen] % (alignment or size)).any():
                problem = f"an address in {memory.name} is no multiple of {alignment or size}"
                raise fault(x.op, f"{problem}, for {x.op.name}", OURS)
            if memory.is_shared or memory is self._local:
                start += (workgroups if memory.is_shared else threads[chosen]) * length
            stamps = self.phases[workgroups] * THREADS + own
            cells = (start[:, None] + np.arange(size)).clip(max=len(memory.cells) - 1)
            yield memory, Access(x.op, cells, stamps[:, None]), chosen

    def load(
        self, x: Instruction, addresses: Array, threads: Array, size: int, is_atomic: bool = False
    ) -> Array:
        found = np.empty((len(threads), size), "u1")
        for memory, access, chosen in self.accesses(x, addresses, threads, size):
            found[chosen] = memory.load(access, is_atomic)
        return found

    def store(
        self, x: Instruction, addresses: Array, threads: Array, data: Array, is_atomic: bool = False
    ) -> None:
        for memory, access, chosen in self.accesses(x, addresses, threads, data.shape[1]):
            memory.store(access, data[chosen], is_atomic)
