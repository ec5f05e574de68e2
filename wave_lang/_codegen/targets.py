"""Every target, by its name, by a PyTorch device, or as a saved kernel records it."""

from __future__ import annotations

import torch

from wave_lang._codegen.cpu.machine import machine_for
from wave_lang._codegen.cpu.target import CpuTarget, cpu_name
from wave_lang._codegen.gpu.hardware import GPUS, gpu_named
from wave_lang._codegen.gpu.target import GpuTarget
from wave_lang._codegen.interpreter.target import InterpreterTarget
from wave_lang._codegen.launch import Simulation
from wave_lang._codegen.target import CompiledTarget, Target
from wave_lang._runtime import drivers
from wave_lang.support.exceptions import UnsupportedTorchDeviceError

NAMES = ("cpu", "interpreter", *GPUS)
SIMULATED = tuple(GPUS)
"""Those that `simulate` runs on CPU tensors."""
IREE_BACKENDS = {"cpu": "llvm-cpu"} | {name: gpu.backend for name, gpu in GPUS.items()}
"""For each target that a whole module can be compiled for."""


def target_named(name: str, target_cpu: str | None = None, simulate: Simulation = False) -> Target:
    """For a kernel's own calls."""
    if name in GPUS:
        return GpuTarget(gpu_named(name), simulate)
    return CpuTarget(machine_for(cpu_name(target_cpu))) if name == "cpu" else InterpreterTarget()


def module_target(name: str, target_cpu: str | None = None) -> CompiledTarget:
    """For code that IREE's runtime runs."""
    if name in GPUS:
        return GpuTarget(gpu_named(name), allows_tf32=drivers.allows_tf32())
    return CpuTarget.for_modules(target_cpu)


def gpu_for_arch(arch: str) -> CompiledTarget:
    """It asks no driver for its limits, so it serves only to run what has been compiled."""
    return GpuTarget(GPUS[arch])


def name_for_device(index: int | None) -> str | None:
    """The default for that `cuda` device."""
    return next(iter(drivers.targets_for(index or 0)), None)


def target_for_device(device: torch.device) -> CompiledTarget:
    """For a module whose arguments are tensors there."""
    name = name_for_device(device.index) if device.type == "cuda" else device.type
    if name is None or device.type not in ("cpu", "cuda"):
        raise UnsupportedTorchDeviceError(f"no target is for the device {device}", "use .cpu()")
    return module_target(name)


def stand_in_for(threads_per_wave: int | None) -> str:
    """What a CPU simulates, to run a kernel that names threads."""
    return "gfx942" if threads_per_wave == 64 else "sm_80"


def most_tile(name: str) -> int | None:
    """The longest that the library makes a tile of queries or of keys, if there is a limit."""
    return GPUS[name].most_tile if name in GPUS else None
