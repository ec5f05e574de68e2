"""The types in a kernel's annotations and mappings."""

from wave_lang.frontend.annotations import AddressSpace, Memory
from wave_lang.frontend.mapping import IndexMapping
from wave_lang.language.tiles import Register

__all__ = ["AddressSpace", "IndexMapping", "Memory", "Register"]
