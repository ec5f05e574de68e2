"""One thread's view of the kernel that is being emitted: its registers and its coordinates."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce

from torch.fx import Node

from wave_lang._codegen.gpu import guards
from wave_lang._codegen.gpu.code import GpuCode
from wave_lang._codegen.gpu.kernel import GpuKernel
from wave_lang._codegen.gpu.layout import Bit, Layout, Point, layout_of
from wave_lang._codegen.mlir import arithmetic
from wave_lang._codegen.mlir.code import MemRef, Value
from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.graph import type_of
from wave_lang._ir.index import Expr
from wave_lang._ir.types import Dims


class Registers:
    """A thread's elements of one tile. Each is computed when it is first asked for.

    They have the type that memory holds them in, but for an `i1`.
    """

    def __init__(self, dims: Dims, compute: Callable[[Point], Value] | None = None) -> None:
        self.dims, self._compute = dims, compute
        self._values: dict[tuple[int, ...], Value] = {}

    def __getitem__(self, point: Point) -> Value:
        key = tuple([point[dim] for dim in self.dims])
        if key not in self._values:
            assert self._compute is not None
            self._values[key] = self._compute(dict(zip(self.dims, key, strict=True)))
        return self._values[key]

    def __setitem__(self, point: Point, value: Value) -> None:
        self._values[tuple([point[dim] for dim in self.dims])] = value

    def fill(self, points: Iterable[Point], values: Iterable[Value]) -> None:
        for point, value in zip(points, values, strict=True):
            self[point] = value


class Thread:
    def __init__(self, code: GpuCode, kernel: GpuKernel) -> None:
        self.code, self.kernel, self.gpu = code, kernel, kernel.gpu
        self.registers: dict[Node, Registers] = {}
        self.memories: dict[str, tuple[MemRef, int]] = {}
        """Each with the position of its first element."""
        self.ranges: dict[str, index.Interval] = {}
        self._parts: dict[tuple[Layout, str | None], Expr] = {}
        self._wide: dict[tuple[Value, DataType], Value] = {}

    def points(self, node: Node, without: Iterable[Bit] = ()) -> Iterator[Point]:
        return layout_of(node).points(self.kernel.sizes(type_of(node).dims), without)

    def part(self, layout: Layout, dim: str | None) -> Expr:
        """The thread's part of a coordinate. For None, it is 0 in just one thread with a copy."""
        if (layout, dim) not in self._parts:
            positions = [
                (position, bit[1] if bit else 1 << position)
                for position, bit in enumerate(layout.bits)
                if (bit and bit[0]) == dim
            ]
            part = self._parts[layout, dim] = self.code.thread_part(positions)
            for name in part.variables:
                sizes = [weight for _, weight in positions]
                self.ranges[name] = 0, sum(sizes) // min(sizes)
        return self._parts[layout, dim]

    def variables(
        self, layout: Layout, point: Point, operands: Sequence[Node] = ()
    ) -> dict[str, Expr]:
        """The coordinates and the dynamic values of one element."""
        values = {f"@{dim}": self.part(layout, dim) + offset for dim, offset in point.items()}
        for position, operand in enumerate(operands):
            value = self.code.to_index(self.registers[operand][point])
            values[str(ops.operand(position))] = self.code.variable(value, signed=True)
        return values

    def mask(self, conditions: Iterable[Expr], values: Mapping[str, Expr]) -> Value | None:
        """Whether all the guards hold, or None if they must."""
        code, tests = self.code, []
        for guard in guards.needed((x.substitute(values) for x in conditions), self.ranges):
            if guard.terms and all(factor < 0 for _, factor in guard.terms):
                tests.append(code.compare("sgt", code.index(guard.offset - guard), guard.offset))
            else:
                tests.append(code.compare("slt", code.index(guard - guard.offset), -guard.offset))
        tests.sort(key=lambda test: test.depth)
        return reduce(lambda a, b: code.op("arith.andi", a, b), tests) if tests else None

    def wide(self, x: Value, dtype: DataType) -> Value:
        """In the type that arithmetic is done in."""
        if dtype == dtypes.i1:
            return x
        return self._wide.get((x, dtype)) or arithmetic.from_memory(self.code, x, dtype)

    def narrow(self, x: Value, dtype: DataType, is_rounded: bool = False) -> Value:
        if dtype == dtypes.i1 or dtype == dtypes.f16:
            return self.code.convert("truncf", x, dtype.name)
        if dtype == dtypes.bf16 and not is_rounded and (bits := self.code.to_bf16(x)):
            return bits
        x = x if is_rounded else arithmetic.rounded(self.code, x, dtype)
        held = arithmetic.to_memory(self.code, x, dtype)
        self._wide[held, dtype] = x
        return held

    def to_memory(self, x: Value) -> Value:
        return self.code.convert("extui", x, "i8") if x.element == "i1" else x

    def from_memory(self, x: Value, dtype: DataType) -> Value:
        return self.code.compare("ne", x, 0) if dtype == dtypes.i1 else x
