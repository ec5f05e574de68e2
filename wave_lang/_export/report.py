"""Needs a fused graph. Gives what does each layer's work."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from torch import Tensor
from torch.fx import GraphModule, Node

from wave_lang import _pytorch
from wave_lang._export.decompose import primitives
from wave_lang._export.emit.implementations import Expansion
from wave_lang._export.graph.editing import tensor_of
from wave_lang._export.group import fusible
from wave_lang._export.group.rewrite import NO_KERNEL
from wave_lang._location import layer_of
from wave_lang._runtime.report import Work
from wave_lang._torch.implementations import implementation_of
from wave_lang._torch.operator import KernelOperator
from wave_lang._torch.prepacking import Prepack

EDITED = Work("", "mlir_module", "IREE generates the code of whatever was added to it")


def work_in(root: GraphModule, kept: Collection[object]) -> Iterator[Work]:
    graphs = (x.graph for x in root.modules() if isinstance(x, GraphModule))
    for node in (node for graph in graphs for node in graph.nodes):
        if kernel := implementation_of(node.target, KernelOperator):
            yield Work(layer_of(node.meta), kernel.name)
        elif _takes_time(node):
            yield Work(layer_of(node.meta), str(node.target).split(".")[1], _reason(node, kept))


def _takes_time(node: Node) -> bool:
    is_operator = isinstance(node.target, _pytorch.OpOverload)
    is_free = node.target in (*fusible.RESHAPES, *fusible.GENERATORS, primitives.require)
    if not is_operator or is_free or implementation_of(node.target, Prepack) is not None:
        return False
    return bool(node.meta.get("val") is not None and isinstance(tensor_of(node), Tensor))


def _reason(node: Node, kept: Collection[object]) -> str:
    if node.target in kept:
        return "it is kept whole"
    if implementation_of(node.target, Expansion):
        return "it brings its own MLIR"
    return node.meta.get(NO_KERNEL) or fusible.refusal(node) or "it only moves data for IREE's code"
