"""Runs a VMFB on IREE's runtime. All contact with the runtime's bindings is here."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from wave_lang._runtime import arrays, vmfb
from wave_lang._runtime.arrays import Array
from wave_lang._runtime.cuda_context import PrimaryContext
from wave_lang._runtime.element_types import BY_IREE_CODE, ELEMENT_TYPES, name_of
from wave_lang._runtime.failures import FAILURES as FAILURES
from wave_lang._runtime.failures import FAULTS, check_memory, check_release, is_refusal, reason
from wave_lang._runtime.failures import call_error as call_error
from wave_lang._runtime.iree_drivers import CPU as CPU
from wave_lang._runtime.iree_drivers import driver_named
from wave_lang._runtime.seeds import seeds_from
from wave_lang._runtime.threads import threads_for
from wave_lang.errors import LaunchError

_SPIN_MICROSECONDS = 300  # for which a worker stays awake between dispatches
_LEAST_SCRATCH_BYTES = 1 << 20


@functools.cache
def instance() -> rt.VmInstance:
    # PyTorch never frees an operator, nor so a model that is among the globals of its function.
    rt._binding.disable_leak_checker()
    return rt.VmInstance()


class Device:
    def __init__(self, hal: rt.HalDevice, driver: str, number: int = 0) -> None:
        kind = driver_named(driver)
        self.hal, self.driver, self.is_hosted = hal, driver, kind.is_hosted
        self._has_loose_workers = kind.is_hosted
        self.current = (
            PrimaryContext(number).current if kind.needs_cuda_context else contextlib.nullcontext
        )
        """Makes the device this thread's, for a block."""

    def upload(self, array: Array) -> rt.HalBufferView:
        """A buffer view with a copy of the array."""
        data = arrays.bytes_of(array)
        with self.current():
            buffer = self.hal.allocator.allocate_buffer_copy(
                int(rt.MemoryType.DEVICE_LOCAL) | int(rt.MemoryType.HOST_VISIBLE) * self.is_hosted,
                int(rt.BufferUsage.DEFAULT) | int(rt.BufferUsage.MAPPING) * self.is_hosted,
                self.hal,
                data if len(data) else np.zeros(1, np.uint8),
            )
        element = ELEMENT_TYPES[name_of(array.dtype)].iree_code
        return rt.HalBufferView(buffer, list(array.shape), element)

    def download(self, view: rt.HalBufferView, dtype: object = None, as_tensor: bool = True) -> Any:
        """A copy of the buffer view, on the CPU."""
        name = name_of(dtype) if dtype else BY_IREE_CODE[int(view.element_type)]
        size = math.prod(view.shape) * ELEMENT_TYPES[name].bits // 8
        return arrays.from_bytes(self.bytes_of(view, size), name, view.shape, as_tensor)

    def bytes_of(self, view: rt.HalBufferView, size: int) -> NDArray[np.uint8]:
        """A copy."""
        data = np.empty(size, np.uint8)
        if size:
            with self.current():
                source = view if self.is_hosted else self._staged(view.get_buffer())
            data[:] = source.map().asarray(data.shape, data.dtype)
        return data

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
            if is_async:
                timeline = self.hal.create_semaphore(0)
                done = rt.HalFence.create_at(timeline, 1)
                given.push_ref(rt.HalFence.create_at(timeline, 0))
                given.push_ref(done)
            context.invoke(function, given, found)
            if is_async:
                done.wait()
        if self._has_loose_workers:
            self._has_loose_workers = False
            _confine_workers()


def _confine_workers() -> None:
    """As it starts, each of IREE's workers allows itself every CPU of the machine."""
    allowed = os.sched_getaffinity(os.getpid())
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it may have ended
            if (task / "comm").read_bytes().startswith(b"iree-worker"):
                os.sched_setaffinity(int(task.name), allowed)


@functools.cache
def _cpu(process: int, threads: int, scratch_bytes: int) -> Device:
    """Workers do not survive a fork, so each process has its own. A driver reads global flags."""
    settings = {
        "task_topology_group_count": threads,
        "task_worker_local_memory": scratch_bytes,
        "task_worker_spin_us": _SPIN_MICROSECONDS,
    }
    rt.flags.parse_flags(*(f"--{name}={value}" for name, value in settings.items()))
    try:
        return Device(rt._binding.create_hal_driver(CPU).create_default_device(), CPU)
    finally:
        rt.flags.parse_flags(*(f"--{name}=0" for name in settings))


