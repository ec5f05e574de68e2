"""Decomposes an exported program, and hands its heavy operations to the library's kernels."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from wave_lang.rewrites.attention import rewrite_attention
from wave_lang.rewrites.editing import arguments, aten, source, value
from wave_lang.rewrites.indices import guard_indices
from wave_lang.rewrites.linear import rewrite_addmm, rewrite_linear
from wave_lang.rewrites.norms import rewrite_layer_norm

_ATTENTION = aten.scaled_dot_product_attention.default

# Each leaves the graph as it was if its conditions do not hold.
_REWRITES: dict[Any, Callable[[Node], None]] = {
    aten.linear.default: rewrite_linear,
    aten.addmm.default: rewrite_addmm,
    aten.layer_norm.default: rewrite_layer_norm,
    _ATTENTION: rewrite_attention,
}
# IREE takes these, but not what PyTorch would decompose them into.
_KEPT_FOR_IREE = (aten.squeeze.default, aten.squeeze.dim)
_LACKING_IN_IREE = [aten._native_batch_norm_legit_no_training, aten._native_batch_norm_legit]


def rewrite_model(program: ExportedProgram) -> ExportedProgram:
    """A new program that computes the same, and can still be run by PyTorch."""
    program = _decomposed(program, keep=[*_REWRITES, aten.silu.default])
    graph = program.graph
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
        for node in list(graph.nodes):
            if node.target in _REWRITES:
                _REWRITES[node.target](node)
        _cancel_permutations(graph)
    # A kernel's result is dense, whatever strides the operator that it replaces would have given.
    for node in graph.find_nodes(op="call_function", target=aten.view.default):
        node.target = aten.reshape.default
    graph.eliminate_dead_code()
    program.graph_module.recompile()
    if graph.find_nodes(op="call_function", target=_ATTENTION):
        program = _decomposed(program, keep=[])
    for module in program.graph_module.modules():
        guard_indices(module.graph)
        module.recompile()
    return program


def _decomposed(program: ExportedProgram, keep: list[Any]) -> ExportedProgram:
    table = torch.export.default_decompositions()
    table.update(get_decompositions(_LACKING_IN_IREE))
    for operator in (*keep, *_KEPT_FOR_IREE):
        if operator in table:
            table.pop(operator)
    with warnings.catch_warnings():
        # PyTorch warns of its own use of this class.
        warnings.filterwarnings("ignore", message=".*LeafSpec", category=FutureWarning)
        decomposed: ExportedProgram = program.run_decompositions(table)
    return decomposed


def _cancel_permutations(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.permute.default):
        inner = source(arguments(node)["self"])
        if inner.target == aten.permute.default:
            rank, first = value(node).ndim, arguments(inner)["dims"]
            if [first[axis] % rank for axis in arguments(node)["dims"]] == list(range(rank)):
                node.replace_all_uses_with(arguments(inner)["self"])
