"""Asks Vulkan's loader about the first device, which is the one that kernels run on."""

from __future__ import annotations

import ctypes
import functools
import struct
from dataclasses import dataclass

_APPLICATION, _INSTANCE, _PROPERTIES, _SUBGROUP = 0, 1, 1000059001, 1000094000
_VERSION_1_1 = 1 << 22 | 1 << 12
# Offsets in VkPhysicalDeviceProperties2.
_NAME, _LIMITS = 36, (528, 544, 340, 344)


@dataclass(frozen=True)
class Device:
    name: str
    lanes: int
    shared_bytes: int
    threads: int
    tensor_bytes: int
    constant_bytes: int


def _structure(size: int, form: str, *values: int) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(struct.pack(form, *values), size)


@functools.cache
def first_device() -> Device | None:
    try:
        loader = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return None
    application = _structure(48, "iPPIPII", _APPLICATION, 0, 0, 0, 0, 0, _VERSION_1_1)
    request = _structure(64, "iPIP", _INSTANCE, 0, 0, ctypes.addressof(application))
    instance, device, count = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_uint32(1)
    if loader.vkCreateInstance(request, None, ctypes.byref(instance)) != 0:
        return None
    try:
        status = loader.vkEnumeratePhysicalDevices(
            instance, ctypes.byref(count), ctypes.byref(device)
        )
        if status < 0 or not count.value:
            return None
        subgroup = _structure(32, "i", _SUBGROUP)
        properties = _structure(1024, "iP", _PROPERTIES, ctypes.addressof(subgroup))
        loader.vkGetPhysicalDeviceProperties2(device, properties)
    finally:
        loader.vkDestroyInstance(instance, None)
    places = (subgroup, 16), *((properties, at) for at in _LIMITS)
    name = properties.raw[_NAME:].partition(b"\0")[0].decode(errors="replace")
    return Device(name, *(struct.unpack_from("I", data, at)[0] for data, at in places))
