"""Transcendental functions of f32 as vector code. `sigmoid`, `cbrt` and `atan2` also serve f64.

The coefficients are minimax fits for relative error. Results below 2**-126 are flushed to zero.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import sympy

from wave_lang._codegen.mlir.code import Code, Operand, Value

# 2**x on [0, 1] and e**x on [0, ln 2], to 8.3e-8. Both are exactly 1 at 0.
_EXP2 = (1.0, 0.693151312, 0.24016445, 0.0557999132, 0.00901703028, 0.00186713009)
_EXP = (1.0, 1.00000596, 0.499870837, 0.167554903, 0.0390626483, 0.0116693663)
# erf(x) / x as a ratio of polynomials in x**2, to 2e-8. Past the limit, erf rounds to 1.
_ERF_TOP = (1.12837915, 0.190783627, 0.0527902604, 0.00377960084, 0.000284808472, 2.04197311e-6)
_ERF_BOTTOM = (1.0, 0.502410307, 0.114257439, 0.0149974206, 0.00116521079, 3.80040922e-5)
_ERF_LIMIT = 3.92
_LN2_HIGH = 0.693359375  # few enough bits that a multiple of it is exact
_DIGIT = 29  # bits, which with the 24 of an f32 fill an f64


def fma(code: Code, a: Operand, b: Operand, c: Operand) -> Value:
    """LLVM fuses the two where the CPU can, which `math.fma` would force at any price."""
    return code.op("arith.addf", code.op("arith.mulf", a, b), c)


def polynomial(code: Code, x: Value, coefficients: Sequence[float]) -> Value:
    total = fma(code, x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(code, total, x, coefficient)
    return total


def odd_polynomial(code: Code, x: Value, coefficients: Sequence[float]) -> Value:
    return code.op("arith.mulf", x, polynomial(code, code.op("arith.mulf", x, x), coefficients))


def clamp(code: Code, x: Value, low: float, high: float) -> Value:
    """Keeps NaN, and is one instruction for each side."""
    x = code.select(code.compare("ogt", low, x), low, x)
    return code.select(code.compare("olt", high, x), high, x)


def _power_of_two(code: Code, n: Value) -> Value:
    """For whole n from -127, which gives 0, to 128, which gives infinity."""
    biased = code.convert("bitcast", code.op("arith.addf", n, 2.0**23 + 127), "i32")
    return code.convert("bitcast", code.op("arith.shli", biased, 23), "f32")


def exp2(code: Code, x: Value) -> Value:
    x = clamp(code, x, -127.0, 128.0)
    n = code.op("math.floor", x)
    fraction = polynomial(code, code.op("arith.subf", x, n), _EXP2)
    return code.op("arith.mulf", fraction, _power_of_two(code, n))


def exp(code: Code, x: Value) -> Value:
    x = clamp(code, x, -88.0, 89.0)
    n = code.op("math.floor", code.op("arith.mulf", x, 1 / math.log(2)))
    rest = fma(code, n, _LN2_HIGH - math.log(2), fma(code, n, -_LN2_HIGH, x))
    return code.op("arith.mulf", polynomial(code, rest, _EXP), _power_of_two(code, n))


def expm1(code: Code, x: Value) -> Value:
    """A series near 0, where the difference would cancel."""
    series = polynomial(code, x, [1 / math.factorial(n) for n in range(1, 11)])
    near, far = code.op("arith.mulf", x, series), code.op("arith.subf", exp(code, x), 1.0)
    return code.select(code.compare("olt", code.op("math.absf", x), 1.0), near, far)


def sigmoid(code: Code, x: Value, exp: Callable[..., Value] = exp) -> Value:
    """From exp(-|x|), which cannot overflow."""
    small = exp(code, code.op("arith.negf", code.op("math.absf", x)))
    top = code.select(code.compare("olt", x, 0.0), small, 1.0)
    return code.op("arith.divf", top, code.op("arith.addf", small, 1.0))


def erf(code: Code, x: Value) -> Value:
    square = code.op("arith.mulf", x, x)
    top = odd_polynomial(code, x, _ERF_TOP)
    near = code.op("arith.divf", top, polynomial(code, square, _ERF_BOTTOM))
    is_far = code.compare("ogt", square, _ERF_LIMIT**2)
    return code.select(is_far, code.op("math.copysign", 1.0, x), near)


def sinh(code: Code, x: Value) -> Value:
    """A series near 0, where the exponentials would cancel."""
    size = code.op("math.absf", x)
    series = [1 / math.factorial(n) for n in range(1, 12, 2)]
    near = odd_polynomial(code, x, series)
    root = exp(code, code.op("arith.mulf", size, 0.5))
    half = code.op("arith.mulf", code.op("arith.mulf", root, 0.5), root)
    far = code.op(
        "math.copysign", code.op("arith.subf", half, code.op("arith.divf", 0.25, half)), x
    )
    return code.select(code.compare("olt", size, 1.0), near, far)


@functools.cache
def bits_of_inverse_pi(count: int) -> int:
    """So many of those after the point."""
    return int((2**count / sympy.pi).evalf(count // 3 + 20))


def _near_angle(code: Code, x: Value, shift: float) -> tuple[Value, Value]:
    """Cody and Waite's reduction, in f64. Gives the angle that is left, and the half turns."""
    wide = code.convert("extf", x, "f64")
    turns = code.op("math.floor", fma(code, wide, 1 / math.pi, shift + 0.5))
    offset = code.op("arith.subf", turns, shift)
    high = round(math.pi * 2**24) / 2**24
    rest = fma(code, offset, high - math.pi - math.sin(math.pi), fma(code, offset, -high, wide))
    return rest, turns


