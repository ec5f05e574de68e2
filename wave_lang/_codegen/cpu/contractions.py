"""Finds the reductions that are shaped like a matmul, so that rows can share what they load."""

from __future__ import annotations

from typing import NamedTuple

from torch.fx import Node

from wave_lang._codegen.cpu.lanes import lane_of
from wave_lang._ir import ops
from wave_lang._ir.graph import op_of, operands_of, type_of
from wave_lang._ir.kernel import Kernel

ROWS = 4
"""That go through the reduction together."""


class Sharing(NamedTuple):
    rows: str
    lane: str
    reads: list[Node]
    """Those that run along the lane and the reduced dimension, and are the same for each row."""


def sharing_of(kernel: Kernel, node: Node) -> Sharing | None:
    op = op_of(node)
    if not isinstance(op, ops.Reduce) or (lane := lane_of(kernel, node)) in (None, op.dim):
        return None
    leaves, pending, seen = [], list(operands_of(node)), set()
    while pending:
        if (x := pending.pop()) not in seen:
            seen.add(x)
            is_inner = isinstance(op_of(x), ops.Elementwise | ops.Cast | ops.Select | ops.Bitcast)
            is_inner &= lane in type_of(x).dims
            pending += operands_of(x) if is_inner else ()
            leaves += [] if is_inner or op.dim not in type_of(x).dims else [x]
    reads = [x for x in leaves if lane in type_of(x).dims]
    if not reads or not all(isinstance(op_of(x), ops.Read) for x in reads):
        return None
    own = {dim for x in reads for dim in type_of(x).dims}
    rows = [dim for dim in kernel.lanes if dim in type_of(node).dims and dim not in own]
    assert lane is not None
    return Sharing(rows[0], lane, reads) if rows else None
