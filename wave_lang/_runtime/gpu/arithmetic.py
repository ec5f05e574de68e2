"""The steps that compute with sizes and scalars, as `csrc/arithmetic.cpp` has them.

A form has a letter for each operand, then `>` and those of the results. `i`, `s` and `f` are 32
bits without a sign, with one, and of a float, and their capitals 64. `r` is a reference, and `n` a
number in the code. A list of tuples is in brackets.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

Step = tuple[str, Callable[..., Any]]


class Refusal(Exception):
    """The model's own checks have found fault with its arguments."""


def _quotient(a: int, b: int) -> int:
    if not b:
        raise Refusal("a size or a scalar is divided by zero")
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _switch(index: int, otherwise: object, cases: list[list[object]]) -> object:
    return cases[index][0] if 0 <= index < len(cases) else otherwise


def _integers(bits: int, u: str, s: str) -> Iterator[tuple[str, Step]]:
    kind = f"i{bits}"
    for name in ("add", "sub", "mul", "and", "or", "xor"):
        yield f"{name}.{kind}", (f"{u}{u}>{u}", getattr(operator, f"__{name}__"))
    by_sign: dict[str, Callable[..., int]] = {
        "div": _quotient,
        "rem": lambda a, b: a - _quotient(a, b) * b,
        "min": min,
        "max": max,
    }
    for sign, x in (("u", u), ("s", s)):
        yield from ((f"{name}.{kind}.{sign}", (f"{x}{x}>{u}", f)) for name, f in by_sign.items())
        yield f"shr.{kind}.{sign}", (f"{x}i>{u}", lambda a, n: a >> n % bits)
        yield f"cmp.lt.{kind}.{sign}", (f"{x}{x}>i", operator.lt)
    steps: dict[str, Step] = {
        "fma": (f"{u}{u}{u}>{u}", lambda a, b, c: a * b + c),
        "abs": (f"{s}>{u}", abs),
        "not": (f"{u}>{u}", operator.invert),
        "ctlz": (f"{u}>{u}", lambda a: bits - a.bit_length()),
        "shl": (f"{u}i>{u}", lambda a, n: a << n % bits),
        "cmp.eq": (f"{u}{u}>i", operator.eq),
        "cmp.ne": (f"{u}{u}>i", operator.ne),
        "cmp.nz": (f"{u}>i", bool),
        "copy": (f"{u}>{u}", int),
        "select": (f"i{u}{u}>{u}", lambda is_true, a, b: a if is_true else b),
        "switch": (f"s{u}[{u}]>{u}", _switch),
    }
    yield from ((f"{name}.{kind}", step) for name, step in steps.items())


def _away(x: float) -> float:
    whole = np.trunc(x)
    return float(whole + np.sign(x) * (abs(x - whole) >= 0.5))


def _floats(kind: str, f: str) -> Iterator[tuple[str, Step]]:
    """Their values are NumPy's, which round as the width does and raise nothing."""
    same = ("abs", "ceil", "floor", "cos", "sin", "exp", "exp2", "expm1", "log", "log10", "log1p")
    unary = {name: getattr(np, name) for name in (*same, "log2", "sqrt", "tanh")}
    unary |= {"neg": np.negative, "round": _away, "atan": np.arctan, "erf": math.erf}
    unary |= {"rsqrt": lambda x: 1 / np.sqrt(x)}
    binary = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
    binary |= {"atan2": np.arctan2, "pow": np.power}
    for form, functions in ((f, unary), (f + f, binary | {"min": min, "max": max})):
        yield from ((f"{name}.{kind}", (f"{form}>{f}", x)) for name, x in functions.items())
    tests: dict[str, Callable[..., object]] = {
        "eq.%.o": operator.eq,
        "eq.%.u": lambda a, b: not (a < b or a > b),
        **dict.fromkeys(["ne.%.o", "ne.%.u"], operator.ne),
        "lt.%.o": operator.lt,
        "lt.%.u": lambda a, b: not a >= b,
        "lte.%.o": operator.le,
        "lte.%.u": lambda a, b: not a > b,
    }
    yield from ((f"cmp.{x.replace('%', kind)}", (f"{f}{f}>i", test)) for x, test in tests.items())
    yield f"cmp.nan.{kind}", (f"{f}>i", math.isnan)
    yield (
        f"rem.{kind}",
        (f"{f}{f}>{f}", lambda a, b: math.remainder(a, b) if b and np.isfinite(a) else np.nan),
    )
    yield f"fma.{kind}", (f"{f}{f}{f}>{f}", lambda a, b, c: a * b + c)
    yield f"round.{kind}.even", (f"{f}>{f}", np.rint)
    for name, x in {"si32": "s", "ui32": "i", "si64": "S", "ui64": "I"}.items():
        yield f"cast.{name}.{kind}", (f"{x}>{f}", float)
        yield (
            f"cast.{kind}.{name}",
            (f"{f}>{x}", lambda a: _away(a) if np.isfinite(a) else -(2**63)),
        )


STEPS: dict[str, Step] = {
    **dict(_integers(32, "i", "s")),
    **dict(_integers(64, "I", "S")),
    **dict(_floats("f32", "f")),
    **dict(_floats("f64", "F")),
    "const.i32": ("n>i", int),
    "const.i64": ("nn>I", lambda low, high: high << 32 | low & 0xFFFFFFFF),
    "ext.i8.i32.s": ("i>i", lambda a: (a & 0xFF ^ 0x80) - 0x80),
    "ext.i8.i32.u": ("i>i", lambda a: a & 0xFF),
    "ext.i16.i32.s": ("i>i", lambda a: (a & 0xFFFF ^ 0x8000) - 0x8000),
    "ext.i16.i32.u": ("i>i", lambda a: a & 0xFFFF),
    "ext.i32.i64.s": ("s>I", int),
    "ext.i32.i64.u": ("i>I", int),
    "ext.f32.f64": ("f>F", float),
    "trunc.f64.f32": ("F>f", float),
    "null": (">r", lambda: None),
    "copy.ref": ("r>r", lambda x: x),
    "select.ref": ("irr>r", lambda is_true, a, b: a if is_true else b),
    "switch.ref": ("sr[r]>r", _switch),
    "cmp.eq.ref": ("rr>i", operator.is_),
    "cmp.ne.ref": ("rr>i", operator.is_not),
    "cmp.nz.ref": ("r>i", lambda x: x is not None),
    "list.get": ("ri>r", operator.getitem),
}
"""None of them has an effect."""