# An open lavapipe device keeps two threads spinning, so a device closes with its last user.
OPEN: weakref.WeakValueDictionary[tuple[int, str, int], Device] = weakref.WeakValueDictionary()


def device_for(
    driver: str, scratch_bytes: int = 0, number: int = 0, threads: int | None = None
) -> Device:
    if driver == CPU:
        return _cpu(
            os.getpid(), threads_for(threads).each, max(scratch_bytes, _LEAST_SCRATCH_BYTES)
        )
    if device := OPEN.get((os.getpid(), driver, number)):
        return device
    try:
        found = rt._binding.create_hal_driver(driver)
        hal = found.create_device(found.query_available_devices()[number])
    except FAULTS as error:
        raise LaunchError(
            f"there is no {driver} device: {reason(error)}",
            f"install {driver_named(driver).package}",
        ) from None
    device = OPEN[os.getpid(), driver, number] = Device(hal, driver, number)
    return device


def open_module(source: vmfb.Source, what: str = "the VMFB") -> rt.VmModule:
    """It holds one copy of the VMFB, none of whose code has run."""
    return module_in(vmfb.read(source, what), what)


def module_in(image: vmfb.Image, what: str) -> rt.VmModule:
    try:
        return rt.VmModule.wrap_buffer(instance(), image.memory)
    except FAULTS as error:
        check_release(error, what)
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


def entry_bytes(entry: rt.ParameterIndexEntry) -> NDArray[np.uint8]:
    """The memory of an entry of a parameter index, which the array keeps alive."""
    if entry.is_splat:
        pattern = np.frombuffer(entry.splat_pattern, np.uint8)
        return np.tile(pattern, entry.length // len(pattern))
    if not entry.length:
        return np.empty(0, np.uint8)
    address = np.frombuffer(entry.file_view, np.uint8).ctypes.data
    memory = (ctypes.c_uint8 * entry.length).from_address(address)
    vars(memory)["owner"] = entry.file_storage[0]
    return np.frombuffer(memory, np.uint8)


def provider_of(scope: str, weights: Mapping[str, memoryview]) -> rt.ParameterProvider:
    index = parameter_index()
    for key, data in weights.items():
        index.add_buffer(key, data)
    return index.create_provider(scope=scope)


class Context:
    """A module with its globals. Calls take turns."""

    def __init__(
        self,
        module: rt.VmModule,
        device: Device,
        providers: Sequence[rt.ParameterProvider] = (),
        what: str = "the module",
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
            check_memory(error, f"starting {what}")
            check_release(error, what)
            if device.is_hosted:
                raise
            raise LaunchError(
                f"the {device.driver} device refuses the code: {reason(error)}",
                "compile it on this machine, for this device",
            ) from None

    def _set_seed(self, seed: int | None) -> None:
        given = rt.VmVariantList(1)
        given.push_int(seeds_from(None)() if seed is None else seed)
        function = self.module.lookup_function(vmfb.SET_SEED)
        self.device.invoke(self._context, function, given, rt.VmVariantList(0), is_async=False)

    def call(
        self,
        name: str,
        inputs: Sequence[Any],
        dtypes: Sequence[object] = (),
        updated: Mapping[int, Array] | None = None,
        is_async: bool | None = None,
        seed: int | None = None,
        as_tensors: bool = True,
    ) -> list[Any]:
        """`dtypes` are the first results'. The arguments at the `updated` places are read back.

        Unless `is_async` says, the function's name tells whether it takes fences.
        """
        given, found = rt.VmVariantList(len(inputs) + 2), rt.VmVariantList(len(dtypes))
        views = {i: self.device.upload(x) for i, x in enumerate(inputs) if arrays.is_array(x)}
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
                self._set_seed(seed)
            try:
                self.device.invoke(self._context, function, given, found, is_async)
            except FAULTS as error:
                if not is_refusal(error):  # a GPU's queue may never work again
                    for key in [key for key, device in OPEN.items() if device is self.device]:
                        OPEN.pop(key, None)
                raise
            # A result may be a view of a global, which the next call changes.
            results: list[object] = []
            for i in range(len(found)):
                value, dtype = found.get_variant(i), dtypes[i] if i < len(dtypes) else None
                if isinstance(value, rt.VmRef):
                    value = self.device.download(value.deref(rt.HalBufferView), dtype, as_tensors)
                results.append(value)
        for position, target in (updated or {}).items():
            arrays.overwrite(target, self.device.bytes_of(views[position], target.nbytes))
        return results
