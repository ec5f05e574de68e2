"""Remainders and floor division. None traps: an integer divisor of 0 counts as 1 here."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from wave_lang._codegen.mlir.code import Code, Operand, Value
from wave_lang._ir import functions as f

Rule = Callable[..., Value]


def signed_fmod(code: Code, a: Value, b: Value) -> Value:
    traps = code.op("arith.ori", code.compare("eq", b, 0), code.compare("eq", b, -1))
    return code.op("arith.remsi", a, code.select(traps, 1, b))


def unsigned(name: str) -> Rule:
    return lambda code, a, b: code.op(name, a, code.op("arith.maxui", b, 1))


def _signs_differ(code: Code, rest: Value, divisor: Value) -> Value:
    """Where the truncated remainder shows that truncating has rounded the quotient up."""
    unequal, less = ("une", "olt") if rest.element.startswith("f") else ("ne", "slt")
    differ = code.op("arith.xori", code.compare(less, rest, 0), code.compare(less, divisor, 0))
    return code.op("arith.andi", differ, code.compare(unequal, rest, 0))


def remainder(code: Code, a: Value, b: Value, fmod: Rule) -> Value:
    rest = fmod(code, a, b)
    moved = code.op("arith.addf" if a.element.startswith("f") else "arith.addi", rest, b)
    return code.select(_signs_differ(code, rest, b), moved, rest)


def double_fmod(code: Code, a: Value, b: Value) -> Value:
    """Exact, as the remainder of one mantissa, times a power of two, by the other."""
    sizes = [code.op("math.absf", x) for x in (a, b)]
    bits = [code.convert("bitcast", x, "i64") for x in sizes]
    exponents = [code.op("arith.maxsi", code.op("arith.shrui", x, 52), 1) for x in bits]
    top, modulus = (
        code.op("arith.subi", x, code.op("arith.shli", code.op("arith.subi", exponent, 1), 52))
        for x, exponent in zip(bits, exponents, strict=True)
    )

    def product(x: Value, y: Value, shift: Operand) -> Value:
        """Floats find the quotient to within a few, and wrapping integers what is left."""
        p, q, m = (
            code.convert("sitofp", n, "f64") for n in (x, y, code.op("arith.maxsi", modulus, 1))
        )
        near = code.convert("fptosi", code.op("arith.divf", code.op("arith.mulf", p, q), m), "i64")
        left = code.op(
            "arith.subi", code.op("arith.muli", x, y), code.op("arith.muli", near, modulus)
        )
        return remainder(code, code.op("arith.shli", left, shift), modulus, signed_fmod)

    distance, power = code.op("arith.subi", *exponents), code.constant(1, "i64")
    for place in reversed(range(11)):
        power = product(
            power, power, code.op("arith.andi", code.op("arith.shrui", distance, place), 1)
        )
    rest = code.op("arith.mulf", code.convert("sitofp", product(top, power, 0), "f64"), 2.0**-52)
    scale = code.convert("bitcast", code.op("arith.shli", exponents[1], 52), "f64")
    rest = code.op("math.copysign", code.op("arith.mulf", rest, scale), a)
    is_defined = code.op(
        "arith.andi", code.compare("olt", sizes[0], math.inf), code.compare("ogt", sizes[1], 0)
    )
    return code.select(is_defined, code.select(code.compare("olt", *sizes), a, rest), math.nan)


def _floor_quotient(code: Code, a: Value, b: Value, fmod: Rule) -> Value:
    """From the exact remainder, since `a / b` may round up to a whole number, as 1 / 0.1 does."""
    rest, plain = fmod(code, a, b), code.op("arith.divf", a, b)
    near = code.op("arith.divf", code.op("arith.subf", a, rest), b)
    near = code.select(_signs_differ(code, rest, b), code.op("arith.subf", near, 1.0), near)
    whole = code.op("math.floor", near)
    is_low = code.compare("ogt", code.op("arith.subf", near, whole), 0.5)
    whole = code.select(is_low, code.op("arith.addf", whole, 1.0), whole)
    whole = code.select(code.compare("oeq", near, 0), code.op("math.copysign", 0.0, plain), whole)
    return code.select(code.compare("oeq", b, 0), plain, whole)


def float_rules(fmod: Rule) -> dict[f.Function, Rule]:
    """The rules that follow from a target's exact, truncated remainder."""
    return {
        f.FMOD: fmod,
        f.REM: partial(remainder, fmod=fmod),
        f.FLOOR_DIV: partial(_floor_quotient, fmod=fmod),
    }
