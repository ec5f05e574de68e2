"""Which thread of a workgroup holds which elements of a tile.

Each bit of a thread's id supplies one bit of one coordinate, or none, in which case threads hold
copies. A thread has a register for every value of the coordinates' other bits. So an element's
coordinate is the sum of a thread's part and a register's offset.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import cast

from torch.fx import Node

Bit = tuple[str, int]
"""A dimension and a power of two."""
Point = Mapping[str, int]
"""A register, as its offset along each dimension."""


def lowest_bit(number: int) -> int:
    return number & -number


def power_of_two_above(number: int) -> int:
    return 1 << (number - 1).bit_length()


def weights(first: int, end: int) -> list[int]:
    """The powers of two from `first` that are below `end`."""
    return [1 << n for n in range(first.bit_length() - 1, (end - 1).bit_length())]


@dataclass(frozen=True)
class Layout:
    bits: tuple[Bit | None, ...]
    """For each bit of the thread id, lowest first: the lane's, and then the wave's."""
    vector: tuple[Bit, ...] = field(default=(), compare=False)
    """The bits of the registers that are best kept together, in their order."""

    def __str__(self) -> str:
        return "<" + " ".join(f"{b[0]}:{b[1]}" if b else "-" for b in self.bits) + ">"

    def onto(self, dims: Collection[str]) -> Layout:
        """The layout in which a tile with fewer dimensions broadcasts to this one for free."""
        return Layout(
            tuple(bit if bit and bit[0] in dims else None for bit in self.bits),
            tuple(bit for bit in self.vector if bit[0] in dims),
        )

    def mask(self, dim: str) -> int:
        """The bits of a coordinate that the thread id supplies."""
        return sum(bit[1] for bit in self.bits if bit and bit[0] == dim)

    def run(self, dim: str, size: int) -> int:
        """How many consecutive elements along the dimension each thread has."""
        return lowest_bit(self.mask(dim) | size)

    def offsets(self, dim: str, size: int) -> list[int]:
        mask = self.mask(dim)
        return [offset for offset in range(size) if not offset & mask]

    def points(self, sizes: Mapping[str, int], without: Iterable[Bit] = ()) -> Iterator[Point]:
        """Every register, or those in which the bits `without` are 0."""
        wider = Layout((*self.bits, *without))
        offsets = (wider.offsets(dim, size) for dim, size in sizes.items())
        return (dict(zip(sizes, x, strict=True)) for x in itertools.product(*offsets))

    def count(self, sizes: Mapping[str, int]) -> int:
        """The number of registers."""
        total = 1
        for dim, size in sizes.items():
            total *= size >> self.mask(dim).bit_count()
        return total


def group(point: Point, bits: Iterable[Bit]) -> list[Point]:
    """The registers that differ from this one in these bits, the first varying fastest."""
    points = [point]
    for dim, weight in bits:
        points += [{**other, dim: other[dim] + weight} for other in points]
    return points


def layout_of(node: Node) -> Layout:
    """Of the node's result or, if it has none, of what it stores."""
    return cast(Layout, node.meta["notes"]["layout"])
