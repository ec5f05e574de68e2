"""Whether a kernel is sure to write every element of a parameter, whatever was there."""

from __future__ import annotations

from collections.abc import Sequence

from wave_lang._ir import index, ops
from wave_lang._ir.graph import op_of, walk_nested
from wave_lang._ir.kernel import Kernel


def writes_all_of(kernel: Kernel, parameter: str) -> bool:
    """False when in doubt."""
    if any(parameter in op_of(node).reads for node in kernel.body.nodes):
        return False  # what it finds there must be zeros
    buffer = kernel.buffers[parameter]
    whole = (
        tuple(map(ops.coordinate, buffer.dims)),
        set(zip(buffer.dims, buffer.shape, strict=True)),
    )
    for node, loops in walk_nested(kernel.body):
        op = op_of(node)
        if isinstance(op, ops.Write) and op.memory == parameter:
            around = [loop for loop in map(op_of, loops) if isinstance(loop, ops.Iterate)]
            is_certain = len(around) == len(loops) and op.when == index.ONE
            if is_certain and (op.index, set(op.bounds)) == whole and _sweeps(kernel, op, around):
                return True
    return False


def _sweeps(kernel: Kernel, write: ops.Write, loops: Sequence[ops.Iterate]) -> bool:
    looped = {loop.axis for loop in loops}
    if not all(loop.axis in write.dims and kernel.steps_exactly(loop) for loop in loops):
        return False
    axes = []
    for dim in (kernel.dimensions[name] for name in write.dims if name not in looped):
        if kernel.tiles_exactly(dim):
            axes.append(dim.axis)
        elif dim.axis is not None or dim.extent.interval()[1] > dim.tile:
            return False
    others = (count for axis, count in enumerate(kernel.grid) if axis not in axes)
    return len(set(axes)) == len(axes) and all(count.interval()[0] >= 1 for count in others)
