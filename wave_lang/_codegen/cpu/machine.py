"""What the CPU passes know of a processor."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from wave_lang._codegen.cpu.dot_instructions import Dot, dots_of
from wave_lang._ir.dtypes import DataType
from wave_lang._runtime import host
from wave_lang.errors import OptionError

# The 32-bit lanes in a vector register, and the number of such registers.
_VECTORS = {"x86-64-v4": (16, 32), "x86-64-v3": (8, 16), "x86-64-v2": (4, 16), "aarch64": (4, 32)}
# The features that bring dot instructions, in the order in which processors gained them.
_DOT_FEATURES = "asimddp", "avx_vnni", "avx512_vnni", "avx512_bf16"
# An instruction is used only beside the second feature, which marks the cores where it is fast.
_PREFERENCES = {"avx512_bf16": "sse4a"}


@dataclass(frozen=True)
class Machine:
    cpu: str
    lanes: int
    registers: int
    l2_bytes: int
    scratch_bytes: int
    """What coarsening may spend on one thread's tiles."""
    ids_per_claim: int = 1
    """How many workgroups the runtime gives a thread at once. Only the first of them gets work, so
    that threads end together."""
    blocks: tuple[tuple[str, int], ...] = ()
    """From the tuner: the capacity of a dimension's blocks."""
    lane: str | None = None
    """From the tuner: the dimension that comes first for the lanes."""
    dots: tuple[Dot, ...] = ()
    """Beyond what `cpu` promises, so only the host and a target's extensions have any."""

    def dot_for(self, operand: DataType) -> Dot:
        return next(dot for dot in self.dots if dot.operand == operand)

    @property
    def block_rows(self) -> int:
        return 6

    @property
    def block_vectors(self) -> int:
        """With `block_rows`, the microkernel's register block: three quarters of the registers."""
        return self.registers // 8

    @property
    def has_masked_loads(self) -> bool:
        return self.cpu in ("x86-64-v3", "x86-64-v4")

    @property
    def panel(self) -> int:
        return self.block_vectors * self.lanes

    @property
    def iree_flags(self) -> list[str]:
        arm = self.cpu == "aarch64"
        return [
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            f"--iree-llvmcpu-target-triple={'aarch64' if arm else 'x86_64'}-unknown-linux-gnu",
            f"--iree-llvmcpu-target-cpu={'generic' if arm else self.cpu}",
        ]


def machine_for(cpu: str, scratch_bytes: int = 4 << 20) -> Machine:
    name = host.best_cpu() if cpu == "host" else cpu
    if name not in _VECTORS:
        raise OptionError(
            "this machine is not Linux on a CPU that can be targeted"
            if cpu == "host"
            else f"target_cpu is {cpu!r}",
            f"choose one of {', '.join(_VECTORS)}",
        )
    dots = dots_of(name, host.features()) if cpu == "host" else ()
    return Machine(name, *_VECTORS[name], host.l2_bytes(), scratch_bytes, dots=dots)


def with_preferences(features: Collection[str]) -> frozenset[str]:
    """What a CPU should have, for code that needs these to be the best for it."""
    return frozenset([*features, *(x for own, x in _PREFERENCES.items() if own in features)])


def dot_sets(cpu: str) -> list[tuple[Dot, ...]]:
    """The dot instructions that machines of that level have, the most first."""
    counts = range(len(_DOT_FEATURES), 0, -1)
    found = (dots_of(cpu, with_preferences(_DOT_FEATURES[:count])) for count in counts)
    return list(filter(None, dict.fromkeys(found)))
