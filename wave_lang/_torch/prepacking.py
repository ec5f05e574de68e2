"""Work on weights alone, as an operator that export runs once and not in every call."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import GraphModule

_NAMESPACE = "wave_weights"
_LIBRARY = torch.library.Library(_NAMESPACE, "FRAGMENT")
_BY_CODE: dict[str, Preparation] = {}
_BY_NAME: dict[str, Preparation] = {}


class Preparation:
    def __init__(self, graph: GraphModule) -> None:
        self.graph, self.name = graph, f"prepare_{len(_BY_NAME)}"
        count = len(graph.graph.find_nodes(op="placeholder"))
        _LIBRARY.define(f"{self.name}({', '.join(f'Tensor x{i}' for i in range(count))}) -> Tensor")
        _LIBRARY.impl(self.name, self.reference, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{_NAMESPACE}::{self.name}", self.reference, lib=_LIBRARY)
        self.overload = getattr(getattr(torch.ops, _NAMESPACE), self.name).default

    def reference(self, *weights: Tensor) -> Tensor:
        return self.graph(*weights).contiguous()  # type: ignore[no-any-return]


def preparation_for(graph: GraphModule) -> Preparation:
    """Graphs with the same code share one."""
    if graph.code not in _BY_CODE:
        found = _BY_CODE[graph.code] = Preparation(graph)
        _BY_NAME[found.name] = found
    return _BY_CODE[graph.code]


def preparation_named(name: str) -> Preparation | None:
    """By a name such as `wave_weights.prepare_0`, with any prefix."""
    _, found, rest = name.partition(f"{_NAMESPACE}.")
    return _BY_NAME.get(rest.removesuffix(".default")) if found else None
