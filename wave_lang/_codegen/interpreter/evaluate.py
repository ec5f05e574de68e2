"""Evaluates the tile graph for a batch of programs at once.

A tile is a tensor with one leading axis for the programs, then one axis per dimension. Any axis
may have size 1, which stands for a value that is the same all along it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import singledispatchmethod

import torch
from torch import Tensor, fx
from torch.fx import Node

from wave_lang._codegen.interpreter.memory import Elements, Memory
from wave_lang._ir import dtypes, encodings, functions, ops
from wave_lang._ir.encodings import nearest
from wave_lang._ir.graph import carried_of, domain_of, op_of, operands_of, type_of, yielded_of
from wave_lang._ir.index import Expr, Var
from wave_lang._ir.types import Dims

_INDEX_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "floordiv": functions.floor_divide,
    "mod": functions.remainder,
    "min": torch.minimum,
    "max": torch.maximum,
    "lt": lambda a, b: (a < b).long(),
    "eq": lambda a, b: (a == b).long(),
    "select": lambda c, a, b: torch.where(c != 0, a, b),
}


def evaluate_index(expr: Expr, variable: Callable[[Var], Tensor]) -> Tensor:
    def call(function: str, *args: Tensor | int) -> Tensor:
        return _INDEX_FUNCTIONS[function](*map(torch.as_tensor, args))

    return torch.as_tensor(expr.fold(variable, call))


def _widen(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


class Programs:
    """Runs whole workgroups: the waves of each are consecutive along the leading axis.

    `pause` is called between the steps of a while loop.
    """

    def __init__(
        self,
        memory: Memory,
        variables: Mapping[str, Tensor],
        workgroups: Tensor,
        pause: Callable[[], None] = lambda: None,
    ) -> None:
        self.kernel = kernel = memory.kernel
        self.memory, self.workgroups, self.pause = memory, workgroups, pause
        self.variables = dict(variables)
        self.count = len(workgroups)
        self.values: dict[Node, Tensor] = {}
        self.loop_results: dict[Node, list[Tensor]] = {}
        self.origins = {name: self._scalar(d.origin) for name, d in kernel.dimensions.items()}
        self.running = torch.ones(1, dtype=torch.bool)

    def run(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            if isinstance(node.target, ops.Carried | ops.Yield):
                continue
            if (value := self._evaluate(op_of(node), node)) is not None:
                self.values[node] = value

    def _get(self, node: Node, dims: Dims) -> Tensor:
        """The node's value with its axes arranged as `dims`."""
        return _arrange(self.values[node], type_of(node).dims, dims)

    def _full(self, x: Tensor, dims: Dims) -> Tensor:
        return x.expand(self.count, *(self.kernel.dimensions[dim].tile for dim in dims))

    def _coordinates(self, dim: str, dims: Dims) -> Tensor:
        along = self.origins[dim][:, None] + torch.arange(self.kernel.dimensions[dim].tile)
        return _arrange(along, (dim,), dims)

    def _scalar(self, expr: Expr) -> Tensor:
        return self._index(expr, (), ())

    def _index(self, expr: Expr, dims: Dims, operands: Sequence[Node]) -> Tensor:
        def variable(v: Var) -> Tensor:
            if v.name.startswith("@"):
                return self._coordinates(v.name[1:], dims)
            if v.name.startswith("#"):
                return self._get(operands[int(v.name[1:])], dims).long()
            return _arrange(self.variables[v.name], (), dims)

        return torch.zeros([1] * (len(dims) + 1), dtype=torch.long) + evaluate_index(expr, variable)

    def _below(self, dim: str, limit: Expr, dims: Dims, operands: Sequence[Node] = ()) -> Tensor:
        return self._coordinates(dim, dims) < self._index(limit, dims, operands)

    def _elements(self, op: ops.Access, node: Node) -> tuple[Elements, Tensor]:
        """The elements that are touched, and which of the tile's those are."""
        operands, shape = operands_of(node), self.memory.tensors[op.memory].shape
        wanted = _arrange(self.running, (), op.dims) & (
            self._index(op.when, op.dims, operands) != 0
        )
        for dim, limit in op.bounds:
            wanted = wanted & self._below(dim, limit, op.dims, operands)
        position = [self._index(expr, op.dims, operands) for expr in op.index]
        workgroup = _arrange(self.workgroups, (), op.dims)
        address, touched = torch.zeros_like(wanted, dtype=torch.long), wanted
        if op.memory not in self.kernel.buffers:
            address, shape = workgroup % shape[0], shape[1:]
        for along, size in zip(position, shape, strict=True):
            touched = touched & (along >= 0) & (along < size)
            address = address * size + along
        if (stray := wanted & ~touched).any() and not op.may_stray:
            first = tuple(stray.nonzero()[0])
            found = [int(along.expand_as(stray)[first]) for along in position]
            self.memory.report(
                node,
                "range",
                f"{op.name} at {op.memory}{found}, which is outside its shape {list(shape)}",
                "correct the index, mask it with mask= or bounds=, or give a read other=",
            )
        touched = touched.expand(torch.broadcast_shapes(touched.shape, address.shape))
        if op.writes:
            touched = self._full(touched, op.dims)
        workgroup = workgroup.expand_as(touched)[touched] if op.writes else self.workgroups
        return Elements(address.expand_as(touched)[touched], workgroup), touched

    @singledispatchmethod
    def _evaluate(self, op: ops.Op, node: Node) -> Tensor | None:
        raise NotImplementedError(f"the interpreter has no rule for {op.name}")

    @_evaluate.register
    def _constant(self, op: ops.Constant, node: Node) -> Tensor:
        return nearest(torch.tensor([op.value], dtype=dtypes.to_torch(op.dtype)), op.dtype)

    @_evaluate.register
    def _argument(self, op: ops.Argument, node: Node) -> Tensor:
        return self.memory.tensors[op.parameter].reshape(1)

    @_evaluate.register
    def _index_tile(self, op: ops.Index, node: Node) -> Tensor:
        wide = self._index(op.expr, domain_of(node), operands_of(node))
        return nearest(functions.cast(wide, dtypes.i64, op.dtype), op.dtype)

    @_evaluate.register
    def _elementwise(self, op: ops.Elementwise, node: Node) -> Tensor:
        operands = (_widen(self._get(x, domain_of(node))) for x in operands_of(node))
        apply = op.function.on(type_of(operands_of(node)[0]).dtype)
        return nearest(apply(*operands), type_of(node).dtype)

    @_evaluate.register
    def _select(self, op: ops.Select, node: Node) -> Tensor:
        condition, a, b = (self._get(x, domain_of(node)) for x in operands_of(node))
        return torch.where(condition, a, b)

    @_evaluate.register
    def _cast(self, op: ops.Cast, node: Node) -> Tensor:
        (source,) = operands_of(node)
        found = functions.cast(self.values[source], type_of(source).dtype, op.dtype)
        return nearest(found, op.dtype)

    @_evaluate.register
    def _rearranged(self, op: ops.Broadcast | ops.Pack, node: Node) -> Tensor:
        return self._get(operands_of(node)[0], domain_of(node))

    @_evaluate.register
    def _squeeze(self, op: ops.Squeeze, node: Node) -> Tensor:
        return self._get(operands_of(node)[0], domain_of(node))[..., 0]

    @_evaluate.register
    def _bitcast(self, op: ops.Bitcast, node: Node) -> Tensor:
        (source,) = operands_of(node)
        return encodings.bitcast(self.values[source], type_of(source).dtype, op.dtype)

    @_evaluate.register
    def _take(self, op: ops.Take, node: Node) -> Tensor:
        (source,), dims = operands_of(node), type_of(node).dims
        others = tuple("" if dim in op.reduced_dims else dim for dim in dims)
        tiles = [self.kernel.dimensions[dim].tile for dim in op.reduced_dims]
        inside, flat = torch.tensor(True), torch.tensor(0)
        for (dim, at), tile in zip(op.at, tiles, strict=True):
            position = self._index(at, dims, ()) - _arrange(self.origins[dim], (), dims)
            inside, flat = inside & (position >= 0) & (position < tile), flat * tile + position
        x = self._get(source, (*others, *op.reduced_dims))
        x = x.expand(*[-1] * (len(dims) + 1), *tiles).flatten(len(dims) + 1)
        inside = self._full(inside, dims)
        found = x.expand(*inside.shape, -1).gather(-1, (flat * inside)[..., None])
        return found[..., 0].masked_fill(~inside, 0)

    @_evaluate.register
    def _sort(self, op: ops.Sort, node: Node) -> Tensor:
        others = type_of(node).dims[:-1]
        dims, size = (*others, op.dim), self.kernel.dimensions[op.dim].tile
        keys, payload = (self._full(self._get(x, dims), dims) for x in operands_of(node))
        padding = ~self._below(op.dim, op.limit, dims)
        order = keys.masked_fill(padding, torch.iinfo(keys.dtype).max).argsort(stable=True)
        ordered = payload.masked_fill(padding, 0).gather(-1, order)
        if not isinstance(op, ops.PartialSort):
            return ordered
        dims = type_of(node).dims
        ranks = self._full(self._index(ops.coordinate(op.into) + op.first, dims, ()), dims)
        return ordered.gather(-1, ranks.clamp(0, size - 1)).masked_fill(ranks >= size, 0)

    @_evaluate.register
    def _access(self, op: ops.Access, node: Node) -> Tensor | None:
        at, touched = self._elements(op, node)
        if isinstance(op, ops.Read):
            found = self.memory.load(node, at)
        else:
            values = self._full(self._get(operands_of(node)[-1], op.dims), op.dims)[touched]
            if isinstance(op, ops.Write):
                self.memory.store(node, at, values)
                return None
            if isinstance(op, ops.Atomic) and op.expected:
                expected = self._index(op.expected, op.dims, operands_of(node))
                found = self.memory.swap(node, at, values, self._full(expected, op.dims)[touched])
            else:
                found = self.memory.combine(node, at, values)
        return found.new_zeros(touched.shape).masked_scatter(touched, found)

    def _by_wave(self, x: Tensor, dim: str, dims: Dims, join: Callable[..., Tensor]) -> Tensor:
        """`join(x, axis)`, where the axis runs over the waves that share `dim` out."""
        split = {d.name: d.waves for d in self.kernel.dimensions.values() if d.waves > 1}
        by_wave = self._full(x, dims).unflatten(0, (-1, *split.values()))
        return join(by_wave, 1 + list(split).index(dim)).expand_as(by_wave).flatten(0, len(split))

    @_evaluate.register
    def _reduce(self, op: ops.Reduce, node: Node) -> Tensor:
        dims, dtype = domain_of(node), type_of(node).dtype
        reduce, identity = op.reduction.on(dtype).reference, op.reduction.on(dtype).identity(dtype)
        x = _widen(self._get(operands_of(node)[0], dims))
        x = x.masked_fill(~self._below(op.dim, op.limit, dims), identity)
        x = reduce(x, -1)
        if op.block and self.kernel.dimensions[op.dim].waves > 1:
            x = self._by_wave(x, op.dim, dims[:-1], lambda x, axis: reduce(x, axis).unsqueeze(axis))
        return nearest(x, dtype)

    @_evaluate.register
    def _scan(self, op: ops.Scan, node: Node) -> Tensor:
        def earlier(totals: Tensor, axis: int) -> Tensor:
            return totals.cumsum(axis).roll(1, axis).index_fill(axis, torch.tensor(0), 0)

        dims = domain_of(node)
        x = _widen(self._get(operands_of(node)[0], dims))
        x = x.masked_fill(~self._below(op.dim, op.limit, dims), 0).cumsum(-1)
        if op.block and self.kernel.dimensions[op.dim].waves > 1:
            x = x + self._by_wave(x[..., -1], op.dim, dims[:-1], earlier)[..., None]
        return nearest(x, type_of(node).dtype)

    @_evaluate.register
    def _mma(self, op: ops.Mma, node: Node) -> Tensor:
        dims = domain_of(node)
        *operands, acc = operands_of(node)
        total = _widen(self._get(acc, op.dims))
        padding = ~self._below(op.dim, op.limit, dims)
        lhs, rhs = (self._get(x, dims).to(total.dtype).masked_fill(padding, 0) for x in operands)
        total = total + torch.einsum("...k,...k->...", lhs, rhs)
        return nearest(total, type_of(node).dtype)

    @_evaluate.register
    def _iterate(self, op: ops.Iterate, node: Node) -> None:
        dim, state = self.kernel.dimensions[op.axis], self._first_state(node)
        counts, origin, running = self._scalar(op.count), self.origins[op.axis], self.running
        steps = range(int((counts * running).max()))
        for step in reversed(steps) if op.reverse else steps:
            self.variables[op.counter] = torch.tensor([step])
            self.origins[op.axis] = origin + self._scalar(op.start + dim.span * op.step * step)
            self.running = running & (step < counts)
            state = self._step(op, node, state)
        self.origins[op.axis], self.running = origin, running
        self.loop_results[node] = state

    @_evaluate.register
    def _while(self, op: ops.While, node: Node) -> None:
        state, running = self._first_state(node), self.running
        while (running & state[0]).any():
            self.running = running & state[0]
            state = self._step(op, node, state)
            self.pause()
        self.running = running
        self.loop_results[node] = state

    def _first_state(self, loop: Node) -> list[Tensor]:
        pairs = zip(operands_of(loop), carried_of(loop), strict=True)
        return [self._get(first, type_of(slot).dims) for first, slot in pairs]

    def _step(self, op: ops.Loop, loop: Node, state: list[Tensor]) -> list[Tensor]:
        slots, following = carried_of(loop), []
        self.values.update(zip(slots, state, strict=True))
        self.run(op.body)
        for slot, value, old in zip(slots, yielded_of(loop), state, strict=True):
            dims = type_of(slot).dims
            changes = _arrange(self.running, (), dims)
            if isinstance(op, ops.Iterate) and op.axis in dims:
                changes = changes & self._below(op.axis, op.limit, dims)
            following.append(torch.where(changes, self._get(value, dims), old))
        return following

    @_evaluate.register
    def _let(self, op: ops.Let, node: Node) -> None:
        self.variables[op.variable] = self.values[operands_of(node)[0]].long()

    @_evaluate.register
    def _conditional(self, op: ops.Conditional, node: Node) -> None:
        running = self.running
        self.running = running & (self._scalar(op.condition) != 0)
        self.run(op.body)
        self.running = running

    @_evaluate.register
    def _result(self, op: ops.Result, node: Node) -> Tensor:
        return self.loop_results[operands_of(node)[0]][op.position]


def _arrange(x: Tensor, have: Dims, want: Dims) -> Tensor:
    x = x.permute(0, *(1 + have.index(dim) for dim in want if dim in have))
    return x[(slice(None), *(slice(None) if dim in have else None for dim in want))]
