"""Takes the waves out of a kernel. They become one larger tile if nothing tells them apart; else
workgroups of their own if they never meet; else one more dimension of the tiles.
"""

from __future__ import annotations

from dataclasses import replace

from torch import fx
from torch.fx import Node

from wave_lang._codegen.passes.scans import expand_scans
from wave_lang._codegen.passes.tiling_legality import passes_data_along
from wave_lang._ir import dtypes, functions, index, ops
from wave_lang._ir.graph import (
    Rewriter,
    axes_of,
    carried_of,
    domain_of,
    location_of,
    map_ops,
    op_of,
    operands_of,
    type_of,
    walk,
    yielded_of,
)
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import AnyKernel, Dimension, Kernel, wave_id, workgroup_id
from wave_lang.errors import UnsupportedError


def merge_waves(kernel: AnyKernel) -> AnyKernel:
    """Needs nothing. Gives a kernel with one wave in each workgroup."""
    for dim in kernel.dimensions.values():
        if dim.waves == 1:
            continue
        if _can_merge(kernel, dim):
            tile = dim.tile * dim.waves
            dim = replace(dim, tile=tile, span=index.wrap(tile))
        elif _meet(kernel, dim) or _can_order_writes(kernel, dim):
            kernel = _stack(kernel, dim)
        else:
            kernel, wave = _separate(kernel, dim)
            dim = replace(dim, start=dim.start + wave * dim.wave_stride)
        dim = replace(dim, waves=1, wave_stride=0)
        kernel = replace(kernel, dimensions={**kernel.dimensions, dim.name: dim})
    return kernel


def _joins(op: ops.Op, dim: Dimension) -> bool:
    return isinstance(op, ops.ReductionLike) and op.dim == dim.name and op.block


def _can_merge(kernel: Kernel, dim: Dimension) -> bool:
    nodes = list(walk(kernel.body))
    for op in map(op_of, nodes):
        repeats = isinstance(op, ops.Atomic) and dim.name not in op.dims
        reduces = dim.name in op.reduced_dims and not _joins(op, dim)
        if repeats or reduces or str(wave_id(dim.name)) in op.variables:
            return False
    return dim.name not in axes_of(nodes) and dim.wave_stride == dim.tile


def _meet(kernel: Kernel, dim: Dimension) -> bool:
    """Whether one wave may see what another has computed."""
    joins = any(_joins(op_of(node), dim) for node in walk(kernel.body))
    return joins or bool(kernel.allocations) or passes_data_along(kernel, dim.name)


def _can_order_writes(kernel: Kernel, dim: Dimension) -> bool:
    """Whether one wave may overwrite what another has stored, and they can be stacked."""
    stores = {
        (op.memory, op.index) for op in map(op_of, walk(kernel.body)) if isinstance(op, ops.Store)
    }
    if len(stores) == len({memory for memory, _ in stores}):
        return False
    return not any(isinstance(op_of(n), ops.Let | ops.Nested) for n in _varying(kernel, dim))


def _separate(kernel: AnyKernel, dim: Dimension) -> tuple[AnyKernel, Expr]:
    wave = workgroup_id(len(kernel.grid))
    body = map_ops(kernel.body, lambda op: op.substitute({str(wave_id(dim.name)): wave}))
    return replace(kernel, body=body, grid=(*kernel.grid, index.wrap(dim.waves))), wave


def _stack(kernel: AnyKernel, dim: Dimension) -> AnyKernel:
    kernel, count = expand_scans(kernel), index.wrap(dim.waves)
    waves = Dimension(f"{dim.name}.wave", count, dim.waves, count)
    body = _Stacker(dim, waves, _varying(kernel, dim)).run(kernel.body)
    return replace(kernel, body=body, dimensions={**kernel.dimensions, waves.name: waves})


def _varying(kernel: Kernel, dim: Dimension) -> set[Node]:
    """The nodes that may differ from wave to wave."""
    found: set[Node] = set()
    size = -1
    while size < len(found):
        size = len(found)
        for node in walk(kernel.body):
            op, sources = op_of(node), operands_of(node)
            if isinstance(op, ops.Loop):
                values = zip(carried_of(node), sources, yielded_of(node), strict=True)
                found.update(slot for slot, *given in values if not found.isdisjoint(given))
                sources = tuple(carried_of(node)[:1]) if isinstance(op, ops.While) else ()
            elif isinstance(op, ops.Result):
                sources = (carried_of(sources[0])[op.position],)
            elif isinstance(op, ops.Reduce) and _joins(op, dim):
                continue
            is_own = dim.name in domain_of(node) or str(wave_id(dim.name)) in op.variables
            if is_own or isinstance(op, ops.Atomic) or not found.isdisjoint(sources):
                found.add(node)
    return found


