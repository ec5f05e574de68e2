"""Decomposes an exported program, and hands its heavy operations to the library's kernels."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch._export import config
from torch.export import ExportedProgram
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.export.graph_signature import InputKind
from torch.fx import Graph, Node

from wave_lang.rewrites.attention import rewrite_attention
from wave_lang.rewrites.editing import arguments, aten, source, value
from wave_lang.rewrites.linear import rewrite_addmm, rewrite_linear
from wave_lang.rewrites.norms import rewrite_layer_norm

# Each leaves the graph as it was if its conditions do not hold.
_REWRITES: dict[Any, Callable[[Node], None]] = {
    aten.linear.default: rewrite_linear,
    aten.addmm.default: rewrite_addmm,
    aten.layer_norm.default: rewrite_layer_norm,
    aten.scaled_dot_product_attention.default: rewrite_attention,
}


def rewrite_model(program: ExportedProgram, table: Mapping[Any, Any]) -> ExportedProgram:
    """A new program that computes the same, and can still be run by PyTorch."""
    program = decomposed(program, table)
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
    return program


def decomposed(program: ExportedProgram, table: Mapping[Any, Any]) -> ExportedProgram:
    """Functional, and with the operators that the rewrites look for left whole."""
    kept = (*_REWRITES, aten.silu.default)
    # The first form of a changed argument is the one that the importer knows.
    with warnings.catch_warnings(), config.patch(enable_auto_functionalized_v2_for_export=False):
        # PyTorch warns of its own use of this class.
        warnings.filterwarnings("ignore", message=".*LeafSpec", category=FutureWarning)
        found: ExportedProgram = program.run_decompositions(
            {op: x for op, x in table.items() if op not in kept}
        )
    has_effects = any(x.kind == InputKind.TOKEN for x in found.graph_signature.input_specs)
    # They keep their order without tokens.
    return _remove_effect_tokens(found) if has_effects else found


def _cancel_permutations(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.permute.default):
        inner = source(arguments(node)["self"])
        if inner.target == aten.permute.default:
            rank, first = value(node).ndim, arguments(inner)["dims"]
            if [first[axis] % rank for axis in arguments(node)["dims"]] == list(range(rank)):
                node.replace_all_uses_with(arguments(inner)["self"])
