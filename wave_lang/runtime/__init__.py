"""Running whole modules on PyTorch's tensors, and operators that are written in MLIR."""

import importlib
from types import ModuleType

from wave_lang.runtime.device import Device, DeviceState, get_vm_instance
from wave_lang.runtime.invoke import invoke_vm_function
from wave_lang.runtime.launch import Launchable

__all__ = ["Device", "DeviceState", "Launchable", "get_vm_instance", "invoke_vm_function"]


def __getattr__(name: str) -> ModuleType:
    """`op_reg` needs IREE's compiler, which the rest can do without."""
    if name == "op_reg":
        return importlib.import_module(f"{__name__}.op_reg")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
