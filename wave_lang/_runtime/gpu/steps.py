"""The steps that handle a call's buffers and its commands, as `csrc/steps.cpp` has them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from wave_lang._runtime import drivers
from wave_lang._runtime.arrays import show_trace
from wave_lang._runtime.gpu.arithmetic import Refusal, Step
from wave_lang._runtime.gpu.card import Allocation, Buffer, Card, fill
from wave_lang._runtime.gpu.executables import as_symbol, functions_in
from wave_lang._runtime.gpu.script import MOST_ALLOCATIONS, Script
from wave_lang._runtime.gpu.state import Globals

_IMMUTABLE = 0x80000  # IREE's bit for a buffer that is never written again
READS_VALUES = "takes a size or a branch from the values of a tensor"
Table = Sequence[Sequence[Any]]
"""For each slot that commands name, a buffer and an offset."""
Commands = list[Callable[["Call", Table], None]]


class Uncapturable(Exception):
    """The message says what the call does, which a CUDA graph could not repeat."""


@dataclass(frozen=True)
class Environment:
    """What all the calls of a model share."""

    card: Card
    device: drivers.Device
    segments: Sequence[Buffer]
    parameters: Mapping[str, Mapping[str, memoryview]]
    uploaded: dict[Allocation, Allocation] = field(default_factory=dict)
    """The small constants that calls copy from."""


@dataclass
class Call:
    environment: Environment
    globals: Globals
    stream: Any
    is_first: bool = False
    """Whether it is the initializer's."""
    is_captured: bool = False
    script: Script | None = None
    """It is dropped at a step that could not be repeated."""

    @property
    def card(self) -> Card:
        return self.environment.card

    def do(self, effect: Callable[[Call], object]) -> None:
        if self.script:
            self.script.effects.append(effect)
        effect(self)

    def do_once(self, deed: str) -> None:
        """Says that the next step is for this call alone."""
        self.script = None
        if self.is_captured:
            raise Uncapturable(deed)

    def commit(self, state: Globals, results: Sequence[object] = ()) -> None:
        """`state` is what its globals were copied from."""
        for source, target in state.moves_to(self.globals, results):
            self.do(partial(Call._move, source=source, target=target))
        if state != self.globals:
            self.do_once("replaces a part of its state")
            state.take(self.globals, self.card)

    def _move(self, source: Buffer, target: Buffer) -> None:
        target.on_card.copy_(self._as_source(source))

    def _store_number(self, offset: int, value: int) -> None:
        self.globals.numbers[offset] = value

    def _store_reference(self, number: int, x: object) -> None:
        self.globals.references[number] = x

    # Buffers

    def _allocate(self, usage: int, size: int) -> Buffer:
        own = Allocation(memoryview(b""), "constant" if usage & _IMMUTABLE else "call")
        self.do(lambda call: setattr(own, "data", call.card.allocate(size)))
        if self.script and len(self.script.allocations) < MOST_ALLOCATIONS:
            self.script.allocations.append(own)
        else:
            self.script = None
        return Buffer(own, 0, size)

    def _import(self, usage: int, whole: Buffer, offset: int = 0, length: int = -1) -> Buffer:
        data = self._uploaded(whole.part(offset, length).on_host)
        return Buffer.of(data, "constant" if usage & _IMMUTABLE else "state")

    def _uploaded(self, data: memoryview) -> Tensor:
        self.do_once("copies a constant to the GPU, as a first call does")
        return self.card.upload(data)

    def _as_source(self, buffer: Buffer) -> Tensor:
        own, known = buffer.allocation, self.environment.uploaded
        if isinstance(own.data, Tensor):
            return buffer.on_card
        if self.is_first:
            return self._uploaded(buffer.on_host)
        if own not in known:
            known[own] = Allocation(self._uploaded(own.data))
        return replace(buffer, allocation=known[own]).on_card

    def _load(self, buffer: Buffer, offset: int, size: int) -> int:
        self.do_once(READS_VALUES)
        data = self._as_source(buffer.part(offset, min(size, 4)))
        return int.from_bytes(self.card.download(data), "little")

    def _store(self, value: int, buffer: Buffer, offset: int, size: int) -> None:
        part = buffer.part(offset, min(size, 4))
        self.do(lambda _: fill(part.on_card, value, part.length))

    def _tensor(self, whole: Buffer, offset: int, length: int, kind: int, shape: Table) -> Buffer:
        return replace(
            whole.part(offset, length), shape=tuple(n for (n,) in shape), element_type=kind
        )

    def _require_shape(self, tensor: Buffer, shape: Table) -> None:
        if tensor.shape != tuple(n for (n,) in shape):
            raise Refusal("a tensor has another shape than the one that was compiled for")

    def _trace(self, key: Buffer, tensors: Table) -> None:
        self.do_once("prints a tensor")
        own = [(x.element_type, x.shape, self.card.download(x.on_card)) for (x,) in tensors]
        show_trace(bytes(key.on_host), own)

    def _parameters(
        self, scope: Buffer | None, places: Buffer, keys: Buffer, spans: Buffer
    ) -> Iterator[tuple[Buffer, int]]:
        """Each with its offset in the buffer that gathers them."""
        known = self.environment.parameters[scope.text if scope else ""]
        names = (keys.part(*place).text for place in struct.iter_unpack("<II", places.on_host))
        for name, (first, to, length) in zip(
            names, struct.iter_unpack("<QQQ", spans.on_host), strict=False
        ):
            yield Buffer.of(known[name]).part(first, length), to

    def _load_parameters(self, scope: Buffer | None, usage: int, *tables: Buffer) -> list[Buffer]:
        return [self._import(usage, x) for x, _ in self._parameters(scope, *tables)]

    def _gather_parameters(self, scope: Buffer | None, target: Buffer, *tables: Buffer) -> None:
        for x, offset in self._parameters(scope, *tables):
            target.part(offset, x.length).on_card.copy_(self._uploaded(x.on_host))

    # The device

    def _query(self, category: Buffer, key: Buffer) -> tuple[bool, int]:
        is_amd = self.environment.device.is_amd
        own = {"hal.device.id": ("cuda", "hip"), "hal.executable.format": ("cuda", "rocm")}
        return category.text in own, category.text in own and key.text.startswith(
            own[category.text][is_amd]
        )

    def _executable(self, image: Buffer, constants: object) -> list[tuple[str, drivers.Function]]:
        return list(functions_in(image.on_host, self.environment.device).items())

    def _kernel(self, functions: Sequence[tuple[str, object]], name: Buffer) -> int:
        return [symbol for symbol, _ in functions].index(as_symbol(name.text))

    # Commands

    def _launch(
        self,
        commands: Commands,
        functions: Table,
        kernel: int,
        x: int,
        y: int,
        z: int,
        *rest: Table,
    ) -> None:
        function, (words, bindings) = functions[kernel][1], rest

        def launch(call: Call, table: Table) -> None:
            buffers = [_bound(table, *own[:3]) for own in bindings]
            start = function.launcher((x, y, z), len(buffers), [word for (word,) in words])
            call.do(lambda call: start([own.address for own in buffers], call.stream))

        commands += [launch] * bool(x and y and z)

    def _copy(self, commands: Commands, *places: Any) -> None:
        def copy(call: Call, table: Table) -> None:
            source, target = (_bound(table, *[*places[i : i + 3], places[6]]) for i in (0, 3))
            call.do(partial(Call._move, source=source, target=target))

        commands.append(copy)

    def _fill(self, commands: Commands, *given: Any) -> None:
        def command(call: Call, table: Table) -> None:
            *place, pattern, width = given
            target = _bound(table, *place)
            call.do(lambda _: fill(target.on_card, pattern, width or 1))

        commands.append(command)

    def _run(self, commands: Commands, table: Table) -> None:
        for command in commands:
            command(self, table)


