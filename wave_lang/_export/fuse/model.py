"""Hands a decomposed program's heavy operations to the library's kernels."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Graph, Node

from wave_lang import _pytorch
from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.strides import resolve_strides
from wave_lang._export.fuse import (
    attention,
    experts,
    indexing,
    layers,
    linear,
    prequantised,
    recurrent,
    regions,
    rows,
    scatters,
    sorting,
    windows,
)
from wave_lang._export.fuse.batch_norm import fold_batch_norm
from wave_lang._export.graph.editing import Editor, arguments, aten, source, value
from wave_lang._tensors import identity_of

# In order. Each leaves the graph as it was if its conditions do not hold.
_STAGES: list[dict[object, Callable[[Editor, Node], None]]] = [
    {aten._int_mm.default: prequantised.widen_product},
    {
        aten.embedding.default: indexing.rewrite_embedding,
        aten.convolution.default: fold_batch_norm,
        **dict.fromkeys(layers.TARGETS, linear.merge_projections),
    },
    {
        aten.scaled_dot_product_attention.default: attention.rewrite_operator,
        **dict.fromkeys(attention.PRODUCTS, attention.rewrite_product),
        aten.index_copy.default: indexing.rewrite_update,
        aten.index_put.default: indexing.rewrite_update,
    },
    {
        aten.convolution.default: windows.rewrite_convolution,
        primitives.grouped_mm: experts.rewrite_experts,
        primitives.recur: recurrent.rewrite_recurrence,
        **dict.fromkeys(scatters.TARGETS, scatters.rewrite_scatter),
        **dict.fromkeys(sorting.TARGETS, sorting.rewrite_sort),
        aten.max_pool2d_with_indices.default: windows.rewrite_max_pool,
        **dict.fromkeys(layers.TARGETS, linear.rewrite_linear),
    },
    dict.fromkeys([*regions.STATISTICS, *regions.ROW_WISE], rows.rewrite_rows),
]
_FOR_CPUS = {*scatters.TARGETS, *sorting.TARGETS}


def rewrite_model(
    program: ExportedProgram,
    rounding: str | None = None,
    is_final: Callable[[Tensor], bool] = lambda _: False,
) -> None:
    """In place, on a program that is `decomposed`. It can still be run by PyTorch.

    The frozen weights of linear layers get the `rounding`, as the options name it. The
    kernels may count on the values of a weight that `is_final`.
    """
    with _pytorch.replace_hook(program.graph_module, program.graph_signature.get_replace_hook()):
        frozen, state = _weights(program)
        data = {node: x for node, x in frozen.items() if is_final(x)}
        rewrite_graph(program.graph, frozen, state, rounding, data)
    program.graph_module.recompile()


def rewrite_graph(
    graph: Graph,
    frozen: Collection[Node] = (),
    state: Collection[Node] = (),
    rounding: str | None = None,
    data: Mapping[Node, Tensor] | None = None,
    is_for_gpu: bool = False,
) -> None:
    """In place. The graph leaves the `frozen` weights as they are, and changes the `state`."""
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    resolve_strides(graph, keeps_arguments=True)
    editor = Editor(graph, frozen, state, rounding)
    editor.data.update(data or {})
    for stage in _STAGES:
        for node in list(graph.nodes):
            is_wanted = node.target in stage and not (is_for_gpu and node.target in _FOR_CPUS)
            if is_wanted and not _pytorch.is_erased(node):
                stage[node.target](editor, node)
    _cancel_permutations(graph)
    # A kernel's result is dense, whatever strides the operator that it replaces would have given.
    for node in graph.find_nodes(op="call_function", target=aten.view.default):
        node.target = aten.reshape.default
    graph.eliminate_dead_code()


def _weights(program: ExportedProgram) -> tuple[dict[Node, Tensor], set[Node]]:
    """Those that it leaves as they are, and those that it changes. Tied ones become one node."""
    specs, tensors = program.graph_signature, {**program.constants, **program.state_dict}
    changed = {spec.target for spec in specs.output_specs if spec.kind != OutputKind.USER_OUTPUT}
    written = {identity_of(x) for name, x in tensors.items() if name in changed}
    frozen: dict[object, Node] = {}
    state, data = set(), {}
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, specs.input_specs, strict=True):
        if not isinstance(tensor := tensors.get(spec.target or ""), Tensor):
            continue
        data[node] = tensor
        if identity_of(tensor) in written:
            state.add(node)
        elif (first := frozen.setdefault(identity_of(tensor), node)) is not node:
            node.replace_all_uses_with(first, lambda user: user.op != "output")
    return {node: data[node] for node in frozen.values()}, state


def _cancel_permutations(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.permute.default):
        inner = source(arguments(node)["self"])
        if inner.target == aten.permute.default:
            rank, first = value(node).ndim, arguments(inner)["dims"]
            if [first[axis] % rank for axis in arguments(node)["dims"]] == list(range(rank)):
                node.replace_all_uses_with(arguments(inner)["self"])
