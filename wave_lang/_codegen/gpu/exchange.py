"""The code in which a wave's lanes work together: conversions, reductions, scans and mma."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

from torch.fx import Node

from wave_lang._codegen.gpu import pointwise
from wave_lang._codegen.gpu.layout import Bit, Layout, Point, group, layout_of, weights
from wave_lang._codegen.gpu.ops import Multiply, WaveScan
from wave_lang._codegen.gpu.thread import Registers, Thread
from wave_lang._codegen.mlir import arithmetic
from wave_lang._codegen.mlir.code import Value
from wave_lang._ir import dtypes, functions, ops
from wave_lang._ir.graph import operands_of, type_of


def _is_set(thread: Thread, position: int) -> Value:
    return thread.code.compare(
        "ne", thread.code.op("arith.andi", thread.code.thread, 1 << position), 0
    )


def _partner(thread: Thread, x: Value, position: int) -> Value:
    return thread.code.exchange("xor", x, thread.code.constant(1 << position, "i32"))


def _chosen(thread: Thread, positions: Sequence[int], choices: Sequence[Value]) -> Value:
    """The one whose number is in these bits of the thread's id."""
    for position in positions:
        pairs = zip(choices[::2], choices[1::2], strict=True)
        choices = [thread.code.select(_is_set(thread, position), b, a) for a, b in pairs]
    return choices[0]


def converted(thread: Thread, node: Node) -> Registers:
    """An element is in the lane that its coordinates name, in one of a few registers."""
    code, (value,) = thread.code, operands_of(node)
    source, target, found = layout_of(value), layout_of(node), Registers(type_of(node).dims)
    lanes = list(enumerate(source.bits[: thread.gpu.lane_bits]))
    is_local = all(bit in (None, target.bits[i]) for i, bit in lanes)
    varying = [
        (target.bits.index(bit) if bit else i, 1 << i)
        for i, bit in lanes
        if bit is None or bit in target.bits
    ]
    choosing = {i: bit for i, bit in enumerate(target.bits) if bit and bit not in source.bits}
    exchanged: dict[tuple[Value, int], Value] = {}

    def received(x: Value, lane: int) -> Value:
        if (x, lane) not in exchanged and not is_local:
            sender = code.convert("index_cast", code.index(code.thread_part(varying) + lane), "i32")
            exchanged[x, lane] = code.exchange("idx", x, sender)
        return exchanged.get((x, lane), x)

    for point in thread.points(node):
        lane = sum(1 << i for i, bit in lanes if bit and point[bit[0]] & bit[1])
        first = {dim: offset & ~source.mask(dim) for dim, offset in point.items()}
        choices = [thread.registers[value][x] for x in group(first, choosing.values())]
        found[point] = _chosen(thread, list(choosing), [received(x, lane) for x in choices])
    return found


