"""Chooses the dimension that runs along the vector lanes, for the whole graph at once.

The choice is an order of dimensions: each tile takes the first that it has. So a tile and the
tiles computed from it agree, and only memory and mma operands can need transposing.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.cpu.layout import Pattern, consecutive_dim, pattern
from wave_lang._codegen.cpu.machine import Machine
from wave_lang._codegen.passes.tiling_legality import resizable_dims
from wave_lang._ir import ops
from wave_lang._ir.graph import (
    axes_of,
    carried_of,
    domain_of,
    op_of,
    operands_of,
    result_dims,
    walk,
    walk_nested,
)
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Dims

_DYNAMIC_EXTENT = 1024  # a guess, used only to weigh one order against another
_FREE_TILE, _FREE_ROW = 256, 2048
# Rough cycles, where a vector operation takes one.
_PACK_PER_VECTOR, _TRANSPOSE_PER_VECTOR, _GATHER_PER_ELEMENT, _ACROSS_LANES = 1.0, 2.0, 1.5, 10.0


def first_of(order: Dims, dims: Dims) -> str | None:
    return next((dim for dim in order if dim in dims), None)


def lane_of(kernel: Kernel, node: Node) -> str | None:
    """The lane of the loop that computes the node."""
    op = op_of(node)
    if isinstance(op, ops.Pack) and op.lane in kernel.lanes and op.lane in domain_of(node):
        return op.lane
    if isinstance(op, ops.Sort):
        return op.dim
    return first_of(kernel.lanes, result_dims(node))


def single_steps(kernel: Kernel) -> dict[Node, str]:
    """The loops that take their whole axis one element after another, with that axis."""
    loops = {x: op for x, _ in walk_nested(kernel.body) if isinstance(op := op_of(x), ops.Iterate)}
    exact = {x: op.axis for x, op in loops.items() if kernel.steps_exactly(op)}
    return {
        loop: axis
        for loop, axis in exact.items()
        if kernel.dimensions[axis].tile == 1
        and not any(loops[loop].counter in op_of(x).variables for x in walk(loops[loop].body))
        and not any(axis in domain_of(x) for x in carried_of(loop))
    }


def choose_lanes(kernel: Kernel, machine: Machine) -> Kernel:
    """Needs merged waves. Gives `Kernel.lanes`, by moving dimensions forward while that pays."""
    model = _CostModel(kernel, machine)
    order = tuple(dim for dim, reach in model.reach.items() if reach > 1)
    while order:
        moves = [(dim, *(d for d in order if d != dim)) for dim in order]
        best = min(moves, key=model.cost)
        if best == order:
            break
        order = best
    return replace(kernel, lanes=tuple(sorted(order, key=lambda dim: dim != machine.lane)))


class _CostModel:
    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        self.kernel, self.width = kernel, machine.lanes
        resizable = resizable_dims(kernel)
        extents = {
            name: _DYNAMIC_EXTENT if dim.extent.value is None else max(dim.extent.value, 1)
            for name, dim in kernel.dimensions.items()
        }
        self.reach = {
            name: min(extents[name], _FREE_TILE if name in resizable else dim.tile)
            for name, dim in kernel.dimensions.items()
        }
        """How large each tile can become."""
        self.lengths = self.reach | {name: min(extents[name], _FREE_ROW) for name in resizable}
        """The same, if it has the lanes."""
        self.strips = set(single_steps(kernel).values())
        """The axes along which `strip_mine` transposes."""
        grid = {name for name, dim in kernel.dimensions.items() if dim.axis is not None}
        self.elements: dict[Node, float] = {}
        for node, loops in walk_nested(kernel.body):
            domain = set(domain_of(node))
            repeats = (extents[d] / self.reach[d] for d in grid.union(axes_of(loops)) - domain)
            self.elements[node] = math.prod(extents[d] for d in domain) * math.prod(repeats)
        self.feeds: dict[Node, Node] = {}
        """The mma that a node is computed only to be an operand of."""
        for node in reversed(self.elements):
            op = op_of(node)
            if len(node.users) == 1 and not op.is_structural and not op.reduced_dims:
                (user,) = node.users
                if isinstance(op_of(user), ops.Mma) and node in operands_of(user)[:2]:
                    self.feeds[node] = user
                elif user in self.feeds:
                    self.feeds[node] = self.feeds[user]
        accesses = (x for x in self.elements if isinstance(op_of(x), ops.Access))
        consecutive = {consecutive_dim(kernel, x) for x in accesses}
        single = (name for name, x in kernel.dimensions.items() if x.tile == 1 and x.extent.terms)
        self.batches = set(single) - consecutive
        """Dynamic dimensions that look like a batch, which may be too small to fill a vector."""
        self._per_element = functools.cache(self._cycles)

    def cost(self, order: Dims) -> float:
        kernel = replace(self.kernel, lanes=order)
        total = 0.0
        for node, elements in self.elements.items():
            lane = lane_of(kernel, self.feeds.get(node, node))
            cycles = self._per_element(node, lane if lane in domain_of(node) else None)
            total += elements * cycles * (2 if lane in self.batches and cycles < 1 else 1)
        return total

    def _cycles(self, node: Node, lane: str | None) -> float:
        op = op_of(node)
        if op.is_structural:
            return 0.0
        is_operand = isinstance(op, ops.Read) and node in self.feeds
        if is_operand and any(self.kernel.memories[name].constant for name in op.reads):
            # In the lanes, it is prepacked, and one copy serves every kernel.
            return _GATHER_PER_ELEMENT if lane is None else 0.0
        if isinstance(op, ops.Sort):
            return 0.0 if lane == op.dim else _GATHER_PER_ELEMENT
        if isinstance(op, ops.Take) and op.distance and op.reduced_dims != (lane,):
            return _GATHER_PER_ELEMENT
        if lane is None:
            return 0.0 if node in self.feeds else 1.0
        per_vector = math.ceil(self.reach[lane] / self.width) / self.reach[lane]
        if isinstance(op, ops.Reduce) and op.dim == lane:
            return per_vector + _ACROSS_LANES / self.lengths[lane]
        if isinstance(op, ops.Combining):
            rounds = self.width.bit_length() if op.dim == lane else 1
            return per_vector * rounds * len(op.combiner.steps) / op.combiner.width
        if isinstance(op, ops.Access) and pattern(self.kernel, node, lane) != Pattern.DIRECT:
            across = consecutive_dim(self.kernel, node)
            sides = {across, lane} - self.strips
            if across is None or min(self.reach[dim] for dim in sides if dim) < self.width:
                return _GATHER_PER_ELEMENT
            return per_vector * (1 + _TRANSPOSE_PER_VECTOR)
        if is_operand:
            return per_vector * (1 + _PACK_PER_VECTOR)
        return per_vector / 2 if isinstance(op, ops.Mma) else per_vector
