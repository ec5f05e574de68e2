"""Transposed convolutions whose phases have unlike numbers of taps."""

from __future__ import annotations

import math
from contextlib import suppress

from torch.fx import Node

from wave_lang._export.decompose.rules.pooling import per_axis
from wave_lang._export.fuse import weights
from wave_lang._export.fuse.epilogue import can_be_scattered, epilogues, with_bias
from wave_lang._export.fuse.layouts import channels_first, channels_last, padded
from wave_lang._export.fuse.walker import Unfit, Walker
from wave_lang._export.graph.editing import Editor, arguments, aten, dtype_of, value
from wave_lang._library.transposed import Axis, Phase, phases_of, transposed_operator

_MOST_PHASES = 36


def _filters(editor: Editor, phase: Phase, weight: Node, groups: int) -> Node:
    """From `[G * C, N, *taps]` to `[G, N, K]`."""
    for axis, (own, taps) in enumerate(zip(phase.axes, phase.taps, strict=True), 2):
        step = own.stride // math.gcd(own.stride, own.dilation)
        weight = editor.call(aten.slice.Tensor, weight, axis, min(taps), None, step)
    shape = value(weight).shape
    weight = editor.call(aten.flip.default, weight, list(range(2, len(shape))))
    weight = editor.reshape(weight, [groups, shape[0] // groups, shape[1], math.prod(shape[2:])])
    weight = editor.call(aten.permute.default, weight, [0, 2, 3, 1])
    return weights.prepared(
        editor,
        editor.reshape(weight, [groups, shape[1], shape[0] // groups * math.prod(shape[2:])]),
    )


def rewrite_transposed(editor: Editor, node: Node) -> None:
    given, (batch, filters, *pixels) = arguments(node), value(node).shape
    weight, groups, rank = given["weight"], given["groups"], len(pixels)
    names = "stride", "padding", "dilation", "output_padding"
    settings = [per_axis(given[name] or [0], rank) for name in names]
    if (
        not all(type(n) is int for own in settings for n in own)
        or math.prod(settings[0]) > _MOST_PHASES
    ):
        return
    axes = tuple(map(Axis, value(weight).shape[2:], *settings))
    editor.start(node)
    image = padded(
        editor, channels_last(editor, given["input"]), [*(x.border for x in axes), (0, 0)]
    )
    operands = [
        image,
        *(_filters(editor, x, weight, groups) for x in phases_of(axes) if all(x.taps)),
    ]
    letters, count = f"B{'ZYX'[-rank:]}GN", filters // groups
    shape = [batch, *pixels, groups, count]
    walker = Walker({letter: [size] for letter, size in zip(letters, shape, strict=True)})
    first, *others, group, number = walker.at(letters)
    at = (first, group * count + number, *others)
    for epilogue in epilogues(walker, at, {node: with_bias(walker, given["bias"], at)}):
        editor.start(last := epilogue.last, node)
        if not can_be_scattered(epilogue):
            continue
        with suppress(Unfit):
            inputs, nodes, (result,) = walker.finish(editor, [epilogue.result], letters)
            channels = value(weight).shape[0] // groups
            operator = transposed_operator(
                axes, channels, inputs, result, dtype_of(node), dtype_of(last)
            )
            new = editor.kernel(operator, [*operands, *nodes], shape, last)
            new = editor.reshape(new, [batch, *pixels, filters])
            return epilogue.replace(editor, channels_first(editor, new))
