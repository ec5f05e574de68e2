"""The table of rules, and what they share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from wave_lang import _pytorch
from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.sizes import Unsupported

aten: Any = torch.ops.aten
RULES: dict[Any, Callable[..., Any]] = {}
F = TypeVar("F", bound=Callable[..., Any])


def rule(*operators: Any) -> Callable[[F], F]:
    """A name stands for all of its overloads that take a tensor and change none."""

    def register(function: F) -> F:
        for operator in operators:
            if isinstance(operator, _pytorch.OpOverload):
                RULES[operator] = function
                continue
            for overload in operator.op_overloads():
                schema = overload._schema
                if not schema.is_mutable and any("Tensor" in str(x.type) for x in schema.arguments):
                    RULES[overload] = function
        return function

    return register


def in_floats(least: torch.dtype) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The function gets its tensors in floats at least this wide, and its results are narrowed."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def widened(*args: Any, **kwargs: Any) -> Any:
            tensors = [x for x in args if isinstance(x, Tensor)]
            if any(x.is_complex() for x in tensors):
                raise Unsupported("on complex numbers")
            dtype = torch.result_type(tensors[0], tensors[-1])
            dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
            wide = torch.promote_types(dtype, least)
            found = function(*(x.to(wide) if isinstance(x, Tensor) else x for x in args), **kwargs)
            return _pytorch.pytree.tree_map_only(
                Tensor, lambda x: x.to(dtype) if x.dtype == wide else x, found
            )

        return widened

    return decorate


in_single, in_double = in_floats(torch.float32), in_floats(torch.float64)


def is_true(condition: Any) -> bool:
    """For every input."""
    return statically_known_true(condition)


def fixed(size: Any) -> int:
    if isinstance(size, torch.SymInt) and not size.node.expr.is_Integer:
        raise Unsupported("with that size dynamic")
    return int(size)


def iota(size: Any, axis: int = 0, rank: int = 1) -> Tensor:
    """0, 1, 2 and so on along one axis. The others have size 1."""
    found: Tensor = primitives.iota(size)
    for other in range(rank):
        found = found if other == axis % rank else found.unsqueeze(other)
    return found


def coordinates(shape: Sequence[Any]) -> list[Tensor]:
    return [iota(size, axis, len(shape)) for axis, size in enumerate(shape)]


def number(value: Any, dtype: torch.dtype) -> Tensor:
    return value.to(dtype) if isinstance(value, Tensor) else torch.full([], value, dtype=dtype)


def take_along(x: Tensor, axis: int, places: Tensor) -> Tensor:
    """`places` has the rank of `x`, is broadcast along the other axes, and is not checked."""
    everything = coordinates(x.shape)
    everything[axis] = places
    found: Tensor = primitives.take(x, everything)
    return found


def pick(x: Tensor, axis: int, places: Tensor) -> Tensor:
    """The axes of `places` stand in for one of `x`. They are not checked."""
    axis, rank = axis % x.ndim, x.ndim + places.ndim - 1
    before = [iota(n, i, rank) for i, n in enumerate(x.shape[:axis])]
    after = [iota(n, i, rank) for i, n in enumerate(x.shape[axis + 1 :], axis + places.ndim)]
    for _ in after:
        places = places.unsqueeze(-1)
    found: Tensor = primitives.take(x, [*before, places, *after])
    return found


def put_at(x: Tensor, places: Sequence[Tensor], values: Tensor, how: str = "copy") -> Tensor:
    """There is an index tensor for each axis. They are broadcast, and are not checked."""
    flat = number(0, torch.int64)
    for place, size in zip(places, x.shape, strict=True):
        flat = flat * size + place
    flat, values = torch.broadcast_tensors(flat, values.to(x.dtype))
    count = flat.numel()
    found = primitives.put(x.reshape(x.numel()), flat.reshape(count), values.reshape(count), how)
    return found.reshape(x.shape)  # type: ignore[no-any-return]


def put_along(x: Tensor, axis: int, places: Tensor, values: Tensor, how: str = "copy") -> Tensor:
    everything = coordinates(x.shape)
    everything[axis] = places
    return put_at(x, everything, values, how)


def merged(x: Tensor, first: int, last: int) -> Tensor:
    """The axes from `first` up to `last` as one, even if there are none or some are empty."""
    return x.reshape([*x.shape[:first], math.prod(x.shape[first:last]), *x.shape[last:]])


def limits(dtype: torch.dtype) -> tuple[Any, Any]:
    if dtype == torch.bool:
        return False, True
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant comes first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total
