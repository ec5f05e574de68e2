"""Elementwise operators on one element, with PyTorch's meaning."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch

from wave_lang._codegen.mlir import arithmetic, division, double_math, integer_math, vector_math
from wave_lang._codegen.mlir.code import Code, Value
from wave_lang._export.types import compute_dtype, element_of
from wave_lang._ir import dtypes

Rule = Callable[..., Value]
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _narrowed(code: Code, x: Value, target: torch.dtype) -> Value:
    """IREE emulates bf16 and the 8-bit floats, and drops a `truncf` to them that it can fold."""
    element, dtype = element_of(target), dtypes.FROM_TORCH.get(target)
    if dtype is None or dtype in (dtypes.f16, dtypes.f32, dtypes.f64):
        return code.convert("truncf", x, element)
    bits = arithmetic.to_memory(code, arithmetic.rounded(code, x, dtype), dtype)
    return code.convert("bitcast", bits, element)


def convert(code: Code, x: Value, source: torch.dtype, target: torch.dtype) -> Value:
    element = element_of(target)
    if source == target:
        return x
    if source != compute_dtype(source):
        widen = "extf" if source.is_floating_point else "extsi" if source.is_signed else "extui"
        x, source = code.convert(widen, x, element_of(compute_dtype(source))), compute_dtype(source)
    if target == torch.bool:
        return code.compare("une" if source.is_floating_point else "ne", x, 0)
    if target.is_floating_point:
        name = "truncf" if source == torch.float64 else "extf"
        name = name if source.is_floating_point else "sitofp"
        return _narrowed(code, code.convert(name, x, element_of(compute_dtype(target))), target)
    if source.is_floating_point:
        source = compute_dtype(target)
        # Out of range, LLVM's result is poison, and x86's is the lowest integer.
        limit = 2.0 ** (8 * source.itemsize - 1)
        fits = code.compare("olt", code.op("math.absf", x), limit)
        x = code.convert("fptosi", code.select(fits, x, -limit), element_of(source))
    return code.convert("extsi" if target.itemsize > source.itemsize else "trunci", x, element)


def _op(name: str) -> Rule:
    return lambda code, *operands: code.op(name, *operands)


def _compare(predicate: str) -> Rule:
    return lambda code, a, b: code.compare(predicate, a, b)


def _extreme(code: Code, a: Value, b: Value, predicate: str) -> Value:
    wins = code.op("arith.ori", code.compare(predicate, b, a), code.compare("uno", b, b))
    return code.select(wins, b, a)


def _trunc(code: Code, x: Value) -> Value:
    return code.op("math.copysign", code.op("math.floor", code.op("math.absf", x)), x)


def _round(code: Code, x: Value) -> Value:
    size = code.op("math.absf", x)
    whole = code.op("math.floor", code.op("arith.addf", size, 0.5))
    is_tie = code.compare("oeq", code.op("arith.subf", whole, size), 0.5)
    even = code.op("arith.mulf", code.op("math.floor", code.op("arith.mulf", whole, 0.5)), 2.0)
    is_whole = code.compare("oeq", size, code.op("math.floor", size))
    nearest = code.select(is_whole, size, code.select(is_tie, even, whole))
    return code.op("math.copysign", nearest, x)


def _signs_differ(code: Code, rest: Value, divisor: Value) -> Value:
    less, unequal = ("olt", "one") if rest.element.startswith("f") else ("slt", "ne")
    differ = code.op("arith.xori", code.compare(less, rest, 0), code.compare(less, divisor, 0))
    return code.op("arith.andi", differ, code.compare(unequal, rest, 0))


def _float_fmod(code: Code, a: Value, b: Value) -> Value:
    return division.double_fmod(code, a, b) if a.element == "f64" else code.op("arith.remf", a, b)


def _float_remainder(code: Code, a: Value, b: Value) -> Value:
    rest = _float_fmod(code, a, b)
    return code.select(_signs_differ(code, rest, b), code.op("arith.addf", rest, b), rest)


def _float_floor_divide(code: Code, a: Value, b: Value) -> Value:
    rest = _float_fmod(code, a, b)
    whole = _round(code, code.op("arith.divf", code.op("arith.subf", a, rest), b))
    whole = code.select(_signs_differ(code, rest, b), code.op("arith.subf", whole, 1.0), whole)
    return code.select(code.compare("oeq", b, 0.0), code.op("arith.divf", a, b), whole)


def _fmod(code: Code, a: Value, b: Value) -> Value:
    return code.op("arith.subi", a, code.op("arith.muli", code.signed_quotient(a, b), b))


def _remainder(code: Code, a: Value, b: Value) -> Value:
    rest = _fmod(code, a, b)
    return code.select(_signs_differ(code, rest, b), code.op("arith.addi", rest, b), rest)


def _same(code: Code, x: Value) -> Value:
    return x


_FLOAT: dict[str, Rule] = {
    **{name: _op(f"arith.{name}f") for name in ("add", "sub", "mul", "div", "neg")},
    **{name: _op(f"math.{name}") for name in ("sqrt", "floor", "ceil", "copysign")},
    **{name: _compare("une" if name == "ne" else f"o{name}") for name in COMPARISONS},
    "abs": _op("math.absf"),
    "fmod": _float_fmod,
    "remainder": _float_remainder,
    "floor_divide": _float_floor_divide,
    "trunc_divide": lambda code, a, b: _trunc(code, code.op("arith.divf", a, b)),
    "reciprocal": lambda code, x: code.op("arith.divf", 1.0, x),
    "rsqrt": lambda code, x: code.op("arith.divf", 1.0, code.op("math.sqrt", x)),
    "maximum": partial(_extreme, predicate="ogt"),
    "minimum": partial(_extreme, predicate="olt"),
    "trunc": _trunc,
    "round": _round,
    "pow": double_math.power,
    "atan2": vector_math.atan2,
    "copy": _same,
}
_SINGLE, _DOUBLE = (
    _FLOAT
    | {name: getattr(library, name) for name in ("exp", "exp2", "erf")}
    | {
        "log": partial(library.logarithm, base=math.e),
        "log2": partial(library.logarithm, base=2),
        "log10": partial(library.logarithm, base=10),
        # IREE takes no branch within an elementwise operation.
        "sin": partial(library.sine, quarter_turns=0, may_branch=False),
        "cos": partial(library.sine, quarter_turns=1, may_branch=False),
        "tanh": tanh,
    }
    for library, tanh in ((vector_math, _op("math.tanh")), (double_math, double_math.tanh))
)
_INTEGER: dict[str, Rule] = {
    **{name: _op(f"arith.{name}i") for name in ("add", "sub", "mul")},
    **{f"bitwise_{name}": _op(f"arith.{name}i") for name in ("and", "or", "xor")},
    **{name: _compare(name if name in ("eq", "ne") else f"s{name}") for name in COMPARISONS},
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "copy"), _same),
    "bitwise_left_shift": integer_math.shift_left,
    "bitwise_right_shift": integer_math.signed_shift_right,
    "neg": lambda code, x: code.op("arith.subi", 0, x),
    "abs": lambda code, x: code.op("arith.maxsi", x, code.op("arith.subi", 0, x)),
    "fmod": _fmod,
    "remainder": _remainder,
    "floor_divide": Code.floor_quotient,
    "trunc_divide": Code.signed_quotient,
    "maximum": _op("arith.maxsi"),
    "minimum": _op("arith.minsi"),
    "pow": integer_math.signed_power,
}
_DOUBLE["scaled_erfc"] = double_math.scaled_erfc


def apply(code: Code, function: str, *operands: Value) -> Value:
    """The operands have one compute dtype, and so has the result, unless it is a comparison's."""
    table = {"f32": _SINGLE, "f64": _DOUBLE}.get(operands[0].element, _INTEGER)
    return table[function](code, *operands)
