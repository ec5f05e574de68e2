"""The operations that GPU passes add to the tile graph. Users' schedule files hold their names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from wave_lang._codegen.gpu.hardware import Instruction
from wave_lang._codegen.gpu.layout import Bit
from wave_lang._ir import index, ops
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.index import Expr
from wave_lang._ir.types import Dims, TileType


@dataclass(frozen=True)
class OnTile(ops.Op):
    """Concerns a tile in shared memory. If that has several copies, `slot` counts round them."""

    tile: str
    slot: Expr = field(default=index.ZERO, kw_only=True)

    @property
    def writes(self) -> frozenset[str]:
        return frozenset([self.tile])


@dataclass(frozen=True)
class Stage(OnTile):
    """Stores its operand in shared memory."""

    def expressions(self) -> Iterator[Expr]:
        yield self.slot


@dataclass(frozen=True)
class Fetch(OnTile):
    """Loads a tile from shared memory. `at` gives the coordinates that are not its own."""

    type: TileType = field(repr=False)
    at: tuple[tuple[str, Expr], ...] = ()

    def result(self, operands: Sequence[TileType]) -> TileType:
        return self.type

    def expressions(self) -> Iterator[Expr]:
        yield self.slot
        yield from (expr for _, expr in self.at)

    @property
    def reads(self) -> frozenset[str]:
        return frozenset([self.tile])

    @property
    def writes(self) -> frozenset[str]:
        return frozenset()


@dataclass(frozen=True)
class Copy(OnTile, ops.Access):
    """Starts a read that goes straight to shared memory, `width` elements for each thread."""

    width: int

    def expressions(self) -> Iterator[Expr]:
        yield self.slot
        yield from super().expressions()

    @property
    def reads(self) -> frozenset[str]:
        return frozenset([self.memory])


@dataclass(frozen=True)
class Wait(OnTile):
    """Waits for this thread's `Copy` to the tile. `pending` later ones may still be under way."""

    pending: int = 0

    def expressions(self) -> Iterator[Expr]:
        yield self.slot


@dataclass(frozen=True)
class TmaCopy(Copy):
    """One thread starts it, and TMA makes it. What lies past the axes' `extents` reads as 0."""

    extents: tuple[Expr, ...]
    name = "boxcopy"


@dataclass(frozen=True)
class TmaWait(Wait):
    """Waits for a `TmaCopy`, which needs exactly one. Every thread then sees the whole tile."""

    name = "boxwait"


@dataclass(frozen=True)
class Release(OnTile):
    """Lets the producer fill a ring's copy again: that of the last wait, or one `age` before."""

    age: int = 0
    when: Expr = index.ONE

    def expressions(self) -> Iterator[Expr]:
        yield self.when


@dataclass(frozen=True)
class Drain(ops.Op):
    """Waits for every `Copy` of this thread, which are to these tiles."""

    tiles: tuple[str, ...]

    @property
    def writes(self) -> frozenset[str]:
        return frozenset(self.tiles)


@dataclass(frozen=True)
class Barrier(ops.Op):
    """It orders accesses to shared memory and, with `tensors`, to tensors too."""

    tensors: bool = False

    @property
    def is_volatile(self) -> bool:
        return True


@dataclass(frozen=True)
class Turn(ops.Op):
    """One of the two barriers around a matmul in a staggered loop, which together are one."""

    is_end: bool = False

    @property
    def is_volatile(self) -> bool:
        return True


@dataclass(frozen=True)
class HalfBarrier(ops.Op):
    """Only the waves that run late have it, before a staggered loop, or the others, after it."""

    is_late: bool

    @property
    def is_volatile(self) -> bool:
        return True


@dataclass(frozen=True)
class Fence(ops.Op):
    """Puts this thread's accesses to shared memory before later ones by `wgmma` and TMA."""

    @property
    def is_volatile(self) -> bool:
        return True


@dataclass(frozen=True)
class Convert(ops.Op):
    """The same tile in another layout, by exchanges within each wave."""

    def result(self, operands: Sequence[TileType]) -> TileType:
        return operands[0]


@dataclass(frozen=True)
class Partial(ops.Reduce):
    """Reduces within each wave. The result has the dimension `waves`, with an element for each."""

    waves: str

    @property
    def name(self) -> str:
        return f"partial_{self.reduction.name}"

    def result(self, operands: Sequence[TileType]) -> TileType:
        total = super().result(operands)
        return TileType((*total.dims, self.waves), total.dtype)


@dataclass(frozen=True)
class WaveScan(ops.Scan):
    """Prefix sums within each wave, plus the total of the waves before it.

    The second operand has the prefix sums of the waves' totals, along its last dimension.
    """


@dataclass(frozen=True)
class Multiply(ops.Op):
    """An mma by one instruction, whose m, n and k run along `axes`.

    The operands are a, b and the accumulator, and then the scales of a and b if it takes those.
    """

    instruction: Instruction
    axes: tuple[str, str, str]
    limit: Expr
    dims: Dims
    dtype: DataType
    fragments: tuple[tuple[Bit, ...], ...] = field(default=(), repr=False)
    """Once there are layouts, the bits of the registers in one instruction's a, b and result."""
    half: int | None = None
    """Which half of the depth it adds, if not all."""

    def result(self, operands: Sequence[TileType]) -> TileType:
        return TileType(self.dims, self.dtype)

    def expressions(self) -> Iterator[Expr]:
        yield self.limit

    def axis(self, letter: str) -> str:
        return self.axes["mnk".index(letter)]


@dataclass(frozen=True, kw_only=True)
class WarpgroupMultiply(Multiply):
    """A `wgmma` of `width` columns at a time, which reads its operands from shared `tiles`.

    If a's tile is "", a is the first operand. The accumulator is the last.
    """

    tiles: tuple[str, ...]
    width: int
    slots: tuple[Expr, ...] = (index.ZERO, index.ZERO)
    is_awaited: bool = True
    """Otherwise it waits only for that of the step before, and its loop for the last."""
    name = "groupmultiply"

    def expressions(self) -> Iterator[Expr]:
        yield from self.slots
        yield from super().expressions()

    @property
    def reads(self) -> frozenset[str]:
        return frozenset(filter(None, self.tiles))
