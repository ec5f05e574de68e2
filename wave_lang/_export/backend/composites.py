"""From the graphs that AOTAutograd gives to the forms that the rewrites look for."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.fx import Graph, Node
from torch.fx.node import Argument

from wave_lang._export.fuse.regions import is_first_result
from wave_lang._export.graph.editing import arguments, aten, same_sizes, tensor_of

_USUAL = torch.export.default_decompositions()
DECOMPOSITIONS = {
    op: _USUAL[op] for op in (aten.t.default, aten.transpose.int, aten._unsafe_view.default)
}
_ATTENTIONS = [
    getattr(aten, f"_scaled_dot_product_{kind}").default
    for kind in (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
    )
]


def _composite(
    node: Node,
) -> tuple[Callable[..., object], tuple[Argument, ...], dict[str, Argument]] | None:
    if node.target == aten.native_layer_norm.default:
        return aten.layer_norm.default, node.args, dict(node.kwargs)
    if node.target in _ATTENTIONS:
        given = arguments(node)
        query, key, values = (given[x] for x in ("query", "key", "value"))
        # CUDA's flash attention aligns a causal mask with the last key.
        is_aligned = same_sizes(tensor_of(query).shape[-2:-1], tensor_of(key).shape[-2:-1])
        if node.target == _ATTENTIONS[1] and given["is_causal"] and not is_aligned:
            return None
        mask = given.get("attn_mask") or given.get("attn_bias")
        args = query, key, values, mask, given["dropout_p"], given["is_causal"]
        more = {"scale": given["scale"], "enable_gqa": True}
        return aten.scaled_dot_product_attention.default, args, more
    return None


def restore_composites(graph: Graph) -> None:
    """Where only the first result is used. The others are for a backward pass."""
    graph.eliminate_dead_code()
    for node in list(graph.nodes):
        composite, results = _composite(node), list(node.users)
        if composite and len(results) == 1 and is_first_result(results[0]):
            with graph.inserting_before(node):
                new = graph.call_function(*composite)
            new.meta = {**node.meta, "val": tensor_of(node)}
            results[0].replace_all_uses_with(new)
            graph.erase_node(results[0])
            graph.erase_node(node)
