"""Runs compiled GPU code on a call's arguments: on the card, through Vulkan, or simulated."""

from __future__ import annotations

import operator
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import Tensor

from wave_lang import _pytorch
from wave_lang._codegen.gpu.hardware import IS_EXACT, Gpu
from wave_lang._codegen.launch import (
    Arguments,
    Binary,
    Call,
    Runner,
    Signature,
    Simulation,
    evaluate,
)
from wave_lang._codegen.passes.checks import raise_first_failure
from wave_lang._ir import index
from wave_lang._ir.types import CHECKS, Assertion
from wave_lang._runtime import drivers, vulkan
from wave_lang._runtime.overlap import span_of
from wave_lang.errors import ArgumentError, CheckError

if TYPE_CHECKING:
    from wave_lang._runtime.vm import Context

_PLAIN = (Tensor, torch.nn.Parameter)
_MOST_SHORTCUTS, _SIMULATED_AT_ONCE = 256, 4


class MapRecipe(TypedDict):
    """The fields of a `drivers.TensorMap`."""

    tensor: int
    element_bytes: int
    sizes: list[object]
    strides: list[object]
    box: list[int]


@dataclass(frozen=True, kw_only=True)
class GpuBinary(Binary):
    """The image is PTX, an AMD code object or a VMFB. Expressions are from `index.to_data`."""

    saved_fields = (
        *("target", "symbol", "threads", "shared_bytes", "words"),
        *("workgroups", "zeros", "tensors", "waits", "maps", "is_persistent"),
    )

    target: str
    symbol: str
    threads: int
    shared_bytes: int
    words: list[str]
    workgroups: object
    zeros: list[object]
    """It fits the arguments for which all of these are 0."""
    tensors: list[bool]
    """Whether each is written."""
    waits: bool
    maps: list[MapRecipe]
    is_persistent: bool
    """Whether any number of workgroups will do."""
    lacked: dict[str, int] = field(default_factory=dict)
    """Multiples that it does not assume. Arguments that have one get a better variant."""
    pictures: str = field(default="", repr=False)
    conflicts: dict[str, float] = field(default_factory=dict)
    isa: str = field(default="", repr=False)


def variables_of(sizes: Mapping[str, int], arguments: Arguments) -> dict[str, int]:
    """The value of every variable that a launch or the choice of a variant may use."""
    values = {**sizes, IS_EXACT: int(not drivers.allows_tf32())}
    for name, x in arguments.items():
        if isinstance(x, Tensor):
            values[f"{name}.address"] = x.data_ptr() // x.element_size()
            values[f"{name}.dense"] = x.is_contiguous()
            for axis, (size, stride) in enumerate(zip(x.shape, x.stride(), strict=True)):
                values[f"{name}.size{axis}"], values[f"{name}.stride{axis}"] = size, stride
        else:
            is_float = isinstance(x, float)
            values[f"{name}.value"] = struct.unpack("q", struct.pack("d", x))[0] if is_float else x
    return values


def staged(arguments: Arguments, gpu: Gpu) -> Arguments:
    """Tensors that are to be uploaded may as well be dense and aligned."""

    def plain(x: object) -> object:
        if not isinstance(x, Tensor) or (x.is_contiguous() and x.data_ptr() % 16 == 0):
            return x
        return x.detach().clone(memory_format=torch.contiguous_format)

    return {name: plain(x) for name, x in arguments.items()} if gpu.copies_arguments else arguments


def _device_index(tensor: Tensor) -> int:
    return tensor.device.index


@dataclass(frozen=True)
class Launch:
    """One on a card, which can be repeated with other tensors that are laid out alike."""

    function: drivers.Function
    workgroups: int
    constants: Sequence[int]
    maps: Sequence[drivers.TensorMap]
    spans: Sequence[int]
    """The bytes from each tensor's first element to its last."""
    written: Sequence[int]


