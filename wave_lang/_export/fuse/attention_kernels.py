"""Chooses the kernels for an attention, and reads a cache and its new keys without joining them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from wave_lang._export.fuse.walker import Unfit, Walker
from wave_lang._export.graph.editing import (
    Editor,
    arguments,
    aten,
    dtype_of,
    is_fixed,
    same_sizes,
    sole_use,
    value,
)
from wave_lang._export.graph.positions import Position, is_view
from wave_lang._ir import index, ops
from wave_lang._ir.index import ZERO, Expr
from wave_lang._library import decode_attention
from wave_lang._library.attention import Attention, Segment, attention_operator
from wave_lang._library.terms import Operand, Term, constant, parts_of

_BATCH_DIMS = {2: "", 3: "B", 4: "BH"}
_DEEPEST = 256
_KEY_TILE = 64
_LARGEST_GROUP = 16


class Places(NamedTuple):
    """Coordinates of a kernel, for each axis of an attention's tensors."""

    batch: Position
    query: Expr
    key: Expr
    """In the segment."""
    score: Expr
    """Among all the keys."""


@dataclass
class Found:
    node: Node
    key: Node
    values: Node
    terms: Callable[[Walker, Places], list[Term]]
    """The query, the key, the value and the score."""
    depth: Any
    is_safe: bool
    is_causal: bool = False


def _join_behind(node: Node, count: Any) -> Node | None:
    """The concatenation of two runs of keys that the node is a view of."""
    while is_view(node):
        node = node.all_input_nodes[0]
    if node.target != aten.cat.default or len(pieces := arguments(node)["tensors"]) != 2:
        return None
    whole = value(node)
    is_along_keys = whole.ndim > 1 and arguments(node)["dim"] % whole.ndim == whole.ndim - 2
    is_plain = all((value(x).ndim, value(x).dtype) == (whole.ndim, whole.dtype) for x in pieces)
    return node if is_along_keys and is_plain and same_sizes([whole.shape[-2]], [count]) else None


def replace(editor: Editor, found: Found) -> None:
    """Raises `Unfit`."""
    *batch, queries, width = value(found.node).shape
    count = value(found.values).shape[-2]
    if len(batch) > 2 or not is_fixed(found.depth, width) or max(found.depth, width) > _DEEPEST:
        raise Unfit
    editor.start(found.node)
    joins = [x for own in (found.key, found.values) if (x := _join_behind(own, count))]
    lengths = [[value(x).shape[-2] for x in arguments(own)["tensors"]] for own in joins]
    is_joined = len(joins) == 2 and same_sizes(*lengths) and not found.is_causal
    for own in [joins, []] if is_joined else [[]]:
        keys = dict(zip("KL", lengths[0] if own else [count], strict=False))
        is_long = not is_fixed(count) or count > 2 * _KEY_TILE
        if same_sizes([queries], [1]) and batch and is_fixed(*batch[1:]) and is_long:
            with suppress(Unfit):
                return _by_splits(editor, found, keys, own)
        with suppress(Unfit):
            return _by_tiles(editor, found, keys, own)
    raise Unfit


def _roots(
    walker: Walker, found: Found, batch: Position, query: Expr, joins: Sequence[Node]
) -> list[Term]:
    """The query, and then the key, the value and the score of each segment."""
    roots, before = list[Term](), ZERO
    for number, dim in enumerate("KL"[: 1 + bool(joins)]):
        walker.pieces = {x: arguments(x)["tensors"][number] for x in joins}
        (key,) = walker.at(dim)
        own = found.terms(walker, Places(batch, query, key, before + key))
        roots += own[bool(roots) :]
        before = walker.extent(dim) if walker.extent(dim).value else index.var(f"${dim}")
    return roots


def _segments(roots: Sequence[Term]) -> tuple[Segment, ...]:
    firsts = range(1, len(roots), 3)
    return tuple(Segment(dim, *roots[i : i + 3]) for dim, i in zip("KL", firsts, strict=False))