def _tree(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    half = len(values) // 2
    return (
        combine(_tree(combine, values[:half]), _tree(combine, values[half:])) if half else values[0]
    )


def _combiner(
    thread: Thread, function: functions.Function, dtype: dtypes.DataType
) -> Callable[[Value, Value], Value]:
    return lambda a, b: pointwise.apply(thread.code, function, dtype, [a, b])


def _lane_positions(thread: Thread, layout: Layout, dim: str) -> dict[int, int]:
    """For each weight along the dimension that a bit of the lane has, that bit's position."""
    lanes = enumerate(layout.bits[: thread.gpu.lane_bits])
    return {bit[1]: position for position, bit in lanes if bit and bit[0] == dim}


def _in_registers(
    thread: Thread, op: ops.Reduce, dtype: dtypes.DataType, values: list[Value]
) -> Value:
    code, function = thread.code, op.reduction.combine
    if thread.gpu.keeps_nan or function == functions.ADD or not dtypes.is_float(dtype):
        return _tree(_combiner(thread, function, dtype), values)
    # Looking for a NaN apart takes a third of the instructions.
    best = reduce(partial(code.intrinsic, f"{op.name[-3:]}num"), values)
    pairs = zip(values[::2], [*values[1::2], values[-1]], strict=False)
    has_nan = _tree(partial(code.op, "arith.ori"), [code.compare("uno", *pair) for pair in pairs])
    return code.select(has_nan, math.nan, best)


def reduced(thread: Thread, node: Node, op: ops.Reduce) -> Registers:
    """Registers first, and then lanes in a butterfly, which leaves the result in all of them."""
    (value,), dtype = operands_of(node), type_of(node).dtype
    layout, found = layout_of(value), Registers(type_of(node).dims)
    combine = _combiner(thread, op.reduction.combine, dtype)
    offsets = layout.offsets(op.dim, thread.kernel.dimensions[op.dim].tile)
    for point in thread.points(node):
        held = (thread.registers[value][{**point, op.dim: offset}] for offset in offsets)
        total = _in_registers(thread, op, dtype, [thread.wide(x, dtype) for x in held])
        for position in _lane_positions(thread, layout, op.dim).values():
            total = combine(total, _partner(thread, total, position))
        found[point] = thread.narrow(total, dtype)
    return found


def scanned(thread: Thread, node: Node, op: ops.Scan) -> Registers:
    """For each bit of the coordinate from the lowest, the upper half adds the lower's total."""
    code, value, dtype = thread.code, operands_of(node)[0], type_of(node).dtype
    layout, found, add = (
        layout_of(node),
        Registers(type_of(node).dims),
        _combiner(thread, functions.ADD, dtype),
    )
    size, lanes = thread.kernel.dimensions[op.dim].tile, _lane_positions(thread, layout, op.dim)
    offsets = layout.offsets(op.dim, size)
    for row in layout.points(thread.kernel.sizes(d for d in type_of(node).dims if d != op.dim)):
        sums = {i: thread.wide(thread.registers[value][{**row, op.dim: i}], dtype) for i in offsets}
        totals = dict(sums)
        """Of the blocks so far, each under its first offset."""
        for weight in weights(1, size):
            if weight in lanes:
                is_upper = _is_set(thread, lanes[weight])
                others = {i: _partner(thread, x, lanes[weight]) for i, x in totals.items()}
                for i, x in sums.items():
                    sums[i] = code.select(is_upper, add(others[i & -weight], x), x)
                totals = {i: add(x, others[i]) for i, x in totals.items()}
            elif not weight & layout.mask(op.dim):
                for i in (i for i in offsets if i & weight):
                    sums[i] = add(totals[i & -2 * weight], sums[i])
                pairs = {
                    i: (x, totals.get(i + weight)) for i, x in totals.items() if not i & weight
                }
                totals = {i: add(a, b) if b else a for i, (a, b) in pairs.items()}
        if isinstance(op, WaveScan):
            earlier = _earlier_waves(thread, node, op, row)
            sums = {i: add(earlier, x) for i, x in sums.items()}
        found.fill(
            ({**row, op.dim: i} for i in sums), (thread.narrow(x, dtype) for x in sums.values())
        )
    return found


def _earlier_waves(thread: Thread, node: Node, op: WaveScan, row: Point) -> Value:
    totals, bits = operands_of(node)[1], layout_of(node).bits
    waves = type_of(totals).dims[-1]
    split = sorted(bit for bit in bits[thread.gpu.lane_bits :] if bit and bit[0] == op.dim)
    sums = [thread.registers[totals][{**row, waves: i}] for i in range((1 << len(split)) - 1)]
    nothing = thread.code.constant(0, sums[0].element)
    return _chosen(thread, [bits.index(bit) for bit in split], [nothing, *sums])


def multiplied(thread: Thread, node: Node, op: Multiply) -> Registers:
    """One instruction for each fragment of the result, for each fragment along k in turn."""
    code, kernel, instruction, depth = thread.code, thread.kernel, op.instruction, op.axis("k")
    a, b, acc, *scales = operands_of(node)
    *along, bits = op.fragments
    points = list(thread.points(node, bits))

    def vector(x: Node, point: Point, own: Sequence[Bit]) -> Value:
        return code.pack([thread.registers[x][p] for p in group(point, own)])

    totals, is_scalar = [vector(acc, point, bits) for point in points], instruction.kind == "fma"
    sizes = kernel.sizes([depth])
    steps = list(layout_of(a).onto([depth]).points(sizes, (x for x in along[0] if x[0] == depth)))
    if op.half is not None:
        steps = steps[len(steps) // 2 :] if op.half else steps[: len(steps) // 2]
    for step in steps:
        for i, point in enumerate(points):
            here = {**point, **step}
            x, y = vector(a, here, along[0]), vector(b, here, along[1])
            if is_scalar:
                dtype = instruction.dtype
                x, y = (
                    arithmetic.cast(code, thread.wide(v, dtype), dtypes.widened(dtype), op.dtype)
                    for v in (x, y)
                )
                if dtypes.is_float(dtype):
                    totals[i] = code.fma(x, y, totals[i])
                else:
                    totals[i] = code.op("arith.addi", code.op("arith.muli", x, y), totals[i])
            else:
                groups = {**here, depth.removesuffix("bytes") + "scales": step[depth] // 16}
                given = (thread.registers[scale][groups] for scale in scales)
                totals[i] = code.multiply(instruction, x, y, totals[i], *given)
    found = Registers(op.dims)
    for point, total in zip(points, totals, strict=True):
        found.fill(group(point, bits), code.unpack(total))
    return found