class _Stacker(Rewriter):
    """The tile of `dim` is the first wave's, and each coordinate gets the wave's offset added."""

    def __init__(self, dim: Dimension, waves: Dimension, varying: set[Node]) -> None:
        super().__init__()
        self.dim, self.waves, self.varying = dim, waves, varying
        self.wave = ops.coordinate(waves.name)
        self.offset = self.wave * dim.wave_stride
        self.coordinate = ops.coordinate(dim.name) + self.offset
        self.values = {
            str(ops.coordinate(dim.name)): self.coordinate,
            str(wave_id(dim.name)): self.wave,
        }
        self.limits: dict[fx.Graph, Expr] = {}
        """The body of each loop over `dim`, and its limit."""

    def visit(self, node: Node, operands: list[Node]) -> Node:
        op = op_of(node)
        if isinstance(op, ops.Iterate) and op.axis == self.dim.name:
            self.limits[op.body] = op.limit
        if isinstance(op, ops.Yield):
            return self._yield(node, operands)
        if isinstance(op, ops.PartialSort) and op.into == self.dim.name:
            raise UnsupportedError(
                f"the waves of {op.into} work together, and cannot each take a part of a topk",
                f"remove the WaveConstraint of {op.into}",
                location_of(node),
            )
        if isinstance(op, ops.ReductionLike) and (node in self.varying or _joins(op, self.dim)):
            return self._reduction(op, operands)
        if node not in self.varying:
            return self.copy(node, op, operands)
        if isinstance(op, ops.Let | ops.Nested):
            raise UnsupportedError(
                f"the waves of {self.dim.name} work together, and compiled code then needs "
                "a symbol or a condition to be the same in all of them",
                f'remove the WaveConstraint of {self.dim.name}, or use target="interpreter"',
                location_of(node),
            )
        op = op.substitute(self.values)
        if isinstance(op, ops.Access):
            op = self._access(op)
        elif isinstance(op, ops.Carried | ops.Result):
            op = replace(op, type=replace(op.type, dims=(self.waves.name, *op.type.dims)))
        elif isinstance(op, ops.Take):
            moved = ((d, at - self.offset if d == self.dim.name else at) for d, at in op.at)
            op = ops.Take(tuple(moved))
        return self.add(op, *operands)

    def _access(self, op: ops.Access) -> ops.Access:
        when, bounds = op.when, []
        for dim, limit in op.bounds:
            at = self.coordinate if dim == self.dim.name else ops.coordinate(dim)
            if dim == self.dim.name or str(self.wave) in limit.variables:
                when *= index.less(at, limit)
            else:
                bounds.append((dim, limit))
        return replace(op, dims=(self.waves.name, *op.dims), bounds=tuple(bounds), when=when)

    def _below(self, dim: str, limit: Expr, value: Node, otherwise: Node) -> Node:
        inside = index.less(ops.coordinate(dim), limit).substitute(self.values)
        return self.add(ops.Select(), self.add(ops.Index(inside, dtypes.i1)), value, otherwise)

    def _yield(self, node: Node, operands: list[Node]) -> Node:
        """A value that is carried along `dim` keeps its old padding."""
        slots = [slot for slot in node.graph.nodes if isinstance(slot.target, ops.Carried)]
        for position, slot in enumerate(slots):
            if node.graph in self.limits and self.dim.name in type_of(slot).dims:
                limit, value = self.limits[node.graph], operands[position]
                operands[position] = self._below(self.dim.name, limit, value, self.new[slot])
        return self.add(ops.Yield(), *operands)

    def _reduction(self, op: ops.ReductionLike, operands: list[Node]) -> Node:
        name, waves = self.dim.name, self.waves
        if op.dim == name or str(wave_id(name)) in op.variables:
            for position, x in enumerate(operands[:2]):
                dtype = type_of(x).dtype
                identity = op.reduction.identity(dtype) if isinstance(op, ops.Reduce) else 0
                if isinstance(op, ops.Sort) and position == 0:
                    identity = dtypes.limits(dtype)[1]
                filler = self.add(ops.Constant(repr(identity), dtype))
                operands[position] = self._below(op.dim, op.limit, x, filler)
            op = op.substitute({str(wave_id(name)): 0})  # the first wave reaches furthest
        if isinstance(op, ops.Mma):
            op = replace(op, dims=(waves.name, *op.dims))
        own = self.add(op, *operands)
        if not _joins(op, self.dim):
            return own
        if isinstance(op, ops.Reduce):
            return self.add(ops.Reduce(waves.name, waves.extent, op.reduction), own)
        totals = self.add(ops.Reduce(name, op.limit, functions.SUM), *operands)
        totals = self.add(ops.Scan(waves.name, waves.extent), totals)
        earlier = self.add(ops.Take.along(waves.name, self.wave - 1), totals)
        return self.add(ops.Elementwise(functions.ADD), own, earlier)
