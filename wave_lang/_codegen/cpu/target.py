"""The CPU as a target."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from wave_lang._codegen import iree_compile
from wave_lang._codegen.cpu.emit import emit
from wave_lang._codegen.cpu.features import feature_guard
from wave_lang._codegen.cpu.launch import CpuBinary, CpuRunner, with_recipe
from wave_lang._codegen.cpu.machine import Machine, dot_sets, machine_for
from wave_lang._codegen.cpu.versions import versions_of
from wave_lang._codegen.launch import Binary, Runner, Signature
from wave_lang._codegen.mlir.dispatch import module_text, with_host_function
from wave_lang._codegen.mlir.executable import Executable, without_host
from wave_lang._codegen.pipeline import run_passes
from wave_lang._codegen.report import Report
from wave_lang._codegen.target import CompiledTarget, Settings, Specialisation
from wave_lang._ir.kernel import Kernel
from wave_lang._runtime import host

if TYPE_CHECKING:
    from wave_lang._runtime._native import Launcher

# What IREE's runtime gives a worker: at least this much memory, and this many workgroups at once.
_WORKER_SCRATCH_BYTES, _IDS_PER_CLAIM = 128 << 10, 8
_REGISTER = re.compile(r"\b(?:[xyz]mm|[vq])(\d+)\b")
_SPILL = re.compile(r"mov\w*\s+%[xyz]mm\d+, -?\d*\(%r[sb]p\)|\bst[rp]\s+q\d+.*\[sp")


def cpu_name(target_cpu: str | None) -> str:
    return target_cpu or os.environ.get("WAVE_TARGET_CPU") or "host"


@dataclass(frozen=True)
class CpuTarget(CompiledTarget):
    machine: Machine

    name = "cpu"
    driver = "local-task"
    binary_type = CpuBinary
    takes_groups = True

    @classmethod
    def for_modules(cls, target_cpu: str | None) -> CpuTarget:
        machine = machine_for(cpu_name(target_cpu), _WORKER_SCRATCH_BYTES)
        # IREE's runtime cannot tell whether a CPU has this feature.
        dots = tuple(dot for dot in machine.dots if dot.feature != "avx_vnni")
        return cls(replace(machine, ids_per_claim=_IDS_PER_CLAIM, dots=dots))

    @property
    def arch(self) -> str:
        return self.machine.cpu

    @property
    def iree_flags(self) -> list[str]:
        return self.machine.iree_flags

    def missing_features(self, more: Iterable[str] = ()) -> list[str]:
        return host.missing_features(self.arch, more)

    def portable(self) -> CpuTarget:
        return CpuTarget(replace(self.machine, dots=()))

    def extensions(self) -> list[CompiledTarget]:
        return [CpuTarget(replace(self.machine, dots=dots)) for dots in dot_sets(self.arch)]

    def tuned(self, blocks: Mapping[str, int], lane: str | None) -> CpuTarget:
        return CpuTarget(replace(self.machine, blocks=tuple(sorted(blocks.items())), lane=lane))

    def machine_name(self) -> str:
        return f"{host.model_name()}, {self.arch}, {torch.get_num_threads()} threads"

    def runner(self, signature: Signature, launcher: Launcher | None) -> Runner:
        return CpuRunner(signature, launcher)

    def lower(self, kernel: Kernel, settings: Settings) -> Executable:
        printed = settings.print_ir_before, settings.print_ir_after
        versions = versions_of(kernel, self.machine, lambda x, y: run_passes(x, y, *printed))
        name = settings.func_name or kernel.name
        executable = emit(versions, self.machine, name, settings.with_locations)
        executable = replace(executable, spacing=self.machine.ids_per_claim)
        return executable.overridden(settings.override_mlir)

    def standalone_module(self, kernel: Kernel, settings: Settings) -> str:
        executable = self.portable().lower(kernel, settings)
        guard = feature_guard(self.arch, host.FEATURES[self.arch])
        return f"{guard}\n{module_text(executable, settings.func_name or kernel.name)}"

    def compile(self, kernel: Kernel, settings: Settings, assumed: Specialisation) -> Binary:
        executable = self.lower(kernel, settings)
        features = sorted(executable.requirements.features)
        binary = CpuBinary(mlir=executable.text, schedule=executable.stages, features=features)
        if settings.compile_to_mlir:
            return replace(binary, mlir=with_host_function(executable, settings.func_name))
        binary = with_recipe(binary, kernel, executable, assumed.conditions)
        image = iree_compile.compile_executable(executable.text, self.iree_flags, kernel.name)
        return replace(binary, image=image)

    def intermediates(self, binary: Binary, what: str) -> dict[str, bytes]:
        return iree_compile.intermediates_of(without_host(binary.mlir), self.iree_flags, what)

    def assembly(self, binary: Binary, what: str) -> str:
        files = self.intermediates(binary, what)
        return next(data.decode() for name, data in files.items() if name.endswith(".s"))

    def machine_code(self, binary: Binary, what: str) -> tuple[str, bytes]:
        text = without_host(binary.mlir)
        return "so", binary.image or iree_compile.compile_executable(text, self.iree_flags, what)

    def report(self, kernel: Kernel, settings: Settings, binary: Binary, isa: str) -> Report:
        executable = self.lower(kernel, settings)
        registers, spills = len(set(_REGISTER.findall(isa))), len(_SPILL.findall(isa))
        scratch_bytes, picture = executable.scratch_bytes, executable.stages
        return Report(kernel.name, self.arch, 1, registers, spills, scratch_bytes, {}, picture)
