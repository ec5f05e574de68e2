"""Each PyTorch operator that we define carries what implements it, wherever the operator goes."""

from __future__ import annotations

from typing import TypeVar

import torch

from wave_lang import _pytorch

T = TypeVar("T")
_ATTRIBUTE = "wave_implementation"


def attach(namespace: str, name: str, implementation: object) -> _pytorch.OpOverload:
    """To the operator that has just been defined, which is returned. `name` may be `f.overload`."""
    name, _, overload = name.partition(".")
    packet = getattr(getattr(torch.ops, namespace), name)
    operator: _pytorch.OpOverload = getattr(packet, overload or "default")
    setattr(operator, _ATTRIBUTE, implementation)
    return operator


def implementation_of(target: object, kind: type[T]) -> T | None:
    """`target` is what an FX node calls."""
    found = getattr(target, "__dict__", {}).get(_ATTRIBUTE)
    return found if isinstance(found, kind) else None
