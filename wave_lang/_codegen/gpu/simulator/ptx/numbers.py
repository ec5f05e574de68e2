"""PTX's types: from bits to numbers, and back with rounding."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from wave_lang._codegen.gpu.simulator.arithmetic import Array
from wave_lang._codegen.gpu.simulator.ptx.syntax import bytes_of, unknown
from wave_lang._codegen.gpu.simulator.waves import numbers


class _Float(NamedTuple):
    digits: int
    least_exponent: int
    """Of a normal number."""
    largest: float


FLOATS = {
    "f64": _Float(53, -1022, float(np.finfo("f8").max)),
    "f32": _Float(24, -126, float(np.finfo("f4").max)),
    "tf32": _Float(11, -126, (2 - 2**-10) * 2.0**127),
    "bf16": _Float(8, -126, (2 - 2**-7) * 2.0**127),
    "f16": _Float(11, -14, 65504.0),
    "e4m3": _Float(4, -6, 448.0),
    "e5m2": _Float(3, -14, 57344.0),
}
_EIGHT_BITS = {"e4m3": "f8E4M3FN", "e5m2": "f8E5M2"}
ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rna": lambda x: np.copysign(np.floor(abs(x) + 0.5), x),
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
}


@functools.cache
def storage_of(kind: str) -> np.dtype[np.generic]:
    return np.dtype("?" if kind == "pred" else f"u{bytes_of(kind)}")


def literal(text: str, kind: str) -> Array:
    """Its bits. `0f` and `0d` spell those of a float."""
    if text[0] not in "-0123456789":
        raise unknown(f"the operand {text}")
    if text[:2].lower() in ("0f", "0d"):
        bits, width = int(text[2:], 16), "f32" if text[1].lower() == "f" else "f64"
        if kind not in FLOATS or kind == width:
            return np.array([bits], "u8").astype(storage_of(kind))
        text = repr(struct.unpack(f">{text[1].lower()}", bytes.fromhex(text[2:]))[0])
    if kind in FLOATS and not text.lower().startswith("0x"):
        return encoded(rounded(np.array([float(text)]), kind), kind)
    digits = text.rstrip("Uu")
    value = int(digits, 8) if digits.isdigit() and digits[0] == "0" else int(digits, 0)
    return np.array([value % 2**64], "u8").astype(storage_of(kind))


def decoded(bits: Array, kind: str) -> Array:
    """As the NumPy type of that name or, for a float of under 32 bits, as f64."""
    bits = bits.astype(storage_of(kind), copy=False)
    if kind in ("f32", "f64") or kind[0] == "s":
        return bits.view(f"{kind[0].replace('s', 'i')}{bits.itemsize}")
    if kind == "tf32":
        return (bits >> 13 << 13).view("f4").astype("f8")
    if kind in FLOATS:
        return numbers(bits.view("f2") if kind == "f16" else bits, _EIGHT_BITS.get(kind, kind))
    return bits


def rounded(x: Array, kind: str, mode: str = "rn") -> Array:
    """To the values that the type has, in the type of `x`."""
    form = FLOATS[kind]
    exponent = np.maximum(np.frexp(x)[1] - 1, form.least_exponent) - (form.digits - 1)
    found = np.ldexp(ROUNDINGS[mode](np.ldexp(x, -exponent)), exponent)
    stays_finite = {"rz": True, "rm": x > 0, "rp": x < 0}.get(mode, False) & np.isfinite(x)
    beyond = np.copysign(np.where(stays_finite, form.largest, np.inf), x)
    return np.where(abs(found) > form.largest, beyond, found)


def encoded(x: Array, kind: str) -> Array:
    """Of floats that the type has. Any NaN becomes the canonical one."""
    storage = storage_of(kind)
    if kind in _EIGHT_BITS:
        positives = decoded(np.arange(0x7F, dtype="u1"), kind)
        bits = np.searchsorted(positives[~np.isnan(positives)], abs(x)) | np.signbit(x) << 7
    elif kind == "bf16":
        bits = x.astype("f4").view("u4") >> 16
    else:
        bits = x.astype(f"f{storage.itemsize}").view(storage)
    canonical = np.array(2 ** (8 * storage.itemsize - 1) - 1, storage)
    return np.where(np.isnan(x), canonical, bits.astype(storage))


def flushed(x: Array, kind: str) -> Array:
    return np.where(abs(x) < 2.0 ** FLOATS[kind].least_exponent, x * 0, x)


def parts_of(bits: Array, count: int) -> list[Array]:
    """The lowest first."""
    pieces = np.ascontiguousarray(bits).view(f"u{bits.itemsize // count}")
    return [pieces[..., i::count] for i in range(count)]


def joined(parts: list[Array]) -> Array:
    whole = np.stack(np.broadcast_arrays(*parts), -1)
    return whole.view(f"u{whole.itemsize * len(parts)}")[..., 0]


def _lost(a: Array, b: Array) -> Array:
    """What the rounding of a sum leaves out, by Knuth's method."""
    share = (total := a + b) - a
    return np.asarray((a - (total - share)) + (b - share))


def truncated_sum(a: Array, b: Array) -> Array:
    is_beyond = np.sign(_lost(a, b)) * (total := a + b) < 0
    return np.where(is_beyond, np.nextafter(total, 0), total)


def fused(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c` of f64, without the product's own rounding, by Dekker's method."""

    def halves(x: Array) -> tuple[Array, Array]:
        high = (scaled := x * (2.0**27 + 1)) - (scaled - x)
        return high, x - high

    (a1, a2), (b1, b2), product = halves(a), halves(b), a * b
    lost, total = a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2 + _lost(product, c), product + c
    return np.asarray(np.where(np.isfinite(lost) & (lost != 0), total + lost, total))
