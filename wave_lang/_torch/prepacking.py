"""Weight prepacking: work on weights alone, as an operator that export runs once."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor
from torch.fx import GraphModule

from wave_lang._torch.implementations import attach

_NAMESPACE = "wave_weights"
_LIBRARY = torch.library.Library(_NAMESPACE, "FRAGMENT")
_BY_CODE: dict[str, Prepack] = {}
_numbers = itertools.count()


class Prepack:
    def __init__(self, graph: GraphModule) -> None:
        self.graph, name = graph, f"prepare_{next(_numbers)}"
        count = len(graph.graph.find_nodes(op="placeholder"))
        _LIBRARY.define(f"{name}({', '.join(f'Tensor x{i}' for i in range(count))}) -> Tensor")
        _LIBRARY.impl(name, self.reference, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{_NAMESPACE}::{name}", self.reference, lib=_LIBRARY)
        self.overload = attach(_NAMESPACE, name, self)

    def reference(self, *weights: Tensor) -> Tensor:
        result: Tensor = self.graph(*weights)
        return result.contiguous()


def prepack_for(graph: GraphModule) -> Prepack:
    """Graphs with the same code share one."""
    if graph.code not in _BY_CODE:
        _BY_CODE[graph.code] = Prepack(graph)
    return _BY_CODE[graph.code]
