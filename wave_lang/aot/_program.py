"""Captures a model, and prepares its program for import."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.export import ExportedProgram
from torch.export._trace import _export
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node

from wave_lang.aot import _guards, _interface, _kernels
from wave_lang.aot._signature import Signature
from wave_lang.aot.decompositions import _table_and_kept
from wave_lang.errors import ExportError, OptionError
from wave_lang.lowering.legalise import legalise
from wave_lang.lowering.types import shape_of
from wave_lang.rewrites.model import rewrite_model

_UPDATES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


def capture(
    module: torch.nn.Module,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    strict: bool,
) -> ExportedProgram:
    if not isinstance(args, tuple | list | None):
        raise OptionError(f"args is of type {type(args).__name__}", "pass a tuple: args=(x,)")
    given = module, tuple(args or ()), dict(kwargs or {})
    with torch.no_grad():
        program = torch.export.export(*given, dynamic_shapes=dynamic_shapes, strict=strict)
        if any(
            is_functorch_wrapped_tensor(x)
            for x in program.constants.values()
            if isinstance(x, Tensor)
        ):
            # What `torch.func.grad` computes is seen only by a trace below autograd.
            program = _export(*given, dynamic_shapes, strict=False, pre_dispatch=False)
    return program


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
    assumed = _guards.assumptions(given.graph_module)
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
    legalise(program.graph_module, kept)
    for place, size in dynamic.items():
        if size.node.expr.is_Integer:
            problem = f"{place} was dynamic, but an operator of the model needs it to be {size}"
            warnings.warn(problem, stacklevel=2)
    signature = _interface.take_signature(program, weights, updated)
    _guards.add_guards(program.graph_module, signature, weights, assumed)
    return Program(program, signature, weights, names, updated, bodies)
