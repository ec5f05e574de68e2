"""Linear layers and tables, as the kernels on blocks of 4 to 8 bits take them."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import NamedTuple

import torch
from torch.fx import Node

from wave_lang._export.fuse import regions, weights
from wave_lang._export.fuse.walker import Unfit, Walker
from wave_lang._export.graph.editing import Editor, aten, dtype_of, unshaped, users, value
from wave_lang._ir.dots import BLOCK
from wave_lang._library import weight_rounding
from wave_lang._library.input_rounding import ROUNDED_WORDS, rounding_operator
from wave_lang._library.quantised import Format
from wave_lang._library.terms import Below, parts_of

BITS = {"int8": 8, "int4": 4}
"""By `weight_format`."""
_SENSITIVE_BITS = 6  # at least, for a table or a last layer, whose errors nothing averages out
_PRODUCTS = (aten.linear, aten.addmm, aten.mm, aten.matmul, aten.bmm, aten.convolution)
FEWEST = 32
"""Rows and columns. A smaller weight, such as a router's, stays as it is."""
_LONGEST_ROW = 1 << 14


class Blocks(NamedTuple):
    form: Format
    tensors: list[Node]


def is_last(node: Node) -> bool:
    """Whether no other product comes after it."""
    pending, seen = users(node), set()
    while pending:
        packet = getattr((later := pending.pop()).target, "overloadpacket", None)
        is_kernel = getattr(later.target, "namespace", "aten") != "aten"
        if packet in (*_PRODUCTS, aten.scaled_dot_product_attention) or is_kernel:
            return False
        pending += (x for x in users(later) if x not in seen)
        seen.update(users(later))
    return True


def rounded_weight(editor: Editor, matrix: Node, is_sensitive: bool) -> Blocks:
    matrix = weights.as_stored(matrix)
    bits = max(BITS[editor.rounding or ""], _SENSITIVE_BITS * is_sensitive)
    scales = weights.derived(editor, weight_rounding.searched_scales, matrix, bits)
    words = weights.derived(editor, weight_rounding.rounded_words, matrix, scales, bits)
    return Blocks(
        Format(bits, dtype_of(scales), is_rotated=bits == weight_rounding.ROTATED_BITS),
        [words, scales],
    )


def rounded_input(editor: Editor, x: Node, takers: list[Node], form: Format) -> Node:
    """With the norm and the elementwise work that only the `takers` need."""
    *rows, depth = value(x).shape
    walker = Walker({"M": rows, "K": [depth], "R": [depth]}, fold="R" * (depth <= _LONGEST_ROW))
    shape = [math.prod(rows), -(-depth // BLOCK), ROUNDED_WORDS]
    for inside in (regions.needed_only_by([], True, takers) - {*takers}, (), None):
        walker.restart(inside or ())
        with suppress(Unfit):
            own = (
                walker.input(x, ("M", "K")) if inside is None else walker.visit(x, walker.at("MK"))
            )
            if not any(isinstance(part.op, Below) for part in parts_of(own)):
                inputs, nodes, (own,) = walker.finish(editor, [own])
                operator = rounding_operator(inputs, own, depth, form.bits, form.is_rotated)
                key = repr((operator.name, list(map(unshaped, nodes))))
                return editor.known(key) or editor.remembered(
                    key, editor.add(operator.overload, nodes, editor.empty(shape, torch.int32))
                )
    raise Unfit
