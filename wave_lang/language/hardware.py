"""Operations that speak of a GPU: hints, which change no result, and those on single threads.

A workgroup's waves always see each other's accesses in program order, so a barrier adds nothing.
"""

from __future__ import annotations

from enum import Enum
from typing import Any, NoReturn

from wave_lang.errors import UnsupportedError
from wave_lang.frontend.tracer import Tile, current


def workgroup_barrier(*, tag: str | None = None) -> None:
    current()


def shared_memory_barrier(wait_async_ops: bool = False, *, tag: str | None = None) -> None:
    current()


def shared_memory_barrier_signal(
    barId: int = 0, tensor_wait: bool = False, ds_wait: bool = True, *, tag: str | None = None
) -> None:
    current()


def shared_memory_barrier_wait(barId: int = 0, *, tag: str | None = None) -> None:
    current()


def memory_counter_wait(
    load: Any = None, store: Any = None, ds: Any = None, exp: Any = None, *, tag: str | None = None
) -> None:
    current()


memory_counter_wait_barrier = memory_counter_wait


def tensor_counter_wait(count: int = 0, *, tag: str | None = None) -> None:
    current()


def set_wave_prio(priority: int, *, tag: str | None = None) -> None:
    current()


def tag(expr: Tile, tag_name: Any) -> Tile:
    """Name the result of an operator for a manual schedule."""
    return Tile(current().node(expr, "the operand of tag"))


class ShuffleMode(Enum):
    XOR = 0
    DOWN = 1
    UP = 2
    IDX = 3


def _refuse(name: str, cure: str) -> NoReturn:
    raise UnsupportedError(
        f"{name} works on a thread's part of a tile, and the available targets on whole tiles", cure
    )


def shuffle(arg: Tile, offset: Any, width: Any, mode: Any, *, tag: str | None = None) -> Tile:
    _refuse("shuffle", "combine elements with tkw.sum, tkw.max or tkw.cumsum")


def extract(register_: Tile, offset: Any, *, tag: str | None = None) -> Tile:
    _refuse("extract", "pick elements with an IndexMapping")


def extract_slice(
    register_: Tile, offset: Any, size: Any, stride: Any, *, tag: str | None = None
) -> Tile:
    _refuse("extract_slice", "pick elements with an IndexMapping")
