"""Work that depends on frozen weights alone, which is set apart to be done once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from wave_lang._export.graph.editing import RESHAPES, Editor, aten, is_fixed, source, value
from wave_lang._torch.implementations import implementation_of
from wave_lang._torch.prepacking import Prepack, prepack_for

_MOST_NODES = 200
_LARGEST_INT8 = 127


def _is_ready(editor: Editor, node: Node) -> bool:
    return node in editor.frozen or implementation_of(node.target, Prepack) is not None


def _work_behind(editor: Editor, last: Node) -> list[Node] | None:
    """In order, and with the weights. None if anything else is needed."""
    found, pending = set(), [last]
    while pending:
        if (node := pending.pop()) in found:
            continue
        found.add(node)
        if _is_ready(editor, node):
            continue
        pending += node.all_input_nodes
        values = value(node) if isinstance(value(node), list | tuple) else [value(node)]
        is_static = all(isinstance(x, Tensor) and is_fixed(*x.shape) for x in values)
        is_aten = getattr(node.target, "namespace", "aten") == "aten"
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        is_plain = node.op == "call_function" and is_aten and not is_random and is_static
        if not is_plain or len(found) > _MOST_NODES:
            return None
    size = sum(value(x).numel() for x in found if _is_ready(editor, x))
    return sorted(found) if value(last).numel() <= 2 * size else None


def is_constant(editor: Editor, node: Node) -> bool:
    return _work_behind(editor, node) is not None


def prepared(editor: Editor, node: Node) -> Node:
    """The same value: if it is constant, then as a weight or as one operator on weights."""
    work = _work_behind(editor, source(node))
    if work is None or len(work) == 1:
        return source(node)
    graph, weights = Graph(), [x for x in work if _is_ready(editor, x)]
    copies = {x: graph.placeholder(f"x{number}") for number, x in enumerate(weights)}
    for x in (x for x in work if x not in copies):
        args, kwargs = map_arg((x.args, x.kwargs), copies.__getitem__)
        target = aten.reshape.default if x.target == aten.view.default else x.target
        copies[x] = graph.call_function(target, args, kwargs)  # type: ignore[arg-type]
    graph.output(copies[work[-1]])
    operator = prepack_for(GraphModule({}, graph))
    return editor.add(
        operator.overload, weights, editor.empty(value(node).shape, value(node).dtype)
    )


@dataclass(frozen=True)
class _Kind:
    shape: torch.Size
    dtype: torch.dtype


@functools.lru_cache(256)
def _result_of(function: Callable[..., Tensor], *args: object) -> Tensor:
    def empty(x: _Kind) -> Tensor:
        return torch.empty(x.shape, dtype=x.dtype, device="meta")

    return function(*(empty(x) if isinstance(x, _Kind) else x for x in args))


def derived(editor: Editor, function: Callable[..., Tensor], *args: Any) -> Node:
    """What a function of PyTorch's operators makes of constants, once."""
    key = repr((function, args))
    if (known := editor.known(key)) is not None:
        return known
    graph = Graph()
    nodes = [prepared(editor, x) for x in args if isinstance(x, Node)]
    holders = iter([graph.placeholder(f"x{number}") for number in range(len(nodes))])
    graph.output(graph.call_function(function, map_arg(args, lambda _: next(holders))))
    kinds = (_Kind(value(x).shape, value(x).dtype) if isinstance(x, Node) else x for x in args)
    found = _result_of(function, *kinds)
    operator = prepack_for(GraphModule({}, graph))
    new = editor.add(operator.overload, nodes, editor.empty(found.shape, found.dtype))
    return editor.remembered(key, new)


def data_of(editor: Editor, constant: Node | float) -> Tensor | None:
    """Its elements, in some order and dtype, if it only moves or widens a known weight."""
    if not isinstance(constant, Node):
        return torch.tensor(constant)
    while constant.target in (*RESHAPES, aten.permute.default) or (
        constant.target == aten._to_copy.default and value(constant).dtype == torch.float32
    ):
        constant = constant.all_input_nodes[0]
    return editor.data.get(constant)


def as_stored(node: Node) -> Node:
    """The narrow floats that it is widened from, if it is. A kernel can widen those as it reads."""
    inner = source(node)
    is_widened = inner.target == aten._to_copy.default and value(inner).dtype == torch.float32
    narrow = inner.all_input_nodes[0] if is_widened else node
    return narrow if value(narrow).dtype in (torch.float16, torch.bfloat16) else node


def in_bf16(editor: Editor, weight: Node) -> Node:
    is_wide = value(weight := as_stored(weight)).itemsize > 2
    return derived(editor, narrowed, weight) if is_wide else weight


def narrowed(weight: Tensor) -> Tensor:
    return weight.to(torch.bfloat16)


def quantised(editor: Editor, weight: Node) -> tuple[Node, Node]:
    """A matrix as int8, and the scale of each row."""
    wide = editor.call(aten._to_copy.default, weight, dtype=torch.float32)
    largest = editor.call(aten.amax.default, editor.call(aten.abs.default, wide), [1])
    least = editor.call(
        aten.clamp.default, largest, torch.finfo(torch.float32).tiny * _LARGEST_INT8
    )
    scales = editor.call(aten.div.Tensor, least, _LARGEST_INT8)
    steps = editor.call(aten.div.Tensor, wide, editor.call(aten.unsqueeze.default, scales, 1))
    whole = editor.call(
        aten._to_copy.default, editor.call(aten.round.default, steps), dtype=torch.int8
    )
    return whole, scales
