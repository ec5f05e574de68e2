"""Chooses where a call runs and, on a GPU target, which variant of the kernel's code.

A variant knows whether each tensor begins, and each of its rows does, on a multiple of 16 bytes.
That is what lets it use wide loads. No other size tells variants apart, except that one with tensor
maps takes only the tensors that a map can describe.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sympy
import torch

from wave_lang._codegen.gpu.hardware import GPUS, byte_size, gpu_named
from wave_lang._codegen.gpu.manual import ScheduleFile
from wave_lang._codegen.gpu.modulo import COSTS
from wave_lang._codegen.gpu.schedule import Scheduling
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Strided
from wave_lang._jit import gpu_binary
from wave_lang._jit.cache import Compiling
from wave_lang._jit.gpu_binary import VECTOR_BYTES, GpuBinary, Settings
from wave_lang._jit.gpu_launch import Launch, Shortcuts, Variant, copy_back, facts_of, for_vulkan
from wave_lang._jit.options import DefaultTarget, WaveCompileOptions, named_subs, target_of
from wave_lang._language.definition import Outline
from wave_lang._language.ops import schedules
from wave_lang._runtime import drivers
from wave_lang.errors import ArgumentError, KernelWarning, OptionError


@dataclass(frozen=True)
class Place:
    target: str
    is_simulated: bool = False

    @property
    def is_hosted(self) -> bool:
        """Whether it takes CPU tensors."""
        return self.is_simulated or self.target in ("cpu", "interpreter", "vulkan")


def _wanted_multiples(kernel: Kernel) -> dict[str, int]:
    wanted = gpu_binary.aligned(kernel)
    for buffer in kernel.buffers.values():
        exprs = list(buffer.shape[-1:])
        if isinstance(buffer.layout, Strided):
            unit = buffer.layout.unit_axis
            exprs = [] if unit is None else [buffer.shape[unit], *buffer.strides]
        for name in (str(expr) for expr in exprs if expr.variables == {str(expr)}):
            wanted[name] = max(wanted.get(name, 1), VECTOR_BYTES // byte_size(buffer.dtype))
    return wanted


class GpuCalls:
    def __init__(
        self,
        name: str,
        options: WaveCompileOptions,
        is_direct: bool = False,
        schedule: object = None,
    ) -> None:
        self._name, self._options, self._schedule, self._is_direct = (
            name,
            options,
            schedule,
            is_direct,
        )
        self._settings: dict[Place, Settings] = {}
        self._variants: dict[Place, list[tuple[Variant, dict[str, int]]]] = {}
        """Each with the multiples that it would have liked, but that its arguments lacked."""
        self._has_warned = False
        self.shortcuts = Shortcuts()

    def forget(self) -> None:
        self._variants.clear()
        self.shortcuts.clear()

    def place_for(self, signature: Kernel | Outline, device: torch.device | None) -> Place:
        """For tensors on this device or, without one, for what is compiled ahead of any call."""
        target = target_of(self._options, look_for_gpu=device is None)
        if isinstance(target, DefaultTarget) and device is not None and not self._options.simulate:
            targets = drivers.targets_for(device.index) if device.type == "cuda" else ("cpu",)
            if not targets:
                raise ArgumentError(
                    f"the tensors of {self._name} are on {torch.cuda.get_device_name(device)}, "
                    "which no target is for",
                    "move them with .cpu()",
                )
            target = targets[0]
        if target != "cpu" or not signature.names_threads:
            return Place(str(target), self._options.simulate)
        like = "gfx942" if signature.threads_per_wave == 64 else "sm_80"
        if device is not None and not self._has_warned:
            self._has_warned = True
            problem = (
                f"{self._name} names threads, so on CPU tensors it is simulated, as for {like}"
            )
            warnings.warn(f"{problem}. That is slow.", KernelWarning, stacklevel=3)
        return Place(like, is_simulated=True)

    def settings(self, place: Place) -> Settings:
        if place not in self._settings:
            scheduling = None if self._is_direct else self._scheduling()
            gpu = gpu_named(place.target)
            self._settings[place] = Settings(gpu, self._options, scheduling, place.is_simulated)
        return self._settings[place]

    def _scheduling(self) -> Scheduling:
        options, costs, override = self._options, {}, None
        for symbol, value in named_subs(options.subs).items():
            if symbol.startswith("$") and (name := symbol[1:]) in COSTS:
                least = int(name.endswith("UNITS"))
                if not isinstance(value, int | sympy.Integer) or not least <= value <= 10_000:
                    raise OptionError(
                        f"subs gives {name} the value {value!r}", f"give {least} to 10,000"
                    )
                costs[name] = int(value)
        if path := options.override_schedule:
            try:
                data = Path(path).read_bytes()
            except OSError as error:
                raise OptionError(
                    f"override_schedule cannot be read: {error}", "give a file from dump_schedule"
                ) from None
            encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
            override = ScheduleFile(str(path), data.decode(encoding, errors="replace"))
        kind, manual = getattr(options.schedule, "name", "NONE"), schedules.loops_of(self._schedule)
        copies, with_hints = options.multi_buffer_count, options.use_scheduling_barriers
        return Scheduling(kind, copies, costs, manual, override, with_hints)

    def compile_likely(self, place: Place, kernel: Kernel) -> GpuBinary:
        """The variant for whole tensors, with rows of round sizes unless only its MLIR is made."""
        wanted = gpu_binary.aligned if self._options.compile_to_mlir else _wanted_multiples
        return gpu_binary.compile_binary(kernel, self.settings(place), wanted(kernel), counted=True)

    def adopt(
        self, place: Place, binary: GpuBinary, lacked: dict[str, int] | None = None
    ) -> Variant:
        variant = Variant(self._name, binary)
        self._variants.setdefault(place, []).append((variant, lacked or {}))
        return variant

    def _fitting(self, place: Place, facts: Mapping[str, int]) -> Variant | None:
        for variant, lacked in self._variants.get(place, ()):
            if all(facts[name] % factor for name, factor in lacked.items()) and variant.fits(facts):
                return variant
        return None

    def run(
        self,
        place: Place,
        sizes: Mapping[str, int],
        given: Mapping[str, Any],
        graph_for: Callable[[Mapping[str, Any]], Kernel],
    ) -> Launch | None:
        is_copied = place.target == "vulkan"
        arguments = for_vulkan(given) if is_copied else given
        facts = facts_of(sizes, arguments)
        if (variant := self._fitting(place, facts)) is None:
            with Compiling.lock:
                variant = self._fitting(place, facts) or self._compile(
                    place, graph_for(arguments), facts
                )
        launch = variant.run(facts, arguments, place.is_simulated)
        if is_copied:
            copy_back(given, arguments, variant)
        return launch

    def _compile(self, place: Place, kernel: Kernel, facts: Mapping[str, int]) -> Variant:
        wanted = _wanted_multiples(kernel)
        lacked = {name: factor for name, factor in wanted.items() if facts[name] % factor}
        multiples = {name: factor for name, factor in wanted.items() if name not in lacked}
        settings = self.settings(place)
        binary = gpu_binary.compile_binary(kernel, settings, multiples)
        if binary.maps and not Variant(self._name, binary).fits(facts):
            if all(x.binary != binary for x, _ in self._variants.get(place, ())):
                self.adopt(place, binary, lacked)  # so that later calls try it first
            binary = gpu_binary.compile_binary(kernel, settings.without_maps(), multiples)
        return self.adopt(place, binary, lacked)

    def variants_to_save(self, place: Place, kernel: Kernel) -> list[GpuBinary]:
        """Those so far, and last one that takes any dense tensors."""
        multiples = gpu_binary.aligned(kernel) if GPUS[place.target].vendor == "vulkan" else {}
        general = gpu_binary.compile_binary(kernel, self.settings(place), multiples)
        known = sorted((x.binary for x, _ in self._variants[place]), key=lambda x: -len(x.zeros))
        binaries = [*(x for x in known if x != general), general]
        return [x if x.image else gpu_binary.assembled(x) for x in binaries]
