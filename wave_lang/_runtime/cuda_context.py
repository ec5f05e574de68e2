"""IREE's CUDA driver expects its context to be current, but sets it only where a device opens."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from wave_lang.errors import LaunchError

_API_VERSION = 11030


class PrimaryContext:
    """That of one device, which IREE and PyTorch both use."""

    def __init__(self, number: int) -> None:
        # This name finds the copy that IREE has loaded, and it too asks for functions this way.
        self._find = ctypes.CDLL("libcuda.so").cuGetProcAddress
        self._handle, device = ctypes.c_void_p(), ctypes.c_int()
        self._call("cuDeviceGet", ctypes.byref(device), number)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._handle), device)

    def _call(self, name: str, *arguments: object) -> None:
        address = ctypes.c_void_p()
        status = self._find(name.encode(), ctypes.byref(address), _API_VERSION, ctypes.c_uint64(0))
        if status or (status := ctypes.CFUNCTYPE(ctypes.c_int)(address.value or 0)(*arguments)):
            raise LaunchError(
                f"{name} failed with status {status}",
                "check that the driver is recent, and that this process was not forked after "
                "CUDA had started",
            )

    @contextmanager
    def current(self) -> Iterator[None]:
        """A context that the thread had comes back, as it is what PyTorch calls the device."""
        self._call("cuCtxGetCurrent", ctypes.byref(before := ctypes.c_void_p()))
        self._call("cuCtxSetCurrent", self._handle)
        try:
            yield
        finally:
            if before:
                self._call("cuCtxSetCurrent", before)
