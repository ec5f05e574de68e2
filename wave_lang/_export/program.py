"""A program that is ready to be emitted, and what is read from it on the way."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
from torch import SymInt, Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node

from wave_lang import _pytorch
from wave_lang._runtime.report import Work
from wave_lang._runtime.signature import Signature
from wave_lang.errors import ExportError

_UPDATES = OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION


class Reference(NamedTuple):
    """What an operator does for one set of operand types, in PyTorch's operators."""

    operator: _pytorch.OpOverload
    trace: Callable[[], GraphModule]


@dataclass
class Program:
    """A graph of primitives and kernels. It is imported as often as it is needed."""

    exported: ExportedProgram
    signature: Signature
    weights: dict[Node, Tensor]
    names: dict[Node, str]
    """Of the weights that are parameters or buffers."""
    updated: list[Node]
    """The weights and arguments whose new values are the graph's first results."""
    references: list[Reference]
    """Of the library's kernels, of groups and of prepacks."""
    report: list[Work]


def weights_and_updates(
    program: ExportedProgram,
) -> tuple[dict[Node, Tensor], dict[Node, str], list[Node]]:
    """A `Program`'s `weights`, `names` and `updated`."""
    specs, tensors = program.graph_signature, {**program.constants, **program.state_dict}
    placeholders = program.graph.find_nodes(op="placeholder")
    weights, names, by_target = {}, {}, {}
    for node, spec in zip(placeholders, specs.input_specs, strict=True):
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
    updated = [by_target[str(spec.target)] for spec in specs.output_specs if spec.kind in _UPDATES]
    return weights, names, updated


def add_result_shapes(signature: Signature, program: ExportedProgram) -> None:
    """A size is as an argument's is, or None if it is no such function of one symbol."""

    def size(x: int | SymInt) -> object:
        expr = x.node.expr if isinstance(x, SymInt) else sympy.Integer(x)
        if expr.is_Integer:
            return int(expr)
        offset, rest = expr.as_coeff_Add()
        factor, symbol = rest.as_coeff_Mul()
        is_known = symbol.is_Symbol and symbol.name in signature.ranges
        return [symbol.name, int(factor), int(offset)] if is_known else None

    returned = [leaf for leaf in signature.outputs if "value" not in leaf]
    results: Any = program.graph.output_node().args[0]
    for leaf, node in zip(reversed(returned), reversed(results), strict=False):
        if "dtype" in leaf:
            leaf["shape"] = list(map(size, node.meta["val"].shape))


def dynamic_sizes(program: ExportedProgram) -> dict[str, SymInt]:
    values = {x.name: x.meta.get("val") for x in program.graph.find_nodes(op="placeholder")}
    shapes = {name: list[object](x.shape) for name, x in values.items() if isinstance(x, Tensor)}
    return {
        f"axis {axis} of {name}": size
        for name, shape in shapes.items()
        for axis, size in enumerate(shape)
        if isinstance(size, SymInt) and not size.node.expr.is_Integer
    }


def warn_of_fixed(dynamic: Mapping[str, SymInt]) -> None:
    for place, size in dynamic.items():
        if size.node.expr.is_Integer:
            problem = f"{place} was dynamic, but an operator of the model needs it to be {size}"
            warnings.warn(problem, stacklevel=2)
