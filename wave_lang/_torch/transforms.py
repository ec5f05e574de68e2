"""What a kernel's operator does under `vmap` and autocast."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from wave_lang import _pytorch
from wave_lang._codegen.passes.splitting import Share
from wave_lang._ir import dtypes
from wave_lang._ir.types import Buffer, Parameter
from wave_lang._torch.pure import PureOperator

_AUTOCAST = ("AutocastCPU", "AutocastCUDA")


def register_autocast(
    library: Any, name: str, overload: Any, inputs: Sequence[Parameter], updated: Collection[str]
) -> None:
    """Floats are converted to the dtypes that the kernel declares."""
    keys = _pytorch.DispatchKeySet(_pytorch.DispatchKey.AutocastCPU) | _pytorch.DispatchKeySet(
        _pytorch.DispatchKey.AutocastCUDA
    )

    def converted(p: Parameter, x: Any) -> Any:
        is_float = isinstance(x, Tensor) and x.is_floating_point() and dtypes.is_float(p.dtype)
        return x.to(dtypes.to_torch(p.dtype)) if is_float and p.name not in updated else x

    def call(*args: Any) -> Any:
        with _pytorch.ExcludeDispatchKeyGuard(keys):
            return overload(*map(converted, inputs, args))

    for key in _AUTOCAST:
        library.impl(name, call, key)


def each_in_turn(overload: Any, info: Any, axes: Sequence[int | None], *args: Any) -> Any:
    """A rule for `vmap`."""
    pairs = list(zip(args, axes, strict=True))
    if not info.batch_size:
        shapes = (
            x if axis is None else x.new_zeros(x.shape[:axis] + x.shape[axis + 1 :])
            for x, axis in pairs
        )
        found = [overload(*shapes)]
    else:
        found = [
            overload(*(x if axis is None else x.select(axis, i) for x, axis in pairs))
            for i in range(info.batch_size)
        ]
    if isinstance(found[0], Tensor):
        return torch.stack(found)[: info.batch_size], 0
    stacked = tuple(torch.stack(x)[: info.batch_size] for x in zip(*found, strict=True))
    return stacked, (0,) * len(stacked)


def batched(operator: PureOperator, info: Any, axes: Sequence[int | None], *args: Any) -> Any:
    """In one launch, if the batch can join a dimension that just the batched arguments have."""
    pairs, size = list(zip(args, axes, strict=True)), info.batch_size
    shapes = {
        p.name: [n for i, n in enumerate(x.shape) if i != axis]
        for p, (x, axis) in zip(operator.inputs, pairs, strict=True)
        if isinstance(p, Buffer)
    }
    is_plain = all(isinstance(n, int) and n for shape in (*shapes.values(), [size]) for n in shape)
    for symbol, shares in operator.splits(shapes).items() if is_plain else ():
        places = [operator.axis_of(p, symbol) for p in operator.inputs]
        is_alike = [x is None for x in places] == [axis is None for axis in axes]
        if not is_alike or set(shares.values()) != {Share.PIECE}:
            continue
        joined = (
            x if axis is None else x.movedim(axis, place).flatten(place, place + 1)
            for (x, axis), place in zip(pairs, [x or 0 for x in places], strict=True)
        )
        found, own = (
            operator.overload(*joined),
            [operator.axis_of(p, symbol) for p in operator.results],
        )
        if isinstance(found, Tensor):
            return found.unflatten(own[0], (size, -1)), own[0]
        return tuple(x.unflatten(i, (size, -1)) for x, i in zip(found, own, strict=True)), tuple(
            own
        )
    return each_in_turn(operator.overload, info, axes, *args)
