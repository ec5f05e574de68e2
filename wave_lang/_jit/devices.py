"""What a whole module is compiled for, when tensors on a PyTorch device are to be its arguments."""

from __future__ import annotations

import torch

from wave_lang._codegen.cpu.machine import Machine, machine_for
from wave_lang._codegen.cpu.target import cpu_name
from wave_lang._codegen.gpu.hardware import Gpu, gpu_named
from wave_lang._codegen.iree_compile import COMMON_FLAGS as COMMON_FLAGS
from wave_lang._runtime import drivers
from wave_lang.support.exceptions import UnsupportedTorchDeviceError


def machine_of(device: torch.device) -> Machine | Gpu:
    if device.type == "cpu":
        return machine_for(cpu_name(None))
    if device.type != "cuda" or not (targets := drivers.targets_for(device.index or 0)):
        raise UnsupportedTorchDeviceError(f"no target is for the device {device}", "use .cpu()")
    return gpu_named(targets[0])


def driver_of(machine: Machine | Gpu) -> str:
    return machine.driver if isinstance(machine, Gpu) else "local-task"
