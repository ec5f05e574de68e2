"""Manual schedules. One only reorders work on a GPU, so the available targets never run it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from wave_lang.errors import KernelError, SignatureError


@dataclass(frozen=True)
class WaveSchedule:
    function: Callable[[], Any]


def wave_schedule() -> Callable[[Callable[[], Any]], WaveSchedule]:
    """Make a schedule of a function, for the third argument of `wave_compile`."""

    def decorate(function: Callable[[], Any]) -> WaveSchedule:
        if not callable(function):
            raise SignatureError(f"{function!r} is no schedule", "decorate a function")
        return WaveSchedule(function)

    return decorate


def _word(name: str) -> Callable[..., Any]:
    def outside_a_schedule(*args: Any, **kwargs: Any) -> NoReturn:
        raise KernelError(
            f"{name} is used outside a schedule",
            "move it into a function decorated with @wave_schedule.wave_schedule()",
        )

    outside_a_schedule.__name__ = outside_a_schedule.__qualname__ = name
    return outside_a_schedule


cluster = _word("cluster")
filter_nodes = _word("filter_nodes")
get_node_by_tag = _word("get_node_by_tag")
get_node_by_tag_and_type = _word("get_node_by_tag_and_type")
insert_after = _word("insert_after")
insert_at_end = _word("insert_at_end")
insert_at_start = _word("insert_at_start")
insert_before = _word("insert_before")
partition_by_address_space = _word("partition_by_address_space")
partition_by_dim = _word("partition_by_dim")
pipeline = _word("pipeline")
reorder_graph = _word("reorder_graph")
stagger = _word("stagger")
unroll = _word("unroll")

MMA = _word("MMA")
Read = _word("Read")
SchedulingBarrier = _word("SchedulingBarrier")
SetWavePrio = _word("SetWavePrio")
SharedMemoryBarrier = _word("SharedMemoryBarrier")
WorkgroupBarrier = _word("WorkgroupBarrier")
Write = _word("Write")