def _any_angle(code: Code, x: Value, shift: float) -> tuple[Value, Value]:
    """Payne and Hanek's reduction, with the same results, but for an even number of half turns.

    An f32 times a digit of 1 / pi is exact in f64. The larger it is, the more of the first digits
    give only whole turns, and are left out.
    """
    wide, size = code.convert("extf", x, "f64"), code.op("math.absf", x)

    def digit(place: int, width: int) -> float:
        end = place * _DIGIT + width
        return math.ldexp(bits_of_inverse_pi(end) % 2**width, -end)

    def product(place: int, width: int) -> Value:
        factor = code.constant(digit(place, width), "f64")
        for skipped in (1, 2, 3):
            is_past = code.compare("oge", size, 2.0 ** (24 + skipped * _DIGIT))
            factor = code.select(is_past, digit(place + skipped, width), factor)
        return code.op("arith.mulf", wide, factor)

    first, second, tail = product(0, _DIGIT), product(1, _DIGIT), product(2, 53)
    first = fma(code, code.op("math.floor", fma(code, first, 0.5, 0.5)), -2.0, first)
    rough = code.op("arith.addf", code.op("arith.addf", first, second), tail)
    turns = code.op("math.floor", code.op("arith.addf", rough, shift + 0.5))
    rest = code.op("arith.subf", first, code.op("arith.subf", turns, shift))
    rest = code.op("arith.addf", code.op("arith.addf", rest, second), tail)
    return code.op("arith.mulf", rest, math.pi), turns


def _signed_angle(code: Code, rest: Value, turns: Value) -> Value:
    """Each half turn changes the sign. The sum has their number in its last bits."""
    count = code.convert("bitcast", code.op("arith.addf", turns, 1.5 * 2**52), "i64")
    sign = code.op("arith.shli", code.convert("trunci", count, "i32"), 31)
    angle = code.convert("bitcast", code.convert("truncf", rest, "f32"), "i32")
    return code.convert("bitcast", code.op("arith.xori", angle, sign), "f32")


