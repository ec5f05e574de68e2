"""The table of rules, and what they share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from wave_lang import _pytorch
from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.sizes import Unsupported
from wave_lang._export.decompose.tracer import Operator
from wave_lang._pytorch import pytree

aten: Any = torch.ops.aten
Rule = Callable[..., object]
P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Rule)
_REGISTERED: list[tuple[Operator | _pytorch.OpOverloadPacket, Rule]] = []
_BY_NAME: dict[str, Rule] = {}


def rule(*operators: Operator | _pytorch.OpOverloadPacket | str) -> Callable[[F], F]:
    """A packet stands for all of its overloads that take a tensor and change none.

    A string is the name of another library's operator, which may not have been defined yet.
    """

    def register(function: F) -> F:
        for operator in operators:
            if isinstance(operator, str):
                _BY_NAME[operator] = function
            else:
                _REGISTERED.append((operator, function))
        return function

    return register


@functools.cache
def rule_table() -> dict[Operator, Rule]:
    return {op: function for operator, function in _REGISTERED for op in _overloads(operator)}


def rule_for(operator: Operator) -> Rule | None:
    return rule_table().get(operator) or _BY_NAME.get(operator.name())


def _overloads(operator: Operator | _pytorch.OpOverloadPacket) -> Iterator[Operator]:
    if isinstance(operator, _pytorch.OpOverload):
        yield operator
        return
    for overload in operator.op_overloads():
        schema = _pytorch.schema_of(overload)
        if not schema.is_mutable and any("Tensor" in str(x.type) for x in schema.arguments):
            yield overload


def in_floats(least: torch.dtype) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """The function gets its tensors in floats at least this wide, and its results are narrowed."""

    def decorate(function: Callable[..., R]) -> Callable[..., R]:
        @functools.wraps(function)
        def widened(*args: object, **kwargs: object) -> R:
            tensors = [x for x in args if isinstance(x, Tensor)]
            if any(x.is_complex() for x in tensors):
                raise Unsupported("on complex numbers")
            dtype = torch.result_type(tensors[0], tensors[-1])
            dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
            wide = torch.promote_types(dtype, least)
            found = function(*(x.to(wide) if isinstance(x, Tensor) else x for x in args), **kwargs)
            found = pytree.tree_map_only(
                Tensor, lambda x: x.to(dtype) if x.dtype == wide else x, found
            )
            return found

        return widened

    return decorate


in_single, in_double = in_floats(torch.float32), in_floats(torch.float64)


def is_true(condition: bool | torch.SymBool) -> bool:
    """For every input."""
    return _pytorch.statically_known_true(condition)


def fixed(size: int | torch.SymInt) -> int:
    if isinstance(size, torch.SymInt) and not size.node.expr.is_Integer:
        raise Unsupported("with that size dynamic")
    return int(size)


def iota(size: int, axis: int = 0, rank: int = 1) -> Tensor:
    """0, 1, 2 and so on along one axis. The others have size 1."""
    found = primitives.iota(size)
    for other in range(rank):
        found = found if other == axis % rank else found.unsqueeze(other)
    return found


def coordinates(shape: Sequence[int]) -> list[Tensor]:
    return [iota(size, axis, len(shape)) for axis, size in enumerate(shape)]


def number(value: Tensor | float, dtype: torch.dtype) -> Tensor:
    return value.to(dtype) if isinstance(value, Tensor) else torch.full([], value, dtype=dtype)


def take_along(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """`indices` has the rank of `x`, is broadcast along the other axes, and is not checked."""
    all_indices = coordinates(x.shape)
    all_indices[axis] = indices
    return primitives.take(x, all_indices)


def pick(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """The axes of `indices` stand in for one of `x`. They are not checked."""
    axis, rank = axis % x.ndim, x.ndim + indices.ndim - 1
    before = [iota(n, i, rank) for i, n in enumerate(x.shape[:axis])]
    after = [iota(n, i, rank) for i, n in enumerate(x.shape[axis + 1 :], axis + indices.ndim)]
    for _ in after:
        indices = indices.unsqueeze(-1)
    return primitives.take(x, [*before, indices, *after])


def put_at(x: Tensor, indices: Sequence[Tensor], values: Tensor, combiner: str = "copy") -> Tensor:
    """There is an index tensor for each axis. They are broadcast, and are not checked."""
    flat = number(0, torch.int64)
    for index, size in zip(indices, x.shape, strict=True):
        flat = flat * size + index
    flat, values = torch.broadcast_tensors(flat, values.to(x.dtype))
    count = flat.numel()
    found = primitives.put(
        x.reshape(x.numel()), flat.reshape(count), values.reshape(count), combiner
    )
    return found.reshape(x.shape)


def put_along(
    x: Tensor, axis: int, indices: Tensor, values: Tensor, combiner: str = "copy"
) -> Tensor:
    all_indices = coordinates(x.shape)
    all_indices[axis] = indices
    return put_at(x, all_indices, values, combiner)


def collapse(x: Tensor, first: int, last: int) -> Tensor:
    """The axes from `first` up to `last` as one, even if there are none or some are empty."""
    return x.reshape([*x.shape[:first], math.prod(x.shape[first:last]), *x.shape[last:]])


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant comes first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total
