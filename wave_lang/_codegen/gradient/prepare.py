"""Brings a kernel to the form that is differentiated: no waves, no checks, only counted loops."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.cpu.workgroup_order import restore_order
from wave_lang._codegen.gradient.activity import NoGradient, behind
from wave_lang._codegen.gradient.collisions import addressed_dims, colliding_dims
from wave_lang._codegen.gradient.replay import Renamer
from wave_lang._codegen.passes.hoist import hoist_invariants
from wave_lang._codegen.passes.simplify import simplify
from wave_lang._codegen.passes.tiling_legality import free_grid_dims, with_tiles
from wave_lang._codegen.passes.waves import merge_waves
from wave_lang._ir import dtypes, functions, index, ops
from wave_lang._ir.graph import (
    carried_of,
    domain_of,
    op_of,
    operands_of,
    sources_in,
    type_of,
    walk,
    yielded_of,
)
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import Kernel

_ELEMENTS = 4096  # of a tile that no target may resize, so that it suits both L1 and registers


def prepared(kernel: Kernel, wanted: Collection[str], has_cheap_atomics: bool) -> Kernel:
    if kernel.waits:
        loop = next(x for x in walk(kernel.body) if isinstance(op_of(x), ops.While))
        raise NoGradient("waits for other workgroups", loop)
    kernel = merge_waves(restore_order(simplify(kernel)))
    kernel = simplify(hoist_invariants(_LoopCounter(kernel).rewritten()))
    return _retiled(kernel, wanted, has_cheap_atomics)


class _LoopCounter(Renamer):
    """A conditional becomes a loop of one step or none. A while loop first runs to be counted."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.sources, self.is_counting = sources_in(kernel.body), False

    def visit(self, node: Node, operands: list[Node]) -> Node | None:
        op = op_of(node)
        if isinstance(op, ops.Check) or (self.is_counting and isinstance(op, ops.Store)):
            return self.constant(0, op.dtype) if node.users else None
        if isinstance(op, ops.Conditional):
            count = 1 - index.equal(self.renamed(op.condition), 0)
        elif isinstance(op, ops.While):
            count = self._steps(node, operands)
        else:
            return super().visit(node, operands)
        return self.copy(node, replace(self.counted(count), body=op.body), operands)

    def _steps(self, loop: Node, first: list[Node]) -> Expr:
        op, flag = op_of(loop), yielded_of(loop)[0]
        if isinstance(last := op_of(flag), ops.Constant) and not last.value:
            return index.minimum(index.maximum(self.let("$steps", first[0]), 0), 1)
        for source in behind(self.sources, [flag]):
            if op_of(source).reads & op.writes:
                raise NoGradient("loops for as long as memory that the loop changes says", source)
        slots, zero = carried_of(loop), self.constant(0, dtypes.i64)
        was_counting, self.is_counting = self.is_counting, True
        with self.region() as body:
            self.visit_all(slots)
            steps = self.add(ops.Carried(len(slots), type_of(zero)))
            self.visit_all(list(op.regions[0].nodes)[len(slots) : -1])
            following = (self.new[x] for x in yielded_of(loop))
            self.add(ops.Yield(), *following, self.apply(functions.ADD, steps, 1))
        self.is_counting = was_counting
        self.follow(loop)
        counting = self.add(ops.While(body), *first, zero)
        return self.let("$steps", self.add(ops.Result(len(slots), type_of(zero)), counting))


def _retiled(kernel: Kernel, wanted: Collection[str], has_cheap_atomics: bool) -> Kernel:
    """The gradient will sum along some of the dimensions that are free now, which fixes them.

    Rows that a gather may repeat go one at a time, so that adding to them needs no atomics.
    """
    nodes, free = list(walk(kernel.body)), free_grid_dims(kernel)
    if any(isinstance(op_of(node), ops.Mma) for node in nodes):
        return kernel
    tiles = {name: dim.tile for name, dim in kernel.dimensions.items()}
    for node in () if has_cheap_atomics else nodes:
        if isinstance(op := op_of(node), ops.Read) and op.memory in wanted and operands_of(node):
            addressed = addressed_dims(op, dynamic := operands_of(node))
            units = {dim for dim in op.dims if tiles[dim] == 1 or dim not in addressed}
            narrowed = colliding_dims(op, dynamic, units).intersection(free)
            if not colliding_dims(op, dynamic, units | narrowed):
                tiles |= dict.fromkeys(narrowed, 1)
    for dims in dict.fromkeys(map(domain_of, nodes)):
        while math.prod(tiles[dim] for dim in dims) > _ELEMENTS:
            if (dim := next((d for d in dims if d in free and tiles[d] > 1), None)) is None:
                break
            tiles[dim] //= 2
    return with_tiles(kernel, {name: tiles[name] for name in free})
