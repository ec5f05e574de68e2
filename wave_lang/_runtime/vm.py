"""Runs a VMFB on IREE's runtime. All contact with the runtime's bindings is here."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import re
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np
import torch
from iree import _runtime_libs
from numpy.typing import NDArray
from torch import Tensor

from wave_lang._runtime import vmfb
from wave_lang._runtime.cuda_context import PrimaryContext
from wave_lang.errors import ArgumentError, LaunchError, WaveError

CPU = "local-task"
FAULTS = (ValueError, RuntimeError, IndexError)
"""What IREE's statuses become."""
FAILURES = (*FAULTS, MemoryError, OSError)
"""Those, and how Python says that it is out of memory."""
# The bindings give a status only as text: its place in IREE's source, its code, and a message.
_STATUS = re.compile(
    r"(?:^|: )([A-Z][A-Z_]{3,})(?=;|$)(?:; (?!while )(.*?))?(?:; while |;? ?\n|;? ?$)"
)
_REFUSALS = ("INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE")
_NO_MEMORY = re.compile(r"can't allocate memory|out.of.(\w+.)?memory", re.IGNORECASE)
_SPIN_MICROSECONDS = 300  # for which a worker stays awake between dispatches
_LEAST_VIEWED_BYTES = 1 << 20
_LEAST_SCRATCH_BYTES = 1 << 20
_ELEMENT_TYPES = {
    torch.bool: "BOOL_8",
    torch.uint8: "UINT_8",
    torch.uint16: "UINT_16",
    torch.uint32: "UINT_32",
    torch.uint64: "UINT_64",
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
    torch.float8_e4m3fn: "FLOAT_8_E4M3_FN",
    torch.float8_e4m3fnuz: "FLOAT_8_E4M3_FNUZ",
    torch.float8_e5m2: "FLOAT_8_E5M2",
    torch.float8_e5m2fnuz: "FLOAT_8_E5M2_FNUZ",
}
_DTYPES = {
    int(getattr(rt.HalElementType, spelling)): dtype
    for dtype, name in _ELEMENT_TYPES.items()
    for spelling in (name, name.replace("SINT", "INT"))
}


@functools.cache
def instance() -> rt.VmInstance:
    # PyTorch never frees an operator, nor so a model that is among the globals of its function.
    rt._binding.disable_leak_checker()
    return rt.VmInstance()


def bytes_of(tensor: Tensor) -> NDArray[np.uint8]:
    """A dense CPU tensor's own memory, and a copy of any other's."""
    data = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return data.as_strided([data.numel()], [1]).view(torch.uint8).numpy()


