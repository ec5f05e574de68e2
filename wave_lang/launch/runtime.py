"""Runs a VMFB on IREE's runtime. All contact with the runtime's bindings is here."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

import iree.runtime as rt
import numpy as np
import torch
from torch import Tensor

from wave_lang.errors import LaunchError

_CPU = "local-task"
_LEAST_SCRATCH_BYTES = 1 << 20
_ELEMENT_TYPES = {
    torch.bool: "BOOL_8",
    torch.uint8: "UINT_8",
    torch.int8: "SINT_8",
    torch.int16: "SINT_16",
    torch.int32: "SINT_32",
    torch.int64: "SINT_64",
    torch.float16: "FLOAT_16",
    torch.bfloat16: "BFLOAT_16",
    torch.float32: "FLOAT_32",
    torch.float64: "FLOAT_64",
    torch.complex64: "COMPLEX_64",
    torch.complex128: "COMPLEX_128",
}


@functools.cache
def _instance() -> Any:
    return rt.VmInstance()


@functools.cache
def _device(process: int, driver: str, threads: int, scratch_bytes: int) -> Any:
    """Workers do not survive a fork, so each process has its own. A driver reads global flags."""
    if driver != _CPU:
        return _gpu(process, driver)
    settings = {
        "task_topology_group_count": threads,
        "task_worker_local_memory": scratch_bytes,
    }
    rt.flags.parse_flags(*(f"--{name}={value}" for name, value in settings.items()))
    try:
        return rt._binding.create_hal_driver(_CPU).create_default_device()
    finally:
        rt.flags.parse_flags(*(f"--{name}=0" for name in settings))


@functools.cache
def _gpu(process: int, driver: str) -> Any:
    """The driver's first device."""
    try:
        found = rt._binding.create_hal_driver(driver)
        return found.create_device(found.query_available_devices()[0])
    except (RuntimeError, ValueError, IndexError) as error:
        cure = "install the GPU's driver"
        raise LaunchError(
            f"there is no {driver} device: {str(error)[:300]}",
            f"{cure}, or Debian's mesa-vulkan-drivers" if driver == "vulkan" else cure,
        ) from None


class Vmfb:
    """Opening one runs none of its code."""

    def __init__(self, data: bytes) -> None:
        self._module = rt.VmModule.copy_buffer(_instance(), data)

    def find_attribute(self, key: str) -> tuple[str, str] | None:
        """The synchronous function that has this reflection attribute, and its value."""
        for name in self._module.function_names:
            reflection = self._module.lookup_function(name).reflection
            if key in reflection and not name.endswith("$async"):
                return name, reflection[key]
        return None


class Function:
    def __init__(self, vmfb: Vmfb, name: str, scratch_bytes: int = 0, driver: str = _CPU) -> None:
        self._module, self._function = vmfb._module, vmfb._module.lookup_function(name)
        self._is_hosted = driver == _CPU
        self._settings = driver, torch.get_num_threads(), max(scratch_bytes, _LEAST_SCRATCH_BYTES)
        self._start()

    def _start(self) -> None:
        self._process, self._lock = os.getpid(), threading.Lock()
        self._device = _device(self._process, *self._settings)
        modules = [rt.create_hal_module(_instance(), self._device), self._module]
        try:
            self._context = rt.VmContext(_instance(), modules)
        except (RuntimeError, ValueError) as error:
            if self._is_hosted:
                raise
            raise LaunchError(
                f"the {self._settings[0]} device refuses the code: {str(error)[:300]}",
                "compile it on this machine, for this device",
            ) from None

    def __call__(
        self, inputs: Sequence[Tensor | int], dtypes: Sequence[torch.dtype]
    ) -> list[Tensor]:
        if self._process != os.getpid():
            self._start()
        arguments, results = rt.VmVariantList(len(inputs)), rt.VmVariantList(len(dtypes))
        for x in inputs:
            if isinstance(x, int):
                arguments.push_int(x)
            else:
                arguments.push_ref(self._to_device(x))
        with self._lock:
            self._context.invoke(self._function, arguments, results)
        return [
            self._to_host(results.get_as_object(i, rt.HalBufferView), t)
            for i, t in enumerate(dtypes)
        ]

    def _to_device(self, tensor: Tensor) -> Any:
        data = tensor.detach().resolve_conj().resolve_neg().contiguous().reshape(-1)
        raw = (
            data.as_strided(data.shape, (1,)).view(torch.uint8).numpy()
            if data.numel()
            else np.zeros(1, np.uint8)
        )
        buffer = self._device.allocator.allocate_buffer_copy(
            int(rt.MemoryType.DEVICE_LOCAL) | int(rt.MemoryType.HOST_VISIBLE) * self._is_hosted,
            int(rt.BufferUsage.DEFAULT) | int(rt.BufferUsage.MAPPING) * self._is_hosted,
            self._device,
            raw,
        )
        element = getattr(rt.HalElementType, _ELEMENT_TYPES[tensor.dtype])
        return rt.HalBufferView(buffer, list(tensor.shape), element)

    def _to_host(self, view: Any, dtype: torch.dtype) -> Tensor:
        result = torch.empty(view.shape, dtype=dtype)
        if result.numel():
            raw = result.view(-1).view(torch.uint8).numpy()
            source = view if self._is_hosted else self._staged(view.get_buffer())
            raw[:] = source.map().asarray(raw.shape, raw.dtype)
        return result

    def _staged(self, buffer: Any) -> Any:
        """A copy in memory that the host can map."""
        staging = self._device.allocator.allocate_buffer(
            int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE),
            int(rt.BufferUsage.TRANSFER_TARGET | rt.BufferUsage.MAPPING_SCOPED),
            buffer.byte_length(),
        )
        done = self._device.create_semaphore(0)
        self._device.queue_copy(buffer, staging, [(done, 0)], [(done, 1)])
        rt.HalFence.create_at(done, 1).wait()
        return staging
