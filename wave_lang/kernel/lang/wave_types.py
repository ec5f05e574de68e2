"""The types in a kernel's annotations and mappings."""

from wave_lang._language.annotations import AddressSpace, Memory
from wave_lang._language.mapping import IndexMapping
from wave_lang._language.ops.tiles import Register

__all__ = ["AddressSpace", "IndexMapping", "Memory", "Register"]
