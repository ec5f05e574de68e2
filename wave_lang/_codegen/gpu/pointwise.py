"""The code of the operations that work on each element by itself."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from functools import partial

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
from wave_lang._ir.graph import op_of, operands_of, type_of

_LN2 = struct.unpack("f", struct.pack("f", math.log(2)))[0]


def _exp(code: GpuCode, x: Value) -> Value:
    """By `exp2`, corrected for the rounding of its argument."""
    bits = code.op("arith.mulf", x, math.log2(math.e))
    error = code.fma(bits, _LN2 - math.log(2), code.fma(bits, -_LN2, x))
    error = code.select(code.compare("olt", code.op("math.absf", bits), 256.0), error, 0.0)
    return code.op("arith.mulf", code.exp2(bits), code.op("arith.addf", error, 1.0))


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
_BY_EXP2: dict[f.Function, arithmetic.Rule] = {
    f.EXP2: GpuCode.exp2,
    f.EXP: _exp,
    f.SIGMOID: partial(vector_math.sigmoid, exp=_exp),
}


def apply(code: GpuCode, function: f.Function, dtype: DataType, operands: Sequence[Value]) -> Value:
    """The result before it is rounded to a narrow float."""
    x, is_vulkan = operands[0], code.gpu.vendor == "vulkan"
    if function in _DIVISIONS and x.element == "f32":
        return _DIVISIONS[function](code, *operands)
    if function == f.ROUNDEVEN and not is_vulkan:
        return code.op("math.roundeven", x)  # IREE refuses LLVM's own for NVIDIA
    if function == f.ROUNDEVEN:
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
        if function in _BY_EXP2 and x.element == "f32":
            return _BY_EXP2[function](code, x)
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
    return thread.narrow(apply(code, op.function, source, wide), dtype)
