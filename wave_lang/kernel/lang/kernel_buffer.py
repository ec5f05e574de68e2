"""How a tensor may be used."""

from wave_lang.frontend.annotations import AddressSpace, KernelBufferUsage

__all__ = ["AddressSpace", "KernelBufferUsage"]
