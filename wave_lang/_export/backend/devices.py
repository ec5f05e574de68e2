"""The rewrites know only the CPU, so a GPU's graph is shown to them as if it were there."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from wave_lang import _pytorch
from wave_lang._codegen import targets
from wave_lang._export.graph.editing import move_to, value
from wave_lang._pytorch import pytree

CPU = torch.device("cpu")


def has_target(device: torch.device) -> bool:
    return device == CPU or (device.type == "cuda" and bool(targets.name_for_device(device.index)))


def tensors_in(*nodes: Node) -> list[Any]:
    return [x for x in pytree.tree_leaves(list(map(value, nodes))) if isinstance(x, Tensor)]


def device_of(graph: Graph) -> torch.device:
    """The one with the most tensors, but any other before the CPU."""
    counts = Counter(x.device for x in tensors_in(*graph.nodes) if x.device != CPU)
    return max(counts, key=counts.__getitem__, default=CPU)


def _disguised(operator: Callable[..., object]) -> Callable[..., object]:
    return lambda *args, **kwargs: operator(*args, **kwargs)


@contextmanager
def as_on_cpu(graph: Graph, device: torch.device) -> Iterator[None]:
    """Meanwhile, an operator that touches another device is one that no rewrite knows."""
    own, hidden = [x for x in tensors_in(*graph.nodes) if x.device == device], dict[Node, Any]()
    for node in graph.nodes:
        touched = {x.device for x in tensors_in(node, *node.all_input_nodes)}
        is_operator = isinstance(node.target, _pytorch.OpOverload) and not node.is_impure()
        if is_operator and tensors_in(node) and touched != {device}:
            hidden[node], node.target = node.target, _disguised(node.target)
    move_to(graph, CPU)
    for x in own:
        x.fake_device = CPU
    try:
        yield
    finally:
        for x in own:
            x.fake_device = device
    move_to(graph, device)
    for node, target in hidden.items():
        node.target = target
