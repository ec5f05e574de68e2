"""Transcendental functions of f64 as vector code, to a few ulps, and powers of any float.

LLVM may fuse a product with a sum, and a Vulkan driver may cancel `(a + b) - a`. So where a step
must be exact, its operands are first cut short by masking their bits.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from wave_lang._codegen.mlir.code import Code, Operand, Value
from wave_lang._codegen.mlir.vector_math import (
    bits_of_inverse_pi,
    clamp,
    fma,
    odd_polynomial,
    polynomial,
    with_poles,
)

# The first parts have few enough bits that their multiples are exact.
_LN2 = (0.6931471803691238, 1.9082149292705877e-10)
_PI = (3.1415926218032837, 3.1786509424591713e-08, 1.2246467991473532e-16)
_DIGIT = 30  # bits, so that two products of digits fit an i64
# exp(x * x) * erfc(x) from 1 to 6, as a Chebyshev fit in (x - 3) / (x + 3), to 1e-17.
_SCALED_ERFC = (
    *(0.17900115118138996, -0.32623356004303716, 0.24560380171233195, -0.15011593650078744),
    *(0.07166583719774874, -0.024392499318273194, 0.004269136347508256, 7.077464443901538e-4),
    *(-5.970623517093284e-4, 4.525472635483354e-5, 6.406182073530546e-5, -1.284889451252353e-5),
    *(-8.008021319412685e-6, 2.023603179641757e-6, 1.2801900862962662e-6),
)


def _binary(name: str) -> Callable[[Code, Operand, Operand], Value]:
    return lambda code, a, b: code.op(name, a, b)


_add, _sub, _mul, _div = (_binary(f"arith.{name}f") for name in ("add", "sub", "mul", "div"))


# Exponentials


def _power_of_two(code: Code, n: Value) -> Value:
    """For whole n from -1022 to 1023."""
    biased = code.convert("bitcast", _add(code, n, 2.0**52 + 1023), "i64")
    return code.convert("bitcast", code.op("arith.shli", biased, 52), "f64")


def _scaled(code: Code, x: Value, n: Value) -> Value:
    """x * 2**n, for x near 1. Two steps reach the subnormal numbers and the largest."""
    half = code.op("math.floor", _mul(code, n, 0.5))
    x = _mul(code, x, _power_of_two(code, half))
    return _mul(code, x, _power_of_two(code, _sub(code, n, half)))


def _exp_parts(code: Code, x: Value, more: Operand = 0.0) -> tuple[Value, Value]:
    """A small e and a whole n for which exp(x + more) is (1 + e) * 2**n. `more` is tiny."""
    n = code.op("math.floor", fma(code, x, 1 / math.log(2), 0.5))
    high, low = fma(code, n, -_LN2[0], x), fma(code, n, -_LN2[1], more)
    rest = _add(code, high, low)
    series = polynomial(code, rest, [1 / math.factorial(k) for k in range(2, 14)])
    return _add(code, high, fma(code, _mul(code, rest, rest), series, low)), n


def exp(code: Code, x: Value, more: Operand = 0.0) -> Value:
    excess, n = _exp_parts(code, clamp(code, x, -746.0, 710.0), more)
    return _scaled(code, _add(code, excess, 1.0), n)


def exp2(code: Code, x: Value, terms: int = 14) -> Value:
    x = clamp(code, x, -1080.0, 1025.0)
    n = code.op("math.floor", _add(code, x, 0.5))
    series = [math.log(2) ** k / math.factorial(k) for k in range(terms)]
    return _scaled(code, polynomial(code, _sub(code, x, n), series), n)


def expm1(code: Code, x: Value) -> Value:
    excess, n = _exp_parts(code, clamp(code, x, -40.0, 710.0))
    scale = _power_of_two(code, _sub(code, n, 1.0))  # 2**n itself may overflow
    half = fma(code, excess, scale, _sub(code, scale, 0.5))
    is_near = code.compare("oeq", n, 0.0)
    return code.op("math.copysign", code.select(is_near, excess, _add(code, half, half)), x)


def sinh(code: Code, x: Value) -> Value:
    size = clamp(code, code.op("math.absf", x), 0.0, 711.0)
    near = odd_polynomial(code, size, [1 / math.factorial(n) for n in range(1, 20, 2)])
    excess, n = _exp_parts(code, size)
    half = _scaled(code, _add(code, excess, 1.0), _sub(code, n, 1.0))
    far = _sub(code, half, _div(code, 0.25, half))
    return code.op("math.copysign", code.select(code.compare("olt", size, 1.0), near, far), x)


def tanh(code: Code, x: Value) -> Value:
    size = clamp(code, code.op("math.absf", x), 0.0, 20.0)
    rise = expm1(code, _add(code, size, size))
    return code.op("math.copysign", _div(code, rise, _add(code, rise, 2.0)), x)


def erf(code: Code, x: Value) -> Value:
    size = clamp(code, code.op("math.absf", x), 0.0, 6.0)
    series = [2 / math.pi**0.5 * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(18)]
    near = odd_polynomial(code, size, series)
    decay = exp(code, code.op("arith.negf", _mul(code, size, size)))
    ratio = _div(code, _sub(code, size, 3.0), _add(code, size, 3.0))
    far = _sub(code, 1.0, _mul(code, decay, polynomial(code, ratio, _SCALED_ERFC)))
    return code.op("math.copysign", code.select(code.compare("olt", size, 1.0), near, far), x)


def scaled_erfc(code: Code, x: Value) -> Value:
    """exp(x * x) * erfc(x) from 2 upwards, as a continued fraction."""
    tail = x
    for n in range(60, 0, -1):
        tail = _add(code, x, _div(code, n / 2, tail))
    return _div(code, 1 / math.sqrt(math.pi), tail)


# Logarithms, from the series of 2 atanh((m - 1) / (m + 1))


def _decomposed(code: Code, x: Value) -> tuple[Value, Value]:
    """A mantissa m from sqrt(1/2) to sqrt(2), and the power of two that makes x of it."""
    is_tiny = code.compare("olt", x, 2.0**-1022)
    bits = code.convert("bitcast", code.select(is_tiny, _mul(code, x, 2.0**54), x), "i64")
    offset = code.op("arith.addi", bits, (1023 << 52) - 0x3FE6A09E667F3BCD)  # sqrt(1/2)
    fraction = code.op("arith.andi", offset, 2**52 - 1)
    mantissa = code.convert("bitcast", code.op("arith.addi", fraction, 0x3FE6A09E667F3BCD), "f64")
    biased = code.convert("trunci", code.op("arith.shrui", offset, 52), "i32")
    bias = code.select(is_tiny, code.constant(1023 + 54, "f64"), 1023)
    return mantissa, _sub(code, code.convert("sitofp", biased, "f64"), bias)


def _log_near_one(code: Code, excess: Value, terms: int = 10) -> Value:
    """log(1 + excess), as the excess less a correction, whose own error then counts for little."""
    ratio = _div(code, excess, _add(code, excess, 2.0))
    square = _mul(code, ratio, ratio)
    tail = _mul(code, square, polynomial(code, square, [2 / (2 * n + 3) for n in range(terms)]))
    return fma(code, ratio, _sub(code, tail, excess), excess)


def logarithm(code: Code, x: Value, base: float, terms: int = 10) -> Value:
    mantissa, n = _decomposed(code, x)
    rest = _mul(code, _log_near_one(code, _sub(code, mantissa, 1.0), terms), math.log(math.e, base))
    return with_poles(code, x, fma(code, n, math.log(2, base), rest))


def log1p(code: Code, x: Value) -> Value:
    total = _add(code, x, 1.0)
    mantissa, n = _decomposed(code, total)
    excess = code.select(code.compare("oeq", n, 0.0), x, _sub(code, mantissa, 1.0))
    y = with_poles(code, total, fma(code, n, math.log(2), _log_near_one(code, excess)))
    return code.op("math.copysign", y, x)


# Sines


def _is_even(code: Code, x: Value) -> Value:
    halved = _mul(code, x, 0.5)
    return code.compare("oeq", halved, code.op("math.floor", halved))


def _near_angle(code: Code, x: Value, quarter_turns: int) -> tuple[Value, Value]:
    """Cody and Waite's reduction. Gives the angle that is left, and whether its sign holds."""
    turns = code.op("math.floor", fma(code, x, 1 / math.pi, quarter_turns / 2 + 0.5))
    offset = _sub(code, turns, quarter_turns / 2)
    for part in _PI:
        x = fma(code, offset, -part, x)
    return x, _is_even(code, turns)


