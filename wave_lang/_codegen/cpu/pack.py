"""Lays out the operands of each mma for the microkernel.

The operand that has the lane is packed into panels. The other is broadcast from where it lies,
unless it first has to be computed, widened or transposed. For a dot instruction, both are
packed into words.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch.fx import Node

from wave_lang._codegen.cpu.lanes import lane_of
from wave_lang._codegen.cpu.layout import (
    Pattern,
    consecutive_dim,
    pattern,
    runs_along,
    strided_address,
)
from wave_lang._codegen.cpu.machine import Machine
from wave_lang._codegen.passes.tiling_legality import resizable_dims
from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.graph import Rewriter, op_as, op_of, operands_of, type_of, walk
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Panels

_SHORTEST_RUN, _LONGEST_RUN, _LONGEST_UNROLLED = 3, 768, 27
WORKERS = index.var("$workers")
"""The number of threads, in a kernel that has prepacked weights."""


def pack_operands(kernel: Kernel, machine: Machine) -> Kernel:
    """Needs lanes. Gives `Pack` operations, and a `Panels` layout to each weight to prepack."""
    packer = _Packer(kernel, machine)
    body = packer.run(kernel.body)
    parameters = tuple(packer.buffers.get(p.name, p) for p in kernel.parameters)
    return replace(kernel, body=body, parameters=parameters)


class _Packer(Rewriter):
    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        super().__init__()
        self.kernel, self.machine = kernel, machine
        self.buffers = dict(kernel.memories)
        self.resizable = resizable_dims(kernel)

    def visit(self, node: Node, operands: list[Node]) -> Node:
        op = op_of(node)
        if isinstance(op, ops.Mma):
            pack_for = self._words_for if self._suits_dots(node, op) else self._pack_for
            for position, old in enumerate(operands_of(node)[:2]):
                if pack := pack_for(node, op, old):
                    operands[position] = self.add(pack, operands[position])
        if isinstance(op, ops.Yield):
            # Carried values are updated in place, so two that trade places need a copy.
            for position, value in enumerate(operands):
                source = op_of(value)
                if isinstance(source, ops.Carried) and source.position != position:
                    operands[position] = self.add(ops.Pack(None), value)
        return self.copy(node, op, operands)

    def _suits_dots(self, mma: Node, op: ops.Mma) -> bool:
        """Both operands are then copied, so each must serve many multiply-adds."""
        kernel, lane, operands = self.kernel, lane_of(self.kernel, mma), operands_of(mma)[:2]
        kinds = type_of(operands[0]).dtype, dtypes.widened(type_of(mma).dtype)
        in_lanes = [x for x in operands if lane in type_of(x).dims]
        has_dot = any(kinds == (dot.operand, dot.accumulator) for dot in self.machine.dots)
        if len(in_lanes) != 1 or not has_dot:
            return False
        rows = [d for d in op.dims if d in kernel.lanes and d not in type_of(in_lanes[0]).dims]
        return (
            bool(rows)
            and op.dim in kernel.lanes
            and all(op.dim in type_of(x).dims for x in operands)
        )

    def _words_for(self, mma: Node, op: ops.Mma, operand: Node) -> ops.Pack | None:
        lane, tile, read = lane_of(self.kernel, mma), type_of(operand), read_behind(operand)
        words = partial(ops.PackWords, dim=op.dim, limit=op.limit, dtype=tile.dtype)
        if lane in tile.dims:
            # A constant lies as it does for a CPU without the instruction, so one copy serves both.
            if read and self._is_plain(read) and len(read.users) == len(operand.users) == 1:
                self._store_in_panels(read, lane)
            return words(lane, panels=True)
        along = consecutive_dim(self.kernel, read) if read else lane_of(self.kernel, operand)
        is_batch = all(along in type_of(x).dims for x in operands_of(mma)[:2])
        return words(along if along in self.kernel.lanes and not is_batch else op.dim)

    def _pack_for(self, mma: Node, op: ops.Mma, operand: Node) -> ops.Pack | None:
        lane, read = lane_of(self.kernel, mma), read_behind(operand)
        plain = read is not None and self._is_plain(read)
        if lane not in type_of(operand).dims:
            dtype = type_of(operand).dtype
            along = consecutive_dim(self.kernel, read) if read is not None else None
            if read is operand and dtype == dtypes.widened(dtype) and self._is_window(read, op.dim):
                return None
            if read is not None and along != op.dim and op.dim in self.resizable:
                return ops.Pack(op.dim)  # each of many steps would touch another cache line
            if plain and read is operand and dtype == dtypes.widened(dtype):
                return None
            return ops.Pack(along)
        assert lane is not None
        if read is not None and plain:
            if len(read.users) == len(operand.users) == 1 and self._store_in_panels(read, lane):
                return None
            others = (d for d in op.dims if d not in type_of(operand).dims)
            reused = any(dim in self.kernel.lanes for dim in others)
            if not reused and pattern(self.kernel, read, lane) == Pattern.DIRECT:
                return None
        return ops.Pack(lane, panels=True)

    def _is_plain(self, read: Node) -> bool:
        """Whether it can be repeated at any time, and needs no check within the extents."""
        op = op_as(ops.Read, read)
        extents = tuple(self.kernel.dimensions[dim].extent for dim in op.dims)
        shape = self.buffers[op.memory].shape
        return (
            op.is_permutation
            and op.when == index.ONE
            and op.memory not in self.kernel.changed
            and op.bounds == tuple(zip(op.dims, extents, strict=True))
            and all(shape[op.index.index(ops.coordinate(d))] == e for d, e in op.bounds)
        )

    def _is_window(self, read: Node, depth: str) -> bool:
        """Whether it is an im2col matrix that needs no checks, so the k loop can walk it."""
        op = op_as(ops.Read, read)
        address = strided_address(self.buffers[op.memory], op.index)
        is_straight = address.slope(str(ops.coordinate(depth))) == index.ONE
        extents = tuple(self.kernel.dimensions[dim].extent for dim in op.dims)
        return (
            op.in_range
            and op.when == index.ONE
            and not operands_of(read)
            and op.memory not in self.kernel.changed
            and op.bounds == tuple(zip(op.dims, extents, strict=True))
            and depth in self.resizable
            and (is_straight or _as_window(self.kernel, read, depth) is not None)
        )

    def _store_in_panels(self, read: Node, lane: str) -> bool:
        """Asks for a constant to be prepacked, if no other access would mind."""
        op = op_as(ops.Read, read)
        buffer = self.buffers[op.memory]
        readers = [
            n for n in walk(self.kernel.body) if getattr(n.target, "memory", "") == op.memory
        ]
        dim = self.kernel.dimensions[lane]
        is_whole = dim.axis is None and dim.extent.value == dim.tile and dim.origin == index.ZERO
        aligned = is_whole or (lane in self.resizable and dim.axis is not None)
        static = all(size.value for size in buffer.shape)
        by_name = op.index == tuple(map(ops.coordinate, buffer.dims))
        if not (buffer.constant and readers == [read] and aligned and static and by_name):
            return False
        layout = Panels(buffer.dims.index(lane), self.machine.panel)
        self.buffers[op.memory] = replace(buffer, layout=layout)
        return True


class Window(NamedTuple):
    """An im2col matrix that the k loop reads in place, a run of the depth at a time."""

    read: Node
    run: int
    is_unrolled: bool
    """Whether a run is one iteration, with constant offsets. Otherwise it is consecutive."""


def _as_window(kernel: Kernel, read: Node, depth: str) -> Window | None:
    op, along = op_as(ops.Read, read), ops.coordinate(depth)
    runs = runs_along(strided_address(kernel.memories[op.memory], op.index), str(along))
    extent = kernel.dimensions[depth].extent
    if runs is None or runs.position != along or extent % runs.period != index.ZERO:
        return None
    if runs.period <= _LONGEST_UNROLLED and runs.period % runs.length == 0 and runs.length < 8:
        return Window(read, runs.period, True)
    run = max(n for n in range(1, _LONGEST_RUN + 1) if runs.length % n == 0)
    return Window(read, run, False) if runs.slope == 1 and run >= _SHORTEST_RUN else None


def window_of(kernel: Kernel, mma: Node) -> Window | None:
    depth, lane = op_as(ops.Mma, mma).dim, lane_of(kernel, mma)
    reads = (x for x in operands_of(mma)[:2] if isinstance(op_of(x), ops.Read))
    windows = (_as_window(kernel, x, depth) for x in reads if lane not in type_of(x).dims)
    return next(filter(None, windows), None)


def prepacked_reads(kernel: Kernel, mma: Node) -> list[ops.Read]:
    """The reads by which the mma takes a prepacked weight, without a copy."""
    if isinstance(op_of(operands_of(mma)[0]), ops.PackWords):
        return []
    reads = (op_as(ops.Read, read) for read in map(read_behind, operands_of(mma)[:2]) if read)
    return [op for op in reads if isinstance(kernel.memories[op.memory].layout, Panels)]


def read_behind(node: Node) -> Node | None:
    """The read that the node is, or is a cast or a copy of."""
    while isinstance(op_of(node), ops.Cast | ops.Squeeze | ops.Pack):
        (node,) = operands_of(node)
    return node if isinstance(op_of(node), ops.Read) else None
