"""Primitives of our own. Some exist only in graphs, and PyTorch cannot run those."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.fx.node import has_side_effect

from wave_lang import _pytorch

_LIBRARY = torch.library.Library("wave_lang", "FRAGMENT")
P = ParamSpec("P")
R = TypeVar("R")
ELEMENTWISE = (
    *("add", "sub", "mul", "div", "neg", "abs", "reciprocal", "pow", "maximum", "minimum"),
    *("fmod", "remainder", "floor_divide", "floor", "ceil", "trunc", "round", "copysign"),
    *("sqrt", "rsqrt", "exp", "exp2", "log", "log2", "log10", "erf", "sin", "cos", "tanh", "atan2"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
    *(f"bitwise_{name}" for name in ("and", "or", "xor", "left_shift", "right_shift")),
)
"""The operators of `aten` that are primitives too, and that `emit` computes element by element."""


def _primitive(schema: str) -> Callable[[Callable[P, R]], _pytorch.OpOverload[P, R]]:
    def define(fake: Callable[P, R]) -> _pytorch.OpOverload[P, R]:
        _LIBRARY.define(fake.__name__ + schema)
        torch.library.register_fake(f"wave_lang::{fake.__name__}", fake, lib=_LIBRARY)
        op: _pytorch.OpOverload[P, R] = getattr(torch.ops.wave_lang, fake.__name__).default
        return op

    return define


@_primitive("(SymInt size) -> Tensor")
def iota(size: int) -> Tensor:
    return torch.empty([size], dtype=torch.int64)


@_primitive("(Tensor x, int[] dims, str combiner) -> Tensor")
def reduce(x: Tensor, dims: Sequence[int], combiner: str) -> Tensor:
    """By "add", "mul", "maximum" or "minimum"."""
    return x.new_empty([size for dim, size in enumerate(x.shape) if dim not in dims])


@_primitive("(Tensor x, int[] dims) -> Tensor")
def sum_in_double(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Of real floats, with no widened copy of them."""
    return reduce(x, dims, "add").double()


@_primitive("(Tensor x, str combiner) -> Tensor")
def scan(x: Tensor, combiner: str) -> Tensor:
    """Along the rows of a matrix, of a dtype with 32 or 64 bits."""
    return x.new_empty(x.shape)


