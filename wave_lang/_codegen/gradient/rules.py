"""For each operation, how its gradient becomes those of its operands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import singledispatchmethod

from torch.fx import Node

from wave_lang._codegen.gradient import collisions
from wave_lang._codegen.gradient.activity import NoGradient, is_float
from wave_lang._codegen.gradient.elementwise import gradients_of_operands, widened
from wave_lang._codegen.gradient.memories import Memories
from wave_lang._codegen.gradient.scans import reverse_combining
from wave_lang._codegen.gradient.sweep import Domain, Sweep
from wave_lang._codegen.passes.building import NO_LIMIT
from wave_lang._ir import dtypes, functions, ops
from wave_lang._ir.graph import op_of, operands_of, type_of
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Dims

_SMOOTH = (dtypes.f16, dtypes.bf16, dtypes.f32, dtypes.f64)


class Rules:
    def __init__(self, kernel: Kernel, wanted: Sequence[str]) -> None:
        self.sweep = Sweep(kernel, wanted, self._reverse)
        self.memories = Memories(self.sweep, wanted)

    def _reverse(self, sweep: Sweep, node: Node) -> None:
        op = op_of(node)
        if isinstance(op, ops.Store):
            return self.memories.reverse_store(node)
        values = () if isinstance(op, ops.Access) else operands_of(node)[isinstance(op, ops.Sort) :]
        has_bits = any(x in sweep.activity.nodes and not is_float(x) for x in values)
        if has_bits or isinstance(op, ops.Bitcast):
            raise NoGradient("takes the bits of a float", node)
        if isinstance(op, ops.Cast) and op.dtype not in _SMOOTH:
            raise NoGradient(f"rounds to {op.dtype}", node)
        self._rule(op, node, sweep.gradients[node])

    @singledispatchmethod
    def _rule(self, op: ops.Op, node: Node, g: Node) -> None:
        sweep, operands = self.sweep, operands_of(node)
        values = [sweep.new[x] for x in operands]
        found = gradients_of_operands(sweep, op, values, sweep.new[node], g)
        for operand, own in zip(operands, found, strict=True):
            sweep.contribute(operand, own, sweep.domain(node))

    @_rule.register
    def _broadcast(self, op: ops.Broadcast, node: Node, g: Node) -> None:
        self.sweep.contribute(operands_of(node)[0], g, self.sweep.domain(node))

    @_rule.register
    def _squeeze(self, op: ops.Squeeze, node: Node, g: Node) -> None:
        self.sweep.contribute(operands_of(node)[0], g, {**self.sweep.domain(node), op.dim: None})

    @_rule.register
    def _read(self, op: ops.Read, node: Node, g: Node) -> None:
        self.memories.reverse_read(node, g)

    @_rule.register
    def _combining(self, op: ops.Combining, node: Node, g: Node) -> None:
        reverse_combining(self.sweep, node, g)

    @_rule.register
    def _reduce(self, op: ops.Reduce, node: Node, g: Node) -> None:
        """The elements that equal a maximum or a minimum share its gradient."""
        sweep, (value,) = self.sweep, operands_of(node)
        if op.reduction != functions.SUM:
            wins = sweep.apply(functions.EQ, sweep.new[value], sweep.new[node])
            winners = sweep.summed(sweep.cast(wins, type_of(g).dtype), op.dim, op.limit)
            g = sweep.select(wins, sweep.apply(functions.DIV, g, winners), 0.0)
        sweep.contribute(value, g, {**sweep.domain(node), op.dim: op.limit})

    @_rule.register
    def _scan(self, op: ops.Scan, node: Node, g: Node) -> None:
        """Sums from the other end."""
        sweep, domain = self.sweep, self.sweep.domain(node)
        last = sweep.origin(op.dim) + sweep.tile(op.dim) - 1
        mirror = ops.Take.along(op.dim, last - sweep.local(op.dim))
        g = sweep.add(mirror, sweep.masked(g, op.dim, domain[op.dim]))
        g = sweep.add(mirror, sweep.add(ops.Scan(op.dim, NO_LIMIT), g))
        sweep.contribute(operands_of(node)[0], g, {**domain, op.dim: op.limit})

    @_rule.register
    def _mma(self, op: ops.Mma, node: Node, g: Node) -> None:
        sweep, (lhs, rhs, acc) = self.sweep, operands_of(node)
        domain = sweep.domain(node)
        sweep.contribute(acc, g, domain)
        for own, other in ((lhs, rhs), (rhs, lhs)):
            if not sweep.activity.has_gradient(own):
                continue
            factor, wide = sweep.new[other], dtypes.widened(type_of(own).dtype)
            lacking = [dim for dim in op.dims if dim not in type_of(own).dims]
            rest = {**domain, op.dim: op.limit}
            if lacking:
                limit = rest.pop(depth := max(lacking, key=sweep.tile)) or NO_LIMIT
                product = ops.Mma(depth, sweep.renamed(limit), tuple(rest))
                narrow = sweep.cast(g, _operand_dtype(factor))
                factor = sweep.cast(factor, type_of(narrow).dtype)
                found = sweep.add(product, narrow, factor, sweep.constant(0, wide))
            else:
                found = sweep.apply(functions.MUL, sweep.cast(g, wide), widened(sweep, factor))
            sweep.contribute(own, found, rest)

    @_rule.register
    def _take(self, op: ops.Take, node: Node, g: Node) -> None:
        sweep, domain = self.sweep, self.sweep.domain(node)
        (source,) = operands_of(node)
        places = {dim: sweep.renamed(at) - sweep.origin(dim) for dim, at in op.at}
        kept = {d: domain[d] for d in type_of(source).dims if d not in places}
        found = self._scattered(g, domain, (*kept, *places), places, [])
        sweep.contribute(source, found, kept | dict.fromkeys(places))

    @_rule.register
    def _sort(self, op: ops.Sort, node: Node, g: Node) -> None:
        sweep, domain, (key, payload) = self.sweep, self.sweep.domain(node), operands_of(node)
        numbers = sweep.integer(sweep.local(op.dim) + 1)  # a rank that nothing has gets 0
        order = sweep.add(op.substitute(sweep.variables), sweep.new[key], numbers)
        others = {dim: limit for dim, limit in domain.items() if dim != op.ranked}
        places = {op.dim: ops.operand(0) - 1}
        found = self._scattered(g, domain, (*others, op.dim), places, [order], is_injective=True)
        sweep.contribute(payload, found, {**others, op.dim: None})

    def _scattered(
        self,
        g: Node,
        domain: Domain,
        dims: Dims,
        places: Mapping[str, Expr],
        dynamic: Sequence[Node],
        is_injective: bool = False,
    ) -> Node:
        """A tile of zeros, with the gradient added at positions in it."""
        sweep = self.sweep
        buffer = sweep.allocate("scatter", dims, type_of(g).dtype)
        sweep.store(buffer, sweep.constant(0, buffer.dtype))
        bounds = tuple((dim, sweep.renamed(limit)) for dim, limit in domain.items() if limit)
        at = sweep.at(buffer, places)
        op = ops.Access(buffer.name, buffer.dtype, tuple(domain), at, bounds, may_stray=True)
        units = [dim for dim in domain if sweep.tile(dim) == 1]
        if is_injective or not collisions.colliding_dims(op, dynamic, units):
            sweep.add(op.as_write(), *dynamic, g)
        else:
            sweep.add(op.as_atomic(functions.ADD), *dynamic, g)
        return sweep.load(buffer)


def _operand_dtype(factor: Node) -> dtypes.DataType:
    """For matrix instructions, a gradient is rounded like the other operand, but not to 8 bits."""
    return type_of(factor).dtype if type_of(factor).dtype in _SMOOTH else dtypes.f32
