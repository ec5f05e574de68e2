"""Gives a gradient that is a matmul a kernel of its own, in which it can be blocked as one.

In the forward kernel's order, each of a product's operands would get its gradient in pieces, from
many workgroups. But the steps that compute those are independent. So their loops become axes of the
grid, and `schedule.py` then makes loops of the axes that are summed over.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.gradient import collisions
from wave_lang._codegen.gradient.activity import behind
from wave_lang._codegen.gradient.prune import pruned
from wave_lang._codegen.passes.building import KernelRewriter, storable
from wave_lang._codegen.passes.recompute import is_pointwise
from wave_lang._codegen.passes.tiling_legality import exposed_dims
from wave_lang._ir import index, ops
from wave_lang._ir.graph import (
    axes_of,
    domain_of,
    op_as,
    op_of,
    sources_in,
    type_of,
    walk_nested,
)
from wave_lang._ir.kernel import Kernel, workgroup_id
from wave_lang._ir.types import Buffer, Dims


def split_matmuls(
    kernel: Kernel, gradients: Collection[str], others: Collection[str]
) -> list[Kernel]:
    """The first computes what is left of the `gradients`, the `others`, and what the rest read."""
    splitter = _Splitter(kernel)
    found = {name: x for name in gradients if (x := splitter.kernel_for(name))}
    left = [*(name for name in gradients if name not in found), *others]
    saved = [buffer.name for buffer in splitter.saved.values()]
    return [pruned(splitter.saving(), [*left, *saved]), *found.values()]


class _Splitter:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.around = kernel, dict(walk_nested(kernel.body))
        self.sources, self.exposed = sources_in(kernel.body), exposed_dims(kernel)
        self.looped = set(axes_of(list(self.around)))
        self.saved: dict[Node, Buffer] = {}
        """The values that are too dear to compute again."""

    def kernel_for(self, gradient: str) -> Kernel | None:
        accesses = collisions.accesses_of(self.kernel, gradient)
        if len(accesses) != 1 or not collisions.colliding_axes(self.kernel, accesses):
            return None
        loops = self.around[accesses[0]]
        if not all(self.kernel.steps_exactly(op_as(ops.Iterate, x)) for x in loops):
            return None
        copied, dear = self._slice(accesses[0])
        has_product = any(isinstance(op_of(x), ops.Mma) for x in copied)
        if not has_product or not all(self._can_copy(x, accesses[0]) for x in copied):
            return None
        shapes = {x: dims for x in self.around if x in dear and (dims := self._dims_to_save(x))}
        if len(shapes) < len(dear):
            return None
        for node, dims in shapes.items():
            sizes = tuple(self.kernel.dimensions[dim].extent for dim in dims)
            buffer = Buffer(f"saved.{len(self.saved)}", dims, sizes, storable(type_of(node).dtype))
            self.saved.setdefault(node, buffer)
        return self._lifted(copied, dear, axes_of(loops))

    def _slice(self, root: Node) -> tuple[set[Node], set[Node]]:
        """What the new kernel computes, and what it reads instead."""
        copied, dear, pending = set[Node](), set[Node](), [(root, False)]
        while pending:
            node, is_operand = pending.pop()
            is_outside = not self.around[node] and (is_operand or bool(self.around[root]))
            if is_outside and not all(map(self._is_cheap, behind(self.sources, [node]))):
                dear.add(node)
            elif node not in copied:
                copied.add(node)
                is_operand |= isinstance(op_of(node), ops.Mma)
                pending += ((x, is_operand) for x in self.sources[node])
        return copied - dear, dear

    def _is_cheap(self, node: Node) -> bool:
        op = op_of(node)
        is_leaf = isinstance(op, ops.Constant | ops.Argument | ops.Squeeze | ops.Read)
        return is_pointwise(node) or (is_leaf and not op.reads & self.kernel.changed)

    def _can_copy(self, node: Node, root: Node) -> bool:
        op, lifted = op_of(node), axes_of(self.around[root])
        left_behind = set(lifted).difference(axes_of(self.around[node]))
        counters = {str(ops.step_number(axis)) for axis in lifted}
        return (
            not op.is_structural
            and (node is root or not op.reads & self.kernel.changed)
            and left_behind.isdisjoint(domain_of(node))
            and counters.isdisjoint(op.variables)
        )

    def _dims_to_save(self, value: Node) -> Dims | None:
        """Those that tell apart all the workgroups for which the value may differ."""
        kernel, dims = self.kernel, type_of(value).dims
        grid = [dim for dim in kernel.dimensions.values() if dim.start.variables]
        units = tuple(dim.name for dim in grid if dim.tile == 1 and dim.name not in dims)
        if not all(map(kernel.tiles_exactly, grid)) or self.looped.intersection(dims):
            return None
        if any(dim in self.exposed and kernel.dimensions[dim].tile > 1 for dim in dims):
            return None
        lacking = {dim.name for dim in grid}.difference(dims, units)
        used = behind(self.sources, [value])
        for op in map(op_of, used.union(*(self.around[x] for x in used))):
            is_by_id = any(name.startswith("$WG") for name in op.variables)
            if is_by_id or lacking.intersection(op.reduced_dims) or op.reads & kernel.changed:
                return None
        return (*units, *dims) or None

    def _access(self, value: Node) -> ops.Access:
        buffer = self.saved[value]
        at, bounds = (
            map(ops.coordinate, buffer.dims),
            zip(buffer.dims, buffer.declared, strict=True),
        )
        return ops.Access(buffer.name, buffer.dtype, buffer.dims, tuple(at), tuple(bounds))

    def _with_saved(self, kernel: Kernel) -> Kernel:
        return replace(kernel, parameters=(*self.kernel.parameters, *self.saved.values()))

    def _lifted(self, copied: set[Node], dear: set[Node], axes: Dims) -> Kernel:
        builder, grid = KernelRewriter(self.kernel), list(self.kernel.grid)
        for node in self.around:
            if node in dear:
                builder.follow(node)
                value = builder.add(self._access(node).as_read())
                for dim in (d for d in type_of(value).dims if d not in type_of(node).dims):
                    value = builder.add(ops.Squeeze(dim), value)
                builder.new[node] = builder.cast(value, type_of(node).dtype)
            elif node in copied:
                builder.visit_all([node])
        for name in axes:
            own, axis = builder.dimensions[name], len(grid)
            builder.dimensions[name] = replace(own, axis=axis, start=workgroup_id(axis) * own.tile)
            grid.append(index.ceildiv(own.extent, own.tile))
        supplied = (*self.kernel.supplied, *axes)
        return self._with_saved(
            replace(builder.built(), grid=tuple(grid), supplied=supplied, allocations=())
        )

    def saving(self) -> Kernel:
        splitter = self

        class Saver(KernelRewriter[Kernel]):
            def visit(self, node: Node, operands: list[Node]) -> Node:
                new = self.copy(node, op_of(node), operands)
                if node in splitter.saved:
                    write = splitter._access(node).as_write()
                    self.add(write, self.cast(new, write.dtype))
                return new

        return self._with_saved(Saver(self.kernel).rewritten())
