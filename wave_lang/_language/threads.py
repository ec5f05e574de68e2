"""Thread-level kernels, as tiles with one more dimension.

A value for each thread is a tile along `LANE`, which has `threads_per_wave` elements on any target.
Threads are spread along the dimension on grid axis 0, each with a few consecutive elements. Where a
thread's value meets that dimension, each element takes the value of the thread that has it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import sympy
from torch.fx import Node

from wave_lang._codegen.passes.placement import base
from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.graph import domain_of, location_of, op_of, operands_of, type_of
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import wave_id
from wave_lang._ir.types import Dims
from wave_lang._language.recording import Recording
from wave_lang._language.symbols import LANE
from wave_lang._language.tiling import Tiling
from wave_lang._location import caller
from wave_lang.errors import ConstraintError, ShapeError

_DEEPEST = 12


@dataclass(frozen=True)
class _Spread:
    """Each thread has `each` consecutive elements in every `chunk` of the wave's tile."""

    dim: str
    origin: Expr
    chunk: int
    each: int

    @property
    def lane(self) -> Expr:
        return (ops.coordinate(self.dim) - self.origin) % self.chunk // self.each

    @property
    def slot(self) -> Expr:
        return (ops.coordinate(self.dim) - self.origin) % self.chunk % self.each


class Threads:
    def __init__(
        self,
        trace: Recording,
        tiling: Tiling,
        add: Callable[..., Node],
        let: Callable[[str, Node], Expr],
    ) -> None:
        """`add` and `let` are the tracer's."""
        self.trace, self.tiling, self._add, self._let = trace, tiling, add, let
        self.are_named = False
        self._ids: dict[int, Expr] = {}
        self._spreads: dict[str, _Spread] = {}

    def lanes(self) -> int:
        if self.tiling.threads_per_wave is None:
            raise ConstraintError(
                "this works on single threads, but the kernel does not say how many a wave has",
                "add tkw.HardwareConstraint(threads_per_wave=64) to the constraints",
            )
        self.are_named = True
        return self.tiling.threads_per_wave

    def _size(self, value: object) -> int:
        """Before the sizes are known, any number will do."""
        return max(self.trace.resolver.index(value).value or 1, 1)

    def _on_axis(self, axis: int) -> str | None:
        groups = self.tiling.workgroups.items()
        return next((dim for dim, c in groups if c.workgroup_dim == axis and c.primary), None)

    def _wave(self, dim: str | None) -> tuple[Expr, int]:
        """The wave's number along the dimension, and the distance between waves."""
        if dim not in self.tiling.waves or dim not in self.tiling.workgroups:
            return index.ZERO, 0
        stride = self._size(self.tiling.waves[dim].tile_size)
        is_split = self._size(self.tiling.workgroups[dim].tile_size) > stride
        return wave_id(dim) if is_split else index.ZERO, stride

    def id_of(self, axis: int) -> Expr:
        if axis not in self._ids:
            trace, lanes, dim = self.trace, self.lanes(), self._on_axis(axis)
            number, stride = self._wave(dim)
            hardware = self.tiling.hardware
            stated = hardware.waves_per_block if hardware and not stride else None
            if stated and axis < len(stated) and self._size(stated[axis]) > 1:
                raise ConstraintError(
                    f"waves_per_block is {stated}, but nothing shares axis {axis} out among waves",
                    f"add a WaveConstraint for the dimension on grid axis {axis}",
                )
            trace.symbolic_dims.setdefault(LANE, (sympy.Integer(lanes), caller()))
            expr = number * lanes + ops.coordinate(LANE) if axis == 0 else number
            value = trace.builder.add(ops.Index(expr, dtypes.i64), depth=0)
            value = trace.builder.add(ops.Broadcast((LANE,)), value, depth=0)
            self._ids[axis] = self._let(f"THREAD_{axis}", value)
        return self._ids[axis]

    def _spread(self, dims: Dims) -> _Spread | None:
        """If grid axis 0 has one element for each program, threads take a tile's last dimension."""
        trace, dim = self.trace, self._on_axis(0)
        if dim is None or dim in trace.unit_dims:
            dim = next((d for d in reversed(dims) if d != LANE and d not in trace.unit_dims), None)
        if dim is None or dim not in dims:
            return None
        if dim not in self._spreads:
            sizing = self.tiling.sizing(dim)
            chunk = self._size((sizing.tile_size or 1) if sizing else trace.symbolic(dim))
            chunk = min(chunk, self._size(self.tiling.vector_shapes.get(dim, chunk)))
            stated = (self._size(n) for x, n in trace.lane_widths if domain_of(x)[-1:] == (dim,))
            number, stride = self._wave(dim)
            each = next(stated, -(-chunk // self.lanes()))
            self._spreads[dim] = _Spread(dim, base(dim) + number * stride, chunk, each)
        return self._spreads[dim]

    def check(self) -> None:
        for node, stated in self.trace.lane_widths:
            spread = self._spreads.get("".join(domain_of(node)[-1:]))
            if spread and self._size(stated) != spread.each:
                raise ConstraintError(
                    f"elements_per_thread is {stated} here, but elsewhere each thread has "
                    f"{spread.each} along {spread.dim}",
                    f"make it {spread.each}, or leave it out",
                    location_of(node),
                )

    def adapted(self, op: ops.Op, operands: tuple[Node, ...]) -> tuple[ops.Op, tuple[Node, ...]]:
        """The operation, if some of its operands have a value for each thread."""
        if (
            op.is_structural
            or op.reduced_dims
            or not any(LANE in type_of(x).dims for x in operands)
        ):
            return op, operands
        if isinstance(op, ops.Access):
            operands = tuple(self._bare(x) if LANE in type_of(x).dims else x for x in operands)
        dims = ops.union(*(type_of(x).dims for x in operands))
        if isinstance(op, ops.Access):
            # A dimension that no coordinate and no value has would only repeat the thread's work.
            used = {*dims, *(dim for expr in op.index for dim in ops.coordinates_in(expr))}
            dims = tuple(dim for dim in op.dims if dim in used)
            op = replace(op, dims=dims, bounds=tuple(b for b in op.bounds if b[0] in dims))
        elif isinstance(op, ops.Broadcast):
            dims = op.dims
        if spread := self._spread(dims):
            take = ops.Take.along(LANE, spread.lane)
            operands = tuple(self._add(take, x) if LANE in type_of(x).dims else x for x in operands)
        elif isinstance(op, ops.Access):
            op = replace(op, dims=(LANE, *dims))
        elif isinstance(op, ops.Broadcast):
            op = ops.Broadcast(tuple(dict.fromkeys((LANE, *dims))))
        return op, operands

    def _bare(self, value: Node, depth: int = 0) -> Node:
        """Without the dimensions along which it is only broadcast."""
        op, sources = op_of(value), operands_of(value)
        is_plain = isinstance(op, ops.Broadcast | ops.Elementwise | ops.Cast | ops.Select)
        if not is_plain or set(type_of(value).dims) <= {LANE} or depth > _DEEPEST:
            return value
        bare = tuple(self._bare(x, depth + 1) for x in sources)
        if isinstance(op, ops.Broadcast) and type_of(bare[0]).dims in ((), (LANE,)):
            return bare[0]
        return value if bare == sources else self.trace.builder.add(op, *bare)

    def _taken(self, value: Node, dim: str, at: Expr) -> Node:
        taken = self._add(ops.Take.along(dim, at), value)
        return self._add(ops.Broadcast(type_of(value).dims), taken)

    def from_lane(self, value: Node, partner: Callable[[Expr], Expr]) -> Node:
        if LANE in type_of(value).dims:
            return self._taken(value, LANE, partner(ops.coordinate(LANE)))
        if (spread := self._spread(type_of(value).dims)) is None:
            return value
        distance = (partner(spread.lane) - spread.lane) * spread.each
        return self._taken(value, spread.dim, ops.coordinate(spread.dim) + distance)

    def from_slots(self, value: Node, slots: Sequence[int]) -> Node:
        self.lanes()
        spread = None if LANE in type_of(value).dims else self._spread(type_of(value).dims)
        each = spread.each if spread else 1
        unknown = self.trace.resolver.unresolved.keys()
        if slots[-1] >= each and unknown.isdisjoint(self._tile_sizes()):
            raise ShapeError(
                f"this asks for element {slots[-1]} of a thread, which has {each}",
                "read the tile with a larger elements_per_thread, or lower the offset",
            )
        if spread is None:
            return value
        stride = slots[1] - slots[0] if len(slots) > 1 else 0
        distance = slots[0] + spread.slot % len(slots) * stride - spread.slot
        return self._taken(value, spread.dim, ops.coordinate(spread.dim) + distance)

    def _tile_sizes(self) -> frozenset[str]:
        """The symbols without a value that a thread's number of elements depends on."""
        trace = self.trace
        untiled = [trace.extent(dim) for dim in self._spreads if not self.tiling.is_tiled(dim)]
        return index.variables_in(untiled) | self.tiling.tile_sizing_symbols(trace)
