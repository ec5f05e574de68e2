"""Finds stencils: work whose neighbours along a dimension load many of the same vectors."""

from __future__ import annotations

from collections.abc import Iterable

from torch.fx import Node

from wave_lang._ir import ops
from wave_lang._ir.graph import op_of, operands_of
from wave_lang._ir.kernel import Kernel

JAMMED = 4
"""How many neighbours are computed together, by unroll-and-jam."""
_LEAST_SHARED = 6


def stencil_dim(kernel: Kernel, nodes: Iterable[Node], lane: str | None) -> str | None:
    """The dimension, other than the lane, along which the most of the nodes' reads are shared."""
    reads = [
        op
        for node in nodes
        if isinstance(op := op_of(node), ops.Read)
        and not operands_of(node)
        and op.memory not in kernel.changed
    ]
    if lane is None or len(reads) <= _LEAST_SHARED:
        return None
    if kernel.dimensions[lane].extent.value is None:
        return None  # each load would need a register for its address
    places = {(op.memory, op.index) for op in reads}

    def shared(dim: str) -> int:
        step = {str(ops.coordinate(dim)): ops.coordinate(dim) + 1}
        moved = ((op.memory, tuple(x.substitute(step) for x in op.index)) for op in reads)
        return sum(place in places for place in moved)

    dims = [dim for dim in max(reads, key=lambda op: len(op.dims)).dims if dim != lane]
    long = (x for x in reversed(dims) if (kernel.dimensions[x].extent.value or JAMMED) >= JAMMED)
    best = max(long, key=shared, default=None)
    return best if best and shared(best) >= _LEAST_SHARED else None
