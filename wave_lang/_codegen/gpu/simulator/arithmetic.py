"""The operations whose result in a thread depends on that thread's operands alone.

A value is an array of workgroups by threads, and then by a vector's elements. The first two axes
have size 1 where the value does not vary. A type that NumPy lacks is held as its bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wave_lang._codegen.gpu.simulator.program import Operation

Array = NDArray[Any]

_DTYPES = {"index": "i8", "i1": "?", "i16": "i2", "i32": "i4", "i64": "i8", "bf16": "i2"}
_DTYPES |= {"f16": "f2", "f32": "f4", "f64": "f8"}


def dtype_of(element: str) -> np.dtype[np.generic]:
    return np.dtype(_DTYPES.get(element, "i1"))


def _unsigned(x: Array) -> Array:
    return x if x.dtype == bool else x.view(f"u{x.itemsize}")


def _on_unsigned(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda a, b: function(_unsigned(a), _unsigned(b)).view(a.dtype)


def _unsigned_test(test: Callable[..., Array]) -> Callable[..., Array]:
    return lambda a, b: test(_unsigned(a), _unsigned(b))


def _truncated(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b  # type: ignore[no-any-return]


def _fma(a: Array, b: Array, c: Array) -> Array:
    return np.asarray(a.astype("f8") * b + c, a.dtype)


def _exp2(x: Array) -> Array:
    return np.where(x < -126, x.dtype.type(0), np.exp2(x))


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(["arith.addi", "arith.addf"], np.add),
    **dict.fromkeys(["arith.subi", "arith.subf"], np.subtract),
    **dict.fromkeys(["arith.muli", "arith.mulf"], np.multiply),
    **dict.fromkeys(["arith.remsi", "arith.remf"], np.fmod),
    **dict.fromkeys(["arith.maxsi", "llvm.intr.maximum"], np.maximum),
    **dict.fromkeys(["arith.minsi", "llvm.intr.minimum"], np.minimum),
    **dict.fromkeys(["math.fma", "llvm.intr.fma"], _fma),
    "llvm.intr.maxnum": np.fmax,
    "llvm.intr.minnum": np.fmin,
    "arith.divf": np.divide,
    "arith.negf": np.negative,
    "arith.divsi": _truncated,
    "arith.divui": _on_unsigned(np.floor_divide),
    "arith.remui": _on_unsigned(np.remainder),
    "arith.maxui": _on_unsigned(np.maximum),
    "arith.minui": _on_unsigned(np.minimum),
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.shrui": _on_unsigned(np.right_shift),
    "math.absf": np.abs,
    "math.copysign": np.copysign,
    "math.ceil": np.ceil,
    "math.floor": np.floor,
    "math.sqrt": np.sqrt,
    "math.tanh": np.tanh,
    "math.roundeven": np.rint,
    "rocdl.exp2": _exp2,
}
# In the order of MLIR's enumerations.
_INTEGER_TESTS: list[Callable[..., Array]]
_INTEGER_TESTS = [np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal]
_INTEGER_TESTS += map(_unsigned_test, _INTEGER_TESTS[2:])
_FLOAT_TESTS = [np.equal, np.greater, np.greater_equal, np.less, np.less_equal]


def _compare_floats(predicate: int, a: Array, b: Array) -> object:
    """Ordered ones are 1 to 7, and their unordered forms 8 to 14."""
    if predicate > 7:
        holds = _compare_floats(predicate - 7, a, b) if predicate < 14 else False
        return holds | np.isnan(a) | np.isnan(b)
    if predicate == 7:
        return ~(np.isnan(a) | np.isnan(b))
    return (a < b) | (a > b) if predicate == 6 else _FLOAT_TESTS[predicate - 1](a, b)


def _joined(parts: list[Array]) -> Array:
    leading = np.broadcast_shapes(*(x.shape[:2] for x in parts))
    return np.concatenate([np.broadcast_to(x, (*leading, x.shape[2])) for x in parts], axis=2)


def where(mask: Array, a: Array, b: Array) -> Array:
    return np.where(mask if mask.ndim == a.ndim else mask[..., None], a, b)


def rule_for(op: Operation) -> Callable[..., object] | None:
    name, stated = op.name, op.attributes
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    if not op.types:
        return None
    dtype, shape = dtype_of(op.types[0].element), op.types[0].shape
    kind = name.partition(".")[2]
    if name == "arith.constant":
        value = np.broadcast_to(np.array(stated["value"]).astype(dtype), (1, 1, *shape))
        return lambda: value
    if name == "arith.select":
        return where
    if name == "arith.cmpi":
        return _INTEGER_TESTS[int(stated["predicate"])]
    if name == "arith.cmpf":
        return lambda a, b: _compare_floats(stated["predicate"], a, b)
    if kind in ("extui", "index_castui", "uitofp"):
        return lambda x: _unsigned(x).astype(dtype)
    if kind in ("extsi", "index_cast") and op.operand_types[0].element == "i1":
        return lambda x: -x.astype(dtype)
    if kind == "fptoui":
        return lambda x: x.astype(f"u{dtype.itemsize}").view(dtype)
    if kind == "trunci" and op.types[0].element == "i1":
        return lambda x: (x & 1).astype(bool)
    if kind in ("extsi", "index_cast", "trunci", "extf", "truncf", "sitofp", "fptosi"):
        return lambda x: x.astype(dtype)
    if kind == "bitcast" and op.types[0].element == "f4E2M1FN":
        return lambda x: np.stack([x & 15, x >> 4 & 15], -1).reshape(*x.shape[:2], -1)
    if kind == "bitcast":
        return lambda x: np.ascontiguousarray(x).view(dtype)
    if name == "llvm.extractvalue":
        return lambda x: x[stated["position"][0]]
    if name == "vector.broadcast":
        return lambda x: np.broadcast_to(x[..., None], (*x.shape, *shape))
    if name == "vector.extract":
        (at,), size = stated["static_position"], math.prod(shape)
        return lambda x: x[..., slice(at * size, (at + 1) * size) if shape else at]
    if name == "vector.from_elements":
        return lambda *elements: _joined([x[..., None] for x in elements])
    if name == "vector.shuffle":
        return lambda a, b: _joined([a, b])[..., stated["mask"]]
    return None
