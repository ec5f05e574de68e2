"""What a compiled kernel uses of its machine."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    """A count is None where only a driver knows it: on Vulkan, and on NVIDIA without `ptxas`."""

    name: str
    target: str
    threads: int
    """In a workgroup."""
    registers: int | None
    """Vector registers, in a thread."""
    spills: int | None
    """Registers that are stored to the stack."""
    shared_bytes: int
    """On a CPU, a thread's scratch memory."""
    bank_conflicts: Mapping[str, float] = field(default_factory=dict)
    """For each shared tile, the cycles of its accesses over the least possible: 1 is none."""
    picture: str = field(default="", repr=False)

    def __str__(self) -> str:
        conflicts = (f"{name} {x:.3g}-way" for name, x in self.bank_conflicts.items() if x > 1)
        rows = {
            "threads": self.threads,
            "registers": "unknown" if self.registers is None else self.registers,
            "spills": "unknown" if self.spills is None else self.spills,
            "shared memory": f"{self.shared_bytes:,} bytes",
            "bank conflicts": ", ".join(conflicts) or "none",
        }
        lines = (f"  {label:<16}{value}" for label, value in rows.items())
        return "\n".join([f"{self.name} for {self.target}", *lines, "", self.picture]).strip()
