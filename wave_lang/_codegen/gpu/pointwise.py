"""The code of the operations that work on each element by itself."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from torch.fx import Node

from wave_lang._codegen.gpu import guards
from wave_lang._codegen.gpu.code import GpuCode
from wave_lang._codegen.gpu.layout import Point, layout_of
from wave_lang._codegen.gpu.thread import Thread
from wave_lang._codegen.mlir import arithmetic, division, vector_math
from wave_lang._codegen.mlir.code import Value
from wave_lang._ir import dtypes, ops
from wave_lang._ir import functions as f
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.graph import location_of, op_of, operands_of, type_of

_LN2 = struct.unpack("f", struct.pack("f", math.log(2)))[0]


def _exp(code: GpuCode, x: Value) -> Value:
    """By `exp2`, corrected for the rounding of its argument."""
    bits = code.op("arith.mulf", x, math.log2(math.e))
    error = code.fma(bits, _LN2 - math.log(2), code.fma(bits, -_LN2, x))
    error = code.select(code.compare("olt", code.op("math.absf", bits), 256.0), error, 0.0)
    return code.op("arith.mulf", code.exp2(bits), code.op("arith.addf", error, 1.0))


def _power_of_two(code: GpuCode, n: Value) -> Value:
    """For a whole f64 from -1022 to 1023."""
    biased = code.op("arith.addi", code.convert("fptosi", n, "i64"), 1023)
    return code.convert("bitcast", code.op("arith.shli", biased, 52), "f64")


def _positive_power(code: GpuCode, size: Value, exponent: Value) -> Value:
    """The exponent multiplies the error of the logarithm, so that is refined in f64."""
    rough = vector_math.logarithm(code, size, 2)
    is_finite = code.compare("olt", code.op("math.absf", rough), 200.0)
    near = code.op("math.floor", code.op("arith.addf", code.select(is_finite, rough, 0.0), 0.5))
    rough, near, size, exponent = (
        code.convert("extf", x, "f64") for x in (rough, near, size, exponent)
    )
    whole = _power_of_two(code, near)
    ratio = code.op(
        "arith.divf", code.op("arith.subf", size, whole), code.op("arith.addf", size, whole)
    )
    series = [2 / n / math.log(2) for n in range(1, 16, 2)]
    exact = code.op("arith.addf", near, vector_math.odd_polynomial(code, ratio, series))
    bits = code.op("arith.mulf", exponent, code.select(is_finite, exact, rough))
    bits = vector_math.clamp(code, bits, -200.0, 200.0)
    n = code.select(code.compare("uno", bits, bits), 0.0, code.op("math.floor", bits))
    rest = apply(
        code, f.EXP2, dtypes.f32, [code.convert("truncf", code.op("arith.subf", bits, n), "f32")]
    )
    power = code.op("arith.mulf", code.convert("extf", rest, "f64"), _power_of_two(code, n))
    return code.convert("truncf", power, "f32")


def _power(code: GpuCode, base: Value, exponent: Value) -> Value:
    """A negative base has a power only if the exponent is whole."""
    size, half = code.op("math.absf", base), code.op("arith.mulf", exponent, 0.5)
    is_one = code.op(
        "arith.ori", code.compare("oeq", size, 1.0), code.compare("oeq", exponent, 0.0)
    )
    power = code.select(is_one, 1.0, _positive_power(code, size, exponent))
    is_whole = code.compare("oeq", code.op("math.floor", exponent), exponent)
    is_odd = code.op("arith.andi", is_whole, code.compare("one", code.op("math.floor", half), half))
    is_below = code.op(
        "arith.andi", code.compare("olt", base, 0.0), code.compare("ogt", base, -math.inf)
    )
    power = code.select(is_whole, power, code.select(is_below, math.nan, power))
    return code.select(is_odd, code.op("math.copysign", power, base), power)


def _fmod(code: GpuCode, a: Value, b: Value) -> Value:
    """A GPU's own rounds the quotient. This takes 28 bits of it at a time, exactly, in f64."""
    rest, size = (code.convert("extf", code.op("math.absf", x), "f64") for x in (a, b))
    is_less = code.compare("olt", rest, size)
    for shift in range(252, -1, -28):
        divisor = code.op("arith.mulf", size, 2.0**shift)
        quotient = code.op("math.floor", code.op("arith.divf", rest, divisor))
        rest = code.op("arith.subf", rest, code.op("arith.mulf", quotient, divisor))
        rest = code.select(
            code.compare("olt", rest, 0.0), code.op("arith.addf", rest, divisor), rest
        )
    rest = code.select(code.compare("oge", rest, size), code.op("arith.subf", rest, size), rest)
    return code.select(is_less, a, code.op("math.copysign", code.convert("truncf", rest, "f32"), a))


_DIVISIONS = division.float_rules(_fmod)


def apply(code: GpuCode, function: f.Function, dtype: DataType, operands: Sequence[Value]) -> Value:
    """The result before it is rounded to a narrow float."""
    x, is_vulkan = operands[0], code.gpu.vendor == "vulkan"
    if function == f.POW:
        return _power(code, *operands)
    if function in _DIVISIONS and x.element == "f32":
        return _DIVISIONS[function](code, *operands)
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
            return _exp(code, x)
    return arithmetic.apply(code, function, dtype, operands)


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
    arithmetic.require_rule(op.function, source, location_of(node))
    return thread.narrow(apply(code, op.function, source, wide), dtype)
