"""Attention, as one operator or spelled out, with its heads read and written where they lie."""

from __future__ import annotations

import math
from collections.abc import Collection
from contextlib import suppress
from functools import partial

import torch
from torch.fx import Node

from wave_lang._export.fuse import regions
from wave_lang._export.fuse.attention_kernels import Found, Places, replace
from wave_lang._export.fuse.walker import Unfit, Walker, has_product
from wave_lang._export.graph.editing import (
    RESHAPES,
    Editor,
    are_floats,
    arguments,
    aten,
    is_fixed,
    same_sizes,
    users,
    value,
)
from wave_lang._export.graph.positions import Position, broadcast, reshaped, shape_of
from wave_lang._library.terms import Term, product, select

PRODUCTS = (aten.matmul.default, aten.bmm.default)


def rewrite_operator(editor: Editor, node: Node) -> None:
    """`scaled_dot_product_attention`."""
    given = arguments(node)
    query, key, values, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    depth = value(query).shape[-1]
    if not are_floats(query, key, values) or given["dropout_p"] or not is_fixed(depth):
        return
    scale = depth**-0.5 if given["scale"] is None else given["scale"]
    if isinstance(scale, Node):
        return

    def terms(inside: Collection[Node], walker: Walker, at: Places) -> list[Term]:
        def shared(x: Node, last: str) -> Term:
            batch = at.batch
            if given["enable_gqa"]:
                heads, own = shape_of(node)[-3], shape_of(x)[-3]
                if not (heads.value and own.value):
                    raise Unfit
                head, _ = reshaped(batch[-1:], (heads,), (own, heads // own), walker.extents)
                batch = (*batch[:-1], head)
            return walker.operand(x, (*batch, at.key, *walker.at(last)))

        walker.restart(inside)
        scores, place = product(), (*at.batch, at.query, at.score)
        if mask is not None and value(mask).dtype == torch.bool:
            scores = select(walker.visit(mask, broadcast(place, shape_of(mask))), scores, -math.inf)
        elif mask is not None:
            scores += walker.operand(mask, place)
        queries = walker.operand(query, (*at.batch, at.query, *walker.at("D")))
        return [queries * scale, shared(key, "D"), shared(values, "V"), scores]

    for inside in (regions.needed_only_by([], False, [node]), set()):
        found = Found(node, key, values, partial(terms, inside), depth, True, given["is_causal"])
        with suppress(Unfit):
            return replace(editor, found)


def rewrite_product(editor: Editor, node: Node) -> None:
    """`softmax(f(query @ key)) @ values`, for any elementwise `f`."""
    weights, values = node.all_input_nodes[0], node.all_input_nodes[-1]
    softmax = weights
    while softmax.target in (*RESHAPES, aten._to_copy.default, aten.expand.default):
        if len(users(softmax)) > 1 or not are_floats(softmax):
            return
        softmax = softmax.all_input_nodes[0]
    if softmax.target != aten._softmax.default or len(users(softmax)) > 1:
        return
    shape, rank = value(softmax).shape, value(softmax).ndim
    if arguments(softmax)["dim"] not in (-1, rank - 1) or not are_floats(node, weights, values):
        return
    wanted = [*value(node).shape[:-1], value(weights).shape[-1]]
    if value(values).ndim < 2 or not same_sizes(
        [math.prod(shape), *shape[-2:]], [math.prod(wanted), *wanted[-2:]]
    ):
        return
    inside = regions.needed_only_by([], False, [softmax])
    for matmul in sorted({x for y in inside for x in y.all_input_nodes if x.target in PRODUCTS}):
        if inside.issuperset(users(matmul)):
            with suppress(Unfit):
                return _spelled_out(editor, node, softmax, matmul, inside)


def _spelled_out(
    editor: Editor, node: Node, softmax: Node, matmul: Node, inside: set[Node]
) -> None:
    query, key = matmul.all_input_nodes[0], matmul.all_input_nodes[-1]
    values, shape = node.all_input_nodes[-1], value(softmax).shape
    if min(value(x).ndim for x in (query, key)) < 2 or not are_floats(query, key):
        raise Unfit
    own = value(matmul).shape
    if not same_sizes([math.prod(own), *own[-2:]], [math.prod(shape), *shape[-2:]]):
        raise Unfit
    whole = (*shape_of(node)[:-1], shape_of(softmax)[-1])

    def terms(walker: Walker, at: Places) -> list[Term]:
        def within(x: Node) -> Position:
            return reshaped((*at.batch, at.query, at.score), whole, shape_of(x), walker.extents)

        walker.products = {}
        walker.restart(regions.needed_only_by([], False, [matmul, node]))
        heads, (depth, width) = within(matmul)[:-2], walker.at("DV")
        factors = [
            walker.operand(query, (*heads, at.query, depth)),
            walker.operand(key, (*heads, depth, at.key)),
            walker.operand(values, (*at.batch, at.key, width)),
        ]
        walker.products = {matmul: (within(matmul), product())}
        walker.restart(inside)
        scores = walker.operand(softmax.all_input_nodes[0], within(softmax))
        if not has_product(scores):
            raise Unfit
        return [*factors, scores]

    replace(editor, Found(node, key, values, terms, value(query).shape[-1], False))
