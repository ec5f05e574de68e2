"""Evaluates the tile graph for a batch of programs at once.

A tile is a tensor with one leading axis for the programs, then one axis per dimension. Any axis
may have size 1, which stands for a value that is the same all along it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import singledispatchmethod
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from wave_lang.ir import dtypes, functions, ops
from wave_lang.ir.dtypes import DataType
from wave_lang.ir.graph import carried_of, domain_of, op_of, operands_of, type_of, yielded_of
from wave_lang.ir.index import Expr, Var
from wave_lang.ir.kernel import Kernel, wave_id
from wave_lang.ir.types import Dims


def _divisor(b: Tensor) -> Tensor:
    return torch.where(b == 0, 1, b)


_INDEX_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "floordiv": lambda a, b: torch.div(a, _divisor(b), rounding_mode="floor"),
    "mod": lambda a, b: torch.remainder(a, _divisor(b)),
    "min": torch.minimum,
    "max": torch.maximum,
    "lt": lambda a, b: (a < b).long(),
    "eq": lambda a, b: (a == b).long(),
    "select": lambda c, a, b: torch.where(c != 0, a, b),
}


def _widen(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def held(x: Tensor, dtype: DataType) -> Tensor:
    """Rounded to the dtype. PyTorch has few operators for 8-bit floats, so those stay in f32."""
    x = x.to(dtypes.to_torch(dtype))
    return x.float() if dtype in dtypes.EIGHT_BIT else x


class Programs:
    """Runs whole workgroups: the waves of each are consecutive along the leading axis.

    `memory` maps each parameter to its tensor, and a write replaces the entry.
    """

    def __init__(
        self, kernel: Kernel, memory: dict[str, Tensor], variables: Mapping[str, Tensor], count: int
    ) -> None:
        self.kernel = kernel
        self.memory = memory
        self.variables = dict(variables)
        self.count = count
        self.values: dict[Node, Any] = {}
        self.origins = {name: self._scalar(d.origin) for name, d in kernel.dimensions.items()}
        self.running = torch.ones(1, dtype=torch.bool)

    def run(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            if not isinstance(node.target, ops.Carried | ops.Yield):
                self.values[node] = self._evaluate(op_of(node), node)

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

        def call(function: str, *args: Any) -> Tensor:
            return _INDEX_FUNCTIONS[function](*map(torch.as_tensor, args))

        return torch.zeros([1] * (len(dims) + 1), dtype=torch.long).add(expr.fold(variable, call))

    def _below(self, dim: str, limit: Expr, dims: Dims, operands: Sequence[Node] = ()) -> Tensor:
        return self._coordinates(dim, dims) < self._index(limit, dims, operands)

    def _addresses(self, op: ops.Access, node: Node) -> tuple[Tensor, Tensor]:
        """Flat addresses, and which of them are touched."""
        operands = operands_of(node)
        touched = _arrange(self.running, (), op.dims)
        for dim, limit in op.bounds:
            touched = touched & self._below(dim, limit, op.dims, operands)
        address = torch.zeros_like(touched, dtype=torch.long)
        for expr, size in zip(op.index, self.memory[op.memory].shape, strict=True):
            along = self._index(expr, op.dims, operands)
            touched = touched & (along >= 0) & (along < size)
            address = address * size + along
        return address, touched

    @singledispatchmethod
    def _evaluate(self, op: ops.Op, node: Node) -> Any:
        raise NotImplementedError(f"the interpreter has no rule for {op.name}")

    @_evaluate.register
    def _constant(self, op: ops.Constant, node: Node) -> Tensor:
        return held(torch.tensor([op.value], dtype=dtypes.to_torch(op.dtype)), op.dtype)

    @_evaluate.register
    def _argument(self, op: ops.Argument, node: Node) -> Tensor:
        return self.memory[op.parameter].reshape(1)

    @_evaluate.register
    def _index_tile(self, op: ops.Index, node: Node) -> Tensor:
        wide = self._index(op.expr, domain_of(node), operands_of(node))
        return held(functions.cast(wide, op.dtype), op.dtype)

    @_evaluate.register
    def _elementwise(self, op: ops.Elementwise, node: Node) -> Tensor:
        operands = (_widen(self._get(x, domain_of(node))) for x in operands_of(node))
        return held(op.function.reference(*operands), type_of(node).dtype)

    @_evaluate.register
    def _select(self, op: ops.Select, node: Node) -> Tensor:
        condition, a, b = (self._get(x, domain_of(node)) for x in operands_of(node))
        return torch.where(condition, a, b)

    @_evaluate.register
    def _cast(self, op: ops.Cast, node: Node) -> Tensor:
        return held(functions.cast(self.values[operands_of(node)[0]], op.dtype), op.dtype)

    @_evaluate.register
    def _rearranged(self, op: ops.Broadcast | ops.Pack, node: Node) -> Tensor:
        return self._get(operands_of(node)[0], domain_of(node))

    @_evaluate.register
    def _squeeze(self, op: ops.Squeeze, node: Node) -> Tensor:
        return self._get(operands_of(node)[0], domain_of(node))[..., 0]

    @_evaluate.register
    def _read(self, op: ops.Read, node: Node) -> Tensor:
        address, touched = self._addresses(op, node)
        flat = self.memory[op.memory].reshape(-1)
        if not flat.numel():
            return flat.new_zeros(touched.shape)
        return flat[address * touched].masked_fill(~touched, 0)

    @_evaluate.register
    def _write(self, op: ops.Write, node: Node) -> None:
        value = self._get(operands_of(node)[-1], op.dims)
        address, touched, value = torch.broadcast_tensors(*self._addresses(op, node), value)
        old = self.memory[op.memory]
        new = old.reshape(-1).index_put((address[touched],), value[touched])
        self.memory[op.memory] = new.view(old.shape)

    @_evaluate.register
    def _reduce(self, op: ops.Reduce, node: Node) -> Tensor:
        dims, dtype = domain_of(node), type_of(node).dtype
        x = _widen(self._get(operands_of(node)[0], dims))
        x = x.masked_fill(~self._below(op.dim, op.limit, dims), op.reduction.identity(dtype))
        x = op.reduction.reference(x, -1)
        if op.block and self.kernel.dimensions[op.dim].waves > 1:
            split = {str(wave_id(d.name)): d.waves for d in self.kernel.dimensions.values()}
            axis = 1 + list(split).index(str(wave_id(op.dim)))
            by_wave = self._full(x, dims[:-1]).unflatten(0, (-1, *split.values()))
            joined = op.reduction.reference(by_wave, axis).unsqueeze(axis)
            x = joined.expand_as(by_wave).flatten(0, len(split))
        return held(x, dtype)

    @_evaluate.register
    def _scan(self, op: ops.Scan, node: Node) -> Tensor:
        dims = domain_of(node)
        x = _widen(self._get(operands_of(node)[0], dims))
        x = x.masked_fill(~self._below(op.dim, op.limit, dims), 0)
        return held(x.cumsum(-1), type_of(node).dtype)

    @_evaluate.register
    def _mma(self, op: ops.Mma, node: Node) -> Tensor:
        dims = domain_of(node)
        *factors, acc = operands_of(node)
        total = _widen(self._get(acc, op.dims))
        padding = ~self._below(op.dim, op.limit, dims)
        lhs, rhs = (self._get(x, dims).to(total.dtype).masked_fill(padding, 0) for x in factors)
        total = total + torch.einsum("...k,...k->...", lhs, rhs)
        return held(total, type_of(node).dtype)

    @_evaluate.register
    def _iterate(self, op: ops.Iterate, node: Node) -> list[Tensor]:
        slots, dim = carried_of(node), self.kernel.dimensions[op.axis]
        state = [
            self._get(x, type_of(s).dims) for x, s in zip(operands_of(node), slots, strict=True)
        ]
        counts, origin, running = self._scalar(op.count), self.origins[op.axis], self.running
        for step in range(int((counts * running).max())):
            self.origins[op.axis] = origin + self._scalar(op.start + dim.span * op.step * step)
            self.running = running & (step < counts)
            self.values.update(zip(slots, state, strict=True))
            self.run(op.body)
            for position, (slot, value) in enumerate(zip(slots, yielded_of(node), strict=True)):
                dims = type_of(slot).dims
                changes = _arrange(self.running, (), dims)
                if op.axis in dims:
                    changes = changes & self._below(op.axis, op.limit, dims)
                state[position] = torch.where(changes, self._get(value, dims), state[position])
        self.origins[op.axis], self.running = origin, running
        return state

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
        return self.values[operands_of(node)[0]][op.position]  # type: ignore[no-any-return]


def _arrange(x: Tensor, have: Dims, want: Dims) -> Tensor:
    x = x.permute(0, *(1 + have.index(dim) for dim in want if dim in have))
    return x[(slice(None), *(slice(None) if dim in have else None for dim in want))]
