"""What an author may ask of the order of a loop's work. Only a target that pipelines reads it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from wave_lang._ir import ops
from wave_lang._location import Location

COSTS = {
    "READ_GLOBAL_DELAY": 48,
    "GLOBAL_TO_SHARED_DELAY": 48,
    "WRITE_GLOBAL_DELAY": 1,
    "READ_SHARED_DELAY": 4,
    "WRITE_SHARED_DELAY": 4,
    "MMA_DELAY": 2,
    "VALU_DELAY": 0,
    "SHUFFLE_DELAY": 4,
    "GLOBAL_MEMORY_UNITS": 1,
    "SHARED_MEMORY_UNITS": 1,
    "MMA_UNITS": 1,
    "VALU_UNITS": 4,
    "SHUFFLE_UNITS": 2,
}
"""The unit of time is about one matrix instruction."""


@dataclass(frozen=True)
class Hint(ops.Op):
    """A wave's priority or, without one, a line that LLVM moves no instruction across."""

    priority: int | None = None

    @property
    def is_volatile(self) -> bool:
        return True


@dataclass(frozen=True)
class Selection:
    """The operations that come of those with a tag."""

    tag: str
    kind: str | None = None
    is_shared: bool | None = None
    location: Location | None = field(default=None, compare=False, repr=False)


@dataclass
class LoopSchedule:
    loop: Selection
    stages: list[list[list[Selection]]] = field(default_factory=list)
    """Each stage has groups, and the first groups of all stages run before the second."""
    order: list[Selection | Hint] = field(default_factory=list)
    is_staggered: bool = False

    def selections(self) -> Iterator[Selection]:
        yield self.loop
        yield from (x for stage in self.stages for group in stage for x in group)
        yield from (x for x in self.order if isinstance(x, Selection))


@dataclass(frozen=True)
class Scheduling:
    kind: str = "NONE"
    """The name of a `SchedulingType`."""
    copies: int | None = None
    """Of each tile that is staged ahead, at least."""
    costs: Mapping[str, int] = field(default_factory=dict)
    manual: Sequence[LoopSchedule] = ()
    edited: str | None = None
    """The text of `override_schedule`."""
    edited_path: str = field(default="", repr=False)
    with_hints: bool = False
