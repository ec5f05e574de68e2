"""Puts in the places of tiles, where an operation speaks of them before the tiling is known.

A dimension that follows another, such as `K / 2`, gets coordinates that start at 0 in every
program, and its real place is added wherever they are used. So no target has to know of it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import fx

from wave_lang._ir import index, ops
from wave_lang._ir.graph import Rewriter, domain_of, op_of
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import Dimension, wave_id


def base(dim: str) -> Expr:
    """Stands for the first coordinate that the workgroup has at this point of the kernel."""
    return index.var(f"$base.{dim}", signed=True)


def shifted(op: ops.Op, dim: str, offset: Expr) -> ops.Op:
    """The operation as it would be on a tile of `dim` that lies `offset` further on."""
    op = op.substitute({str(ops.coordinate(dim)): ops.coordinate(dim) + offset})
    if isinstance(op, ops.Access):
        bounds = tuple((d, limit - offset if d == dim else limit) for d, limit in op.bounds)
        return replace(op, bounds=bounds)
    if isinstance(op, ops.ReductionLike) and op.dim == dim:
        return replace(op, limit=op.limit - offset)
    if isinstance(op, ops.PartialSort) and op.into == dim:
        return replace(op, first=op.first + offset)
    if isinstance(op, ops.Take):
        return replace(op, at=tuple((d, at - offset if d == dim else at) for d, at in op.at))
    return op


@dataclass(frozen=True)
class Follower:
    leader: str
    tile: int
    start: Expr
    wave_stride: int


def place(
    graph: fx.Graph, dimensions: Mapping[str, Dimension], followers: Mapping[str, Follower]
) -> fx.Graph:
    loops: dict[str, ops.Iterate] = {}

    def base_of(name: str) -> Expr:
        follower, tile = followers.get(name), dimensions[name].tile
        axis = follower.leader if follower else name
        start = follower.start if follower else dimensions[name].start
        if loop := loops.get(axis):
            start += loop.start * tile // dimensions[axis].tile
            start += ops.step_number(axis) * tile * loop.step
        return start

    class Placer(Rewriter):
        def visit(self, node: fx.Node, operands: list[fx.Node]) -> fx.Node:
            op = op_of(node)
            for name in domain_of(node):
                if follower := followers.get(name):
                    wave = wave_id(follower.leader) * follower.wave_stride
                    op = shifted(op, name, base_of(name) + wave)
                if str(base(name)) in op.variables:
                    op = op.substitute({str(base(name)): base_of(name)})
            if not isinstance(op, ops.Iterate):
                return self.copy(node, op, operands)
            loops[op.axis] = op
            new = self.copy(node, op, operands)
            del loops[op.axis]
            return new

    return Placer().run(graph)
