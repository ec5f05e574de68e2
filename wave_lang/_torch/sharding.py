"""Rules for DTensor, derived from a kernel's dimensions, and `DeviceConstraint` over a mesh."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from wave_lang import _pytorch
from wave_lang._codegen.passes.splitting import Share
from wave_lang._ir.types import Buffer, Parameter
from wave_lang._language.constraints import DeviceConstraint
from wave_lang._language.symbols import dim_name
from wave_lang._torch.derived import Derived
from wave_lang._torch.operator import KernelOperator
from wave_lang.errors import ConstraintError, OptionError

_Placements = list[Placement | None]


def _shapes(operator: KernelOperator, args: Sequence[Any]) -> dict[str, torch.Size]:
    pairs = zip(operator.inputs, args, strict=False)
    return {p.name: x.shape for p, x in pairs if isinstance(p, Buffer)}


def _placement(
    operator: KernelOperator, p: Parameter, symbol: str, otherwise: Placement
) -> Placement:
    axis = operator.axis_of(p, symbol)
    return otherwise if axis is None else Shard(axis)


def _ways(
    operator: KernelOperator, args: Sequence[object]
) -> Iterator[tuple[str, Mapping[str, Share]]]:
    yield "", dict.fromkeys((p.name for p in operator.results), Share.WHOLE)
    yield from operator.splits(_shapes(operator, args)).items()


def register(operator: KernelOperator) -> None:
    """DTensor takes the cheapest of the ways, on each axis of its mesh."""

    def each(parameters: Sequence[Parameter], symbol: str, otherwise: Placement) -> _Placements:
        return [
            _placement(operator, p, symbol, otherwise) if isinstance(p, Buffer) else None
            for p in parameters
        ]

    def results(symbol: str, shares: Mapping[str, Share]) -> _Placements:
        is_summed = {name: share == Share.TERM for name, share in shares.items()}
        return [
            _placement(operator, p, symbol, Partial() if is_summed[p.name] else Replicate())
            for p in operator.results
        ]

    def forward(*args: object) -> list[tuple[_Placements, _Placements]]:
        return [
            (results(symbol, shares), each(operator.inputs, symbol, Replicate()))
            for symbol, shares in _ways(operator, args)
        ]

    def backward(derived: Derived, *args: object) -> list[tuple[_Placements, _Placements]]:
        return [
            (
                each(derived.found, symbol, Partial() if symbol else Replicate()),
                each([*operator.inputs, *derived.given], symbol, Replicate()),
            )
            for symbol, shares in _ways(operator, args)
            if not symbol or Share.WHOLE not in shares.values()
        ]

    _pytorch.register_sharding(operator.overload)(forward)
    operator.derived_rules.append(
        lambda derived: _pytorch.register_sharding(derived.overload)(partial(backward, derived))
    )


def split_dims(constraints: Sequence[object], mesh: object) -> dict[int, DeviceConstraint]:
    """By the mesh's axis."""
    if not isinstance(mesh, DeviceMesh):
        raise OptionError(f"mesh is of type {type(mesh).__name__}", "use init_device_mesh")
    found: dict[int, DeviceConstraint] = {}
    for constraint in (x for x in constraints if isinstance(x, DeviceConstraint)):
        axis = constraint.device_dim
        if axis not in range(mesh.ndim) or found.setdefault(axis, constraint) is not constraint:
            raise ConstraintError(
                f"{constraint.dim} is split along axis {axis} of a mesh of shape {mesh.shape}",
                "give each DeviceConstraint an axis of the mesh to itself",
                constraint._location,
            )
    if not found:
        raise OptionError(
            "a mesh is given, but no dimension is split", "add a tkw.DeviceConstraint"
        )
    return found


def over_mesh(
    operator: KernelOperator, mesh: DeviceMesh, split: Mapping[int, DeviceConstraint]
) -> Callable[..., object]:
    """A plain tensor is taken to be the same in each process. With only those, results are too."""
    symbols = [dim_name(split[axis].dim) if axis in split else "" for axis in range(mesh.ndim)]

    def distributed(p: Parameter, x: Any) -> Any:
        if not isinstance(p, Buffer):
            return x
        whole = (
            x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
        )
        return whole.redistribute(mesh, [_placement(operator, p, s, Replicate()) for s in symbols])

    def call(*args: object) -> object:
        operator.bind(args)
        possible = operator.splits(_shapes(operator, args))
        for axis, constraint in split.items():
            if symbols[axis] not in possible:
                raise ConstraintError(
                    f"the results of {operator.definition.name} cannot be put together from "
                    f"pieces of {constraint.dim}",
                    f"split one of {', '.join(possible)}" if possible else "leave the mesh out",
                    constraint._location,
                )
        found = operator.overload(*map(distributed, operator.inputs, args))
        if any(isinstance(x, DTensor) for x in args):
            return found
        if isinstance(found, DTensor):
            return found.full_tensor()
        return tuple(x.full_tensor() for x in found)

    return call
