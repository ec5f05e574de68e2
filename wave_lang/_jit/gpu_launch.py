"""Runs compiled GPU code on a call's arguments: on the card, through Vulkan, or simulated."""

from __future__ import annotations

import operator
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wave_lang import _pytorch
from wave_lang._codegen.gpu.hardware import GPUS
from wave_lang._ir import index
from wave_lang._jit.arguments import evaluate
from wave_lang._jit.gpu_binary import GpuBinary
from wave_lang._runtime import drivers, vulkan
from wave_lang._runtime.overlap import span_of
from wave_lang.errors import ArgumentError

_PLAIN = (Tensor, torch.nn.Parameter)
_MOST_SHORTCUTS = 256


def facts_of(sizes: Mapping[str, int], arguments: Mapping[str, Any]) -> dict[str, int]:
    """The value of every variable that a launch or the choice of a variant may use."""
    facts = dict(sizes)
    for name, x in arguments.items():
        if isinstance(x, Tensor):
            facts[f"{name}.address"] = x.data_ptr() // x.element_size()
            facts[f"{name}.dense"] = x.is_contiguous()
            for axis, (size, stride) in enumerate(zip(x.shape, x.stride(), strict=True)):
                facts[f"{name}.size{axis}"], facts[f"{name}.stride{axis}"] = size, stride
        else:
            is_float = isinstance(x, float)
            facts[f"{name}.value"] = struct.unpack("q", struct.pack("d", x))[0] if is_float else x
    return facts


def for_vulkan(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors are copied to the device, so they may as well be dense and aligned."""

    def plain(x: Any) -> Any:
        if not isinstance(x, Tensor) or (x.is_contiguous() and x.data_ptr() % 16 == 0):
            return x
        return x.detach().clone(memory_format=torch.contiguous_format)

    return {name: plain(x) for name, x in arguments.items()}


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
        return torch.is_grad_enabled(), *parts

    def remember(
        self, args: Sequence[Any], arguments: Mapping[str, Any], launch: Launch | None
    ) -> None:
        """`arguments` are what the launch used."""
        is_as_given = len(args) == len(arguments) and all(
            map(operator.is_, args, arguments.values())
        )
        is_aligned = all(x.data_ptr() % 16 == 0 for x in args if isinstance(x, Tensor))
        if launch and is_as_given and is_aligned and (key := self._key(args)):
            if len(self) >= _MOST_SHORTCUTS:
                self.clear()
            self[key] = launch

    def take(self, args: Sequence[Any]) -> bool:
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
        launch.function.launch(launch.workgroups, starts, launch.constants, launch.maps)
        torch.autograd.graph.increment_version([tensors[own] for own in launch.written])
        return True


class Variant:
    def __init__(self, name: str, binary: GpuBinary) -> None:
        self.name, self.binary = name, binary
        self._zeros = list(map(index.from_data, binary.zeros))
        self._workgroups = index.from_data(binary.workgroups)
        self._map_exprs = [
            [list(map(index.from_data, x[key])) for key in ("sizes", "strides")]
            for x in binary.maps
        ]
        self._functions: dict[int | None, Any] = {}

    def fits(self, facts: Mapping[str, int]) -> bool:
        return not any(evaluate(expr, facts) for expr in self._zeros)

    def _tensor_maps(self, facts: Mapping[str, int]) -> Iterator[drivers.TensorMap]:
        for own, exprs in zip(self.binary.maps, self._map_exprs, strict=True):
            sizes, strides = (tuple(evaluate(x, facts) for x in each) for each in exprs)
            box = tuple(own["box"])
            yield drivers.TensorMap(own["tensor"], own["element_bytes"], sizes, strides, box)

    def run(
        self, facts: Mapping[str, int], arguments: Mapping[str, Any], is_simulated: bool
    ) -> Launch | None:
        binary, gpu = self.binary, GPUS[self.binary.target]
        workgroups = evaluate(self._workgroups, facts)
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
            facts[word] >> shift & 0xFFFFFFFF for word in binary.words for shift in (0, 32)
        ]
        launch, maps = None, list(self._tensor_maps(facts))
        pointers = [x.data_ptr() for x in tensors.values()]
        if is_simulated:
            from wave_lang._codegen.gpu.simulator.grid import simulate

            columns = min(workgroups, gpu.most_workgroups)
            grid = columns, -(-workgroups // columns)
            encoded = [x.arguments(pointers) for x in maps]
            simulate(binary.mlir, tensors, written, constants, grid, binary.waits, encoded)
        elif gpu.vendor == "vulkan":
            self._on_vulkan(workgroups, constants, tensors, written)
        else:
            device = _device_index(next(iter(tensors.values())))
            if device not in self._functions:
                self._functions[device] = drivers.Function(
                    gpu.name,
                    binary.image,
                    binary.symbol,
                    device,
                    binary.threads,
                    binary.shared_bytes,
                )
            self._functions[device].launch(workgroups, pointers, constants, maps)
            spans = [span_of(x) * x.element_size() for x in tensors.values()]
            places = [i for i, is_written in enumerate(binary.tensors) if is_written]
            launch = Launch(self._functions[device], workgroups, constants, maps, spans, places)
        torch.autograd.graph.increment_version([tensors[name] for name in written])
        return launch

    def _on_vulkan(
        self,
        workgroups: int,
        constants: Sequence[int],
        tensors: Mapping[str, Tensor],
        written: Sequence[str],
    ) -> None:
        from wave_lang._runtime.vm import Context, device_for, open_module

        if device := vulkan.first_device():
            for name, x in tensors.items():
                if x.nbytes >= device.tensor_bytes - 16:
                    raise ArgumentError(
                        f"argument '{name}' of {self.name} has {x.nbytes:,} bytes, "
                        f"and {device.name} takes less than {device.tensor_bytes - 16:,}",
                        "split the tensor",
                    )
        if None not in self._functions:
            self._functions[None] = Context(open_module(self.binary.image), device_for("vulkan"))
        raw = {
            name: x.detach().as_strided([x.numel()], [1]).view(torch.int8)
            for name, x in tensors.items()
        }
        # A binding is never empty, and IREE reads narrow elements as parts of whole words.
        padded = (torch.nn.functional.pad(x, (0, 16 - len(x) % 16)) for x in raw.values())
        numbers = (n - (n >> 31 << 32) for n in constants)
        results = self._functions[None].call("launch", [workgroups, *numbers, *padded])
        for name, result in zip(written, results, strict=True):
            raw[name].copy_(result[: len(raw[name])])


def copy_back(given: Mapping[str, Any], used: Mapping[str, Any], variant: Variant) -> None:
    tensors = [name for name, x in given.items() if isinstance(x, Tensor)]
    for name, is_written in zip(tensors, variant.binary.tensors, strict=True):
        if is_written and used[name] is not given[name]:
            with torch.no_grad():
                given[name].copy_(used[name])
