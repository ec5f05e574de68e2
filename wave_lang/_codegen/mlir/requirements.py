"""What a CPU executable asks of the machine that runs it."""

from __future__ import annotations

from dataclasses import dataclass

from wave_lang._codegen import iree_text

ALIGNMENT = 64
"""Of each allocation in a worker's local memory."""


@dataclass
class Requirements:
    features: frozenset[str] = frozenset()
    """CPU features beyond those of the level that it is compiled for, as Linux names them."""
    local_memory_bytes: int = 0
    """What IREE's runtime must reserve on each worker, with room for alignment."""

    def allocate(self, elements: int, bits: int) -> None:
        self.local_memory_bytes += elements * bits // 8 + ALIGNMENT

    def use(self, feature: str) -> None:
        self.features |= {feature}


def read_requirements(text: str) -> Requirements:
    """Only for text that a user has supplied. Generated code has `Executable.requirements`."""
    found = Requirements(frozenset(iree_text.features_needed_by(text)))
    for elements, bits in iree_text.local_allocations_in(text):
        found.allocate(elements, bits)
    return found
