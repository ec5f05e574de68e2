"""A kernel on its way through the GPU passes, with what they have decided so far."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

from torch.fx import Node

from wave_lang._codegen.gpu.hardware import WARPGROUP_THREADS, Gpu, byte_size
from wave_lang._codegen.gpu.layout import Layout, lowest_bit
from wave_lang._ir import index
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.graph import Builder
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import Dimension, Kernel
from wave_lang._ir.ops import Op
from wave_lang._ir.types import Dims, show
from wave_lang.errors import ConstraintError

Row = TypeVar("Row", int, Any)
MBARRIERS = "$mbarriers"
"""Their place. Each copy of a tile that TMA fills has one, and that of a ring has two."""
PANEL_ALIGNMENT = 1024
"""The hardware's swizzles are functions of the address, and repeat after this many bytes."""


@dataclass(frozen=True)
class SharedTile:
    """Row-major, but that a row may be padded, and its columns swizzled.

    Column `c` of row `r` is at `c ^ swizzle(r)`, where `r` is the coordinate of `dims[-2]`.
    With a `panel`, it is cut into tiles of that many columns, which follow each other.
    """

    dims: Dims
    sizes: tuple[int, ...]
    dtype: DataType
    copies: int = 1
    padding: int = 0
    shifts: tuple[int, ...] = ()
    unit: int = 1
    period: int = 1
    panel: int = 0

    def in_panels(self, columns: int = 0) -> SharedTile | None:
        """As `wgmma` and TMA have it: with swizzled rows of 32, 64 or 128 bytes.

        No panel lies across a multiple of `columns`.
        """
        if len(self.dims) < 2 or self.sizes[-2] % 8:
            return None
        unit = 16 // byte_size(self.dtype)
        panel = lowest_bit(self.sizes[-1] | self.panel | columns | 8 * unit)
        if (period := panel // unit) < 2:
            return None
        shifts = (4 - period.bit_length(),)
        return replace(self, shifts=shifts, unit=unit, period=period, panel=panel)

    def swizzle(self, row: Row) -> Row:
        """Linear in the row's bits, so a thread's part and a register's can be taken apart."""
        total: Any = row * 0
        for shift in self.shifts:
            total = total ^ (row >> shift)
        return cast(Row, total % self.period * self.unit)

    @property
    def strides(self) -> tuple[int, ...]:
        sizes = (*self.sizes[:-1], *(self.panel or n + self.padding for n in self.sizes[-1:]))
        return tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))

    def offset(self, coordinates: Sequence[Row]) -> Row:
        """In elements, within one copy. It does not swizzle the column."""
        total: Any = sum(at * stride for at, stride in zip(coordinates, self.strides, strict=True))
        if self.panel and self.panel < self.sizes[-1]:
            total += coordinates[-1] // self.panel * (self.panel_elements - self.panel)
        return cast(Row, total)

    @property
    def panel_elements(self) -> int:
        return self.sizes[0] * self.strides[0] if self.sizes else 1

    @property
    def elements(self) -> int:
        """In one copy."""
        return math.prod(self.sizes) if self.panel else self.panel_elements

    @property
    def bytes(self) -> int:
        return self.copies * self.elements * byte_size(self.dtype)

    def __str__(self) -> str:
        text = f"{self.dtype}{show(self.dims)} {'x'.join(map(str, self.sizes))}"
        text += f" copies={self.copies}" * (self.copies > 1)
        text += f" padding={self.padding}" * bool(self.padding)
        text += f" panel={self.panel}" * bool(self.panel)
        if self.shifts:
            row = " ^ ".join(f"row >> {shift}" for shift in self.shifts)
            text += f" swizzle=({row}) % {self.period} * {self.unit}"
        return text


@dataclass(frozen=True)
class Place:
    """Bytes of shared memory, and the first and last operations during which they are in use."""

    block: str
    offset: int
    size: int
    first: int
    last: int

    def overlaps(self, other: Place) -> bool:
        begin, end = max(self.offset, other.offset), min(self.end, other.end)
        return self.block == other.block and begin < end

    @property
    def end(self) -> int:
        return self.offset + self.size


