"""What a call has done on the card, which one with the same shapes and scalars only repeats."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from wave_lang._runtime.gpu.card import Allocation, Buffer

MOST_ALLOCATIONS = 64
"""A script holds them all to its end, where a long loop would have freed each in its turn."""
_MOST_SCRIPTS = 64
_RELEASED = memoryview(b"")


@dataclass
class Script:
    arguments: Sequence[object]
    allocations: list[Allocation] = field(default_factory=list)
    effects: list[Callable[[Any], object]] = field(default_factory=list)
    """Each takes the call, and finds its memory in the allocations."""
    results: Sequence[object] = ()

    def repeat(self, call: object, arguments: Sequence[object]) -> Sequence[object]:
        for own, given in zip(self.arguments, arguments, strict=True):
            if isinstance(own, Buffer) and isinstance(given, Buffer):
                vars(own.allocation).update(vars(given.allocation))
        for effect in self.effects:
            effect(call)
        return self.results

    def release(self) -> None:
        given = (x.allocation for x in self.arguments if isinstance(x, Buffer))
        for allocation in (*given, *self.allocations):
            allocation.data = _RELEASED


class Scripts(dict[Hashable, Script]):
    """A call takes its script out, so that no two threads share one."""

    def keep(self, key: Hashable, script: Script) -> None:
        script.release()
        if len(self) >= _MOST_SCRIPTS:
            self.clear()
        self[key] = script
