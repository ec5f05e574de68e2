"""A whole kernel: its parameters, its graph and how it is tiled."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from torch import fx

from wave_lang._ir import index
from wave_lang._ir.graph import carried_of, op_of, operands_of, sources_in, walk, walk_nested
from wave_lang._ir.index import Expr
from wave_lang._ir.ops import Access, Atomic, Iterate, Read, Result, While
from wave_lang._ir.types import Assertion, Buffer, Dims, Log, Parameter
from wave_lang._location import Location

THREADS = index.var("$threads")
"""How many threads will share the grid. A CPU kernel sizes its blocks by it."""


def workgroup_id(axis: int) -> Expr:
    return index.var(f"$WG{axis}")


def wave_id(dim: str) -> Expr:
    return index.var(f"$wave.{dim}")


@dataclass(frozen=True)
class Dimension:
    """How one named dimension is shared out. A program is one wave of one workgroup."""

    name: str
    extent: Expr
    tile: int
    """The most elements that a tile holds."""
    span: Expr
    """The elements that a tile covers: `tile`, unless a target sizes blocks at run time."""
    axis: int | None = None
    """The grid axis that it follows."""
    start: Expr = index.ZERO
    """The workgroup's first coordinate."""
    waves: int = 1
    wave_stride: int = 0

    @property
    def origin(self) -> Expr:
        """The program's first coordinate, outside any loop over this dimension."""
        if self.waves == 1:
            return self.start
        return self.start + wave_id(self.name) * self.wave_stride


@dataclass(frozen=True)
class Kernel:
    name: str
    parameters: tuple[Parameter, ...]
    body: fx.Graph
    dimensions: Mapping[str, Dimension]
    grid: tuple[Expr, ...]
    dynamic: tuple[str, ...]
    """The sizes that are read from the arguments."""
    threads_per_wave: int | None = None
    largest: Mapping[str, int] = field(default_factory=dict)
    """Limits on dynamic sizes that the tiling relies on."""
    lanes: Dims = ()
    """Once a target has chosen: a tile's vector lanes run along the first of these that it has."""
    derived: Mapping[str, Expr] = field(default_factory=dict)
    """Variables that are computed once for each launch, in order, from the sizes."""
    allocations: tuple[Buffer, ...] = ()
    """Memory that each workgroup has for itself."""
    logs: tuple[Log, ...] = ()
    names_threads: bool = False
    mma_type: str | None = None
    """A hint: the matrix instruction for an mma that names none."""
    supplied: Dims = ()
    """The dimensions that are shared out although no constraint says so."""
    assertions: tuple[Assertion, ...] = ()
    """Once checks are lowered, one for each element of the last parameter, `CHECKS`."""
    checks_divisors: bool = True
    """False for a gradient's kernel, which only repeats divisions that have been checked."""
    location: Location | None = field(default=None, compare=False)
    with_most_tile: Callable[[int], Kernel] | None = field(default=None, compare=False, repr=False)
    """Builds it again, with a lower limit on the tiles that the library leaves to the target."""

    @cached_property
    def buffers(self) -> dict[str, Buffer]:
        return {p.name: p for p in self.parameters if isinstance(p, Buffer)}

    @cached_property
    def memories(self) -> dict[str, Buffer]:
        return self.buffers | {buffer.name: buffer for buffer in self.allocations}

    @cached_property
    def actual_sizes(self) -> dict[str, tuple[str, int]]:
        """The variable for the size of each axis of each tensor."""
        axes = ((b, axis) for b in self.buffers.values() for axis in range(len(b.dims)))
        return {str(buffer.actual_size(axis)): (buffer.name, axis) for buffer, axis in axes}

    @cached_property
    def changed(self) -> frozenset[str]:
        """The memories that may change while it runs."""
        accesses = (op for op in map(op_of, walk(self.body)) if isinstance(op, Access))
        return frozenset(op.memory for op in accesses if op.memory in op.writes or op.volatile)

    @cached_property
    def written(self) -> frozenset[str]:
        """The parameters that are stored to."""
        stored = (name for node in self.body.nodes for name in op_of(node).writes)
        return frozenset(self.buffers).intersection(stored)

    @cached_property
    def waits(self) -> bool:
        """Whether a workgroup may be waiting for another, so that all must run at once."""
        spinning = [
            carried_of(loop)[0]
            for node, loops in walk_nested(self.body)
            if isinstance(op := op_of(node), Read | Atomic) and op.volatile
            for loop in loops
            if isinstance(op_of(loop), While)
        ]
        # Only a loop whose end depends on changing memory can wait.
        sources, seen = sources_in(self.body) if spinning else {}, set(spinning)
        for node in spinning:
            loop = operands_of(node)[0] if isinstance(op_of(node), Result) else None
            fresh = {*sources[node], *(carried_of(loop)[:1] if loop else ())} - seen
            spinning += fresh
            seen |= fresh
        return any(isinstance(x, Access) and x.memory in self.changed for x in map(op_of, seen))

    def remarks(self) -> Iterator[str]:
        """Lines for the printer, on what a target has decided."""
        return iter(())

    def expressions(self) -> Iterator[Expr]:
        """The index expressions of the graph."""
        for node in walk(self.body):
            yield from op_of(node).expressions()

    def tiles_exactly(self, dim: Dimension) -> bool:
        """Whether the programs along the dimension's grid axis cover it once, in order."""
        if dim.axis is None or (dim.waves > 1 and dim.wave_stride != dim.tile):
            return False
        span = dim.span * dim.waves
        return dim.start == workgroup_id(dim.axis) * span and self.grid[dim.axis] == index.ceildiv(
            dim.extent, span
        )

    def steps_exactly(self, loop: Iterate) -> bool:
        """Whether the loop's steps cover its axis once."""
        dim = self.dimensions[loop.axis]
        whole = index.ceildiv(dim.extent, dim.span)
        is_shared_out = dim.axis is not None or dim.waves > 1
        return not is_shared_out and (loop.start, loop.step, loop.count) == (index.ZERO, 1, whole)


AnyKernel = TypeVar("AnyKernel", bound=Kernel)
