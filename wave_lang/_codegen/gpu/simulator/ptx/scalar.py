"""The instructions whose result in a thread depends on that thread's operands alone.

A rule takes and gives bits. A function that the hardware approximates is computed exactly.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from wave_lang._codegen.gpu.simulator.arithmetic import Array
from wave_lang._codegen.gpu.simulator.ptx import numbers
from wave_lang._codegen.gpu.simulator.ptx.numbers import FLOATS, ROUNDINGS, decoded, storage_of
from wave_lang._codegen.gpu.simulator.ptx.syntax import Instruction, bytes_of, unknown

Function = Callable[..., Array]


class Rule(NamedTuple):
    result: str
    operands: Sequence[str]
    """Their types. There may be more than the instruction has."""
    function: Function


def _only(x: Instruction, *modifiers: str) -> None:
    if not {*x.words[1:]} <= {*modifiers, *x.types}:
        raise unknown(x.text)


def _mode(x: Instruction) -> str:
    return next((word for word in x.words if word in ROUNDINGS), "rn")


def _extreme(pick: Function, sign: Function) -> Function:
    """-0 is less than 0."""

    def extreme(a: Array, b: Array) -> Array:
        zero = np.where(sign(np.signbit(a), np.signbit(b)), -abs(a), abs(a))
        return np.where((a == 0) & (b == 0), zero, pick(a, b))

    return extreme


_OF_FLOATS: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    **dict.fromkeys(["fma", "mad"], numbers.fused),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "min": _extreme(np.fmin, np.logical_or),
    "max": _extreme(np.fmax, np.logical_and),
    "min.NaN": _extreme(np.minimum, np.logical_or),
    "max.NaN": _extreme(np.maximum, np.logical_and),
    "neg": np.negative,
    "abs": np.abs,
    "copysign": lambda sign, size: np.copysign(size, sign),
}


def _finished(x: Instruction, value: Array, kind: str) -> Array:
    """The bits of an exact result."""
    if "relu" in x.words:
        value = np.where(value < 0, 0, value)
    if "satfinite" in x.words:
        value = value.clip(-FLOATS[kind].largest, FLOATS[kind].largest)
    if kind not in ("f32", "f64") or _mode(x) != "rn":
        value = numbers.rounded(value, kind, _mode(x))
    if "ftz" in x.words and (kind == "f32" or x.words[0] != "cvt"):
        value = numbers.flushed(numbers.rounded(value, kind), kind)
    return numbers.encoded(np.nan_to_num(value).clip(0, 1) if "sat" in x.words else value, kind)


def _exact(x: Instruction, bits: Array, kind: str) -> Array:
    value = decoded(bits, kind).astype("f8")
    flushes = "ftz" in x.words and (kind == "f32" or x.words[0] != "cvt")
    return numbers.flushed(value, kind) if flushes else value


def _on_floats(x: Instruction, kind: str) -> Function:
    _only(x, *ROUNDINGS, "ftz", "sat", "approx", "full", "NaN", "relu")
    function = _OF_FLOATS[x.words[0] + ".NaN" * ("NaN" in x.words)]
    if kind == "f64" and _mode(x) != "rn":
        if (x.words[0], _mode(x)) != ("add", "rz"):
            raise unknown(x.text)
        function = numbers.truncated_sum
    if kind in ("f32", "f64") and x.words[0] in ("neg", "abs", "copysign") and len(x.words) == 2:
        return lambda *bits: function(*(decoded(y, kind) for y in bits)).view(storage_of(kind))
    if kind != "f64" and function is numbers.fused:
        function = lambda a, b, c: a * b + c  # noqa: E731
    return lambda *bits: _finished(x, function(*(_exact(x, y, kind) for y in bits)), kind)


def _high(a: Array, b: Array) -> Array:
    wide = object if a.itemsize == 8 else f"{a.dtype.kind}8"
    return ((a.astype(wide) * b.astype(wide)) >> 8 * a.itemsize).astype(a.dtype)  # type: ignore[no-any-return]


def _wide(a: Array, b: Array) -> Array:
    return a.astype(f"{a.dtype.kind}{2 * a.itemsize}") * b  # type: ignore[no-any-return]


def _remainder(a: Array, b: Array) -> Array:
    return np.where(b == 0, a, np.fmod(a, b))


def _bits_of(a: Array) -> Array:
    """The lowest first."""
    own = np.ascontiguousarray(a)[..., None].view("u1")
    return np.unpackbits(own, axis=-1, bitorder="little")


def _length(a: Array) -> Array:
    return np.asarray((_bits_of(a) * np.arange(1, 8 * a.itemsize + 1)).max(-1))


def _field(a: Array, first: Array, length: Array) -> Array:
    width, first = 8 * a.itemsize, (first & 0xFF).clip(max=8 * a.itemsize).astype(a.dtype)
    above = (width - (length & 0xFF).clip(max=width)).astype(a.dtype)
    return np.where(above == width, 0, a >> first << above >> above).astype(a.dtype)


def _inserted(a: Array, b: Array, first: Array, length: Array) -> Array:
    first, length = ((n & 0xFF).astype(a.dtype) for n in (first, length))
    mask = ~(~np.zeros_like(a) << length) << first
    return a << first & mask | b & ~mask  # type: ignore[no-any-return]


def _permuted(a: Array, b: Array, picks: Array) -> Array:
    both = numbers.joined([a, b])

    def byte(pick: Array) -> Array:
        own = (both >> 8 * (pick & 7)).astype("i1")
        return np.where(pick & 8, own >> 7, own).view("u1")

    return numbers.joined([byte(picks >> 4 * i) for i in range(4)])


def _funnelled(x: Instruction) -> Function:
    def shifted(a: Array, b: Array, count: Array) -> Array:
        count = count.clip(max=32) if "clamp" in x.words else count & 31
        return np.astype(numbers.joined([a, b]) >> (32 - count if "l" in x.words else count), "u4")

    return shifted


_PRODUCTS: dict[str, Function] = {"lo": np.multiply, "hi": _high, "wide": _wide}
_OF_INTEGERS: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "div": lambda a, b: np.where(b == 0, ~(a & 0), (a - _remainder(a, b)) // b),
    "rem": _remainder,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "brev": lambda a: np.packbits(_bits_of(a)[..., ::-1], -1, "little").view(a.dtype)[..., 0],
    # The operands of these after the first, or after the second of `bfi`, are of 32 bits.
    "shl": lambda a, n: a << n.clip(max=64).astype(a.dtype),
    "shr": lambda a, n: a >> n.clip(max=64).astype(a.dtype),
    "bfe": _field,
    "bfi": _inserted,
}
_COUNTS: dict[str, Function] = {
    "popc": lambda a: _bits_of(a).sum(-1),
    "clz": lambda a: 8 * a.itemsize - _length(a),
}


def _on_integers(x: Instruction, kind: str) -> Rule:
    name, result, operands = x.words[0], kind, [kind] * 3
    if name in ("mul", "mad"):
        _only(x, *_PRODUCTS)
        product = next(_PRODUCTS[word] for word in x.words if word in _PRODUCTS)
        result = operands[2] = f"{kind[0]}{16 * bytes_of(kind)}" if "wide" in x.words else kind
        function = product if name == "mul" else lambda a, b, c: product(a, b) + c
    elif name == "shf":
        function = _funnelled(x)
    else:
        _only(x)
        if (found := (_OF_INTEGERS | _COUNTS | {"prmt": _permuted}).get(name)) is None:
            raise unknown(x.text)
        function, result = found, "u32" if name in _COUNTS else kind
        if name in ("shl", "shr", "bfe", "bfi"):
            operands = [kind] * (1 + (name == "bfi")) + ["u32"] * 2

    def on_bits(*bits: Array) -> Array:
        return function(*map(decoded, bits, operands)).astype(storage_of(result))

    return Rule(result, operands, on_bits)


def _unordered(a: Array, b: Array) -> Array:
    return np.asarray((a != a) | (b != b))


_TESTS: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
    "nan": _unordered,
    "num": lambda a, b: ~_unordered(a, b),
}
_TESTS |= {
    new: _TESTS[old] for new, old in {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.items()
}


def _comparison(x: Instruction, kind: str) -> Function:
    name, joins = x.words[1], [_OF_INTEGERS[word] for word in x.words[2:] if word in _OF_INTEGERS]
    if name not in _TESTS and name[:-1] not in _TESTS:
        raise unknown(x.text)

    def compare(a: Array, b: Array, *other: Array) -> Array:
        a, b = (_exact(x, y, kind) if kind in FLOATS else decoded(y, kind) for y in (a, b))
        holds = _TESTS[name](a, b) if name in _TESTS else _TESTS[name[:-1]](a, b) | _unordered(a, b)
        return joins[0](holds, *other) if joins else holds

    return compare


def _chosen(a: Array, b: Array, is_first: Array) -> Array:
    return np.where(is_first, a, b)


def _conversion(x: Instruction, to: str, source: str) -> Function:
    _only(x, *ROUNDINGS, *(f"{y}i" for y in ROUNDINGS), "ftz", "sat", "relu", "satfinite")
    whole = next((ROUNDINGS[y[:-1]] for y in x.words if y[-1] == "i"), None)

    def convert(bits: Array) -> Array:
        value = _exact(x, bits, source) if source in FLOATS else decoded(bits, source)
        if to not in FLOATS and source not in FLOATS and "sat" not in x.words:
            return value.astype(storage_of(to))
        value = np.asarray(whole(value) if whole else value, np.longdouble)
        if to in FLOATS:
            return _finished(x, value, to)
        limits = np.iinfo(f"{to[0].replace('s', 'i')}{bytes_of(to)}")
        within = np.nan_to_num(value).clip(limits.min, np.longdouble(limits.max))
        return within.astype(limits.dtype).view(storage_of(to))

    return convert


def _by_halves(function: Function) -> Function:
    def on_both(*bits: Array) -> Array:
        halves = zip(*(numbers.parts_of(y, 2) for y in bits), strict=True)
        return numbers.joined([function(*own) for own in halves])

    return on_both


def _mixed(x: Instruction) -> Rule:
    """A sum in f32, whose last operand is the only one that is not narrow."""
    if x.types[0] != "f32" or x.words[0] not in ("add", "sub", "fma"):
        raise unknown(x.text)
    kinds, function = [x.types[1]] * (1 + (x.words[0] == "fma")) + ["f32"], _on_floats(x, "f32")

    def on_bits(*bits: Array) -> Array:
        values = map(decoded, bits, kinds)
        return function(*(value.astype("f4").view("u4") for value in values))

    return Rule("f32", kinds, on_bits)


def rule_for(x: Instruction) -> Rule:
    if not x.types or {"v2", "v4", "v8"} & {*x.words}:
        raise unknown(x.text)
    name, kind = x.words[0], x.types[-1]
    half = kind.removesuffix("x2")
    if name == "mov":
        return Rule(kind, [kind], lambda a: a)
    if name == "selp":
        return Rule(kind, [kind, kind, "pred"], _chosen)
    if name == "setp":
        compare = _comparison(x, half)
        both = compare if half == kind else _by_halves(lambda *y: compare(*y).view("u1"))
        return Rule("pred" if half == kind else "b16", [kind, kind, "pred"], both)
    if name == "cvt" and len(x.types) == 2:
        to = x.types[0]
        convert = _conversion(x, to.removesuffix("x2"), half)
        if to.endswith("x2") and half == kind:
            return Rule(to, [kind] * 2, lambda a, b: numbers.joined([convert(b), convert(a)]))
        return Rule(to, [kind], convert if half == kind else _by_halves(convert))
    if len(x.types) > 1:
        return _mixed(x)
    if half in FLOATS and name in _OF_FLOATS:
        function = _on_floats(x, half)
        return Rule(kind, [kind] * 3, function if half == kind else _by_halves(function))
    if half != kind:
        return Rule(kind, [kind] * 2, _by_halves(_on_integers(x, half).function))
    return _on_integers(x, kind)
