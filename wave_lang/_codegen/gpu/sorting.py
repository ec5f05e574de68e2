"""Expands sorts into a bitonic network, whose exchanges go through shared memory.

The first few of a long row are found one at a time. More are selected by a search for the last
one's key, which needs only reductions, and are then sorted among themselves.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from torch.fx import Node

from wave_lang._codegen.gpu.kernel import GpuKernel
from wave_lang._codegen.passes.building import NO_LIMIT, KernelRewriter, storable
from wave_lang._codegen.passes.simplify import simplify
from wave_lang._ir import dtypes, index, ops
from wave_lang._ir import functions as f
from wave_lang._ir.graph import op_of, operands_of, type_of, walk
from wave_lang._ir.index import Expr
from wave_lang._ir.types import Buffer, Dims, TileType

_FEW = 8


def expand_sorts(kernel: GpuKernel) -> GpuKernel:
    """Needs final tiles. Gives a graph without `Sort`."""
    if not any(isinstance(op_of(node), ops.Sort) for node in walk(kernel.body)):
        return kernel
    return simplify(_Expander(kernel).rewritten())


class _Expander(KernelRewriter[GpuKernel]):
    def __init__(self, kernel: GpuKernel) -> None:
        super().__init__(kernel)
        self.orders: dict[tuple[object, ...], tuple[Node, ...]] = {}
        """What has been found of a key's order, for all the payloads that follow it."""

    def visit(self, node: Node, operands: list[Node]) -> Node:
        if not isinstance(op := op_of(node), ops.Sort):
            return self.copy(node, op, operands)
        key, payload = operands
        dtype, inside = type_of(payload).dtype, self.below(op.dim, op.limit)
        rows = tuple(dim for dim in type_of(key).dims if dim != op.dim)
        key = self.select(inside, key, dtypes.limits(type_of(key).dtype)[1])
        payload = self.select(inside, self.cast(payload, storable(dtype)), 0)
        name = (self.regions[-1], op, operands_of(node)[0])
        if not isinstance(op, ops.PartialSort):
            order = self.orders.get(name) or (self._network(key, rows, op.dim),)
            found = self._gathered(payload, op.dim, order[0])
        elif (count := min(op.count.interval()[1], self.tile(op.dim))) <= _FEW:
            order = self.orders.get(name) or self._one_at_a_time(key, op.dim, int(count))
            found = self._picked(payload, op, order)
        else:
            order, found = self._selected(key, payload, rows, op, int(count), self.orders.get(name))
        self.orders[name] = order
        return self.cast(found, dtype)

    def _positions(self, dim: str) -> Node:
        return self.integer(self.local(dim))

    def _stored(self, value: Node, dims: Dims) -> Buffer:
        buffer = self.allocate("sort", dims, type_of(value).dtype)
        self.store(buffer, value)
        return buffer

    def _gathered(self, value: Node, dim: str, positions: Node) -> Node:
        """The elements of the value at these positions along `dim`, or 0 outside its tile."""
        others = tuple(d for d in type_of(value).dims if d != dim)
        return self._fetched(self._stored(value, (*others, dim)), positions)

    def _fetched(self, buffer: Buffer, positions: Node) -> Node:
        at = self.at(buffer, {buffer.dims[-1]: ops.operand(0)})
        dims = ops.union(buffer.dims[:-1], type_of(positions).dims)
        return self.add(ops.Read(buffer.name, buffer.dtype, dims, at, ()), positions)

    def _network(self, key: Node, rows: Dims, dim: str) -> Node:
        """The position of the element with each rank.

        A merge begins by mirroring its block, so every exchange puts the smaller first, and a
        partner past the end of the tile can be left out.
        """
        dims, levels = (*rows, dim), (self.tile(dim) - 1).bit_length()
        here, apply = self._positions(dim), self.apply

        def exchange(carried: list[Node]) -> list[Node]:
            key, place, block, stride = carried
            is_mirror = apply(f.EQ, apply(f.ADD, stride, stride), block)
            partner = apply(f.XOR, here, self.select(is_mirror, apply(f.SUB, block, 1), stride))
            stored = [self._stored(x, dims) for x in (key, place)]
            their_key, their_place = (self._fetched(x, partner) for x in stored)
            is_tie_lost = apply(f.AND, apply(f.EQ, their_key, key), apply(f.LT, their_place, place))
            is_smaller = apply(f.OR, apply(f.LT, their_key, key), is_tie_lost)
            is_wrong = apply(f.EQ, is_smaller, apply(f.LT, here, partner))
            trades = apply(f.AND, is_wrong, apply(f.LT, partner, self.tile(dim)))
            is_merged = apply(f.EQ, stride, 1)
            return [
                self.select(trades, their_key, key),
                self.select(trades, their_place, place),
                self.select(is_merged, apply(f.ADD, block, block), block),
                self.select(is_merged, block, apply(f.SHIFT_RIGHT, stride, 1)),
            ]

        first = [key, here, self.constant(2, dtypes.i32), self.constant(1, dtypes.i32)]
        types = [TileType(dims, type_of(x).dtype) for x in first[:2]] + [*map(type_of, first[2:])]
        return self.loop(self.counted(levels * (levels + 1) // 2), first, exchange, types)[1]

    def _rank(self, op: ops.PartialSort) -> Expr:
        return ops.coordinate(op.into) + op.first

    def _one_at_a_time(self, key: Node, dim: str, count: int) -> tuple[Node, ...]:
        """For each rank, a truth for each element: whether it is the one."""
        here, apply, found = self._positions(dim), self.apply, []
        highest, is_left = dtypes.limits(type_of(key).dtype)[1], self.constant(1, dtypes.i1)
        for _ in range(count):
            least = self.reduce(f.MIN, self.select(is_left, key, highest), dim)
            is_least = apply(f.AND, is_left, apply(f.EQ, key, least))
            first = self.reduce(f.MIN, self.select(is_least, here, self.tile(dim)), dim)
            found.append(apply(f.EQ, here, first))
            is_left = apply(f.AND, is_left, apply(f.NE, here, first))
        return tuple(found)

    def _picked(self, payload: Node, op: ops.PartialSort, order: tuple[Node, ...]) -> Node:
        dtype = type_of(payload).dtype
        found = self.constant(0, dtype)
        for rank, is_it in enumerate(order):
            alone = self.select(is_it, payload, dtypes.limits(dtype)[0])
            is_rank = self.holds(index.equal(self._rank(op), rank))
            found = self.select(is_rank, self.reduce(f.MAX, alone, op.dim), found)
        return found

    def _selected(
        self,
        key: Node,
        payload: Node,
        rows: Dims,
        op: ops.PartialSort,
        count: int,
        known: tuple[Node, ...] | None,
    ) -> tuple[tuple[Node, ...], Node]:
        """A row that is not much longer than the count is sorted whole."""
        if 2 * count >= self.tile(op.dim):
            (order,) = known = known or (self._network(key, rows, op.dim),)
            dim = op.dim
        else:
            slots = known[1] if known else self._slots(key, rows, op.dim, count)
            dim = type_of(known[0]).dims[-1] if known else self.new_dimension(op.into, count)
            compacted = partial(self._compacted, slots=slots, old=op.dim, new=dim)
            order = known[0] if known else self._network(compacted(key), rows, dim)
            known, payload = (order, slots), compacted(payload)
        ordered = self._gathered(payload, dim, order)
        return known, self._gathered(ordered, dim, self.integer(self._rank(op)))

    def _slots(self, key: Node, rows: Dims, dim: str, count: int) -> Node:
        """Numbers the `count` smallest in the order in which they lie. The others get -1."""
        dtype, apply = type_of(key).dtype, self.apply

        def ones(truth: Node) -> Node:
            return self.cast(truth, dtypes.i32)

        def number_below(bound: Node) -> Node:
            return self.reduce(f.SUM, ones(apply(f.LT, key, bound)), dim)

        def running_count(truth: Node) -> Node:
            return self.add(ops.Scan(dim, NO_LIMIT), ones(truth))

        def try_bit(carried: list[Node]) -> list[Node]:
            last, bit = carried
            higher = apply(f.ADD, last, bit)
            is_short = apply(f.LT, number_below(higher), count)
            return [self.select(is_short, higher, last), apply(f.SHIFT_RIGHT, bit, 1)]

        lowest, zero = dtypes.limits(dtype)[0], self.constant(0, dtype)
        signed = self.select(apply(f.LT, number_below(zero), count), zero, lowest)
        first = [signed, self.constant(-lowest // 2, dtype)]
        types = [TileType(rows, dtype), TileType((), dtype)]
        last, _ = self.loop(self.counted(int(math.log2(-lowest))), first, try_bit, types)
        is_tied, room = apply(f.EQ, key, last), apply(f.SUB, count, number_below(last))
        fits = apply(f.AND, is_tied, apply(f.LE, running_count(is_tied), room))
        is_chosen = apply(f.OR, apply(f.LT, key, last), fits)
        return self.select(is_chosen, apply(f.SUB, running_count(is_chosen), 1), -1)

    def _compacted(self, value: Node, slots: Node, old: str, new: str) -> Node:
        dims = ops.union(type_of(value).dims, type_of(slots).dims)
        buffer = self.allocate("sort", (*(d for d in dims if d != old), new), type_of(value).dtype)
        write = ops.Write(buffer.name, buffer.dtype, dims, (), ())
        self.add(replace(write, index=self.at(buffer, {new: ops.operand(0)})), slots, value)
        return self.load(buffer)
