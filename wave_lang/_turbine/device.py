"""A device of IREE's runtime, with what is needed to compile for it."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from wave_lang._codegen.target import CompiledTarget
from wave_lang._codegen.targets import module_target, target_for_device
from wave_lang._runtime import vm
from wave_lang._runtime.iree_drivers import driver_named
from wave_lang.errors import OptionError
from wave_lang.support.exceptions import MismatchedDeviceSetClearError, NoCurrentDeviceError

if TYPE_CHECKING:
    import iree.runtime as rt

_SCRATCH_BYTES = 8 << 20
"""Enough for any kernel, as nothing says what a foreign module needs."""


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.stack: list[Device] = []
        self.known: dict[object, Device] = {}


_CURRENT_THREAD = _PerThread()


def get_vm_instance() -> rt.VmInstance:
    return vm.instance()


class DeviceState:
    """`driver` is a name such as "local-task". Without a `device`, the driver's own is opened."""

    def __init__(
        self,
        *,
        driver: str,
        device: rt.HalDevice | None = None,
        torch_device: torch.device | None = None,
        **others: object,
    ) -> None:
        if not isinstance(driver, str):
            raise OptionError(f"the driver is {driver!r}", 'give its name, such as "local-task"')
        for name, value in others.items():
            if value is not None and not (name == "vm_instance" and value is get_vm_instance()):
                raise OptionError(f"DeviceState cannot honour {name}", "leave it out")
        self._driver = driver_named(driver)
        self.driver_name, self.instance = driver, get_vm_instance()
        self.torch_device = torch_device or torch.device(
            "cuda:0" if self._driver.is_pytorchs else "cpu"
        )
        self._given = device and vm.Device(device, driver, self.torch_device.index or 0)

    @staticmethod
    def from_uri(uri: str) -> DeviceState:
        driver, _, number = uri.partition("://")
        is_gpu = driver_named(driver).is_pytorchs and number.isdecimal()
        if not is_gpu and number not in ("", "0"):
            raise OptionError(
                f"the device {uri} cannot be chosen",
                f'write "{driver}" for the first, or a number after cuda:// or hip://',
            )
        return DeviceState(
            driver=driver, torch_device=torch.device("cuda", int(number)) if is_gpu else None
        )

    def _open(self) -> vm.Device:
        number = self.torch_device.index or 0
        return self._given or vm.device_for(self.driver_name, _SCRATCH_BYTES, number)

    @property
    def device(self) -> rt.HalDevice:
        return self._open().hal


class Device:
    """Each thread has one for each URI. Tensors are copied to it and back, through the host."""

    _state: DeviceState
    _opened: vm.Device

    def __new__(cls, uri: str | None = None, *, device_state: DeviceState | None = None) -> Device:
        if (uri is None) == (device_state is None):
            raise OptionError("Device needs a URI or a device_state", 'write Device("local-task")')
        if uri in _CURRENT_THREAD.known:
            return _CURRENT_THREAD.known[uri]
        self = super().__new__(cls)
        self._state = device_state or DeviceState.from_uri(str(uri))
        self._opened = self._state._open()
        if uri is not None:
            _CURRENT_THREAD.known[uri] = self
        return self

    def __repr__(self) -> str:
        return f"<Turbine Device: {self._state.driver_name}>"

    @property
    def _target(self) -> CompiledTarget:
        name = self._state._driver.target
        return module_target(name) if name else target_for_device(self._state.torch_device)

    @property
    def hal_device(self) -> rt.HalDevice:
        return self._opened.hal

    @property
    def vm_instance(self) -> rt.VmInstance:
        return self._state.instance

    @property
    def compile_target_flags(self) -> tuple[str, ...]:
        flags = self._target.iree_flags
        if self._state._driver.is_hosted:
            flags = ["--iree-hal-target-backends=llvm-cpu", *(x for x in flags if "llvmcpu" in x)]
        return tuple(flags)

    @property
    def type_cache_key(self) -> str:
        """Equal for devices that run the same code."""
        return f"{self._state.driver_name}:{';'.join(self.compile_target_flags)}"

    @property
    def instance_cache_key(self) -> str:
        return f"{self._state.driver_name}:{self._state.torch_device.index or 0}:None"

    def get_type_key_hash(self, *, hasher: Callable[[str], str] | None = None) -> str:
        # It names the files of a cache, in which a CPU's target has no name.
        key = f"{self.type_cache_key} {self._target.name.removeprefix('cpu')}"
        return hasher(key) if hasher else hashlib.sha256(key.encode()).hexdigest()

    def create_hal_module(self) -> rt.VmModule:
        return vm.hal_module(self._opened)

    def import_torch_tensor(self, t: Tensor) -> rt.HalBufferView:
        return self._opened.upload(t)

    def export_torch_tensor(self, bv: rt.HalBufferView, like: Tensor) -> Tensor:
        found: Tensor = self._opened.download(bv, like.dtype)
        return found.to(self._state.torch_device)

    @staticmethod
    def current() -> Device:
        if not _CURRENT_THREAD.stack:
            raise NoCurrentDeviceError("no device is set", 'enter `with Device("local-task"):`')
        return _CURRENT_THREAD.stack[-1]

    def set(self) -> Device:
        _CURRENT_THREAD.stack.append(self)
        return self

    def clear(self) -> None:
        if _CURRENT_THREAD.stack[-1:] != [self]:
            raise MismatchedDeviceSetClearError(f"{self} is not current", "clear the last one set")
        _CURRENT_THREAD.stack.pop()

    __enter__ = set

    def __exit__(self, *_: object) -> None:
        self.clear()


def get_device_from_torch(torch_device: torch.device) -> Device:
    driver = target_for_device(torch_device := torch.device(torch_device)).driver
    return Device(driver if torch_device.type == "cpu" else f"{driver}://{torch_device.index or 0}")


def invoke_vm_function(
    device: Device,
    is_async: bool,
    vm_context: rt.VmContext,
    vm_function: rt.VmFunction,
    arg_list: rt.VmVariantList,
    ret_list: rt.VmVariantList,
    *,
    timer: Callable[[], float] = lambda: 0.0,
) -> float:
    """Calls a function of the caller's own context, waits for it, and gives the time by `timer`."""
    start = timer()
    device._opened.invoke(vm_context, vm_function, arg_list, ret_list, is_async)
    return timer() - start