class Shortcuts(dict[object, Launch]):
    """Spares a call the checks that one with the same sizes, strides and scalars has passed."""

    def _key(self, args: Sequence[Any]) -> object:
        parts: list[object] = []
        for x in args:
            if type(x) in _PLAIN and x.layout is torch.strided and not x.is_nested:
                parts.append((x.shape, x.stride(), x.dtype, x.device, x.is_neg(), x.requires_grad))
            elif type(x) in (int, float, bool):
                parts.append(repr(x))
            else:
                return None
        return torch.is_grad_enabled(), drivers.allows_tf32(), *parts

    def remember(self, args: Sequence[object], arguments: Arguments, launch: Launch | None) -> None:
        """`arguments` are what the launch used."""
        is_as_given = len(args) == len(arguments) and all(
            map(operator.is_, args, arguments.values())
        )
        is_aligned = all(x.data_ptr() % 16 == 0 for x in args if isinstance(x, Tensor))
        if launch and is_as_given and is_aligned and (key := self._key(args)):
            if len(self) >= _MOST_SHORTCUTS:
                self.clear()
            self[key] = launch

    def take(self, args: Sequence[object]) -> bool:
        """Launches, if there is one for these arguments."""
        if not self or _pytorch.is_tracing() or _pytorch.len_torch_dispatch_stack():
            return False
        tensors = [x for x in args if isinstance(x, Tensor)]
        try:
            launch, starts = self[self._key(args)], [x.data_ptr() for x in tensors]
        except (KeyError, RuntimeError):  # a tensor may have no data of its own
            return False
        if any(start % 16 or not start for start in starts):
            return False
        for own in launch.written:
            begin, end = starts[own], starts[own] + launch.spans[own]
            if (
                sum(x < end and begin < x + n for x, n in zip(starts, launch.spans, strict=True))
                > 1
            ):
                return False
        launch.function.launch((launch.workgroups, 1, 1), starts, launch.constants, launch.maps)
        torch.autograd.graph.increment_version([tensors[own] for own in launch.written])
        return True