class Device:
    def __init__(self, hal: rt.HalDevice, driver: str, number: int = 0) -> None:
        self.hal, self.driver, self._is_hosted = hal, driver, driver.startswith("local")
        self.current = (
            PrimaryContext(number).current if driver == "cuda" else contextlib.nullcontext
        )
        """Makes the device this thread's, for a block."""

    def upload(self, tensor: Tensor) -> rt.HalBufferView:
        """A buffer view with a copy of the tensor."""
        with self.current():
            buffer = self.hal.allocator.allocate_buffer_copy(
                int(rt.MemoryType.DEVICE_LOCAL) | int(rt.MemoryType.HOST_VISIBLE) * self._is_hosted,
                int(rt.BufferUsage.DEFAULT) | int(rt.BufferUsage.MAPPING) * self._is_hosted,
                self.hal,
                bytes_of(tensor) if tensor.numel() else np.zeros(1, np.uint8),
            )
        element = getattr(rt.HalElementType, _ELEMENT_TYPES[tensor.dtype])
        return rt.HalBufferView(buffer, list(tensor.shape), element)

    def download(self, view: rt.HalBufferView, dtype: torch.dtype | None = None) -> Tensor:
        """A CPU tensor with a copy of the buffer view."""
        result = torch.empty(view.shape, dtype=dtype or _DTYPES[int(view.element_type)])
        if result.numel():
            raw = bytes_of(result)
            with self.current():
                source = view if self._is_hosted else self._staged(view.get_buffer())
            raw[:] = source.map().asarray(raw.shape, raw.dtype)
        return result

    def view(self, view: rt.HalBufferView, dtype: torch.dtype | None) -> Tensor:
        """Likewise, but a large tensor takes over the memory, where the host can map it."""
        if not self._is_hosted or view.byte_length < _LEAST_VIEWED_BYTES:
            return self.download(view, dtype)
        raw = view.map().asarray([view.byte_length], np.dtype(np.uint8))
        memory = (ctypes.c_uint8 * len(raw)).from_address(raw.ctypes.data)
        vars(memory)["owner"] = raw
        kind = dtype or _DTYPES[int(view.element_type)]
        return torch.frombuffer(memory, dtype=kind).view(view.shape)

    def _staged(self, buffer: rt.HalBuffer) -> rt.HalBuffer:
        """A copy in memory that the host can map."""
        staging = self.hal.allocator.allocate_buffer(
            int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE),
            int(rt.BufferUsage.TRANSFER_TARGET | rt.BufferUsage.MAPPING_SCOPED),
            buffer.byte_length(),
        )
        done = self.hal.create_semaphore(0)
        self.hal.queue_copy(buffer, staging, [(done, 0)], [(done, 1)])
        rt.HalFence.create_at(done, 1).wait()
        return staging

    def invoke(
        self,
        context: rt.VmContext,
        function: rt.VmFunction,
        given: rt.VmVariantList,
        found: rt.VmVariantList,
        is_async: bool,
    ) -> None:
        """An asynchronous function takes two more arguments: fences to wait for and to signal."""
        with self.current():
            if not is_async:
                context.invoke(function, given, found)
                return
            timeline = self.hal.create_semaphore(0)
            done = rt.HalFence.create_at(timeline, 1)
            given.push_ref(rt.HalFence.create_at(timeline, 0))
            given.push_ref(done)
            context.invoke(function, given, found)
            done.wait()


def tool(name: str) -> Path:
    """One of the programs that come with the runtime."""
    return Path(_runtime_libs.__file__).with_name(name)


def worker_flags(threads: int, scratch_bytes: int) -> dict[str, int]:
    return {
        "task_topology_group_count": threads,
        "task_worker_local_memory": max(scratch_bytes, _LEAST_SCRATCH_BYTES),
        "task_worker_spin_us": _SPIN_MICROSECONDS,
    }


@functools.cache
def _cpu(process: int, threads: int, scratch_bytes: int) -> Device:
    """Workers do not survive a fork, so each process has its own. A driver reads global flags."""
    settings = worker_flags(threads, scratch_bytes)
    rt.flags.parse_flags(*(f"--{name}={value}" for name, value in settings.items()))
    try:
        return Device(rt._binding.create_hal_driver(CPU).create_default_device(), CPU)
    finally:
        rt.flags.parse_flags(*(f"--{name}=0" for name in settings))


# An open lavapipe device keeps two threads spinning, so a device closes with its last user.
OPEN: weakref.WeakValueDictionary[tuple[int, str, int], Device] = weakref.WeakValueDictionary()


def device_for(driver: str, scratch_bytes: int = 0, number: int = 0) -> Device:
    if driver == CPU:
        return _cpu(os.getpid(), torch.get_num_threads(), max(scratch_bytes, _LEAST_SCRATCH_BYTES))
    if device := OPEN.get((os.getpid(), driver, number)):
        return device
    try:
        found = rt._binding.create_hal_driver(driver)
        hal = found.create_device(found.query_available_devices()[number])
    except FAULTS as error:
        cure = "install the GPU's driver"
        raise LaunchError(
            f"there is no {driver} device: {reason(error)}",
            f"{cure}, or Debian's mesa-vulkan-drivers" if driver == "vulkan" else cure,
        ) from None
    device = OPEN[os.getpid(), driver, number] = Device(hal, driver, number)
    return device


class OutOfMemoryError(LaunchError, MemoryError):
    pass


