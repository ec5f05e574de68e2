"""Loops over a row that is too long for a workgroup's registers, a part at a time.

Each reduction and each write computes its own operand again, from the reads and through any scans.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.gpu.kernel import GpuKernel
from wave_lang._codegen.passes.building import NO_LIMIT, KernelRewriter
from wave_lang._codegen.passes.recompute import is_pointwise, moved_to
from wave_lang._ir import dtypes, functions, index, ops
from wave_lang._ir.graph import (
    axes_of,
    domain_of,
    op_of,
    operands_of,
    type_of,
    walk,
    walk_nested,
    without_dead_code,
)
from wave_lang._ir.types import TileType

_LONGEST, _PART = 16384, 4096
_MOST_PARTS = 4096
"""A longer tile is refused, as one workgroup would take very long over it."""


def cut_long_rows(kernel: GpuKernel) -> GpuKernel:
    """Needs final tiles, and no sorts. Leaves a dimension whole if anything else runs along it."""
    for dim in [name for name, own in kernel.dimensions.items() if own.tile > _LONGEST]:
        if kernel.dimensions[dim].tile <= _PART * _MOST_PARTS and _can_be_cut(kernel, dim):
            cut = _Cutter(kernel, dim).rewritten()
            kernel = replace(cut, body=without_dead_code(cut.body))
    return kernel


def _can_be_cut(kernel: GpuKernel, dim: str) -> bool:
    def suits(node: Node, loops: Sequence[Node]) -> bool:
        op = op_of(node)
        if not set(axes_of(loops)).isdisjoint(domain_of(node)) or op.is_volatile:
            return False
        if isinstance(op, ops.Reduce | ops.Scan):
            return op.dim == dim
        if isinstance(op, ops.Read):
            return op.memory not in kernel.changed
        return is_pointwise(node) or isinstance(op, ops.Write)

    return all(suits(*x) for x in walk_nested(kernel.body) if dim in domain_of(x[0]))


class _Cutter(KernelRewriter[GpuKernel]):
    def __init__(self, kernel: GpuKernel, dim: str) -> None:
        super().__init__(kernel)
        self.dim, self.part = dim, self.new_dimension(dim, _PART)

    def visit(self, node: Node, operands: list[Node]) -> Node:
        op = op_of(node)
        if isinstance(op, ops.Reduce | ops.Write) and self.dim in domain_of(node):
            return self._in_parts(node, op)
        return self.copy(node, op, operands)

    def _chain(self, sink: Node) -> list[Node]:
        """What runs along the dimension on the way to it, in order."""
        found, pending = set(), list(operands_of(sink))
        while pending:
            if (x := pending.pop()) not in found and self.dim in type_of(x).dims:
                found.add(x)
                pending += operands_of(x)
        return [x for x in walk(self.kernel.body) if x in found]

    def _in_parts(self, sink: Node, op: ops.Reduce | ops.Write) -> Node:
        dim, part, chain = self.dim, self.part, self._chain(sink)
        steps = self.counted(-(-self.tile(dim) // _PART))
        local = ops.step_number(steps.axis) * _PART + ops.coordinate(part)
        at, is_inside = self.origin(dim) + local, index.less(local, self.tile(dim))
        scans = [x for x in chain if isinstance(op_of(x), ops.Scan)]
        types = [
            TileType(tuple(d for d in type_of(x).dims if d != dim), type_of(x).dtype) for x in scans
        ]
        first = [self.constant(0, x.dtype) for x in types]
        if isinstance(op, ops.Reduce):
            total = type_of(sink).dtype
            wide = dtypes.widened(total) if dtypes.is_float(total) else total
            types.append(TileType((*type_of(sink).dims, part), wide))
            first.append(self.constant(op.reduction.identity(wide), wide))

        def step(carried: list[Node]) -> list[Node]:
            moved, totals = dict[Node, Node](), dict(zip(scans, carried, strict=False))

            def operands(node: Node) -> list[Node]:
                self.follow(node)
                return [moved.get(x) or self.new[x] for x in operands_of(node)]

            def masked(node: Node, own: ops.ReductionLike, nothing: float) -> Node:
                (x,) = operands(node)
                return self.select(self.holds(is_inside * index.less(at, own.limit)), x, nothing)

            for x in chain:
                if isinstance(own := op_of(x), ops.Scan):
                    terms, before = masked(x, own, 0), totals[x]
                    moved[x] = self.apply(
                        functions.ADD, self.add(ops.Scan(part, NO_LIMIT), terms), before
                    )
                    totals[x] = self.apply(
                        functions.ADD, self.reduce(functions.SUM, terms, part), before
                    )
                else:
                    moved[x] = self.add(moved_to(own, dim, at), *operands(x))
            if isinstance(op, ops.Reduce):
                terms = self.cast(masked(sink, op, op.reduction.identity(total)), wide)
                return [*totals.values(), self.apply(op.reduction.combine, carried[-1], terms)]
            write = moved_to(op, dim, at)
            assert isinstance(write, ops.Write)
            self.add(replace(write, when=write.when * is_inside), *operands(sink))
            return list(totals.values())

        results = self.loop(steps, first, step, types)
        if isinstance(op, ops.Write):
            return sink
        return self.cast(self.reduce(op.reduction, results[-1], part), total)
