"""Elementwise operators as terms, by way of the rules that bring them down to primitives."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from wave_lang import _pytorch
from wave_lang._export.decompose.legalise import legalise
from wave_lang._export.graph.editing import aten, value
from wave_lang._export.group import fusible
from wave_lang._export.group.lifting import Lifter
from wave_lang._ir import dtypes, functions, ops
from wave_lang._library.terms import Load, Operand, Term, apply, constant, parts_of, rebuilt
from wave_lang._pytorch import pytree

BATCH_NORM = aten._native_batch_norm_legit_no_training.default
DTYPES = tuple(x for x in fusible.DTYPES if x != torch.float64)
"""Those that every target has."""
_UNTAGGED = (aten._to_copy, aten.masked_fill, aten.where, aten.leaky_relu, aten.hardswish)
_MOST_COST = 200
_RULES: dict[object, Term | None] = {}


def rule_of(node: Node) -> Term | None:
    """One element of its first result, of an `Operand` for each input node. None if it has none."""
    target: Any = node.target
    is_listed = target == BATCH_NORM or getattr(target, "overloadpacket", None) in _UNTAGGED
    if not is_listed and torch.Tag.pointwise not in getattr(target, "tags", ()):
        return None
    inputs = node.all_input_nodes
    if not all(isinstance(value(x), Tensor) and value(x).dtype in DTYPES for x in inputs):
        return None
    given = pytree.tree_map_only(Node, lambda x: Operand(inputs.index(x)), (node.args, node.kwargs))
    kinds = tuple((value(x).dtype, min(value(x).ndim, 1)) for x in inputs)
    if (key := (target, repr(given), kinds)) not in _RULES:  # as text, 1 differs from 1.0
        _RULES[key] = _traced(target, given, kinds)
    return _RULES[key]


def _traced(target: Any, given: Any, kinds: Sequence[tuple[torch.dtype, int]]) -> Term | None:
    graph = Graph()
    inputs = [graph.placeholder(f"x{number}") for number in range(len(kinds))]
    args, kwargs = pytree.tree_map_only(Operand, lambda x: inputs[x.number], given)
    node = graph.call_function(target, args, kwargs)
    with _pytorch.FakeTensorMode(shape_env=_pytorch.ShapeEnv()):
        for x, (dtype, rank) in zip(inputs, kinds, strict=True):
            is_image = target == BATCH_NORM and x is inputs[0]
            x.meta["val"] = torch.empty([2] * (rank + is_image), dtype=dtype)
        found = node.meta["val"] = target(*map_arg(args, value), **map_arg(kwargs, value))
    if target == BATCH_NORM:
        node = graph.call_function(operator.getitem, (node, 0))
        node.meta["val"] = found[0]
    output = graph.output(node)
    if not isinstance(value(node), Tensor):
        return None
    legalise(GraphModule({}, graph))
    (root,), work = output.all_input_nodes, list(graph.nodes)[len(inputs) : -1]
    if any(map(fusible.refusal, work)):
        return None
    if root in inputs:
        return Term.of(Operand(inputs.index(root)), (), dtypes.FROM_TORCH[value(root).dtype])
    group = Lifter(root, work.__contains__)
    parts, read = parts_of(group.result), list(group.inputs)
    kinds_of_work = ops.Constant | ops.Elementwise | ops.Select | ops.Cast | Load
    is_plain = all(isinstance(x.op, kinds_of_work) and x.dtype != dtypes.f64 for x in parts)
    if not is_plain or not set(read) <= set(inputs) or sum(x.cost for x in parts) > _MOST_COST:
        return None

    def operand(x: Term) -> Term:
        if not isinstance(x.op, Load):
            return x
        return Term.of(Operand(inputs.index(read[x.op.input])), (), x.dtype)

    return rebuilt(group.result, operand)


def applied(rule: Term, operands: Sequence[Term]) -> Term:
    def bound(x: Term) -> Term:
        return operands[x.op.number] if isinstance(x.op, Operand) else _cheaper(x)

    return rebuilt(rule, bound)


def _cheaper(x: Term) -> Term:
    """1 + tanh(u), as in a GELU that is spelled out, is twice the sigmoid of 2u."""
    for a, b in (x.operands, x.operands[::-1]) if x.is_a(functions.ADD) else ():
        if a.is_a(functions.TANH) and b is constant(1.0):
            return 2.0 / (1.0 + apply(functions.EXP, -2.0 * a.operands[0]))
    return x
