"""Operations that speak of a GPU: hints, which change no result, and those on single threads.

A workgroup's waves always see each other's accesses in program order, so a barrier adds nothing.
"""

from collections.abc import Sequence
from enum import Enum

from wave_lang._ir import index
from wave_lang._ir.index import Expr
from wave_lang._language.symbols import IndexLike
from wave_lang._language.tracer import Tile, current, is_number
from wave_lang.errors import DTypeError, ShapeError

Static = IndexLike | Sequence[IndexLike]
"""A number that is known when compiling. A list of one stands for its item."""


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
    load: int | None = None,
    store: int | None = None,
    ds: int | None = None,
    exp: int | None = None,
    *,
    tag: str | None = None,
) -> None:
    current()


memory_counter_wait_barrier = memory_counter_wait


def tensor_counter_wait(count: int = 0, *, tag: str | None = None) -> None:
    current()


def set_wave_prio(priority: int, *, tag: str | None = None) -> None:
    current()


def tag(expr: Tile, tag_name: object) -> Tile:
    """Name the result of an operator for a manual schedule."""
    current().node(expr, "the operand of tag").meta["notes"] = {"tag": str(tag_name)}
    return expr


class ShuffleMode(Enum):
    XOR = 0
    DOWN = 1
    UP = 2
    IDX = 3


def _number(value: object, what: str, least: int) -> int:
    value = value[0] if isinstance(value, list | tuple) and len(value) == 1 else value
    number = current().resolver.index(value).value if is_number(value) else None
    if number is None or number < least:
        raise DTypeError(
            f"{what} is {value!r}", f"give a whole number from {least} that is known when compiling"
        )
    return number


def shuffle(
    arg: Tile, offset: Static, width: Static, mode: ShuffleMode, *, tag: str | None = None
) -> Tile:
    """Each thread gets the elements of another in its group of `width` lanes.

    A thread whose partner would be outside the group keeps its own.
    """
    trace = current()
    node, lanes = trace.node(arg, "the operand of shuffle"), trace.threads.lanes()
    distance, group = _number(offset, "the offset of shuffle", 0), _number(width, "its width", 1)
    if not isinstance(mode, ShuffleMode):
        raise DTypeError(f"the mode of shuffle is {mode!r}", "use a member of tkw.ShuffleMode")
    if lanes % group:
        raise ShapeError(
            f"the width of shuffle is {group}, but a wave has {lanes} threads",
            f"choose a divisor of {lanes}",
        )

    def partner(lane: Expr) -> Expr:
        own = lane % group
        bits = (1 << n for n in range(distance.bit_length()) if distance >> n & 1)
        other: Expr = {
            ShuffleMode.XOR: own + sum(bit - 2 * bit * (own // bit % 2) for bit in bits),
            ShuffleMode.DOWN: own + distance,
            ShuffleMode.UP: own - distance,
            ShuffleMode.IDX: index.wrap(distance % group),
        }[mode]
        is_inside = index.less(-1, other) * index.less(other, group)
        return index.wrap(lane + is_inside * (other - own))

    with trace.tagged(tag):
        return Tile(trace.threads.from_lane(node, partner))


def extract(register_: Tile, offset: Static, *, tag: str | None = None) -> Tile:
    """Each thread's element number `offset`, in the place of all of its elements."""
    return extract_slice(register_, offset, 1, 1, tag=tag)


def extract_slice(
    register_: Tile, offset: Static, size: Static, stride: Static, *, tag: str | None = None
) -> Tile:
    """`size` of each thread's elements, `stride` apart, repeated in the place of all of them."""
    trace = current()
    node, first = trace.node(register_, "the tile"), _number(offset, "the offset", 0)
    count, step = _number(size, "the size", 1), _number(stride, "the stride", 1)
    with trace.tagged(tag):
        return Tile(trace.threads.from_slots(node, range(first, first + count * step, step)))
