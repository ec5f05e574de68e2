"""Turns the scatter that reverses a shifted, rolled or strided read into a gather.

Each element of the gradient then computes for itself all that it would have been sent, so it is
written once, by the workgroup that has it. Its terms must be computable at any coordinate.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from functools import partial, reduce

from torch.fx import Node

from wave_lang._codegen.gradient import collisions
from wave_lang._codegen.passes.building import KernelRewriter
from wave_lang._codegen.passes.recompute import chain_along, moved
from wave_lang._ir import functions, index, ops
from wave_lang._ir.graph import axes_of, op_as, operands_of, walk
from wave_lang._ir.index import Call, Expr
from wave_lang._ir.kernel import Kernel

_MOST_SENDERS = 4
Senders = list[tuple[Expr, Expr]]
"""The coordinates that may have an element's as their address, each with whether it does."""


def as_gathers(kernel: Kernel, gradients: Collection[str]) -> Kernel:
    found = {name: collisions.accesses_of(kernel, name) for name in gradients}
    chosen: dict[Node, dict[str, Senders]] = {}
    for scatters in found.values():
        senders = {x: own for x in scatters if (own := _senders(kernel, x)) is not None}
        is_alike = len({frozenset(op_as(ops.Atomic, x).dims) for x in scatters}) == 1
        if is_alike and len(senders) == len(scatters) and any(senders.values()):
            chosen |= senders
    return _Gatherer(kernel, chosen).rewritten() if chosen else kernel


def _senders(kernel: Kernel, scatter: Node) -> dict[str, Senders] | None:
    """For each dimension along which an element's address is not its own coordinate."""
    op, (*dynamic, value) = op_as(ops.Atomic, scatter), operands_of(scatter)
    buffer, looped = kernel.buffers[op.memory], axes_of(list(walk(kernel.body)))
    if dynamic or scatter.graph is not kernel.body or set(op.dims) != set(buffer.dims):
        return None
    found = {}
    for dim, at, size in zip(buffer.dims, op.index, buffer.shape, strict=True):
        tiled = kernel.dimensions[dim]
        is_covered = kernel.tiles_exactly(tiled) or size.interval()[1] <= tiled.tile
        if not is_covered or dim in looped or size != tiled.extent or (dim, size) not in op.bounds:
            return None
        if at != ops.coordinate(dim):
            is_own = at.variables <= {*kernel.dynamic, str(ops.coordinate(dim))}
            senders = _inverse(at, dim, size) if is_own else None
            if senders is None or chain_along(dim, [value], kernel.changed) is None:
                return None
            found[dim] = senders
    return found


def _inverse(at: Expr, dim: str, size: Expr) -> Senders | None:
    here, name = ops.coordinate(dim), str(ops.coordinate(dim))
    if (slope := at.slope(name)) in (index.ONE, -index.ONE):
        assert slope is not None
        return [((here - at.substitute({name: 0})) * slope, index.ONE)]
    varying = [term for term in at.terms if name in Expr([term]).variables]
    if len(varying) != 1 or len(varying[0][0]) != 1:
        return None
    ((atom,), factor), rest = varying[0], at - Expr(varying)
    top, by = atom.args[:2] if isinstance(atom, Call) else (here, index.ONE)
    if isinstance(atom, Call) and atom.function == "mod":
        is_roll = (by, top.slope(name), factor, rest) == (size, index.ONE, 1, index.ZERO)
        return [((here - top.substitute({name: 0})) % size, index.ONE)] if is_roll else None
    is_quotient = not isinstance(atom, Call) or atom.function == "floordiv"
    if not is_quotient or top != here or factor < 1 or not 0 < (by.value or 0) <= _MOST_SENDERS:
        return None
    is_hit = index.equal((here - rest) % factor, 0)
    return [((here - rest) // factor * by + i, is_hit) for i in range(by.offset)]


class _Gatherer(KernelRewriter[Kernel]):
    def __init__(self, kernel: Kernel, senders: Mapping[Node, Mapping[str, Senders]]) -> None:
        super().__init__(kernel)
        self.senders, self.terms = senders, dict[str, list[Node]]()
        self.last = {op_as(ops.Atomic, x).memory: x for x in senders}

    def visit(self, node: Node, operands: list[Node]) -> Node | None:
        if node not in self.senders:
            return self.copy(node, op_as(ops.Op, node), operands)
        op, senders = op_as(ops.Atomic, node), self.senders[node]
        terms = self.terms.setdefault(op.memory, [])
        for chosen in itertools.product(*senders.values()):
            terms.append(self._sent(op, operands[0], dict(zip(senders, chosen, strict=True))))
        if node is not self.last[op.memory]:
            return None
        buffer = self.kernel.buffers[op.memory]
        at, bounds = map(ops.coordinate, buffer.dims), zip(buffer.dims, buffer.shape, strict=True)
        own = ops.Atomic(op.memory, op.dtype, buffer.dims, tuple(at), tuple(bounds), functions.ADD)
        return self.add(own, reduce(partial(self.apply, functions.ADD), terms))

    def _sent(self, op: ops.Atomic, value: Node, sender: Mapping[str, tuple[Expr, Expr]]) -> Node:
        shape = self.kernel.buffers[op.memory].shape
        own = set(zip(self.kernel.buffers[op.memory].dims, shape, strict=True))
        bounds = (x for x in op.bounds if x[0] in sender or x not in own)
        is_sent = op.when * index.product(
            index.less(ops.coordinate(d), limit) for d, limit in bounds
        )
        is_sent = is_sent.substitute({str(ops.coordinate(d)): at for d, (at, _) in sender.items()})
        for dim, (at, is_hit) in sender.items():
            value = moved(self, value, dim, at, self.kernel.changed)
            is_sent *= is_hit * index.less(-1, at)
        return value if is_sent == index.ONE else self.select(self.holds(is_sent), value, 0.0)
