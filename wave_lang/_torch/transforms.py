"""What a kernel's operator does under `vmap` and autocast."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from wave_lang import _pytorch
from wave_lang._codegen.passes.splitting import Share
from wave_lang._ir import dtypes
from wave_lang._ir.types import Buffer, Parameter
from wave_lang._torch.pure import PureOperator, Results

_AUTOCAST = ("AutocastCPU", "AutocastCUDA")


class _VmapInfo(Protocol):
    batch_size: int


def register_autocast(
    library: torch.library.Library,
    name: str,
    overload: _pytorch.OpOverload,
    inputs: Sequence[Parameter],
    updated: Collection[str],
) -> None:
    """Floats are converted to the dtypes that the kernel declares."""
    cpu, cuda = (_pytorch.DispatchKeySet(getattr(_pytorch.DispatchKey, key)) for key in _AUTOCAST)
    keys = cpu | cuda

    def converted(p: Parameter, x: object) -> object:
        is_wanted = dtypes.is_float(p.dtype) and p.name not in updated
        if is_wanted and isinstance(x, Tensor) and x.is_floating_point():
            return x.to(dtypes.to_torch(p.dtype))
        return x

    def call(*args: object) -> object:
        with _pytorch.ExcludeDispatchKeyGuard(keys):
            return overload(*map(converted, inputs, args))

    for key in _AUTOCAST:
        library.impl(name, call, key)


def each_in_turn(
    overload: _pytorch.OpOverload, info: _VmapInfo, axes: Sequence[int | None], *args: Any
) -> tuple[Results, object]:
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


def batched(
    operator: PureOperator, info: _VmapInfo, axes: Sequence[int | None], *args: Any
) -> tuple[Results, object]:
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
        found = operator.overload(*joined)
        own = tuple(operator.axis_of(p, symbol) for p in operator.results)
        if isinstance(found, Tensor):
            return found.unflatten(own[0], (size, -1)), own[0]
        return tuple(x.unflatten(i, (size, -1)) for x, i in zip(found, own, strict=True)), own
    return each_in_turn(operator.overload, info, axes, *args)
