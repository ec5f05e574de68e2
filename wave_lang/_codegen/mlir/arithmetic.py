"""Elementwise operations and casts on scalars and vectors.

A narrow float is held as the f32 of the same value, and is rounded again after each operation.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType

from wave_lang._codegen.mlir import division, double_math, integer_math, vector_math
from wave_lang._codegen.mlir.code import Code, Value
from wave_lang._codegen.mlir.small_floats import FORMATS
from wave_lang._ir import dots, dtypes
from wave_lang._ir import functions as f
from wave_lang._ir.dtypes import DataType

Rule = Callable[..., Value]


def register_type(dtype: DataType) -> str:
    other = {dtypes.index: "i64", dtypes.i4: "i8"}
    return other.get(dtype, dtypes.signless(dtypes.widened(dtype)).name)


def memory_type(dtype: DataType) -> str:
    if dtype in FORMATS:
        return "i8"
    other = {dtypes.i1: "i8", dtypes.i4: "i8", dtypes.bf16: "i16", dtypes.index: "i64"}
    return other.get(dtype, dtypes.signless(dtype).name)


def from_memory(code: Code, x: Value, dtype: DataType) -> Value:
    if dtype in FORMATS:
        return FORMATS[dtype].decode(code, x)
    if dtype == dtypes.i1:
        return code.compare("ne", x, 0)
    if dtype == dtypes.bf16:
        bits = code.op("arith.shli", code.convert("extui", x, "i32"), 16)
        return code.convert("bitcast", bits, "f32")
    return code.convert("extf", x, register_type(dtype))


def to_memory(code: Code, x: Value, dtype: DataType) -> Value:
    if dtype in FORMATS:
        return FORMATS[dtype].encode(code, x)
    if dtype == dtypes.i1:
        return code.convert("extui", x, "i8")
    if dtype == dtypes.bf16:
        bits = code.op("arith.shrui", code.convert("bitcast", x, "i32"), 16)
        return code.convert("trunci", bits, "i16")
    return code.convert("truncf", x, memory_type(dtype))


def rounded(code: Code, x: Value, dtype: DataType) -> Value:
    """The nearest value of the dtype, ties to even."""
    if dtype in FORMATS:
        return FORMATS[dtype].round(code, x)
    if dtype == dtypes.i4:
        return code.op("arith.shrsi", code.op("arith.shli", x, 4), 4)
    if dtype == dtypes.f16:
        return from_memory(code, to_memory(code, x, dtype), dtype)
    if dtype != dtypes.bf16:
        return x
    bits = code.convert("bitcast", x, "i32")
    is_odd = code.op("arith.andi", code.op("arith.shrui", bits, 16), 1)
    bits = code.op("arith.addi", bits, code.op("arith.addi", is_odd, 0x7FFF))
    nearest = code.convert("bitcast", code.op("arith.andi", bits, -0x10000), "f32")
    return code.select(code.compare("uno", x, x), math.nan, nearest)


def cast(code: Code, x: Value, source: DataType, target: DataType) -> Value:
    element = register_type(target)
    if dtypes.is_float(target):
        if not dtypes.is_float(source):
            name = "uitofp" if source == dtypes.i1 or dtypes.is_unsigned(source) else "sitofp"
        else:
            name = "truncf" if source == dtypes.f64 else "extf"
        return rounded(code, code.convert(name, x, element), target)
    if target == dtypes.i1:
        return (
            x if source == target else apply(code, f.NE, source, [x, code.constant(0, x.element)])
        )
    if source == dtypes.i1:
        return code.select(x, code.constant(1, element, x.lanes), 0)
    if dtypes.is_float(source):
        return _saturated(code, x, target)
    extend = "extui" if dtypes.is_unsigned(source) else "extsi"
    x = code.convert(extend if target.bitwidth() > source.bitwidth() else "trunci", x, element)
    return rounded(code, x, target)


def bitcast(code: Code, x: Value, source: DataType, target: DataType) -> Value:
    bits = code.convert("bitcast", to_memory(code, x, source), memory_type(target))
    value = from_memory(code, bits, target)
    return rounded(code, value, target) if target == dtypes.i4 else value


def _saturated(code: Code, x: Value, target: DataType) -> Value:
    low, high = dtypes.limits(target)
    name = "fptoui" if dtypes.is_unsigned(target) else "fptosi"
    whole = code.convert(name, x, register_type(target))
    whole = code.select(code.compare("ole", x, low), low, whole)
    whole = code.select(code.compare("oge", x, high + 1), high, whole)
    return code.select(code.compare("uno", x, x), 0, whole)


def _op(name: str) -> Rule:
    return lambda code, *operands: code.op(name, *operands)


def _compare(predicate: str) -> Rule:
    return lambda code, a, b: code.compare(predicate, a, b)


def _float_extreme(code: Code, a: Value, b: Value, predicate: str) -> Value:
    """NaN wins: the select keeps one in `a`, and setting every bit makes one for `b`.

    That is three instructions, where `arith.maximumf` takes six to tell 0.0 from -0.0 as well.
    """
    integer = "i" + a.element[1:]
    best = code.convert("bitcast", code.select(code.compare(predicate, b, a), b, a), integer)
    is_nan = code.convert("extsi", code.compare("uno", b, b), integer)
    return code.convert("bitcast", code.op("arith.ori", best, is_nan), a.element)


def _round_away(code: Code, x: Value) -> Value:
    size = code.op("math.absf", x)
    whole = code.op("math.floor", size)
    is_half_over = code.compare("oge", code.op("arith.subf", size, whole), 0.5)
    return code.op(
        "math.copysign", code.select(is_half_over, code.op("arith.addf", whole, 1.0), whole), x
    )


_FLOAT: dict[f.Function, Rule] = {
    f.ADD: _op("arith.addf"),
    f.SUB: _op("arith.subf"),
    f.MUL: _op("arith.mulf"),
    f.DIV: _op("arith.divf"),
    f.MAXIMUM: partial(_float_extreme, predicate="ogt"),
    f.MINIMUM: partial(_float_extreme, predicate="olt"),
    f.EQ: _compare("oeq"),
    f.NE: _compare("une"),
    f.LT: _compare("olt"),
    f.LE: _compare("ole"),
    f.GT: _compare("ogt"),
    f.GE: _compare("oge"),
    f.NEG: _op("arith.negf"),
    f.ABS: _op("math.absf"),
    f.SQRT: _op("math.sqrt"),
    f.RSQRT: lambda code, x: code.op("arith.divf", 1.0, code.op("math.sqrt", x)),
    f.RECIPROCAL: lambda code, x: code.op("arith.divf", 1.0, x),
    f.FLOOR: _op("math.floor"),
    f.CEIL: _op("math.ceil"),
    f.ROUND: _round_away,
    f.ROUNDEVEN: lambda code, x: code.intrinsic("roundeven", x),
    f.POW: double_math.power,
    f.ATAN2: vector_math.atan2,
}


def _transcendental(library: ModuleType) -> dict[f.Function, Rule]:
    return {
        f.EXP: library.exp,
        f.EXP2: library.exp2,
        f.EXPM1: library.expm1,
        f.SIGMOID: partial(vector_math.sigmoid, exp=library.exp),
        f.ERF: library.erf,
        f.LOG: partial(library.logarithm, base=math.e),
        f.LOG2: partial(library.logarithm, base=2),
        f.LOG10: partial(library.logarithm, base=10),
        f.LOG1P: library.log1p,
        f.CBRT: partial(vector_math.cbrt, exp2=library.exp2, logarithm=library.logarithm),
        f.SIN: partial(library.sine, quarter_turns=0),
        f.COS: partial(library.sine, quarter_turns=1),
        f.SINH: library.sinh,
    }


_SINGLE: dict[f.Function, Rule] = _FLOAT | {
    **division.float_rules(_op("arith.remf")),
    **_transcendental(vector_math),
    f.TANH: _op("math.tanh"),
}
_DOUBLE: dict[f.Function, Rule] = _FLOAT | {
    **division.float_rules(division.double_fmod),
    **_transcendental(double_math),
    f.TANH: double_math.tanh,
}
_INTEGER: dict[f.Function, Rule] = {
    f.ADD: _op("arith.addi"),
    f.SUB: _op("arith.subi"),
    f.MUL: _op("arith.muli"),
    f.DIV: lambda code, a, b: code.signed_quotient(a, b),
    f.FMOD: division.signed_fmod,
    f.REM: partial(division.remainder, fmod=division.signed_fmod),
    f.MAXIMUM: _op("arith.maxsi"),
    f.MINIMUM: _op("arith.minsi"),
    f.AND: _op("arith.andi"),
    f.OR: _op("arith.ori"),
    f.XOR: _op("arith.xori"),
    f.SHIFT_LEFT: integer_math.shift_left,
    f.SHIFT_RIGHT: integer_math.signed_shift_right,
    f.POW: integer_math.signed_power,
    f.EQ: _compare("eq"),
    f.NE: _compare("ne"),
    f.LT: _compare("slt"),
    f.LE: _compare("sle"),
    f.GT: _compare("sgt"),
    f.GE: _compare("sge"),
    f.NEG: lambda code, x: code.op("arith.subi", 0, x),
    f.NOT: lambda code, x: code.op("arith.xori", x, -1),
    f.ABS: lambda code, x: code.op("arith.maxsi", x, code.op("arith.subi", 0, x)),
    **{function: partial(integer_math.block_dot, x.bits) for x, function in dots.DOTS.items()},
}
_UNSIGNED: dict[f.Function, Rule] = _INTEGER | {
    f.DIV: division.unsigned("arith.divui"),
    f.FMOD: division.unsigned("arith.remui"),
    f.REM: division.unsigned("arith.remui"),
    f.MAXIMUM: _op("arith.maxui"),
    f.MINIMUM: _op("arith.minui"),
    f.SHIFT_RIGHT: integer_math.unsigned_shift_right,
    f.POW: integer_math.unsigned_power,
    f.LT: _compare("ult"),
    f.LE: _compare("ule"),
    f.GT: _compare("ugt"),
    f.GE: _compare("uge"),
    f.ABS: lambda code, x: x,
}


def rules_for(dtype: DataType) -> dict[f.Function, Rule]:
    if not dtypes.is_float(dtype):
        return _UNSIGNED if dtypes.is_unsigned(dtype) else _INTEGER
    return _DOUBLE if dtype == dtypes.f64 else _SINGLE


def is_long(function: f.Function, dtype: DataType) -> bool:
    """Whether it is a long chain of instructions, each waiting for the last."""
    return rules_for(dtype) is _SINGLE and function in (f.EXP, f.EXP2, f.SIGMOID, f.ERF, f.TANH)


def apply(code: Code, function: f.Function, dtype: DataType, operands: Sequence[Value]) -> Value:
    """The function's result, not yet rounded to a narrow float."""
    return rules_for(dtype)[function](code, *operands)