class Variant:
    def __init__(self, name: str, binary: GpuBinary, gpu: Gpu) -> None:
        self.name, self.binary, self._gpu = name, binary, gpu
        # The flags of its checks are made to fit, once it has been chosen.
        zeros = map(index.from_data, binary.zeros)
        self._zeros = [e for e in zeros if not any(x.startswith(f"{CHECKS}.") for x in e.variables)]
        self._workgroups = index.from_data(binary.workgroups)
        self._map_exprs = [
            [list(map(index.from_data, each)) for each in (x["sizes"], x["strides"])]
            for x in binary.maps
        ]
        self._functions: dict[int, drivers.Function] = {}

    def fits(self, values: Mapping[str, int]) -> bool:
        if not all(values[name] % factor for name, factor in self.binary.lacked.items()):
            return False
        return not any(evaluate(expr, values) for expr in self._zeros)

    def _tensor_maps(self, values: Mapping[str, int]) -> Iterator[drivers.TensorMap]:
        for own, exprs in zip(self.binary.maps, self._map_exprs, strict=True):
            sizes, strides = (tuple(evaluate(x, values) for x in each) for each in exprs)
            box = tuple(own["box"])
            yield drivers.TensorMap(own["tensor"], own["element_bytes"], sizes, strides, box)

    def run(
        self, values: Mapping[str, int], arguments: Arguments, is_simulated: Simulation
    ) -> Launch | None:
        binary, gpu = self.binary, self._gpu
        workgroups = evaluate(self._workgroups, values)
        most = (2**32 - 1) // binary.threads if gpu.vendor == "amd" else 2**31 - 1
        if workgroups > most:
            raise ArgumentError(
                f"{self.name} needs {workgroups:,} workgroups, and {gpu.name} allows {most:,}",
                "use larger tiles",
            )
        if workgroups == 0:
            return None
        tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
        written = [x for x, is_written in zip(tensors, binary.tensors, strict=True) if is_written]
        constants = [
            values[word] >> shift & 0xFFFFFFFF for word in binary.words for shift in (0, 32)
        ]
        launch, maps = None, list(self._tensor_maps(values))
        pointers = [x.data_ptr() for x in tensors.values()]
        if is_simulated:
            workgroups = min(workgroups, _SIMULATED_AT_ONCE) if binary.is_persistent else workgroups
            from wave_lang._codegen.gpu.simulator.grid import Shape, simulate, simulate_ptx

            given, rest = (
                (tensors, written, constants),
                (binary.waits, [x.arguments(pointers) for x in maps]),
            )
            if is_simulated == "ptx":
                shape = Shape((workgroups, 1, 1), (binary.threads, 1, 1), binary.shared_bytes)
                simulate_ptx(binary.image.decode(), *given, shape, *rest)
            else:
                columns = min(workgroups, gpu.most_workgroups)
                simulate(binary.mlir, *given, (columns, -(-workgroups // columns)), *rest)
        elif gpu.vendor == "vulkan":
            self._on_vulkan(workgroups, constants, tensors, written)
        else:
            device = _device_index(next(iter(tensors.values())))
            if device not in self._functions:
                card, block = drivers.Device(gpu.name, device), (binary.threads, 1, 1)
                self._functions[device] = drivers.Function(
                    card, card.load(binary.image), binary.symbol, block, binary.shared_bytes
                )
            if binary.is_persistent:
                workgroups = min(workgroups, self._functions[device].at_once)
            self._functions[device].launch((workgroups, 1, 1), pointers, constants, maps)
            spans = [span_of(x) * x.element_size() for x in tensors.values()]
            places = [i for i, is_written in enumerate(binary.tensors) if is_written]
            launch = Launch(self._functions[device], workgroups, constants, maps, spans, places)
        torch.autograd.graph.increment_version([tensors[name] for name in written])
        return launch

    @cached_property
    def _context(self) -> Context:
        from wave_lang._runtime import vm  # the bundle runs without IREE

        return vm.Context(vm.open_module(self.binary.image), vm.device_for("vulkan"))

    def _on_vulkan(
        self,
        workgroups: int,
        constants: Sequence[int],
        tensors: Mapping[str, Tensor],
        written: Sequence[str],
    ) -> None:
        if device := vulkan.first_device():
            for name, x in tensors.items():
                if x.nbytes >= device.tensor_bytes - 16:
                    raise ArgumentError(
                        f"argument '{name}' of {self.name} has {x.nbytes:,} bytes, "
                        f"and {device.name} takes less than {device.tensor_bytes - 16:,}",
                        "split the tensor",
                    )
        raw = {
            name: x.detach().as_strided([x.numel()], [1]).view(torch.int8)
            for name, x in tensors.items()
        }
        # A binding is never empty, and IREE reads narrow elements as parts of whole words.
        padded = (torch.nn.functional.pad(x, (0, 16 - len(x) % 16)) for x in raw.values())
        numbers = (n - (n >> 31 << 32) for n in constants)
        results = self._context.call("launch", [workgroups, *numbers, *padded])
        for name, result in zip(written, results, strict=True):
            raw[name].copy_(result[: len(raw[name])])


class GpuRunner(Runner):
    """A card sets the flags of checks in pinned memory, where a later call sees them at once."""

    def __init__(self, signature: Signature, gpu: Gpu, is_simulated: Simulation) -> None:
        self._gpu, self._is_simulated = gpu, is_simulated
        self._pinned: dict[tuple[Assertion, ...], Tensor] = {}
        super().__init__(signature)

    def reset(self, signature: Signature) -> None:
        super().reset(signature)
        self._variants: list[Variant] = []
        self._shortcuts = Shortcuts()

    def add(self, binary: Binary) -> None:
        assert isinstance(binary, GpuBinary)
        if binary not in self.binaries:
            self._variants.append(Variant(self.signature.name, binary, self._gpu))
            super().add(binary)

    def raise_earlier_failure(self) -> None:
        for assertions, flags in list(self._pinned.items()):
            if any(found := flags.tolist()):
                flags.numpy().fill(0)
                try:
                    raise_first_failure(assertions, found)
                except CheckError as error:
                    error.add_note("An earlier call on the GPU failed. This one has not been run.")
                    raise

    def repeat(self, given: Sequence[object]) -> bool:
        """No shortcut can tell two variants' flags apart."""
        if self._shortcuts.take(given):
            return True
        return len(self._pinned) == 1 and self._shortcuts.take((*given, *self._pinned.values()))

    def launch(self, call: Call) -> bool:
        arguments = staged(call.arguments, self._gpu)
        values = variables_of(call.sizes, arguments)
        if (variant := next((x for x in self._variants if x.fits(values)), None)) is None:
            return False
        given, assertions = call.given, variant.binary.assertions
        is_awaited = self._is_simulated or self._gpu.copies_arguments
        if assertions:
            flags = _new_flags(assertions) if is_awaited else self._flags(assertions, call.device)
            given, arguments = (*given, flags), {**arguments, CHECKS: flags}
        launch = variant.run(values, arguments, self._is_simulated)
        self._shortcuts.remember(given, arguments, launch)
        for name in self.signature.written if self._gpu.copies_arguments else ():
            if arguments[name] is not call.arguments[name]:
                with torch.no_grad():
                    call.arguments[name].copy_(arguments[name])
        if assertions and is_awaited:
            raise_first_failure(assertions, flags.tolist())
        return True

    def _flags(self, assertions: tuple[Assertion, ...], device: torch.device) -> Tensor:
        if assertions not in self._pinned:
            with torch.inference_mode(False):
                self._pinned.setdefault(assertions, _new_flags(assertions, device.type == "cuda"))
        return self._pinned[assertions]


def _new_flags(assertions: Sequence[Assertion], pinned: bool = False) -> Tensor:
    return torch.zeros(len(assertions), dtype=torch.int32, device="cpu", pin_memory=pinned)