def _bound(table: Table, slot: int, buffer: Any, offset: int, length: int = 0) -> Any:
    """A command names a buffer, or else a slot of the table that it is run with."""
    first = 0
    if buffer is None:
        buffer, first = table[slot][:2]
    return buffer.part(first + offset, length)


def _without_call(function: Callable[..., object], call: Call, *operands: object) -> object:
    return function(*operands)


def _plain(form: str, function: Callable[..., object]) -> Step:
    return form, partial(_without_call, function)


STEPS: dict[str, Step] = {
    "segment": ("n>r", lambda call, number: call.environment.segments[number]),
    "global.load.i32": ("n>i", lambda call, offset: call.globals.numbers.get(offset, 0)),
    "global.load.i64": ("n>I", lambda call, offset: call.globals.numbers.get(offset, 0)),
    "global.load.ref": ("n>r", lambda call, number: call.globals.references.get(number)),
    "global.store.i32": ("ni>", Call._store_number),
    "global.store.i64": ("nI>", Call._store_number),
    "global.store.ref": ("nr>", Call._store_reference),
    "allocate": ("iI>r", Call._allocate),
    "import": ("irII>r", Call._import),
    "range": _plain("rII>r", Buffer.part),
    "length": _plain("r>I", lambda buffer: buffer.length),
    "load": ("rIi>i", Call._load),
    "store": ("irIi>", Call._store),
    "tensor": ("rIIi[S]>r", Call._tensor),
    "rank": _plain("r>i", lambda tensor: len(tensor.shape)),
    "size": _plain("ri>I", lambda tensor, axis: tensor.shape[axis]),
    "require.shape": ("r[S]>", Call._require_shape),
    "require.length": _plain("rI>", lambda buffer, least: buffer.part(0, least)),
    "trace": ("r[r]>", Call._trace),
    "parameters.load": ("rirrr>r", Call._load_parameters),
    "parameters.gather": ("rrrrr>", Call._gather_parameters),
    "device": (">r", lambda call: call.card),
    "query": ("rr>iI", Call._query),
    "executable": ("rr>r", Call._executable),
    "kernel": ("rr>I", Call._kernel),
    "commands": _plain(">r", list),
    "launch": ("rrIiii[i][irII]>", Call._launch),
    "copy": ("rirIirII>", Call._copy),
    "fill": ("rirIIIi>", Call._fill),
    "run": ("r[rII]>", Call._run),
}
"""Each takes the call first."""
