"""A rewriter for the passes that write tile code of their own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Generic

from torch import fx
from torch.fx import Node

from wave_lang._ir import dtypes, functions, index, ops
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.graph import Rewriter, type_of
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import AnyKernel, Dimension
from wave_lang._ir.types import Buffer, Dims, TileType

NO_LIMIT = index.wrap(2**31 - 1)
"""A reduction with this limit takes its whole tile."""

Operand = Node | float


class KernelRewriter(Rewriter, Generic[AnyKernel]):
    """It knows where each tile lies, and can add dimensions and memory to the kernel."""

    def __init__(self, kernel: AnyKernel) -> None:
        super().__init__()
        self.kernel = kernel
        self.dimensions = dict(kernel.dimensions)
        self.allocations = {buffer.name: buffer for buffer in kernel.allocations}
        self.open_loops: dict[str, ops.Iterate] = {}
        self._numbers = itertools.count()

    def rewritten(self) -> AnyKernel:
        self.run(self.kernel.body)
        return self.built()

    def built(self) -> AnyKernel:
        allocations = tuple(self.allocations.values())
        return replace(
            self.kernel, body=self.regions[0], dimensions=self.dimensions, allocations=allocations
        )

    def copy(self, node: Node, op: ops.Op, operands: Sequence[Node]) -> Node:
        if not isinstance(op, ops.Iterate):
            return super().copy(node, op, operands)
        with self.inside(op):
            return super().copy(node, op, operands)

    # Coordinates

    @contextmanager
    def inside(self, loop: ops.Iterate) -> Iterator[None]:
        self.open_loops[loop.axis] = loop
        yield
        del self.open_loops[loop.axis]

    def origin(self, dim: str) -> Expr:
        """The first coordinate of the tile, at this point of the kernel."""
        tiled = self.dimensions[dim]
        if loop := self.open_loops.get(dim):
            return tiled.origin + loop.start + ops.step_number(dim) * tiled.span * loop.step
        return tiled.origin

    def local(self, dim: str) -> Expr:
        """An element's position in its tile."""
        return ops.coordinate(dim) - self.origin(dim)

    def tile(self, dim: str) -> int:
        return self.dimensions[dim].tile

    def new_dimension(self, stem: str, tile: int) -> str:
        name, size = self.unused(stem, self.dimensions), index.wrap(tile)
        self.dimensions[name] = Dimension(name, size, tile, size)
        return name

    def unused(self, stem: str, taken: Mapping[str, object]) -> str:
        return next(name for n in self._numbers if (name := f"{stem}.{n}") not in taken)

    # Values. A number takes the dtype of the tile beside it.

    def constant(self, value: float, dtype: DataType) -> Node:
        return self.add(
            ops.Constant(repr(float(value) if dtypes.is_float(dtype) else value), dtype)
        )

    def _alike(self, operands: Sequence[Operand]) -> list[Node]:
        dtype = next(type_of(x).dtype for x in operands if isinstance(x, Node))
        return [x if isinstance(x, Node) else self.constant(x, dtype) for x in operands]

    def apply(self, function: functions.Function, *operands: Operand) -> Node:
        return self.add(ops.Elementwise(function), *self._alike(operands))

    def select(self, condition: Node, a: Operand, b: Operand) -> Node:
        return self.add(ops.Select(), condition, *self._alike([a, b]))

    def cast(self, x: Node, dtype: DataType) -> Node:
        return x if type_of(x).dtype == dtype else self.add(ops.Cast(dtype), x)

    def integer(self, expr: Expr, dtype: DataType = dtypes.i32) -> Node:
        return self.add(ops.Index(expr, dtype))

    def holds(self, predicate: Expr) -> Node:
        return self.integer(predicate, dtypes.i1)

    def below(self, dim: str, limit: Expr) -> Node:
        return self.holds(index.less(ops.coordinate(dim), limit))

    def reduce(
        self, reduction: functions.Reduction, x: Node, dim: str, limit: Expr = NO_LIMIT
    ) -> Node:
        return self.add(ops.Reduce(dim, limit, reduction), x)

    def combine(self, combiner: ops.Combiner, arguments: Sequence[Node]) -> list[Node]:
        return combiner.combine(arguments, lambda op, operands: self.add(op, *operands))

    # Loops

    def loop(
        self,
        op: ops.Iterate,
        first: Sequence[Node],
        body: Callable[[list[Node]], Sequence[Node]],
        types: Sequence[TileType] = (),
    ) -> list[Node]:
        """`op` has any body. The carried values have the `types` given, or else the first ones'."""
        slots, before = list(enumerate(types or map(type_of, first))), (self.location, self.notes)
        with self.inside(op), self.region() as graph:
            self.add(ops.Yield(), *body([self.add(ops.Carried(*slot)) for slot in slots]))
        self.location, self.notes = before
        node = self.add(replace(op, body=graph), *first)
        return [self.add(ops.Result(*slot), node) for slot in slots]

    def counted(self, count: Expr | int, reverse: bool = False) -> ops.Iterate:
        """A loop that moves no tile."""
        axis = self.new_dimension("$steps", 1)
        return ops.Iterate(fx.Graph(), axis, index.ONE, count=index.wrap(count), reverse=reverse)

    # Memory

    def allocate(self, stem: str, dims: Dims, dtype: DataType) -> Buffer:
        """The workgroup's own, with room for one tile."""
        name, sizes = self.unused(stem, self.allocations), map(self.tile, dims)
        buffer = Buffer(name, dims, tuple(map(index.wrap, sizes)), dtype, True, is_initialised=True)
        self.allocations[name] = replace(buffer, location=self.location)
        return buffer

    def at(self, buffer: Buffer, places: Mapping[str, Expr] | None = None) -> tuple[Expr, ...]:
        """In such an allocation: each element's own position, except along the `places`."""
        return tuple((places or {}).get(dim) or self.local(dim) for dim in buffer.dims)

    def store(self, buffer: Buffer, value: Node) -> None:
        write = ops.Write(
            buffer.name, buffer.dtype, buffer.dims, self.at(buffer), (), in_range=True
        )
        self.add(write, value)

    def load(self, buffer: Buffer) -> Node:
        read = ops.Read(buffer.name, buffer.dtype, buffer.dims, self.at(buffer), (), in_range=True)
        return self.add(read)


def storable(dtype: DataType) -> DataType:
    """A dtype that memory can hold, and that keeps every value of this one."""
    if dtype in (dtypes.i1, dtypes.i4):
        return dtypes.i32
    return dtypes.i64 if dtype == dtypes.index else dtypes.widened(dtype)