def _status(error: Exception) -> tuple[str, str]:
    """IREE's code, if the error is one of its own, and the message."""
    if found := _STATUS.search(str(error)):
        return found[1], found[2] or ""
    return "", str(error).partition("\n")[0]


def reason(error: Exception) -> str:
    code, message = _status(error)
    return message or f"the driver reports {code.lower().replace('_', ' ')}"


def _is_refusal(error: Exception) -> bool:
    """A guard or a check of the arguments says what it found, in words that are not a driver's."""
    code, message = _status(error)
    return code in _REFUSALS and bool(message) and not re.match("(CUDA|HIP) ", message)


def check_memory(error: Exception, what: str) -> None:
    """Raises if the error means that memory ran out, whether in IREE, PyTorch or Python."""
    code, message = _status(error)
    is_pythons = isinstance(error, MemoryError) or getattr(error, "errno", 0) == errno.ENOMEM
    is_allocation = code == "RESOURCE_EXHAUSTED" and "alloc" in message
    is_others = not _is_refusal(error) and _NO_MEMORY.search(str(error))
    if not isinstance(error, WaveError) and (is_pythons or is_allocation or is_others):
        raise OutOfMemoryError(
            f"{what} ran out of memory", "free some, or use smaller arguments or weights"
        ) from None


def call_error(error: Exception, what: str) -> WaveError:
    """For one of `FAILURES` in a call."""
    if isinstance(error, WaveError):
        return error
    check_memory(error, what)
    if _is_refusal(error):
        return ArgumentError(f"{what} refused its arguments: {reason(error)}")
    return LaunchError(
        f"{what} failed while it ran: {reason(error)}",
        "load it again; if it still fails, compile it on this machine, for this device",
    )


def open_module(source: bytes | memoryview | Path, what: str = "the VMFB") -> rt.VmModule:
    """It holds one copy of the VMFB, none of whose code has run."""
    try:
        memory = vmfb.read(source, what)
    except (MemoryError, OSError) as error:
        check_memory(error, f"loading {what}")
        raise
    try:
        return rt.VmModule.wrap_buffer(instance(), memory)
    except FAULTS as error:
        raise vmfb.damaged(what, reason(error)) from None


def hal_module(device: Device) -> rt.VmModule:
    return rt.create_hal_module(instance(), device.hal)


def reflections(module: rt.VmModule, key: str) -> dict[str, str]:
    """The value of a reflection attribute, for each synchronous function that has it."""
    names = (name for name in module.function_names if not name.endswith("$async"))
    found = {name: module.lookup_function(name).reflection for name in names}
    return {name: reflection[key] for name, reflection in found.items() if key in reflection}


def parameter_index() -> rt.ParameterIndex:
    return rt.ParameterIndex()


def add_archive(index: rt.ParameterIndex, data: memoryview, writable: bool) -> None:
    """Raises one of `FAULTS` for a damaged `.irpa` file."""
    own, handle = parameter_index(), rt.FileHandle.wrap_memory(data, writable=writable)
    own.load_from_file_handle(handle, "irpa")
    for key, entry in own.items():
        if entry.is_file and entry.file_storage[1] + entry.length > len(data):
            raise ValueError(f"'{key}' is cut short")
    index.load_from_file_handle(handle, "irpa")


def add_entry(index: rt.ParameterIndex, entry: rt.ParameterIndexEntry) -> None:
    """A tensor of another index, whose memory it shares."""
    handle, offset = entry.file_storage
    index.add_from_file_handle(entry.key, handle, entry.length, offset, entry.metadata.decode())


