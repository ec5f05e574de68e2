"""What differs among the drivers of IREE's runtime."""

from __future__ import annotations

from typing import NamedTuple

CPU = "local-task"


class Driver(NamedTuple):
    target: str | None = None
    """The one that it runs, unless that depends on the card."""
    is_hosted: bool = False
    """Whether its memory and its threads are the process's own."""
    is_pytorchs: bool = False
    """Whether its devices are those that PyTorch calls `cuda`, by the same numbers."""
    needs_cuda_context: bool = False
    package: str = "the GPU's driver"


_KNOWN = {
    CPU: Driver("cpu", is_hosted=True),
    "local-sync": Driver("cpu", is_hosted=True),
    "vulkan": Driver("vulkan", package="the GPU's driver, or Debian's mesa-vulkan-drivers"),
    "cuda": Driver(is_pytorchs=True, needs_cuda_context=True),
}


def driver_named(name: str) -> Driver:
    return _KNOWN.get(name, Driver(is_pytorchs=True))