def _by_splits(editor: Editor, found: Found, keys: dict[str, Any], joins: Sequence[Node]) -> None:
    """Heads that share their keys go together, as many as there turn out to be."""
    count, *heads, _, width = value(found.node).shape
    total = math.prod(heads)
    for group in (n for n in range(min(total, _LARGEST_GROUP), 0, -1) if total % n == 0):
        sizes = {"B": count, "H": total // group, "G": group, "D": found.depth, "V": width, **keys}
        walker = Walker({dim: [size] for dim, size in sizes.items()})
        first, head, member = walker.at("BHG")
        with suppress(Unfit):
            roots = _roots(
                walker, found, (first, head * group + member)[: 1 + len(heads)], ZERO, joins
            )
            shared = (x for own in _segments(roots) for x in (own.key, own.value))
            if any(
                "G" in walker.dims_of(x) for x in parts_of(*shared) if isinstance(x.op, Operand)
            ):
                continue
            if found.is_causal or (not joins and _mask_of(roots[3]) is not None):
                break  # the other kernel skips what a mask hides
            inputs, nodes, roots = walker.finish(editor, roots, measured="BKL")
            form = Attention(inputs, roots[0], _segments(roots), "", dtype_of(found.node), False)
            rows = [count, total // group, group]
            shapes = ([*rows, decode_attention.SPLITS, *x] for x in ([], [], [width]))
            empties = [editor.empty(x, torch.float32) for x in shapes]
            parts = editor.results(decode_attention.splits_operator(form), nodes, empties)
            merge = decode_attention.merging_operator(form.dtype, found.is_safe)
            merged = editor.kernel(merge, parts, [*rows, width], found.node)
            return editor.finish(editor.reshape(merged, value(found.node).shape))
    raise Unfit


def _by_tiles(editor: Editor, found: Found, keys: dict[str, Any], joins: Sequence[Node]) -> None:
    node, shape = found.node, value(found.node).shape
    batch = _BATCH_DIMS[len(shape)]
    dims = out = batch + "QV"
    sizes = {**dict(zip(dims, shape, strict=True)), "D": found.depth, **keys}
    walker = Walker({dim: [size] for dim, size in sizes.items()})
    roots = _roots(walker, found, walker.at(batch), walker.at("Q")[0], joins)
    inputs, nodes, roots = walker.finish(editor, roots, measured="KL" * bool(joins))
    if (use := sole_use(node)) and use.target == aten.permute.default:
        out = "".join(dims[axis] for axis in arguments(use)["dims"])

    ends, count = None, sum(keys.values())
    is_short = is_fixed(count) and count <= _KEY_TILE
    if not (found.is_causal or is_short) and (mask := _mask_of(roots[3])) is not None:
        *others, last = inputs.tensors[mask].axes
        letters = [x for x in others if x != ZERO]
        is_whole = str(last) == "K" and same_sizes(value(nodes[mask]).shape[-1:], [count])
        if is_whole and all(isinstance(x, str) for x in letters) and "Q" not in letters[:-1]:
            ends = "".join(map(str, letters))
            own = [sizes[x] for x in ends] + [1] * ("Q" not in ends)
            nodes.append(editor.reshape(_ends(editor, nodes[mask]), own))
    form = Attention(
        inputs,
        roots[0],
        _segments(roots),
        out,
        dtype_of(node),
        found.is_safe,
        found.is_causal,
        ends,
    )
    result = editor.kernel(attention_operator(form), nodes, [sizes[dim] for dim in out], node)
    if out != dims:
        result = editor.call(aten.permute.default, result, [out.index(dim) for dim in dims])
    editor.finish(result)


def _mask_of(scores: Term) -> int | None:
    """The number of the input outside which scores are -inf."""
    if scores.op != ops.Select() or scores.operands[2] is not constant(-math.inf):
        return None
    condition = scores.operands[0].op
    return condition.number if isinstance(condition, Operand) else None


def _ends(editor: Editor, mask: Node) -> Node:
    """For each row of the mask, the place after the last key that it shows."""
    count, device = editor.size(value(mask).shape[-1]), value(mask).device
    places = editor.call(aten.arange.default, count, dtype=torch.int32, device=device)
    ends = editor.call(aten.add.Tensor, places, 1)
    numbers = editor.call(aten._to_copy.default, mask, dtype=torch.int32)
    shown = editor.call(aten.mul.Tensor, numbers, ends)
    return editor.call(aten.amax.default, shown, [-1], True)
