"""Gives every tile a layout, and converts between layouts where two meet.

A value that has no layout of its own, such as a read or a mask, is computed once for each layout
that its users need. A conversion is an exchange within each wave if that is cheap, and otherwise
goes through shared memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from torch import fx
from torch.fx import Node

from wave_lang._codegen.gpu.addressing import contiguous_dim
from wave_lang._codegen.gpu.distribution import anchored_nodes, blocked, result_layout, usual_layout
from wave_lang._codegen.gpu.kernel import GpuKernel, local_dimension, placed
from wave_lang._codegen.gpu.layout import Bit, Layout, layout_of, weights
from wave_lang._codegen.gpu.operands import operand_layouts
from wave_lang._codegen.gpu.ops import (
    Convert,
    Copy,
    Fetch,
    Multiply,
    Partial,
    Stage,
    WarpgroupMultiply,
    WaveScan,
)
from wave_lang._codegen.gpu.promote import new_tile
from wave_lang._ir import dtypes, functions, index, ops
from wave_lang._ir.graph import (
    Builder,
    carried_of,
    domain_of,
    notes_of,
    op_of,
    operands_of,
    type_of,
    walk,
)
from wave_lang._ir.types import Dims


def assign_layouts(kernel: GpuKernel) -> GpuKernel:
    """Needs `layouts` and promoted tiles. Gives a graph in which every tile has its layout."""
    assigner = _Assigner(kernel)
    assigner.copy(kernel.body.nodes)
    shared, dimensions = assigner.tiles, assigner.dimensions
    return replace(kernel, body=assigner.regions[0], shared=shared, dimensions=dimensions)


def shuffles_between(kernel: GpuKernel, source: Layout, target: Layout, dims: Dims) -> int | None:
    """How many exchanges a conversion takes, or None if data must pass between waves."""
    lanes = kernel.gpu.lane_bits
    moved = [
        i for i, (a, b) in enumerate(zip(source.bits, target.bits, strict=True)) if a and a != b
    ]
    if not moved or moved[-1] >= lanes:
        return None if moved else 0
    choices = sum(bit is not None and bit not in source.bits for bit in target.bits)
    return target.count(kernel.sizes(dims)) << choices


class _Assigner(Builder):
    def __init__(self, kernel: GpuKernel) -> None:
        super().__init__()
        self.kernel, self.anchored = kernel, anchored_nodes(kernel)
        self.tiles, self.dimensions = dict(kernel.shared), dict(kernel.dimensions)
        self.new: dict[Node, dict[Layout, Node]] = defaultdict(dict)
        self.loops = {op_of(n).regions[0]: n for n in walk(kernel.body) if op_of(n).regions}
        self.own: dict[Node, Layout] = {}
        for node in walk(kernel.body):
            if node in self.anchored or isinstance(op_of(node), ops.Write | Stage | Copy):
                self.own[node] = self._own_layout(node)
        self.needed: dict[Node, dict[Layout, None]] = defaultdict(dict)
        for node in reversed(list(walk(kernel.body))):
            for layout in self._layouts(node):
                for operand, wanted in zip(
                    operands_of(node), self._wants(node, layout), strict=True
                ):
                    self.needed[operand].setdefault(wanted)

    @property
    def _current(self) -> GpuKernel:
        return replace(self.kernel, dimensions=self.dimensions)

    def _own_layout(self, node: Node) -> Layout:
        """Over the operation's whole domain."""
        op, kernel, dims = op_of(node), self.kernel, domain_of(node)
        if isinstance(op, Multiply):
            return result_layout(kernel, op)
        if isinstance(op, Stage | Copy):
            value = operands_of(node)[0] if isinstance(op, Stage) else node
            return notes_of(node).get("layout") or self.own[value].onto(type_of(value).dims)
        if isinstance(op, ops.Write) and operands_of(node)[-1] not in self.anchored:
            along, usual = contiguous_dim(kernel, op), usual_layout(kernel, dims)
            if along and not any(bit and bit[0] == along for bit in usual.bits[:2]):
                return blocked(kernel, dims, along, op.dtype)
        usual = usual_layout(kernel, dims)
        if isinstance(op, ops.Scan):
            waves = sorted(bit[1] for bit in self._wave_bits(usual, op.dim))
            size = kernel.dimensions[op.dim].tile
            if waves and waves != weights(waves[0], size):
                return blocked(kernel, dims, op.dim, type_of(node).dtype, [op.dim])
        return usual

    def _wave_bits(self, layout: Layout, dim: str) -> list[Bit]:
        return [bit for bit in layout.bits[self.kernel.gpu.lane_bits :] if bit and bit[0] == dim]

    def _layouts(self, node: Node) -> list[Layout]:
        if node in self.own:
            return [self.own[node]]
        return list(self.needed[node]) if node.meta["type"] else [usual_layout(self.kernel, ())]

    def _wants(self, node: Node, layout: Layout) -> list[Layout]:
        """The layout of each operand."""
        op, operands = op_of(node), operands_of(node)
        if isinstance(op, ops.Result):
            return [layout]
        layouts = [layout] * len(operands)
        if isinstance(op, WarpgroupMultiply):
            layouts[:-1] = operand_layouts(self.kernel, node, self.anchored)[: len(operands) - 1]
        elif isinstance(op, Multiply):
            a, b, *scales = operand_layouts(self.kernel, node, self.anchored)
            layouts = [a, b, layout, *scales]
        elif isinstance(op, ops.Loop | ops.Yield):
            loop = self.loops[node.graph] if isinstance(op, ops.Yield) else node
            layouts = [self.own[slot] for slot in carried_of(loop)]
        return [x.onto(type_of(operand).dims) for x, operand in zip(layouts, operands, strict=True)]

    def copy(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            op = op_of(node)
            if isinstance(op, ops.Nested):
                op = replace(op, body=self._body(op.body))
            for layout in self._layouts(node):
                self.follow(node)
                if isinstance(op, ops.Result):
                    operands = list(self.new[operands_of(node)[0]].values())
                else:
                    wants = zip(operands_of(node), self._wants(node, layout), strict=True)
                    operands = [self._get(*pair) for pair in wants]
                new = self._add(node, op, layout, operands)
                self.new[node][layout_of(new) if node.meta["type"] else layout] = new
            is_used_inside = any(user.graph is not node.graph for user in node.users)
            if is_used_inside and node in self.anchored and not isinstance(op, ops.Carried):
                for layout in self.needed[node]:
                    self._get(node, layout)  # once, rather than in each step of a loop

    def _body(self, graph: fx.Graph) -> fx.Graph:
        with self.region() as body:
            self.copy(graph.nodes)
        return body

    def _get(self, node: Node, layout: Layout) -> Node:
        found = self.new[node]
        if layout not in found or found[layout].graph not in self.regions:
            found[layout] = self._converted(next(iter(found.values())), layout)
        return found[layout]

    def _converted(self, value: Node, layout: Layout) -> Node:
        source, dims = layout_of(value), type_of(value).dims
        if source == layout:
            return value
        shuffles = shuffles_between(self._current, source, layout, dims)
        if shuffles is not None and shuffles <= 16:
            return placed(self, layout, Convert(), value)
        return self._through_shared(value, layout)

    def _through_shared(self, value: Node, layout: Layout) -> Node:
        source = layout_of(value)
        inner = next(
            (bit[0] for bit in (*layout.vector, *source.vector, *source.bits) if bit), None
        )
        name = new_tile(self._current, self.tiles, "tile", value, inner)
        placed(self, source, Stage(name), value)
        return placed(self, layout, Fetch(name, type_of(value)))

    def _add(self, node: Node, op: ops.Op, layout: Layout, operands: list[Node]) -> Node:
        if isinstance(op, ops.ReductionLike):
            return self._reduction(op, layout, operands[0])
        if isinstance(op, Multiply) and not isinstance(op, WarpgroupMultiply):
            fragments = (*operand_layouts(self.kernel, node, self.anchored)[:2], layout)
            op = replace(op, fragments=tuple(x.vector for x in fragments))
        if not node.meta["type"] and node not in self.own:
            return self.add(op, *operands)
        new = placed(self, layout, op, *operands)
        is_once = isinstance(op, ops.Access) and (op.writes or op.volatile)
        if is_once and node.users and None in layout.bits:
            # Of the threads that hold an element, only one has been to memory.
            return self._through_shared(new, layout)
        return new

    def _reduction(self, op: ops.ReductionLike, layout: Layout, value: Node) -> Node:
        """Within each wave, and then over what the waves have found."""
        tile = type_of(value)
        rest = tuple(dim for dim in tile.dims if dim != op.dim)
        split, result = self._wave_bits(layout, op.dim), layout.onto(rest)
        if not split:
            return placed(self, layout if isinstance(op, ops.Scan) else result, op, value)
        wide = dtypes.widened(tile.dtype)
        if wide != tile.dtype:
            total = self._reduction(op, layout, placed(self, layout, ops.Cast(wide), value))
            return placed(self, layout_of(total), ops.Cast(tile.dtype), total)
        count = 1 << len(split)
        waves, limit = f"{op.dim}.{count}waves", index.wrap(count)
        self.dimensions[waves] = local_dimension(waves, count)
        numbers = {bit: (waves, 1 << n) for n, bit in enumerate(sorted(split))}
        by_wave = Layout(tuple(bit and numbers.get(bit, bit) for bit in layout.bits))
        by_wave = by_wave.onto((*rest, waves))
        reduction = op.reduction if isinstance(op, ops.Reduce) else functions.SUM
        parts = placed(self, by_wave, Partial(op.dim, op.limit, reduction, waves), value)
        parts = self._through_shared(parts, result)
        if isinstance(op, ops.Reduce):
            return placed(self, result, ops.Reduce(waves, limit, reduction), parts)
        totals = placed(self, result, ops.Scan(waves, limit), parts)
        return placed(self, layout, WaveScan(op.dim, op.limit), value, totals)