def _digits_of_inverse_pi(code: Code, exponent: Value) -> list[Value]:
    """Of 2**exponent / pi modulo 2, the last first. The exponent is from -59 to 972."""
    width, count = 2 * _DIGIT, 21
    table = bits_of_inverse_pi(width * (count - 1))
    words = [code.constant((table >> width * i) % 2**width, "i64") for i in reversed(range(count))]
    start = code.op("arith.addi", exponent, width - 1)
    for stride in (16, 8, 4, 2, 1):
        is_later = code.compare("sge", start, stride * width)
        start = code.select(is_later, code.op("arith.subi", start, stride * width), start)
        moved = [code.select(is_later, *pair) for pair in zip(words[stride:], words, strict=False)]
        words = [*moved, *words[len(moved) :]][: stride + 3]
    digits = []
    for word, following in reversed(list(itertools.pairwise(words))):
        rest = code.op("arith.shrui", following, code.op("arith.subi", width, start))
        word = code.op("arith.ori", code.op("arith.shli", word, start), rest)
        digits += [_digit(code, word, 0), _digit(code, word, 1)]
    return digits


def _digit(code: Code, x: Value, place: int) -> Value:
    return code.op("arith.andi", code.op("arith.shrui", x, place * _DIGIT), 2**_DIGIT - 1)


