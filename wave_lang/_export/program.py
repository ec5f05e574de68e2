"""Prepares a captured program for import."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node

from wave_lang._export.capture.stored_guards import stored_guards
from wave_lang._export.decompose import guards, interface
from wave_lang._export.decompose.legalise import legalise
from wave_lang._export.decompose.table import _table_and_kept
from wave_lang._export.fuse.model import rewrite_model
from wave_lang._export.plan import kernels as _kernels
from wave_lang._export.types import shape_of
from wave_lang._runtime.signature import Signature
from wave_lang.errors import ExportError

_UPDATES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


@dataclass
class Program:
    """A graph of basic operators and kernels. It is imported as often as it is needed."""

    exported: ExportedProgram
    signature: Signature
    weights: dict[Node, Tensor]
    names: dict[Node, str]
    """Of the weights that are parameters or buffers."""
    updated: list[Node]
    """The weights and arguments whose new values are the graph's first results."""
    plain_bodies: list[tuple[str, GraphModule]]


def _dynamic_sizes(program: ExportedProgram) -> dict[str, Any]:
    values = {x.name: x.meta.get("val") for x in program.graph.find_nodes(op="placeholder")}
    return {
        f"axis {axis} of {name}": x.shape[axis]
        for name, x in values.items()
        if isinstance(x, Tensor)
        for axis, size in enumerate(shape_of(x.shape))
        if size is None
    }


def prepare(
    given: ExportedProgram, table: Mapping[Any, Any] | None = None, quantises: bool = False
) -> Program:
    """The given program is left as it was."""
    dynamic = _dynamic_sizes(given)
    assumed = guards.assumptions(given.graph_module) or stored_guards(given)
    decompositions, kept = _table_and_kept(table)
    program = rewrite_model(given, decompositions, quantises)
    specs, graph = program.graph_signature, program.graph
    tensors = {**program.constants, **program.state_dict}
    weights, names, by_target = {}, {}, {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), specs.input_specs, strict=True):
        by_target[spec.target or node.name] = node
        if spec.kind == InputKind.USER_INPUT:
            continue
        if not isinstance(tensor := tensors.get(spec.target or ""), Tensor):
            raise ExportError(
                f"the model holds '{spec.target}', which is no tensor", "pass tensors"
            )
        weights[node] = tensor
        if spec.kind != InputKind.CONSTANT_TENSOR:
            names[node] = str(spec.target)
    kinds = (*_UPDATES, OutputKind.USER_INPUT_MUTATION)
    updated = [by_target[str(spec.target)] for spec in specs.output_specs if spec.kind in kinds]

    _kernels.bound_sizes(program)
    bodies = _kernels.trace_plain_bodies(program)
    guards.require_merged_to_be_equal(given, program)
    legalise(program.graph_module, kept)
    for place, size in dynamic.items():
        if size.node.expr.is_Integer:
            problem = f"{place} was dynamic, but an operator of the model needs it to be {size}"
            warnings.warn(problem, stacklevel=2)
    signature = interface.take_signature(program, weights, updated)
    guards.add_guards(program.graph_module, signature, weights, assumed)
    return Program(program, signature, weights, names, updated, bodies)
