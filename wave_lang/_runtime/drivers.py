"""Launches PTX through CUDA's driver and AMD code objects through HIP, on PyTorch's own streams."""

from __future__ import annotations

import ctypes
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from wave_lang.errors import LaunchError

_MOST_DYNAMIC_SHARED = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_NO_MEMORY = 2  # the status, of both drivers
_AMD = (
    *("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1101", "gfx1102", "gfx1103"),
    *("gfx1150", "gfx1151", "gfx1200", "gfx1201"),
)
_NVIDIA = 120, 100, 90, 89, 86, 80, 75
_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}  # CUtensorMapDataType, by size
_SWIZZLES = {32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle
_L2_128_BYTES = 2  # CUtensorMapL2promotion
_MAP_BYTES, _MOST_KEPT_MAPS = 128, 256


@functools.cache
def targets_for(index: int) -> tuple[str, ...]:
    """Those whose code runs on this `cuda` device, the default first."""
    found = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return tuple(name for name in _AMD if name == found.gcnArchName.partition(":")[0])
    capability = 10 * found.major + found.minor
    targets = (f"sm_{least}" for least in _NVIDIA if capability >= least)
    return (*targets, *["sm_90a"] * (capability == 90))


def shared_bytes_for(target: str) -> int | None:
    """The least that a workgroup may have on NVIDIA's cards in use, whose own target this is."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    own = (i for i in range(count) if target.startswith("sm_") and targets_for(i)[:1] == (target,))
    cards: Iterator[Any] = map(torch.cuda.get_device_properties, own)
    return min((x.shared_memory_per_block_optin for x in cards), default=None)


def card_for(target: str) -> str | None:
    """The model of PyTorch's current card, if it runs that code."""
    if torch.cuda.is_available() and target in targets_for(torch.cuda.current_device()):
        return torch.cuda.get_device_name()
    return None


def allows_tf32() -> bool:
    """As `torch.set_float32_matmul_precision` and PyTorch's other settings for it say."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def visible_target() -> str | None:
    targets = targets_for(torch.cuda.current_device()) if torch.cuda.is_available() else ()
    return targets[0] if targets else None


@functools.cache
def _library(is_amd: bool) -> ctypes.CDLL:
    """HIP must be the copy that PyTorch has loaded, or its streams would mean nothing."""
    name = "libamdhip64.so" if is_amd else "libcuda.so.1"
    mapped = (
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    )
    try:
        return ctypes.CDLL(next((path for path in mapped if name in os.path.basename(path)), name))
    except OSError as error:
        raise LaunchError(f"the GPU's driver cannot be loaded: {error}", "install it") from None


@dataclass(frozen=True)
class TensorMap:
    """How TMA sees the `tensor`th tensor. Axes begin with the one that has no stride."""

    tensor: int
    element_bytes: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    box: tuple[int, ...]

    def arguments(self, pointers: Sequence[int]) -> tuple[Any, ...]:
        """Those of `cuTensorMapEncodeTiled`, after the first. The swizzle spans a box's row."""
        rank, swizzle = len(self.sizes), _SWIZZLES[self.box[0] * self.element_bytes]
        layout = self.sizes, self.strides, self.box, (1,) * rank
        modes = 0, swizzle, _L2_128_BYTES, 0  # no interleaving, and zeros outside
        return _UNSIGNED[self.element_bytes], rank, pointers[self.tensor], *layout, *modes


class Device:
    """One that PyTorch calls `cuda`, as its driver sees it."""

    def __init__(self, target: str, index: int) -> None:
        self.target, self.is_amd, self.index = target, target.startswith("gfx"), index
        self.library, self._context = _library(self.is_amd), ctypes.c_void_p()
        if not self.is_amd:
            ordinal = ctypes.c_int()
            self.call("Init", 0)
            self.call("DeviceGet", ctypes.byref(ordinal), index)
            self.call("DevicePrimaryCtxRetain", ctypes.byref(self._context), ordinal)

    def call(self, name: str, *arguments: object, what: str = "") -> None:
        name = ("hip" if self.is_amd else "cu") + name
        if status := getattr(self.library, name)(*arguments):
            raise LaunchError(
                f"{name} failed for {what or f'code for {self.target}'} with status {status}"
                + ": the GPU ran out of memory" * (status == _NO_MEMORY),
                "free some of its memory"
                if status == _NO_MEMORY
                else "check that the target suits this card, and that its driver is recent",
            )

    @contextmanager
    def current(self) -> Iterator[ctypes.c_void_p]:
        """Makes it this thread's, and gives PyTorch's stream on it."""
        before, stream = ctypes.c_int(), torch.cuda.current_stream(self.index).cuda_stream
        if self.is_amd:
            self.call("GetDevice", ctypes.byref(before))
            self.call("SetDevice", self.index)
        else:
            self.call("CtxPushCurrent_v2", self._context)
        try:
            yield ctypes.c_void_p(stream)
        finally:
            if self.is_amd:
                self.call("SetDevice", before)
            else:
                self.call("CtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def load(self, image: bytes) -> ctypes.c_void_p:
        """Gives the module of PTX or of a code object."""
        with self.current():
            self.call("ModuleLoadData", ctypes.byref(module := ctypes.c_void_p()), image + b"\0")
        return module


class Function:
    """A kernel. It takes pointers to tensors, 32-bit constants, and tensor maps."""

    def __init__(
        self,
        device: Device,
        module: ctypes.c_void_p,
        symbol: str,
        block: Sequence[int],
        shared_bytes: int,
    ) -> None:
        self._device, self._symbol, self._block = device, symbol, block
        # AMD's code states its own shared memory.
        self._shared_bytes, self._handle = 0 if device.is_amd else shared_bytes, ctypes.c_void_p()
        self._encoded = functools.lru_cache(_MOST_KEPT_MAPS)(self._encode)
        with device.current():
            found = ctypes.byref(self._handle)
            device.call("ModuleGetFunction", found, module, symbol.encode(), what=symbol)
            if self._shared_bytes > 48 << 10:
                self._allow_shared()

    def _allow_shared(self) -> None:
        library, size = self._device.library, self._shared_bytes
        if library.cuFuncSetAttribute(self._handle, _MOST_DYNAMIC_SHARED, size):
            raise LaunchError(
                f"{self._symbol} was compiled for {self._device.target}, and needs {size:,} bytes "
                "of shared memory, which this card does not allow",
                "leave the target out, or name the card's own",
            )

    @functools.cached_property
    def at_once(self) -> int:
        """How many of its workgroups an NVIDIA card can hold."""
        each, size = ctypes.c_int(), ctypes.c_size_t(self._shared_bytes)
        with self._device.current():
            asked = ctypes.byref(each), self._handle, math.prod(self._block), size
            self._device.call(
                "OccupancyMaxActiveBlocksPerMultiprocessor", *asked, what=self._symbol
            )
        card = torch.cuda.get_device_properties(self._device.index)
        return max(each.value, 1) * int(card.multi_processor_count)

    def _encode(
        self, kind: int, rank: int, pointer: int, *rest: Any
    ) -> ctypes.Array[ctypes.c_char]:
        room = ctypes.create_string_buffer(2 * _MAP_BYTES)
        aligned = -ctypes.addressof(room) % _MAP_BYTES
        encoded = (ctypes.c_char * _MAP_BYTES).from_buffer(room, aligned)
        types = ctypes.c_uint64, ctypes.c_uint64, ctypes.c_uint32, ctypes.c_uint32
        arrays = ((own * len(x))(*x) for own, x in zip(types, rest, strict=False))
        address = ctypes.c_void_p(pointer)
        self._device.call("TensorMapEncodeTiled", encoded, kind, rank, address, *arrays, *rest[4:])
        return encoded

    def launcher(
        self, grid: Sequence[int], tensors: int, constants: Sequence[int], maps: Sequence[int] = ()
    ) -> Callable[[list[Any], ctypes.c_void_p], None]:
        """It takes pointers and a stream, in one thread at a time, whose device must be this."""
        count = tensors + len(constants)
        values = (ctypes.c_uint64 * count)(*[0] * tensors, *constants)
        first = ctypes.addressof(values)
        places = (ctypes.c_void_p * (count + len(maps)))(*range(first, first + 8 * count, 8), *maps)
        name = "ModuleLaunchKernel" if self._device.is_amd else "LaunchKernel"
        shape = self._handle, *grid, *self._block, self._shared_bytes

        def launch(pointers: list[Any], stream: ctypes.c_void_p) -> None:
            values[:tensors] = pointers
            self._device.call(name, *shape, stream, places, None, what=self._symbol)

        return launch

    def launch(
        self,
        grid: Sequence[int],
        pointers: Sequence[int],
        constants: Sequence[int],
        maps: Sequence[TensorMap] = (),
    ) -> None:
        """On PyTorch's current stream. It does not wait."""
        with self._device.current() as stream:
            encoded = [self._encoded(*x.arguments(pointers)) for x in maps]
            addresses = list(map(ctypes.addressof, encoded))
            self.launcher(grid, len(pointers), constants, addresses)([*pointers], stream)
