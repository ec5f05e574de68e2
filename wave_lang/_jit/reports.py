"""What a compiled kernel uses of its machine, read from its assembly."""

from __future__ import annotations

import importlib.util
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from wave_lang._codegen.cpu.machine import Machine
from wave_lang._codegen.gpu.hardware import GPUS
from wave_lang._codegen.mlir.executable import Executable
from wave_lang._jit.files import stages_in
from wave_lang._jit.gpu_binary import GpuBinary
from wave_lang.errors import CompileError


@dataclass(frozen=True)
class Report:
    """A count is None where only a driver knows it: on Vulkan, and on NVIDIA without `ptxas`."""

    name: str
    target: str
    threads: int
    """In a workgroup."""
    registers: int | None
    """Vector registers, in a thread."""
    spills: int | None
    """Registers that are stored to the stack."""
    shared_bytes: int
    """On a CPU, a thread's scratch memory."""
    bank_conflicts: Mapping[str, float] = field(default_factory=dict)
    """For each shared tile, the cycles of its accesses over the least possible: 1 is none."""
    picture: str = field(default="", repr=False)

    def __str__(self) -> str:
        conflicts = (f"{name} {x:.3g}-way" for name, x in self.bank_conflicts.items() if x > 1)
        rows = {
            "threads": self.threads,
            "registers": "unknown" if self.registers is None else self.registers,
            "spills": "unknown" if self.spills is None else self.spills,
            "shared memory": f"{self.shared_bytes:,} bytes",
            "bank conflicts": ", ".join(conflicts) or "none",
        }
        lines = (f"  {label:<16}{value}" for label, value in rows.items())
        return "\n".join([f"{self.name} for {self.target}", *lines, "", self.picture]).strip()


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    return int(found[1]) if found else 0


def _ptxas() -> str | None:
    """On the path, or from NVIDIA's `nvidia-cuda-nvcc` wheels."""
    spec = importlib.util.find_spec("nvidia")
    folders = (spec.submodule_search_locations if spec else None) or ()
    packaged = (str(path) for folder in folders for path in Path(folder).glob("*/bin/ptxas"))
    return shutil.which("ptxas") or next(packaged, None)


def _by_ptxas(ptx: str, target: str) -> tuple[int | None, int | None]:
    if (tool := _ptxas()) is None:
        return None, None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [tool, "--verbose", f"--gpu-name={target}", "kernel.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CompileError(f"ptxas refuses the kernel:\n{done.stderr[:1000]}")
    spilled = _number(r"(\d+) bytes spill stores", done.stderr)
    return _number(r"Used (\d+) registers", done.stderr), spilled // 4


def of_gpu(name: str, binary: GpuBinary, isa: str) -> Report:
    vendor, shared = GPUS[binary.target].vendor, binary.shared_bytes
    registers = spills = None
    if vendor == "amd":
        registers, spills, shared = (
            _number(rf"\.{key}:\s+(\d+)", isa)
            for key in ("vgpr_count", "vgpr_spill_count", "group_segment_fixed_size")
        )
    elif vendor == "nvidia":
        registers, spills = _by_ptxas(isa, binary.target)
    counts = binary.threads, registers, spills, shared
    return Report(name, binary.target, *counts, binary.conflicts, binary.pictures)


def of_cpu(executable: Executable, machine: Machine, isa: str) -> Report:
    registers = len(set(re.findall(r"\b(?:[xyz]mm|[vq])(\d+)\b", isa)))
    spills = len(re.findall(r"mov\w*\s+%[xyz]mm\d+, -?\d*\(%r[sb]p\)|\bst[rp]\s+q\d+.*\[sp", isa))
    name, picture = executable.kernel.name, stages_in(executable.text)
    return Report(name, machine.cpu, 1, registers, spills, executable.scratch_bytes, {}, picture)
