"""Makes every coordinate count from its tile's corner, and every mask a guard.

An operation then means the same wherever it stands, so a pass can move it to another step of its
loop by changing the step's number. Dimensions with one element go.
"""

from __future__ import annotations

from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.gpu import guards
from wave_lang._codegen.gpu.kernel import GpuKernel, local_dimension
from wave_lang._codegen.passes.placement import shifted
from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.graph import Rewriter, carried_of, domain_of, op_of, type_of, walk
from wave_lang._ir.index import Expr, Interval
from wave_lang._ir.kernel import workgroup_id
from wave_lang._ir.types import Dims


def localise(kernel: GpuKernel) -> GpuKernel:
    """Needs the final tiles. Gives local coordinates, guards, and each memory's `strides`."""
    factors = {name: n for name, n in kernel.multiples.items() if not name.endswith(".address")}
    quotients = {f"{name}/{n}": index.var(name) // n for name, n in factors.items()}
    values = {name: index.var(f"{name}/{n}") * n for name, n in factors.items()}
    localiser = _Localiser(kernel, values)
    return replace(
        kernel,
        body=localiser.run(kernel.body),
        dimensions={name: local_dimension(name, d.tile) for name, d in kernel.dimensions.items()},
        dynamic=(*kernel.dynamic, *quotients),
        quotients=quotients,
        strides={
            name: tuple(stride.substitute(values) for stride in buffer.strides)
            for name, buffer in kernel.memories.items()
        },
    )


class _Localiser(Rewriter):
    def __init__(self, kernel: GpuKernel, values: dict[str, Expr]) -> None:
        super().__init__()
        self.kernel, self.values = kernel, values
        self.origins = {name: dim.start for name, dim in kernel.dimensions.items()}
        contracted = {op.dim for op in map(op_of, walk(kernel.body)) if isinstance(op, ops.Mma)}
        self.units = {name for name, d in kernel.dimensions.items() if d.tile == 1} - contracted
        self.known: dict[str, Interval] = {
            str(ops.coordinate(name)): (0, dim.tile - 1) for name, dim in kernel.dimensions.items()
        }
        self.known |= {name: (0, most) for name, most in kernel.largest.items()}
        for axis, count in enumerate(kernel.grid):
            self.known[str(workgroup_id(axis))] = 0, max(count.interval(self.known)[1] - 1, 0)
        self.loops: list[tuple[Node, Expr]] = []
        """The open counted loops, each with its limit."""

    def _tight(self, expr: Expr) -> Expr:
        return guards.tightened(expr.substitute(self.values), self.known)

    def _kept(self, dims: Dims) -> Dims:
        return tuple(dim for dim in dims if dim not in self.units)

    def _where(self, conditions: list[Expr], value: Node, otherwise: Node | float) -> Node:
        left = guards.needed(map(self._tight, conditions), self.known)
        if not left:
            return value
        if not isinstance(otherwise, Node):
            otherwise = self.add(ops.Constant(repr(otherwise), type_of(value).dtype))
        holds = self.add(ops.Index(guards.predicate(left), dtypes.i1))
        return self.add(ops.Select(), holds, value, otherwise)

    def visit(self, node: Node, operands: list[Node]) -> Node:
        op = op_of(node)
        if isinstance(op, ops.Iterate):
            return self._iterate(node, op, operands)
        for dim in domain_of(node):
            op = shifted(op, dim, self.origins[dim])
        if isinstance(op, ops.Access):
            return self.add(self._access(op), *operands)
        if isinstance(op, ops.ReductionLike):
            return self._reduction(op, operands)
        if isinstance(op, ops.Squeeze):
            op = ops.Take.along(op.dim, index.ZERO)
        if isinstance(op, ops.Take):
            return self._take(op, operands[0])
        if isinstance(op, ops.Index):
            op = replace(op, expr=self._tight(op.expr))
        elif isinstance(op, ops.Conditional):
            op = replace(op, condition=self._tight(op.condition))
        elif isinstance(op, ops.Carried | ops.Result):
            op = replace(op, type=replace(op.type, dims=self._kept(op.type.dims)))
        elif (
            isinstance(op, ops.Yield)
            and self.loops
            and node.graph is op_of(self.loops[-1][0]).regions[0]
        ):
            operands = self._keeping_padding(operands)
        return self.copy(node, op, operands)

    def _iterate(self, node: Node, op: ops.Iterate, operands: list[Node]) -> Node:
        dim, before = self.kernel.dimensions[op.axis], self.origins[op.axis]
        count = self._tight(op.count)
        self.known[op.counter] = 0, max(count.interval(self.known)[1] - 1, 0)
        step, outer = ops.step_number(op.axis), self.values
        self.origins[op.axis] += op.start + step * dim.span * op.step
        if op.reverse:
            self.values = {**outer, op.counter: count - 1 - step}
        self.loops.append((node, op.limit - self.origins[op.axis]))
        local = ops.Iterate(op.body, op.axis, index.wrap(dim.tile), count=count)
        new = self.copy(node, local, operands)
        self.loops.pop()
        self.origins[op.axis], self.values = before, outer
        return new

    def _keeping_padding(self, values: list[Node]) -> list[Node]:
        loop, limit = self.loops[-1]
        axis = op_of(loop).axis  # type: ignore[attr-defined]
        return [
            self._where([guards.below(axis, limit)], value, self.new[slot])
            if axis in type_of(slot).dims
            else value
            for slot, value in zip(carried_of(loop), values, strict=True)
        ]

    def _access(self, op: ops.Access) -> ops.Access:
        conditions = [*guards.split(op.when), *(guards.below(*bound) for bound in op.bounds)]
        for at, size in zip(op.index, self.kernel.memories[op.memory].shape, strict=True):
            conditions += () if op.in_range else (-at - 1, at - size)
        when = guards.predicate(guards.needed(map(self._tight, conditions), self.known))
        position = tuple(map(self._tight, op.index))
        return replace(op, dims=self._kept(op.dims), index=position, bounds=(), when=when)

    def _reduction(self, op: ops.ReductionLike, operands: list[Node]) -> Node:
        inside = guards.below(op.dim, op.limit)
        if op.dim in self.units:
            dtype = type_of(operands[0]).dtype
            nothing = op.reduction.identity(dtype) if isinstance(op, ops.Reduce) else 0
            return self._where([inside], operands[0], nothing)
        is_full = not guards.needed([self._tight(inside)], self.known)
        limit = (
            index.wrap(self.kernel.dimensions[op.dim].tile) if is_full else self._tight(op.limit)
        )
        op = replace(op, limit=limit, block=False)
        if isinstance(op, ops.Mma):
            op = replace(op, dims=self._kept(op.dims))
        return self.add(op, *operands)

    def _take(self, op: ops.Take, source: Node) -> Node:
        places, conditions = [], list[Expr]()
        for dim, place in op.at:
            tile, at = self.kernel.dimensions[dim].tile, self._tight(place)
            conditions += -at - 1, at - tile
            if dim in type_of(source).dims:
                places.append((dim, self._tight(index.minimum(index.maximum(at, 0), tile - 1))))
        taken = self.add(ops.Take(tuple(places)), source) if places else source
        return self._where(conditions, taken, 0)
