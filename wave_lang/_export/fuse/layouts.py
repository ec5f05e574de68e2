"""Images between PyTorch's order of axes and the kernels'."""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx import Node

from wave_lang._export.graph.editing import Editor, aten, tensor_of, value
from wave_lang._torch.implementations import implementation_of
from wave_lang._torch.operator import KernelOperator

_LONG_ROW = 32


def channels_last(editor: Editor, node: Node) -> Node:
    return editor.permute(node, [0, *range(2, value(node).ndim), 1])


def channels_first(editor: Editor, node: Node) -> Node:
    rank = value(node).ndim
    return editor.call(aten.permute.default, node, [0, rank - 1, *range(1, rank - 1)])


def padded(editor: Editor, image: Node, border: Sequence[tuple[int, int]], filler: int = 0) -> Node:
    """Along its last axes."""
    sides = [side for pair in reversed(border) for side in pair]
    shape = list(value(image).shape)
    shape[-len(border) :] = (
        n + sum(pair) for n, pair in zip(shape[-len(border) :], border, strict=True)
    )
    return (
        editor.call(aten.constant_pad_nd.default, image, sides, filler, shape=shape)
        if any(sides)
        else image
    )


def is_planar(image: Node) -> bool:
    """Whether it comes from an argument with its channels first, and has long rows."""
    width, rank = value(image).shape[-1], value(image).ndim
    while image.op != "placeholder":
        inputs = (x for x in image.all_input_nodes if getattr(tensor_of(x), "ndim", 0) >= rank - 1)
        is_kernel = implementation_of(image.target, KernelOperator)
        if is_kernel or image.target == aten.permute.default or not (first := next(inputs, None)):
            return False
        image = first
    return not isinstance(width, int) or width >= _LONG_ROW
