"""Describes an exported program's inputs and outputs, and leaves only tensors among them."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from wave_lang.aot._signature import Leaf, Signature
from wave_lang.errors import ExportError


def take_signature(program: ExportedProgram) -> Signature:
    """Also removes the inputs and outputs that are constants from the program's graph."""
    for spec in program.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            raise ExportError(
                f"the model changes '{spec.target}' in place, and an exported model keeps no state",
                "call model.eval(), or take the old value as an argument and return the new one",
            )
    graph, call = program.graph, program.call_spec
    specs = zip(
        graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    )
    given = [node for node, spec in specs if spec.kind == InputKind.USER_INPUT]
    args, kwargs = call.in_spec.unflatten(range(len(given)))
    recorded = program.module_call_graph[0].signature
    known = (recorded and recorded.forward_arg_names) or []
    parameters = [known[i] if i < len(known) else f"args_{i}" for i in range(len(args))]
    names = [
        name + pytree.keystr(path)
        for name, tree in (*zip(parameters, args, strict=True), *kwargs.items())
        for path, _ in pytree.tree_leaves_with_path(tree)
    ]

    ranges: dict[str, list[int | None]] = {}
    inputs = []
    for name, node in zip(names, given, strict=True):
        leaf = {"name": name, **_leaf(node, f"argument '{name}'")}
        if "dtype" in leaf:
            leaf["shape"] = [_size(size, program, ranges) for size in node.meta["val"].shape]
        else:
            node.replace_all_uses_with(leaf["value"])
            graph.erase_node(node)
        inputs.append(leaf)
    output = graph.output_node()
    results: Any = output.args[0]
    outputs = [_leaf(x, f"result {position}") for position, x in enumerate(results)]
    output.args = (tuple(x for x, leaf in zip(results, outputs, strict=True) if "dtype" in leaf),)
    try:
        trees = pytree.treespec_dumps(call.in_spec), pytree.treespec_dumps(call.out_spec)
    except (NotImplementedError, TypeError) as error:
        raise ExportError(
            f"the structure of the model's arguments or results cannot be stored: {error}",
            "use tuples, lists and dicts, or register the type with a serialized_type_name",
        ) from None
    return Signature(inputs, outputs, *trees, parameters, ranges)


def _leaf(item: Any, what: str) -> Leaf:
    value = item.meta.get("val") if isinstance(item, Node) else item
    if isinstance(value, torch.Tensor):
        if value.device.type != "cpu":
            raise ExportError(f"{what} is on device {value.device}", "move it to the CPU")
        return {"dtype": str(value.dtype).removeprefix("torch.")}
    if not isinstance(value, bool | int | float | str | None):
        raise ExportError(
            f"{what} is neither a tensor nor a constant", "wrap it in a tensor with torch.tensor"
        )
    return {"value": value}


def _size(size: Any, program: ExportedProgram, ranges: dict[str, list[int | None]]) -> Any:
    """A number, or [symbol, factor, offset]."""
    expr = sympy.Integer(size) if isinstance(size, int) else size.node.expr
    if expr.is_Integer:
        return int(expr)
    offset, rest = expr.as_coeff_Add()
    factor, symbol = rest.as_coeff_Mul()
    if not (symbol.is_Symbol and factor.is_Integer and factor > 0):
        raise ExportError(
            f"an argument's size is {expr} of the others", "state it as a Dim, or as a * Dim + b"
        )
    bounds = program.range_constraints.get(symbol) or size.node.shape_env.var_to_range[symbol]
    low, high = (
        int(x) if isinstance(x, sympy.Integer) else None for x in (bounds.lower, bounds.upper)
    )
    # Tracing assumes 2 or more of a size that is given no minimum, and the graph holds for 1 too.
    ranges[symbol.name] = [1 if low == 2 else low, high]
    return [symbol.name, int(factor), int(offset)]
