"""The code that stores tiles in shared memory, copies them there, and fetches them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial, reduce

from torch.fx import Node

from wave_lang._codegen.gpu import guards
from wave_lang._codegen.gpu.access import when
from wave_lang._codegen.gpu.addressing import address_of
from wave_lang._codegen.gpu.banks import pattern_of
from wave_lang._codegen.gpu.kernel import SharedTile
from wave_lang._codegen.gpu.layout import Layout, Point, group, layout_of, lowest_bit
from wave_lang._codegen.gpu.ops import Copy, Fetch, OnTile, Stage
from wave_lang._codegen.gpu.thread import Registers, Thread
from wave_lang._codegen.mlir.code import Value
from wave_lang._ir import index, ops
from wave_lang._ir.graph import operands_of
from wave_lang._ir.index import Expr

Split = tuple[Expr, int]
"""A coordinate, as a varying part and a number that have no bit in common."""


def _split(coordinate: Expr) -> Split:
    step = lowest_bit(math.gcd(*(factor for _, factor in coordinate.terms)))
    number = coordinate.offset % step if step else coordinate.offset
    return coordinate - number, number


def _column(thread: Thread, tile: SharedTile, row: Split, column: Split) -> Expr:
    """Swizzled. Only the bits that the swizzle reaches need an operation for each register."""
    if not tile.shifts:
        return column[0] + column[1]
    code, reached = thread.code, (tile.period - 1) * tile.unit
    shifted = (code.op("arith.shrui", code.index(row[0]), shift) for shift in tile.shifts)
    turn = code.op("arith.andi", reduce(partial(code.op, "arith.xori"), shifted), tile.period - 1)
    varying = code.op("arith.xori", code.index(column[0]), code.op("arith.muli", turn, tile.unit))
    number = column[1] ^ tile.swizzle(row[1])
    if number & reached:
        varying = code.op("arith.xori", varying, number & reached)
    return index.wrap(code.variable(varying) + (number & ~reached))


def _address(thread: Thread, op: OnTile, at: Mapping[str, Split], swizzled: bool = True) -> Value:
    tile = thread.kernel.shared[op.tile]
    places = [at[dim] for dim in tile.dims]
    coordinates = [varying + number for varying, number in places]
    start = op.slot % tile.copies * tile.elements + thread.memories[op.tile][1]
    if 0 < tile.panel < tile.sizes[-1]:
        varying, number = places[-1]
        start += (varying // tile.panel + number // tile.panel) * tile.panel_elements
        places[-1] = varying % tile.panel, number % tile.panel
    if swizzled and len(places) > 1:
        coordinates[-1] = _column(thread, tile, *places[-2:])
    return thread.code.index(sum(map(Expr.__mul__, coordinates, tile.strides), start))


def _own(thread: Thread, layout: Layout, point: Point) -> dict[str, Split]:
    return {dim: (thread.part(layout, dim), offset) for dim, offset in point.items()}


def emit_stage(thread: Thread, node: Node, op: Stage) -> None:
    code, (value,), layout = thread.code, operands_of(node), layout_of(node)
    memory, bits = thread.memories[op.tile][0], pattern_of(thread.kernel, node).registers
    stores = [
        (
            _address(thread, op, _own(thread, layout, point)),
            code.pack([thread.to_memory(thread.registers[value][x]) for x in group(point, bits)]),
        )
        for point in thread.points(value, bits)
    ]

    def store() -> None:
        for address, vector in stores:
            code.store_vector(memory, address, vector)

    when(thread, thread.mask([thread.part(layout, None) - 1], {}), store)


def fetched(thread: Thread, node: Node, op: Fetch) -> Registers:
    """Each load is written when its first element is asked for, which is next to its user."""
    code, memory = thread.code, thread.memories[op.tile][0]
    pattern = pattern_of(thread.kernel, node)
    loads: dict[Value, Value] = {}

    def load(point: Point) -> Value:
        first = dict(point)
        for dim, weight in pattern.registers:
            first[dim] &= ~weight
        at = _own(thread, pattern.lanes, first)
        if op.at:
            values = thread.variables(pattern.lanes, first)
            at |= {dim: _split(expr.substitute(values)) for dim, expr in op.at}
        if (address := _address(thread, op, at)) not in loads:
            loads[address] = (
                code.load_matrices(memory, address, pattern.matrices, pattern.transposed)
                if pattern.matrices
                else code.load_vector(memory, address, pattern.width)
            )
        elements = (thread.from_memory(x, op.type.dtype) for x in code.unpack(loads[address]))
        registers.fill(group(first, pattern.registers), elements)
        return registers[point]

    registers = Registers(op.type.dims, load)
    return registers


def emit_copy(thread: Thread, node: Node, op: Copy) -> None:
    code, kernel, layout = thread.code, thread.kernel, layout_of(node)
    tile, source, target = (
        kernel.shared[op.tile],
        thread.memories[op.memory][0],
        thread.memories[op.tile][0],
    )
    address, conditions = address_of(kernel, op), guards.split(op.when)
    is_owner = thread.mask([thread.part(layout, None) - 1], {})
    waves = Layout((*[None] * kernel.gpu.lane_bits, *layout.bits[kernel.gpu.lane_bits :]))

    def copy(point: Point) -> None:
        own, values = (
            _own(thread, layout, point),
            thread.variables(layout, point, operands_of(node)),
        )
        if kernel.gpu.vendor == "nvidia":
            mask, at = thread.mask(conditions, values), code.index(address.substitute(values))
            at = code.select(mask, at, 0) if mask else at
            code.copy_async(source, at, target, _address(thread, op, own), op.width, mask)
            return
        # A lane cannot choose where its bytes land, so it reads what belongs there.
        if tile.shifts:
            column = code.index(_column(thread, tile, *(own[dim] for dim in tile.dims[-2:])))
            vectors = code.variable(code.op("arith.divui", column, op.width))
            values[str(ops.coordinate(tile.dims[-1]))] = vectors * op.width
        mask, at = thread.mask(conditions, values), code.index(address.substitute(values))
        to = _address(thread, op, _own(thread, waves, point), swizzled=False)
        start = partial(code.copy_async, source, at, target, to, op.width, None)
        if mask is None:
            start()
        else:
            zeros = code.constant(0, target.element, op.width * (op.width > 1))
            here = _address(thread, op, own, swizzled=False)
            code.branch(mask, start, lambda: code.store_vector(target, here, zeros))

    def copy_all() -> None:
        for point in layout.points(kernel.sizes(op.dims), pattern_of(kernel, node).registers):
            copy(point)

    when(thread, is_owner, copy_all)
    code.commit_copies()
