"""What a plan needs of PyTorch: a GPU's memory, as tensors of bytes."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 64
"""Of every address that IREE's code is given."""
_PATTERNS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Card:
    index: int

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.index)

    def is_capturing(self) -> bool:
        """Whether the current stream only records, for a CUDA graph."""
        with torch.cuda.device(self.index):
            return torch.cuda.is_current_stream_capturing()

    def holds(self, x: Tensor) -> bool:
        return x.device == self.device

    def allocate(self, size: int) -> Tensor:
        """It may become state, which a call outside `inference_mode` must be able to change."""
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            return torch.empty(size, dtype=torch.uint8, device=self.device)

    def copy(self, x: Tensor) -> Tensor:
        """Of its elements, in order."""
        data = self.allocate(x.numel() * x.itemsize)
        data.view(x.dtype).view(x.shape).copy_(x)
        return data

    def upload(self, data: memoryview) -> Tensor:
        own = torch.from_numpy(np.array(data.cast("B"), np.uint8))
        return self.allocate(len(own)).copy_(own)

    def download(self, data: Tensor) -> bytes:
        """It waits for the stream."""
        return data.cpu().numpy().tobytes()


@dataclass(eq=False)
class Allocation:
    data: Tensor | memoryview
    """The second is in the file, or is an external weight."""
    owner: str = "constant"
    """Or else the "call", the "state", or the "caller" of whose argument it is."""


@dataclass(frozen=True)
class Buffer:
    """A range of an allocation, which may be a tensor."""

    allocation: Allocation
    offset: int
    length: int
    shape: tuple[int, ...] = ()
    element_type: int = 0

    @staticmethod
    def of(data: Tensor | memoryview, owner: str = "constant") -> Buffer:
        return Buffer(Allocation(data, owner), 0, len(data))

    def part(self, offset: int, length: int = -1) -> Buffer:
        length = self.length - offset if length in (-1, 2**64 - 1) else length
        if not 0 <= length <= self.length - offset:
            raise IndexError(f"{length} bytes from {offset} overhang a buffer of {self.length}")
        return replace(self, offset=self.offset + offset, length=length)

    def overlaps(self, other: object) -> bool:
        if not isinstance(other, Buffer) or other.allocation is not self.allocation:
            return False
        return -other.length < other.offset - self.offset < self.length

    @property
    def on_card(self) -> Tensor:
        assert isinstance(self.allocation.data, Tensor)
        return self.allocation.data[self.offset : self.offset + self.length]

    @property
    def address(self) -> int:
        assert isinstance(self.allocation.data, Tensor)
        return self.allocation.data.data_ptr() + self.offset

    @property
    def on_host(self) -> memoryview:
        assert isinstance(self.allocation.data, memoryview)
        return self.allocation.data[self.offset : self.offset + self.length]

    @property
    def text(self) -> str:
        return str(self.on_host, "utf-8")


def fill(data: Tensor, pattern: int, width: int) -> None:
    bits = (pattern % 256**width).to_bytes(width, "little")
    data.view(_PATTERNS[width]).fill_(int.from_bytes(bits, "little", signed=True))
