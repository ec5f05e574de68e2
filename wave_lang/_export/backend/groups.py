"""Groups among PyTorch's own operators, which keep whatever no group can have."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from wave_lang import _pytorch
from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.legalise import REFUSED, fake_mode_of, legalise_where
from wave_lang._export.decompose.sizes import IN_PYTHON, SYMBOLIC
from wave_lang._export.decompose.strides import STRIDED, outermost_first
from wave_lang._export.graph.editing import aten, value
from wave_lang._export.graph.positions import is_view
from wave_lang._export.group import fusible, rewrite
from wave_lang._export.group.building import Builder
from wave_lang._pytorch import pytree


def use_groups(module: GraphModule, is_for_gpu: bool) -> None:
    """A GPU gets none with a reduction or a product, as those are cut for a few threads."""
    graph = module.graph
    if any(node.target in STRIDED for node in graph.nodes):
        return  # it counts on PyTorch's layouts
    legalise_where(module, _is_simple if is_for_gpu else _is_wanted, _suits)
    _show_layouts(graph, Builder(graph, fake_mode_of(module)))
    rewrite.fuse_groups(module, (), has_strides=True)
    for node in graph.find_nodes(op="call_function", target=primitives.compute):
        node.target, node.args = IN_PYTHON[str(node.args[0])], node.args[1:]


def _is_pure(node: Node) -> bool:
    is_aten = getattr(node.target, "namespace", "") == "aten"
    return is_aten and not node.is_impure() and isinstance(value(node), Tensor | tuple | list)


def _is_simple(node: Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return _is_pure(node) and (
        is_pointwise or is_view(node) or node.target == aten._to_copy.default
    )


def _is_wanted(node: Node) -> bool:
    """In pieces, an operator that is too small for a kernel would take PyTorch longer."""
    values = pytree.tree_leaves([value(x) for x in (node, *node.all_input_nodes)])
    counts = (x.numel() for x in values if isinstance(x, Tensor))
    is_large = any(not isinstance(n, int) or n >= rewrite.FEWEST_ELEMENTS for n in counts)
    return _is_simple(node) or (is_large and _is_pure(node))


def _suits(node: Node) -> bool:
    if node.target == primitives.compute:
        return node.args[0] in IN_PYTHON
    return isinstance(value(node), SYMBOLIC) or not fusible.refusal(node)


def _show_layouts(graph: Graph, builder: Builder) -> None:
    """An argument whose axes are stored in another order becomes a view of a dense tensor."""
    with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
        for node in graph.find_nodes(op="placeholder"):
            x, readers = value(node), [x for x in node.users if not fusible.refusal(x)]
            if (
                readers
                and isinstance(x, Tensor)
                and _pytorch.is_non_overlapping_and_dense_or_false(x)
            ):
                order = tuple(outermost_first(x.stride()))
                if (dense := builder.permuted(node, order)) is not node:
                    dense.meta[REFUSED] = ""
                    same = builder.permuted(dense, tuple(map(order.index, sorted(order))))
                    for reader in readers:
                        reader.replace_input_with(node, same)