@dataclass(frozen=True)
class Slot:
    """An operation's place in the schedule of a loop."""

    label: str
    stage: int


@dataclass(frozen=True, kw_only=True)
class GpuKernel(Kernel):
    """A tile is the whole workgroup's. After `localise`, its coordinates count from 0."""

    gpu: Gpu
    multiples: Mapping[str, int] = field(default_factory=dict)
    """What is known to divide a variable. `x.address` is that of tensor `x`, in elements."""
    hinted_waves: Mapping[str, int] = field(default_factory=dict)
    quotients: Mapping[str, Expr] = field(default_factory=dict)
    """Variables that stand for a size divided by its known factor."""
    strides: Mapping[str, tuple[Expr, ...]] = field(default_factory=dict)
    waves: tuple[str | None, ...] = ()
    """For each bit of the wave's id, the dimension that it splits in the results of an mma."""
    warpgroup_rows: str | None = None
    """The dimension that the four waves of each warpgroup split."""
    layouts: Mapping[frozenset[str], Layout] = field(default_factory=dict)
    """The layout of most tiles with these dimensions, or with some of them."""
    shared: Mapping[str, SharedTile] = field(default_factory=dict)
    places: Mapping[str, Place] = field(default_factory=dict)
    """Of the shared tiles and the allocations."""
    schedules: tuple[tuple[str, tuple[Slot, ...]], ...] = ()
    rings: frozenset[str] = frozenset()
    """The tiles that a producer fills."""
    is_persistent: bool = False
    """Whether it may be launched on fewer workgroups, which then take the tiles in turn."""

    @property
    def threads(self) -> int:
        return self.gpu.lanes << len(self.waves)

    @property
    def launched_threads(self) -> int:
        """The producer's wave comes last. To give registers to two warpgroups, it needs a third."""
        more = WARPGROUP_THREADS if self.threads > WARPGROUP_THREADS else self.gpu.lanes
        return self.threads + more * bool(self.rings)

    @property
    def alignment(self) -> int:
        """Of the places in shared memory."""
        return PANEL_ALIGNMENT if any(tile.panel for tile in self.shared.values()) else 16

    @property
    def blocks(self) -> dict[str, int]:
        """The size of each block of shared memory, which may begin on any multiple of 16."""
        spare = self.alignment - 16
        return dict(sorted((place.block, place.end + spare) for place in self.places.values()))

    def sizes(self, dims: Iterable[str]) -> dict[str, int]:
        return {dim: self.dimensions[dim].tile for dim in dims}

    def elements(self, dims: Iterable[str]) -> int:
        return math.prod(self.sizes(dims).values())

    def remarks(self) -> Iterator[str]:
        if self.layouts:
            yield f"threads {self.threads}"
        yield from (f"layout {show(tuple(sorted(d)))} {x}" for d, x in self.layouts.items())
        yield from (f"shared {name}: {tile}" for name, tile in self.shared.items())
        yield from (f"place {name}: bytes {p.offset} to {p.end}" for name, p in self.places.items())

    def too_large(self, what: str, amount: int, limit: int, dims: Iterable[str]) -> ConstraintError:
        """The cure names the largest of these dimensions that the author knows."""
        own = [dim for dim in dims if "." not in dim] or list(self.dimensions)
        widest = max((self.dimensions[dim] for dim in own), key=lambda dim: dim.tile)
        return ConstraintError(
            f"{self.name} needs {amount:,} {what}, and the limit on {self.gpu.name} is {limit:,}",
            f"make the tile of {widest.name} smaller than {widest.tile}, with a loop if need be",
            self.location,
        )


def local_dimension(name: str, size: int) -> Dimension:
    """Its span is 0, as no step of a loop moves it."""
    return Dimension(name, index.wrap(size), size, index.ZERO)


def placed(builder: Builder, layout: Layout, op: Op, *operands: Node) -> Node:
    node = builder.add(op, *operands)
    node.meta["notes"] = {**node.meta["notes"], "layout": layout}
    return node