def sine(code: Code, x: Value, quarter_turns: int, may_branch: bool = True) -> Value:
    """sin(x + quarter_turns * pi / 2)."""

    def angle(reduction: Callable[..., tuple[Value, Value]], x: Value) -> Value:
        return _signed_angle(code, *reduction(code, x, quarter_turns / 2))

    def of_any_size() -> list[Value]:
        return [code.select(is_near, near, angle(_any_angle, replace(x, depth=code.depth)))]

    if may_branch:
        near, is_near = angle(_near_angle, x), code.compare("olt", code.op("math.absf", x), 2.0**24)
        all_near = code.all_lanes(is_near) if x.lanes else is_near
        (rest,) = code.branch(all_near, lambda: [near], of_any_size)
    else:
        rest = angle(_any_angle, x)
    y = odd_polynomial(code, rest, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
    return y if quarter_turns else code.select(code.compare("oeq", x, 0.0), x, y)  # keeps -0


def logarithm(code: Code, x: Value, base: float) -> Value:
    """From the series of 2 atanh((m - 1) / (m + 1)), with the mantissa m brought near 1."""
    is_tiny = code.compare("olt", x, 2.0**-126)
    bits = code.convert(
        "bitcast", code.select(is_tiny, code.op("arith.mulf", x, 2.0**24), x), "i32"
    )
    power = code.op("arith.shrsi", code.op("arith.subi", bits, 0x3F3504F3), 23)  # sqrt(1/2)
    mantissa = code.convert(
        "bitcast", code.op("arith.subi", bits, code.op("arith.shli", power, 23)), "f32"
    )
    power = code.select(is_tiny, code.op("arith.subi", power, 24), power)
    ratio = code.op(
        "arith.divf", code.op("arith.subf", mantissa, 1.0), code.op("arith.addf", mantissa, 1.0)
    )
    series = [2 / n / math.log(base) for n in range(1, 10, 2)]
    rest = odd_polynomial(code, ratio, series)
    result = fma(code, code.convert("sitofp", power, "f32"), math.log(2, base), rest)
    return with_poles(code, x, result)


def with_poles(code: Code, x: Value, result: Value) -> Value:
    """A logarithm of `x`, from a result that is right where `x` is positive and finite."""
    result = code.select(code.compare("oeq", x, math.inf), math.inf, result)
    result = code.select(code.compare("oeq", x, 0.0), -math.inf, result)
    return code.select(code.compare("ult", x, 0.0), math.nan, result)


def log1p(code: Code, x: Value) -> Value:
    """Near 0, where 1 + x would lose bits, the logarithm's series is taken of x itself."""
    ratio = code.op("arith.divf", 1.0, code.op("arith.addf", x, 2.0))
    square = code.op("arith.mulf", *[code.op("arith.mulf", x, ratio)] * 2)
    series = polynomial(code, square, [2 / n for n in range(1, 10, 2)])
    near = code.op("arith.mulf", x, code.op("arith.mulf", ratio, series))
    far = logarithm(code, code.op("arith.addf", x, 1.0), math.e)
    return code.select(code.compare("olt", code.op("math.absf", x), 0.3), near, far)


def cbrt(
    code: Code,
    x: Value,
    exp2: Callable[..., Value] = exp2,
    logarithm: Callable[..., Value] = logarithm,
) -> Value:
    """An estimate from the logarithm, and one Newton step."""
    size = code.op("math.absf", x)
    root = exp2(code, code.op("arith.mulf", logarithm(code, size, 2), 1 / 3))
    error = code.op(
        "arith.subf", code.op("arith.divf", size, code.op("arith.mulf", root, root)), root
    )
    root = code.op("math.copysign", fma(code, error, 1 / 3, root), x)
    return code.select(code.compare("oeq", code.op("arith.addf", x, x), x), x, root)


def _atan(code: Code, x: Value) -> Value:
    """For x from 0 to infinity, by a series around 0, pi / 4 or pi / 2."""
    is_low, is_high = code.compare("olt", x, 2**0.5 - 1), code.compare("ogt", x, 2**0.5 + 1)
    top = code.select(is_low, x, code.select(is_high, -1.0, code.op("arith.subf", x, 1.0)))
    bottom = code.select(is_low, 1.0, code.select(is_high, x, code.op("arith.addf", x, 1.0)))
    centre = code.select(is_high, code.constant(math.pi / 2, x.element), math.pi / 4)
    series = [(-1) ** n / (2 * n + 1) for n in range(9 if x.element == "f32" else 20)]
    near = odd_polynomial(code, code.op("arith.divf", top, bottom), series)
    return code.op("arith.addf", code.select(is_low, 0.0, centre), near)


def atan2(code: Code, y: Value, x: Value) -> Value:
    height, width = code.op("math.absf", y), code.op("math.absf", x)
    # Equal sides cover 0/0 and inf/inf.
    ratio = code.select(
        code.compare("oeq", height, width), 1.0, code.op("arith.divf", height, width)
    )
    angle = _atan(code, ratio)
    angle = code.select(code.compare("oeq", code.op("arith.addf", height, width), 0.0), 0.0, angle)
    is_left = code.compare("slt", code.convert("bitcast", x, "i" + x.element[1:]), 0)
    angle = code.select(is_left, code.op("arith.subf", math.pi, angle), angle)
    return code.op("math.copysign", angle, y)