@_primitive("(Tensor x, Tensor[] indices) -> Tensor")
def take(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """A gather. There is an index tensor for each axis. They are broadcast, and are not checked."""
    return x.new_empty(torch.broadcast_shapes(*(index.shape for index in indices)))


@_primitive("(Tensor x, Tensor indices, Tensor values, str combiner) -> Tensor")
def put(x: Tensor, indices: Tensor, values: Tensor, combiner: str) -> Tensor:
    """A scatter into a vector, in order and unchecked.

    The combiner "copy" takes any dtype. So does "place", whose indices all differ.
    """
    return x.new_empty(x.shape)


@_primitive("(Tensor x, SymInt[] sizes, SymInt[] strides, SymInt offset) -> Tensor")
def strided(x: Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """`as_strided`, as if the tensor were contiguous and had memory of its own."""
    return x.new_empty(sizes)


@_primitive("(Tensor x, Tensor y, SymInt[] sizes, SymInt[] strides, SymInt offset) -> Tensor")
def strided_scatter(x: Tensor, y: Tensor, *_: object) -> Tensor:
    """Likewise for `as_strided_scatter`."""
    return x.new_empty(x.shape)


def _dense(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


_LIBRARY.impl(
    "strided", lambda x, *layout: _dense(x).as_strided(*layout), "CompositeExplicitAutograd"
)
_LIBRARY.impl(
    "strided_scatter",
    lambda x, *layout: _dense(x).as_strided_scatter(*layout),
    "CompositeExplicitAutograd",
)


@_primitive(
    "(str mode, Tensor x, Tensor[] state, Tensor[] parameters, bool has_biases, int layers, "
    "bool batch_first) -> Tensor[]"
)
def recurrent_layers(mode: str, x: Tensor, state: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    """An operator like `aten.lstm`, whose shapes are known without taking its steps."""
    width = state[0].shape[0] // rest[2] * state[0].shape[2]
    return [x.new_empty([*x.shape[:2], width]), *(y.new_empty(y.shape) for y in state)]


def _in_pytorch(mode: str, x: Tensor, state: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    parameters, has_biases, layers, batch_first = rest
    first, is_bidirectional = state if mode == "lstm" else state[0], len(state[0]) > layers
    settings = has_biases, layers, 0.0, False, is_bidirectional, batch_first
    return [y.contiguous() for y in getattr(torch, mode)(x, first, parameters, *settings)]


_LIBRARY.impl("recurrent_layers", _in_pytorch, "CompositeExplicitAutograd")


@_primitive(
    "(str mode, Tensor gates, Tensor[] state, Tensor weight, Tensor bias, Tensor? projection) "
    "-> Tensor[]"
)
def recur(mode: str, gates: Tensor, state: Sequence[Tensor], *_: object) -> list[Tensor]:
    """One layer's steps, as `_library/recurrent.py` has them, but with one weight for all gates."""
    out = gates.new_empty([*gates.shape[:3], state[0].shape[2]])
    return [out, *(x.new_empty(x.shape) for x in state)]


@_primitive("(Tensor x, Tensor weight, Tensor ends) -> Tensor")
def grouped_mm(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """The rows from one of the `ends` to the next have one matrix. Later rows give zeros."""
    return x.new_empty([x.shape[0], weight.shape[2]])


@_primitive("(Tensor x, Tensor count) -> Tensor")
def leading(x: Tensor, count: Tensor) -> Tensor:
    """The first elements of a vector."""
    return x.new_empty([torch.library.get_ctx().new_dynamic_size()])


@_primitive("(Tensor x, str name) -> Tensor")
def part(x: Tensor, name: str) -> Tensor:
    """The "re" or the "im" of complex numbers."""
    return x.new_empty(x.shape, dtype=x.dtype.to_real())


@_primitive("(Tensor x, ScalarType dtype) -> Tensor")
def bitcast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _reduced(x: Tensor, dims: Sequence[int], combiner: str) -> Tensor:
    function: Any = {"add": torch.sum, "mul": torch.prod, "maximum": torch.amax}.get(
        combiner, torch.amin
    )
    return functools.reduce(function, sorted(dims, reverse=True), x).to(x.dtype)


def _scanned(x: Tensor, combiner: str) -> Tensor:
    if combiner in ("maximum", "minimum"):
        return (torch.cummax if combiner == "maximum" else torch.cummin)(x, 1).values
    return (torch.cumsum if combiner == "add" else torch.cumprod)(x, 1, dtype=x.dtype)


# Those that a group can have, for `torch.compile`.
_LIBRARY.impl("iota", torch.arange, "CompositeExplicitAutograd")
_LIBRARY.impl("reduce", _reduced, "CompositeExplicitAutograd")
_LIBRARY.impl(
    "sum_in_double", lambda x, dims: _reduced(x.double(), dims, "add"), "CompositeExplicitAutograd"
)
_LIBRARY.impl("scan", _scanned, "CompositeExplicitAutograd")
_LIBRARY.impl("take", lambda x, indices: x[tuple(indices)], "CompositeExplicitAutograd")
_LIBRARY.impl("bitcast", lambda x, dtype: x.clone().view(dtype), "CompositeExplicitAutograd")


@_primitive("(Tensor x) -> Tensor")
def scaled_erfc(x: Tensor) -> Tensor:
    """exp(x * x) * erfc(x), for f64 from 2 upwards."""
    return x.new_empty(x.shape)


@_primitive("() -> Tensor")
def next_seed() -> Tensor:
    """An i64 that no other use, or other run of this one, gives."""
    return torch.empty([], dtype=torch.int64)


@_primitive("(Tensor x) -> Scalar")
def item(x: Tensor) -> Any:
    return torch.ops.aten._local_scalar_dense(x)


@_primitive("(str function, Scalar a, Scalar? b=None, Scalar? c=None) -> Scalar")
def compute(function: str, *operands: object) -> object:
    """Arithmetic on sizes. Its nodes are given their values, and are never traced."""
    raise AssertionError(function)


@has_side_effect
@_primitive("(Tensor condition, str message) -> ()")
def require(condition: Tensor, message: str) -> None:
    """IREE's importer drops PyTorch's own assertions."""
