"""How a tensor may be used."""

from wave_lang._language.annotations import AddressSpace, KernelBufferUsage

__all__ = ["AddressSpace", "KernelBufferUsage"]
