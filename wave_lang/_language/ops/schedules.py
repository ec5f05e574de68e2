"""Manual schedules. The function of one runs when a kernel is compiled for a GPU.

Its words only describe operations, by tag. The scheduler finds them once it has whole tiles and
their traffic through shared memory, and it places the barriers itself.
"""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Self

from wave_lang._codegen.scheduling import Hint, LoopSchedule, Selection
from wave_lang._language.symbols import GLOBAL_ADDRESS_SPACE, SHARED_ADDRESS_SPACE, IndexExpr
from wave_lang._location import caller
from wave_lang.errors import KernelError, SignatureError

_LOOPS: ContextVar[dict[str, LoopSchedule]] = ContextVar("loops")


@dataclass(frozen=True)
class WaveSchedule:
    function: Callable[[], object]


def wave_schedule() -> Callable[[Callable[[], object]], WaveSchedule]:
    """Make a schedule of a function, for the third argument of `wave_compile`."""

    def decorate(function: Callable[[], object]) -> WaveSchedule:
        if not callable(function):
            raise SignatureError(f"{function!r} is no schedule", "decorate a function")
        return WaveSchedule(function)

    return decorate


def loops_of(schedule: object) -> tuple[LoopSchedule, ...]:
    if schedule is None:
        return ()
    if not isinstance(schedule, WaveSchedule):
        raise SignatureError(
            f"the schedule is {schedule!r}",
            "pass a function decorated with @wave_schedule.wave_schedule()",
        )
    token = _LOOPS.set({})
    try:
        schedule.function()
        return tuple(_LOOPS.get().values())
    finally:
        _LOOPS.reset(token)


def _inside(word: str) -> dict[str, LoopSchedule]:
    if (loops := _LOOPS.get(None)) is None:
        raise KernelError(
            f"{word} is used outside a schedule",
            "move it into a function decorated with @wave_schedule.wave_schedule()",
        )
    return loops


def _items(word: str, nested: object) -> Iterator[Selection | Hint]:
    _inside(word)
    if isinstance(nested, Selection | Hint):
        yield nested
    elif isinstance(nested, list | tuple):
        yield from (item for part in nested for item in _items(word, part))
    else:
        raise KernelError(f"{word} got {nested!r}", "pass what tkw.get_node_by_tag returns")


def _selections(word: str, nested: object) -> list[Selection]:
    return [item for item in _items(word, nested) if isinstance(item, Selection)]


def _loop(word: str, loop: object) -> LoopSchedule:
    found = _selections(word, loop.KERNEL if isinstance(loop, _Pipeline) else loop)
    if len(found) != 1:
        raise KernelError(f"{word} needs one loop", "pass tkw.get_node_by_tag of an iterate's tag")
    return _inside(word).setdefault(found[0].tag, LoopSchedule(found[0]))


class Read:
    """As a `node_type`: reads of tensors, and fetches from shared memory."""


class Write:
    """As a `node_type`: writes to tensors, and stores in shared memory."""


class MMA:
    """As a `node_type`."""


def get_node_by_tag(tag: str) -> list[Selection]:
    _inside("get_node_by_tag")
    return [Selection(str(tag), location=caller())]


def get_node_by_tag_and_type(tag: str, node_type: type) -> list[Selection]:
    _inside("get_node_by_tag_and_type")
    return filter_nodes(get_node_by_tag(tag), node_type=node_type)


def filter_nodes(
    nodes: object, subgraph: object = None, node_type: type | None = None
) -> list[Selection]:
    """A prologue follows its loop's order, so `subgraph` changes nothing."""
    found = _selections("filter_nodes", nodes)
    if node_type is None:
        return found
    if node_type not in (Read, Write, MMA):
        raise KernelError(f"the node type is {node_type!r}", "use tkw.Read, tkw.Write or tkw.MMA")
    kind = node_type.__name__
    return [replace(x, kind=kind) for x in found if x.kind in (None, kind)]


def partition_by_address_space(
    node: object, address_space: IndexExpr
) -> tuple[list[Selection], ...]:
    """The accesses to that space, and the others."""
    found = _selections("partition_by_address_space", node)
    if address_space not in (GLOBAL_ADDRESS_SPACE, SHARED_ADDRESS_SPACE):
        raise KernelError(
            f"the address space is {address_space!r}",
            "use GLOBAL_ADDRESS_SPACE or SHARED_ADDRESS_SPACE",
        )
    first = bool(address_space == SHARED_ADDRESS_SPACE)
    return tuple(
        [replace(x, is_shared=is_shared) for x in found if x.is_shared in (None, is_shared)]
        for is_shared in (first, not first)
    )


def partition_by_dim(
    nodes: object, dim: IndexExpr, num_partitions: int
) -> tuple[list[Selection], ...]:
    """Tiles stay whole, so an operation runs where the first of its parts is placed."""
    if not isinstance(num_partitions, int) or num_partitions < 1:
        raise KernelError(f"num_partitions is {num_partitions!r}", "give at least 1")
    return (_selections("partition_by_dim", nodes),) * num_partitions


class _Pipeline:
    def __init__(self, schedule: LoopSchedule) -> None:
        self._schedule = schedule
        self.KERNEL = self.PROLOGUE = self.EPILOGUE = [schedule.loop]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def set_stage(self, nodes: Sequence[object]) -> None:
        """Add a stage that works one step behind the last. Each item is a group of operations."""
        list(_items("set_stage", nodes))
        self._schedule.stages.append([_selections("set_stage", group) for group in nodes])


def pipeline(iterate: object) -> _Pipeline:
    return _Pipeline(_loop("pipeline", iterate))


def cluster(ops: object) -> list[Selection | Hint]:
    return list(_items("cluster", ops))


def reorder_graph(loop: object, clusters: object) -> None:
    _loop("reorder_graph", loop).order = list(_items("reorder_graph", clusters))


def stagger(loop: object) -> None:
    """On CDNA, half of the waves multiply while the others move data."""
    _loop("stagger", loop).is_staggered = True


def SchedulingBarrier(operations: object = ()) -> Hint:
    _inside("SchedulingBarrier")
    return Hint()


def SetWavePrio(priority: int) -> Hint:
    _inside("SetWavePrio")
    if priority not in range(4):
        raise KernelError(f"the priority is {priority!r}", "give 0, 1, 2 or 3")
    return Hint(int(priority))


def _hint(word: str) -> Callable[..., list[Selection]]:
    """For a word that places barriers, or that rearranges parts of tiles."""

    def accepted(*args: object, **kwargs: object) -> list[Selection]:
        _inside(word)
        return []

    accepted.__name__ = accepted.__qualname__ = word
    return accepted


SharedMemoryBarrier = _hint("SharedMemoryBarrier")
WorkgroupBarrier = _hint("WorkgroupBarrier")
insert_after = _hint("insert_after")
insert_at_end = _hint("insert_at_end")
insert_at_start = _hint("insert_at_start")
insert_before = _hint("insert_before")
unroll = _hint("unroll")
