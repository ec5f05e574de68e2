"""Describes an exported program's inputs and outputs, and leaves no constants among them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from wave_lang._export.decompose.sizes import SYMBOLIC, constant_of
from wave_lang._pytorch import pytree
from wave_lang._runtime.signature import Leaf, Signature
from wave_lang._runtime.trees import stored_trees
from wave_lang.errors import ExportError


def take_signature(
    program: ExportedProgram, weights: Collection[Node], updated: Sequence[Node]
) -> Signature:
    """Also removes the inputs and outputs that are constants from the program's graph."""
    graph, call = program.graph, program.call_spec
    given = [node for node in graph.find_nodes(op="placeholder") if node not in weights]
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
        value = node.meta.get("val")
        if "dtype" in leaf:
            leaf["shape"] = [_size(size, program, ranges) for size in value.shape]
            leaf |= {"is_updated": True} if node in updated else {}
        elif isinstance(value, torch.SymInt) and "scalar" in leaf:
            leaf["size"] = _size(value, program, ranges)
        elif "value" in leaf:
            node.replace_all_uses_with(leaf["value"])
            graph.erase_node(node)
        inputs.append(leaf)
    output = graph.output_node()
    everything: Any = output.args[0]
    updates, results = everything[: len(updated)], everything[len(updated) :]
    outputs = [_leaf(x, f"result {position}") for position, x in enumerate(results)]
    returned = (x for x, leaf in zip(results, outputs, strict=True) if "value" not in leaf)
    output.args = ((*updates, *returned),)
    structure = call.out_spec
    if structure.num_leaves != len(results):  # a joint graph also gives the gradients
        structure = pytree.tree_structure(tuple(range(len(results))))
    return Signature(inputs, outputs, *stored_trees(call.in_spec, structure), parameters, ranges)


def _leaf(item: object, what: str) -> Leaf:
    value = item.meta.get("val") if isinstance(item, Node) else item
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided:
            raise ExportError(f"{what} is sparse", "convert it with .to_dense()")
        if value.device.type not in ("cpu", "meta"):
            raise ExportError(f"{what} is on device {value.device}", "move it to the CPU")
        return {"dtype": str(value.dtype).removeprefix("torch.")}
    if isinstance(value, SYMBOLIC):
        known = constant_of(value.node.expr)
        kinds = {int: "i64", float: "f64", bool: "i1"}
        return {"scalar": kinds[value.node.pytype]} if known is None else {"value": known}
    if not isinstance(value, bool | int | float | str | None):
        raise ExportError(
            f"{what} is neither a tensor nor a constant", "wrap it in a tensor with torch.tensor"
        )
    return {"value": value}


def _size(
    size: int | torch.SymInt, program: ExportedProgram, ranges: dict[str, list[int | None]]
) -> int | list[str | int]:
    """A number, or [symbol, factor, offset]."""
    if isinstance(size, int):
        return int(size)
    if (expr := size.node.expr).is_Integer:
        return int(expr)
    offset, rest = expr.as_coeff_Add()
    factor, symbol = rest.as_coeff_Mul()
    if not (symbol.is_Symbol and factor.is_Integer and factor > 0):
        raise ExportError(
            f"an argument's size is {expr} of the others", "state it as a Dim, or as a * Dim + b"
        )
    traced = size.node.shape_env.var_to_range[symbol]
    stated = program.range_constraints.get(symbol) or traced
    bounds = traced.lower if traced.lower > 2 else stated.lower, min(traced.upper, stated.upper)
    low, high = (int(x) if isinstance(x, sympy.Integer) else None for x in bounds)
    # Tracing assumes 2 or more of a size that is given no minimum, and the graph holds for 1 too.
    ranges[symbol.name] = [1 if low == 2 else low, high]
    return [symbol.name, int(factor), int(offset)]
