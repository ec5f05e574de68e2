"""Keeps the new values of state right while PyTorch decomposes a program.

PyTorch drops the copy into a buffer even if it converts, broadcasts, or gives two buffers one
value. And it stores new values one by one, so one that is another buffer's old value is lost.
"""

from __future__ import annotations

import copy
from contextlib import AbstractContextManager
from typing import Any

from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import OutputKind
from torch.fx import Graph, GraphModule, Node

from wave_lang import _pytorch
from wave_lang._export.graph.editing import aten, same_sizes, value
from wave_lang._export.graph.positions import base_of

_STATE = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


def results_of(graph: Graph) -> list[Any]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def with_old_values_copied(program: ExportedProgram) -> ExportedProgram:
    """One in which no result is the memory of an input that gets a new value."""
    specs = program.graph_signature
    changed = {x.target for x in specs.output_specs if x.kind in _STATE}
    names = {x.arg.name for x in specs.input_specs if x.target and x.target in changed}
    names.update(x.target for x in specs.output_specs if x.kind == OutputKind.USER_INPUT_MUTATION)
    places = [
        position
        for position, x in enumerate(results_of(program.graph))
        if isinstance(x, Node) and base_of(x).name in names
    ]
    if not places:
        return program
    module = GraphModule(program.graph_module, copy.deepcopy(program.graph))
    module.meta.update(program.graph_module.meta)
    results, output = results_of(module.graph), module.graph.output_node()
    with module.graph.inserting_before(output):
        for position in places:
            old = results[position]
            results[position] = module.graph.call_function(aten.clone.default, (old,))
            results[position].meta["val"] = value(old)
    output.args = (tuple(results),)
    module.recompile()
    return _pytorch.with_graph_module(program, module, specs)


def keeping_needed_copies() -> AbstractContextManager[object]:
    return _pytorch.patch_copy_removal(drop_idle_copies)


def drop_idle_copies(
    module: GraphModule, specs: ExportGraphSignature
) -> tuple[GraphModule, ExportGraphSignature]:
    with _pytorch.replace_hook(module, specs.get_replace_hook()):
        for position, spec in enumerate(specs.output_specs):
            node = results_of(module.graph)[position]
            if spec.kind not in _STATE or node.target != aten.copy.default:
                continue
            new = node.args[1]
            is_alike = value(new).dtype == value(node).dtype and same_sizes(
                value(new).shape, value(node).shape
            )
            if (
                is_alike
                and base_of(new).op != "placeholder"
                and new not in results_of(module.graph)
            ):
                node.replace_all_uses_with(new)
                module.graph.erase_node(node)
    module.recompile()
    return module, specs