def entry_bytes(entry: rt.ParameterIndexEntry) -> Tensor:
    """The memory of an entry of a parameter index, which the tensor keeps alive."""
    if entry.is_splat:
        pattern = torch.tensor(list(entry.splat_pattern), dtype=torch.uint8)
        return pattern.repeat(entry.length // len(pattern))
    if not entry.length:
        return torch.empty(0, dtype=torch.uint8)
    address = np.frombuffer(entry.file_view, np.uint8).ctypes.data
    memory = (ctypes.c_uint8 * entry.length).from_address(address)
    vars(memory)["owner"] = entry.file_storage[0]
    return torch.frombuffer(memory, dtype=torch.uint8)


def provider_of(scope: str, weights: Mapping[str, memoryview]) -> rt.ParameterProvider:
    index = parameter_index()
    for key, data in weights.items():
        index.add_buffer(key, data)
    return index.create_provider(scope=scope)


def _apart(x: Tensor, others: Sequence[object]) -> Tensor:
    """A copy, if it shares memory with one of the others."""
    spans = ((y.data_ptr(), y.nbytes) for y in others if isinstance(y, Tensor))
    overlaps = any(-x.nbytes < x.data_ptr() - start < size for start, size in spans)
    return x.clone() if overlaps else x


class Context:
    """A module with its globals. Calls take turns."""

    def __init__(
        self, module: rt.VmModule, device: Device, providers: Sequence[rt.ParameterProvider] = ()
    ) -> None:
        self.module, self.device, self.process = module, device, os.getpid()
        self._lock = threading.Lock()
        self._random = {name.removesuffix("$async") for name in reflections(module, vmfb.IS_RANDOM)}
        modules = [hal_module(device), module]
        if providers:
            modules.insert(1, rt.create_io_parameters_module(instance(), *providers))
        try:
            with device.current():
                self._context = rt.VmContext(instance(), modules)
        except FAULTS as error:
            check_memory(error, "starting the module")
            if device.driver.startswith("local"):
                raise
            raise LaunchError(
                f"the {device.driver} device refuses the code: {reason(error)}",
                "compile it on this machine, for this device",
            ) from None

    def _seed(self) -> None:
        """From PyTorch's generator, so that `manual_seed` repeats a call."""
        seed = rt.VmVariantList(1)
        seed.push_int(int(torch.empty((), dtype=torch.int64, device="cpu").random_()))
        function = self.module.lookup_function(vmfb.SET_SEED)
        self.device.invoke(self._context, function, seed, rt.VmVariantList(0), is_async=False)

    def call(
        self,
        name: str,
        inputs: Sequence[Tensor | int | float],
        dtypes: Sequence[torch.dtype | None] = (),
        updated: Mapping[int, Tensor] | None = None,
        is_pure: bool = False,
        is_async: bool | None = None,
    ) -> list[Any]:
        """`dtypes` are the first results'. The arguments at the `updated` places are read back.

        The results of a module that `is_pure`, which has no state, need not be copied. Unless
        `is_async` says, the function's name tells whether it takes fences.
        """
        given, found = rt.VmVariantList(len(inputs) + 2), rt.VmVariantList(len(dtypes))
        views = {i: self.device.upload(x) for i, x in enumerate(inputs) if isinstance(x, Tensor)}
        for position, x in enumerate(inputs):
            if position in views:
                given.push_ref(views[position])
            elif isinstance(x, float):
                given.push_float(x)
            else:
                given.push_int(int(x))
        function = self.module.lookup_function(name)
        is_async = name.endswith("$async") if is_async is None else is_async
        with self._lock:
            if name.removesuffix("$async") in self._random:
                self._seed()
            try:
                self.device.invoke(self._context, function, given, found, is_async)
            except FAULTS as error:
                if not _is_refusal(error):  # a GPU's queue may never work again
                    for key in [key for key, device in OPEN.items() if device is self.device]:
                        OPEN.pop(key, None)
                raise
            # A result may be a view of a global, which the next call changes.
            results: list[object] = []
            for i in range(len(found)):
                value, dtype = found.get_variant(i), dtypes[i] if i < len(dtypes) else None
                if isinstance(value, rt.VmRef):
                    fetch = self.device.view if is_pure else self.device.download
                    value = _apart(fetch(value.deref(rt.HalBufferView), dtype), results)
                results.append(value)
        for position, target in (updated or {}).items():
            with torch.no_grad():
                target.copy_(self.device.download(views[position], target.dtype))
        return results
