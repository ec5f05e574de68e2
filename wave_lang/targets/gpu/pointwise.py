"""The code of the operations that work on each element by itself."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch.fx import Node

from wave_lang.errors import UnsupportedError
from wave_lang.ir import dtypes, ops
from wave_lang.ir import functions as f
from wave_lang.ir.dtypes import DataType
from wave_lang.ir.graph import location_of, op_of, operands_of, type_of
from wave_lang.targets import arithmetic
from wave_lang.targets.gpu import guards
from wave_lang.targets.gpu.code import GpuCode
from wave_lang.targets.gpu.layout import Point, layout_of
from wave_lang.targets.gpu.thread import Thread
from wave_lang.targets.mlir import Value


def _power(code: GpuCode, base: Value, exponent: Value) -> Value:
    """From the size's logarithm. A negative base has a power only if the exponent is whole."""
    size, half = code.op("math.absf", base), code.op("arith.mulf", exponent, 0.5)
    scaled = code.op("arith.mulf", exponent, apply(code, f.LOG2, dtypes.f32, [size]))
    is_one = code.op(
        "arith.ori", code.compare("oeq", size, 1.0), code.compare("oeq", exponent, 0.0)
    )
    power = code.select(is_one, 1.0, apply(code, f.EXP2, dtypes.f32, [scaled]))
    is_whole = code.compare("oeq", code.op("math.floor", exponent), exponent)
    is_odd = code.op("arith.andi", is_whole, code.compare("one", code.op("math.floor", half), half))
    is_below = code.op(
        "arith.andi", code.compare("olt", base, 0.0), code.compare("ogt", base, -math.inf)
    )
    power = code.select(is_whole, power, code.select(is_below, math.nan, power))
    return code.select(is_odd, code.op("math.copysign", power, base), power)


def apply(code: GpuCode, function: f.Function, dtype: DataType, operands: Sequence[Value]) -> Value:
    """The result before it is rounded to a narrow float."""
    x, is_vulkan = operands[0], code.gpu.vendor == "vulkan"
    if function == f.POW:
        return _power(code, *operands)
    if function == f.ROUNDEVEN and is_vulkan:
        # From this size on, every value is whole.
        size, large = code.op("math.absf", x), 2.0 ** (23 if x.element == "f32" else 52)
        away = arithmetic.apply(code, f.ROUND, dtype, [size])
        half = code.op("arith.mulf", away, 0.5)
        is_tie = code.compare("oeq", code.op("arith.subf", away, size), 0.5)
        is_over = code.op(
            "arith.andi", is_tie, code.compare("one", code.op("math.floor", half), half)
        )
        even = code.select(is_over, code.op("arith.subf", away, 1.0), away)
        return code.select(code.compare("olt", size, large), code.op("math.copysign", even, x), x)
    if dtypes.is_float(dtype) and not is_vulkan:
        if function in (f.MAXIMUM, f.MINIMUM):
            return code.intrinsic(function.name, *operands)
        if function == f.EXP2:
            return code.exp2(x)
        if function == f.EXP:
            return code.exp2(code.op("arith.mulf", x, math.log2(math.e)))
    return arithmetic.apply(code, function, dtype, operands)


def check(node: Node) -> None:
    op = op_of(node)
    if isinstance(op, ops.Elementwise):
        dtype = type_of(operands_of(node)[0]).dtype
        if op.function not in arithmetic.rules_for(dtype):
            raise UnsupportedError(
                f"compiled code has no {op.name} of {dtype}",
                "convert the operand with tkw.cast(x, tkl.f32)",
                location_of(node),
            )


def element(thread: Thread, node: Node, point: Point) -> Value:
    code, op, operands, dtype = thread.code, op_of(node), operands_of(node), type_of(node).dtype
    if isinstance(op, ops.Constant):
        if dtype == dtypes.f16:
            return code.constant(op.value, "f16")
        return thread.narrow(code.constant(op.value, arithmetic.register_type(dtype)), dtype, True)
    if isinstance(op, ops.Index):
        values = thread.variables(layout_of(node), point, operands)
        if dtype == dtypes.i1 and op.expr.interval() == (0, 1):
            return thread.mask(guards.split(op.expr), values) or code.constant(1, "i1")
        whole = code.convert("index_cast", code.index(op.expr.substitute(values)), "i64")
        return thread.narrow(arithmetic.cast(code, whole, dtypes.i64, dtype), dtype, True)
    held = [thread.registers[x][point] for x in operands]
    if isinstance(op, ops.Broadcast):
        return held[0]
    if isinstance(op, ops.Select):
        return code.select(*held)
    source = type_of(operands[0]).dtype
    if isinstance(op, ops.Bitcast):
        bits = code.convert("bitcast", held[0], arithmetic.memory_type(dtype))
        return arithmetic.rounded(code, bits, dtype) if dtype == dtypes.i4 else bits
    wide = [thread.wide(x, source) for x in held]
    if isinstance(op, ops.Cast):
        if dtypes.is_float(source) and dtypes.is_float(dtype):
            return thread.narrow(
                arithmetic.cast(code, wide[0], source, dtypes.widened(dtype)), dtype
            )
        return thread.narrow(arithmetic.cast(code, wide[0], source, dtype), dtype, True)
    assert isinstance(op, ops.Elementwise)
    return thread.narrow(apply(code, op.function, source, wide), dtype)
