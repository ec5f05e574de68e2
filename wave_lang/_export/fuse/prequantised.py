"""Finds the integers of a model that is quantised already, behind the work that widens them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from wave_lang._export.fuse import weights
from wave_lang._export.fuse.quantised import Blocks
from wave_lang._export.graph.editing import (
    RESHAPES,
    Editor,
    arguments,
    aten,
    is_fixed,
    same_sizes,
    sole_use,
    value,
)
from wave_lang._ir.dots import BLOCK
from wave_lang._ir.dtypes import f32
from wave_lang._library import blocks
from wave_lang._library.quantised import Format

_BIAS = 128  # which makes an unsigned byte a signed one


class Affine(NamedTuple):
    """`(levels - zero) * scale`. The last two are the same along the last axis of the first."""

    levels: Node
    zero: Node | float
    scale: Node | float


def _unshaped(node: Node) -> Node:
    def keeps_order(x: Node) -> bool:
        axes = arguments(x)["dims"] if x.target == aten.permute.default else [1, 0]
        wide = [a for a, n in zip(axes, value(x).shape, strict=False) if not same_sizes([n], [1])]
        return x.target in RESHAPES or (x.target == aten.permute.default and wide == sorted(wide))

    while keeps_order(node):
        node = node.all_input_nodes[0]
    return node


def affine_of(node: Node) -> Affine | None:
    """Of an f32 tensor. `levels` has its elements in order, but perhaps in another shape."""
    if value(node).dtype != torch.float32:
        return None
    node, numbers = _unshaped(node), dict[object, Any]()
    shape = value(node).shape
    for target in (aten.mul.Tensor, aten.sub.Tensor):
        if node.target == target and not node.kwargs and value(node).dtype == torch.float32:
            node, numbers[target] = arguments(node)["self"], node.args[1]
            if not isinstance(node, Node):
                return None
    if node.target != aten._to_copy.default or value(node).dtype != torch.float32:
        return None
    levels, sizes = (
        node.all_input_nodes[0],
        (getattr(value(x), "shape", ()) for x in numbers.values()),
    )
    is_steady = all(not own or same_sizes(own[-1:], [1]) for own in sizes)
    is_plain = all(isinstance(value(x), Tensor | int | float) for x in numbers.values())
    if value(levels).dtype not in (torch.int8, torch.uint8) or not (is_steady and is_plain):
        return None
    found = Affine(levels, numbers.get(aten.sub.Tensor, 0), numbers.get(aten.mul.Tensor, 1))
    return found if same_sizes(value(levels).shape, shape) else None


class Weight(NamedTuple):
    own: Affine
    shape: tuple[int, int]
    groups: int
    """In a row, each with a scale."""
    bits: int
    has_zeros: bool

    @property
    def is_by_rows(self) -> bool:
        return self.groups == 1 and self.bits == 8 and not self.has_zeros


def weight_of(editor: Editor, matrix: Node) -> Weight | None:
    """Of a matrix `[N, K]`."""
    (rows, depth), own = value(matrix).shape, affine_of(matrix)
    if own is None or not is_fixed(rows, depth) or not weights.is_constant(editor, matrix):
        return None
    shape = value(own.levels).shape
    parts = [value(x).shape for x in own[1:] if isinstance(x, Node)]
    varies = torch.broadcast_shapes(*parts, [1] * len(shape))
    run = math.prod(shape[max((i + 1 for i, n in enumerate(varies) if n > 1), default=0) :])
    if run % depth and (depth % run or run % BLOCK):
        return None
    levels, zero = weights.data_of(editor, own.levels), weights.data_of(editor, own.zero)
    is_signed = value(own.levels).dtype == torch.int8
    is_narrow = is_signed and levels is not None and levels.min() >= -8 and levels.max() < 8
    has_zeros = zero is None or bool((zero != (0 if is_signed else _BIAS)).any())
    return Weight(own, (rows, depth), max(depth // run, 1), 4 if is_narrow else 8, has_zeros)


def _signed(levels: Tensor, shape: tuple[int, int]) -> Tensor:
    return (levels if levels.dtype == torch.int8 else (levels ^ _BIAS).view(torch.int8)).reshape(
        shape
    )


def _of_groups(number: Tensor | float, levels: Tensor, rows: int, groups: int) -> Tensor:
    number = (
        number if isinstance(number, Tensor) else levels.new_full([], number, dtype=torch.float32)
    )
    return number.float().expand(levels.shape).reshape(rows, groups, -1)[..., 0]


def _words(levels: Tensor, shape: tuple[int, int], bits: int) -> Tensor:
    return blocks.words_of(blocks.as_blocks(_signed(levels, shape)), bits)


def _scales(levels: Tensor, scale: Tensor | float, shape: tuple[int, int], groups: int) -> Tensor:
    return blocks.in_panels(_of_groups(scale, levels, shape[0], groups), shape[1])


def _zeros(
    levels: Tensor, zero: Tensor | float, scale: Tensor | float, shape: tuple[int, int], groups: int
) -> Tensor:
    return _scales(levels, (_BIAS * (levels.dtype == torch.uint8) - zero) * scale, shape, groups)


def in_blocks(editor: Editor, weight: Weight) -> Blocks:
    (levels, zero, scale), layout = weight.own, (weight.shape, weight.groups)
    tensors = [
        weights.derived(editor, _words, levels, weight.shape, weight.bits),
        weights.derived(editor, _scales, levels, scale, *layout),
    ]
    if weight.has_zeros:
        tensors.append(weights.derived(editor, _zeros, levels, zero, scale, *layout))
    return Blocks(Format(weight.bits, f32, weight.has_zeros), tensors)


def by_rows(editor: Editor, weight: Weight) -> tuple[Node, Node]:
    """One that has a scale for each row and no zeros, as a matrix of int8 and a vector."""
    levels, _, scale = weight.own
    scales = weights.derived(editor, _of_groups, scale, levels, weight.shape[0], 1)
    return weights.derived(editor, _signed, levels, weight.shape), scales


def row_sums(matrix: Tensor) -> Tensor:
    return matrix.sum(1)


def widen_product(editor: Editor, node: Node) -> None:
    """An integer matmul whose result is at once made a float becomes a linear layer."""
    use, (x, weight) = sole_use(node), arguments(node).values()
    is_widened = use and use.target == aten._to_copy.default and value(use).dtype == torch.float32
    if use and is_widened and weights.is_constant(editor, weight):
        editor.start(use, node)
        operands = x, editor.permute(weight, [1, 0])
        wide = (editor.call(use.target, y, dtype=torch.float32) for y in operands)
        editor.finish(editor.call(aten.linear.default, *wide))


def integer_input(editor: Editor, x: Node) -> Affine | None:
    """As i8 in the shape of `x`, with a zero and a scale for each row."""
    own, shape = affine_of(x), list(value(x).shape)
    if own is None or not same_sizes(value(own.levels).shape[-1:], shape[-1:]):
        return None
    levels, zero, scale = own
    counts = (value(y).numel() for y in (zero, scale) if isinstance(y, Node))
    if not all(same_sizes([n], [1]) or same_sizes([n], [math.prod(shape[:-1])]) for n in counts):
        return None

    def of_rows(number: Node | float) -> Node | float:
        if not isinstance(number, Node):
            return number
        is_one = same_sizes([value(number).numel()], [1])
        return editor.reshape(number, [1] if is_one else [*shape[:-1], 1])

    if value(levels).dtype == torch.uint8:
        wide = editor.call(aten._to_copy.default, levels, dtype=torch.int32)
        moved = editor.call(aten.sub.Tensor, wide, _BIAS)
        levels = editor.call(aten._to_copy.default, moved, dtype=torch.int8)
        zero = (
            editor.call(aten.sub.Tensor, zero, float(_BIAS))
            if isinstance(zero, Node)
            else zero - _BIAS
        )
    return Affine(editor.reshape(levels, shape), of_rows(zero), of_rows(scale))