def _far_angle(code: Code, size: Value, quarter_turns: int) -> tuple[Value, Value]:
    """Payne and Hanek's reduction of a positive number: a long multiplication by 1 / pi."""
    bits = code.convert("bitcast", code.select(code.compare("ogt", size, 1.0), size, 1.0), "i64")
    mantissa = code.op("arith.ori", code.op("arith.andi", bits, 2**52 - 1), 2**52)
    exponent = code.op("arith.subi", code.op("arith.shrui", bits, 52), 1075)
    low, high = _digit(code, mantissa, 0), _digit(code, mantissa, 1)
    carry, product = code.constant(0, "i64"), []
    for digit in _digits_of_inverse_pi(code, exponent):
        column = code.op("arith.addi", code.op("arith.muli", low, digit), carry)
        product.append(_digit(code, column, 0))
        carry = code.op("arith.shrui", column, _DIGIT)
        carry = code.op("arith.addi", carry, code.op("arith.muli", high, digit))
    # The first bit counts half turns. With a quarter more, it counts the nearest number of them.
    half_turn = 2 ** (_DIGIT - 1)
    top = code.op("arith.addi", product.pop(), (quarter_turns + 1) * half_turn // 2)
    first = code.op("arith.subi", code.op("arith.andi", top, half_turn - 1), half_turn // 2)
    parts = (
        _mul(code, code.convert("sitofp", code.convert("trunci", x, "i32"), "f64"), 2.0**-place)
        for x, place in zip([first, *reversed(product)], itertools.count(_DIGIT - 1, _DIGIT))
    )
    angle = _mul(code, functools.reduce(functools.partial(_add, code), parts), math.pi)
    return angle, code.compare("eq", code.op("arith.andi", top, half_turn), 0)


def _small_sine(code: Code, angle: Value) -> Value:
    """Up to a quarter turn. Near that it is a cosine, which never passes 1."""
    size = code.op("math.absf", angle)
    left = _add(code, _sub(code, math.pi / 2, size), _PI[2] / 2)
    sines, cosines = ([(-1) ** n / math.factorial(2 * n + k) for n in range(9)] for k in (1, 0))
    high = code.op("math.copysign", polynomial(code, _mul(code, left, left), cosines), angle)
    is_high = code.compare("ogt", size, math.pi / 4)
    return code.select(is_high, high, odd_polynomial(code, angle, sines))


def sine(code: Code, x: Value, quarter_turns: int, may_branch: bool = True) -> Value:
    """sin(x + quarter_turns * pi / 2), for 0 or 1 of them."""

    def angle(reduction: Callable[..., tuple[Value, Value]], size: Value) -> Value:
        rest, is_even = reduction(code, size, quarter_turns)
        return code.select(is_even, rest, code.op("arith.negf", rest))

    def of_any_size() -> list[Value]:
        return [code.select(is_far, angle(_far_angle, replace(size, depth=code.depth)), near)]

    size = code.op("math.absf", x)
    is_far = code.op(
        "arith.andi", code.compare("ogt", size, 2.0**10), code.compare("olt", size, math.inf)
    )
    near = angle(_near_angle, size)
    if may_branch:
        any_far = code.any_lane(is_far) if x.lanes else is_far
        (rest,) = code.branch(any_far, of_any_size, lambda: [near])
    else:
        (rest,) = of_any_size()
    y = _small_sine(code, rest)
    return y if quarter_turns else _mul(code, y, code.op("math.copysign", 1.0, x))


# Powers. The exponent multiplies the error of the logarithm, so that needs more bits than its type.


class _Pair(NamedTuple):
    """A number of about 75 bits, as a sum. The product of two high parts is exact."""

    high: Value
    low: Value


def _head(code: Code, x: Value) -> Value:
    """Its first 26 bits."""
    bits = code.op("arith.andi", code.convert("bitcast", x, "i64"), -(1 << 27))
    return code.convert("bitcast", bits, "f64")


def _sum(code: Code, large: Operand, small: Value, *tiny: Operand) -> _Pair:
    high = _head(code, _add(code, large, small))
    low = _add(code, _sub(code, large, high), small)
    for part in tiny:
        low = _add(code, low, part)
    return _Pair(high, low)


def _product_parts(code: Code, a: _Pair, b: _Pair) -> tuple[Value, Value]:
    rest = fma(code, a.high, b.low, _mul(code, a.low, _add(code, *b)))
    return _mul(code, a.high, b.high), rest


def _product(code: Code, a: _Pair, b: _Pair) -> _Pair:
    return _sum(code, *_product_parts(code, a, b))


def _precise_log(code: Code, x: Value) -> _Pair:
    mantissa, n = _decomposed(code, x)
    top, bottom = _sub(code, mantissa, 1.0), _sum(code, 1.0, mantissa)
    whole = _add(code, mantissa, 1.0)
    high = _head(code, _div(code, top, whole))
    left = _sub(code, _sub(code, top, _mul(code, high, bottom.high)), _mul(code, high, bottom.low))
    ratio = _Pair(high, _div(code, left, whole))
    square = _product(code, ratio, ratio)
    rough = _add(code, *square)
    tail = _mul(code, rough, polynomial(code, rough, [2 / n for n in range(5, 27, 2)]))
    series = _sum(code, 2 / 3, tail, float(Fraction(2, 3) - Fraction(2 / 3)))
    series = _sum(code, 2.0, *_product(code, square, series))
    near = _product(code, ratio, series)
    return _sum(code, _mul(code, n, _LN2[0]), *near, _mul(code, n, _LN2[1]))


def _positive_power(code: Code, size: Value, exponent: Value) -> Value:
    if size.element == "f32":
        size, exponent = (code.convert("extf", x, "f64") for x in (size, exponent))
        bits = _mul(code, exponent, logarithm(code, size, 2, terms=6))
        return code.convert("truncf", exp2(code, bits, terms=9), "f32")
    exponent = clamp(code, exponent, -(2.0**70), 2.0**70)
    factor = _Pair(high := _head(code, exponent), _sub(code, exponent, high))
    first, rest = _product_parts(code, factor, _precise_log(code, size))
    is_zero, is_large = code.compare("oeq", size, 0.0), code.compare("ueq", size, math.inf)
    pole = _mul(code, exponent, code.select(is_zero, -math.inf, size))
    first = code.select(code.op("arith.ori", is_zero, is_large), pole, first)
    return exp(code, first, clamp(code, rest, -1e-3, 1e-3))


def power(code: Code, base: Value, exponent: Value) -> Value:
    """Of f32 or f64. A negative base has a power only if the exponent is whole."""
    size = code.op("math.absf", base)
    is_one = code.op(
        "arith.ori", code.compare("oeq", exponent, 0.0), code.compare("oeq", size, 1.0)
    )
    result = code.select(is_one, 1.0, _positive_power(code, size, exponent))
    is_whole = code.compare("oeq", exponent, code.op("math.floor", exponent))
    signed = code.select(_is_even(code, exponent), result, code.op("math.copysign", result, base))
    is_complex = code.op(
        "arith.andi", code.compare("olt", base, 0.0), code.compare("ogt", base, -math.inf)
    )
    return code.select(is_whole, signed, code.select(is_complex, math.nan, result))
