"""Compensated summation, for the sums of floats that long loops carry.

Beside its total, such a loop carries what rounding has lost so far. Each step adds its terms to
that remainder, and only then to the total (Kahan's method), so the error does not grow with the
number of steps.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch.fx import Graph, Node

from wave_lang._ir import dtypes, functions, ops
from wave_lang._ir.graph import (
    Rewriter,
    body_of,
    carried_of,
    op_of,
    operands_of,
    type_of,
    walk,
    yielded_of,
)
from wave_lang._ir.kernel import AnyKernel, Kernel

_FLOATS = (dtypes.f16, dtypes.bf16, dtypes.f32, dtypes.f64)
_FEW_STEPS = 16
# A second accumulator costs a matmul registers, so it has one only past these depths. The error of
# narrow operands hides that of their sum for longer, and so does a sum in blocks.
_DEEP, VERY_DEEP = 2048, 32768


@dataclass(frozen=True)
class _Link:
    """A node that takes the partial sum as one of its operands."""

    node: Node
    position: int

    @property
    def others(self) -> list[Node]:
        return [x for i, x in enumerate(operands_of(self.node)) if i != self.position]


@dataclass(frozen=True)
class _Sum:
    slot: Node
    last: Node
    """The slot's next value."""
    links: tuple[_Link, ...]

    @property
    def is_rescaled(self) -> bool:
        """As the sum of an online softmax is, before each step adds to it."""
        return _function_of(self.links[0].node) == functions.MUL

    @property
    def adds_reductions(self) -> bool:
        return all(_function_of(x.node) and _is_sum(x.others[0]) for x in self.additions)

    @property
    def additions(self) -> tuple[_Link, ...]:
        return self.links[self.is_rescaled :]


def compensate_sums(kernel: AnyKernel, sums_blocks: bool = False) -> AnyKernel:
    """Needs final step counts. Gives each long sum a carried remainder.

    With `sums_blocks`, the target's mma adds up a long block by itself, as BLAS does.
    """
    sums = [
        found
        for loop in walk(kernel.body)
        if isinstance(op_of(loop), ops.Loop)
        for found in _sums_of(loop)
        if _is_long(kernel, loop, found, sums_blocks)
    ]
    return replace(kernel, body=_Compensator(sums).run(kernel.body)) if sums else kernel


def _function_of(node: Node) -> functions.Function | None:
    return op.function if isinstance(op := op_of(node), ops.Elementwise) else None


def _is_sum(node: Node) -> bool:
    return isinstance(op := op_of(node), ops.Reduce) and op.reduction == functions.SUM


def _is_used_once(node: Node) -> bool:
    return sum(operands_of(user).count(node) for user in node.users) == 1


def _sums_of(loop: Node) -> Iterator[_Sum]:
    """Where two slots are added together, that is the sum of only one."""
    taken: set[Node] = set()
    for slot, last in zip(carried_of(loop), yielded_of(loop), strict=True):
        links = _links(slot, last) if type_of(slot).dtype in _FLOATS else None
        if links and last not in taken and (found := _Sum(slot, last, links)).additions:
            taken.add(last)
            yield found


def _links(slot: Node, last: Node) -> tuple[_Link, ...] | None:
    """The additions that lead from the slot to `last`, if nothing sees what is between them."""
    pending: list[tuple[Node, tuple[_Link, ...]]] = [(last, ())]
    while pending:
        node, later = pending.pop()
        if node is slot:
            return later
        if node.graph is slot.graph and (node is last or _is_used_once(node)):
            for link in _links_into(node, slot):
                pending.append((operands_of(link.node)[link.position], (link, *later)))
    return None


def _links_into(node: Node, slot: Node) -> list[_Link]:
    op, function = op_of(node), _function_of(node)
    if function == functions.ADD:
        return [_Link(node, 0), _Link(node, 1)]
    if function == functions.SUB:
        return [_Link(node, 0)]
    if function == functions.MUL:
        return [_Link(node, i) for i, x in enumerate(operands_of(node)) if x is slot]
    if isinstance(op, ops.Mma):
        return [_Link(node, 2)]
    if isinstance(op, ops.Result) and op.type.dtype == dtypes.widened(op.type.dtype):
        (loop,) = operands_of(node)
        inner = carried_of(loop)[op.position]
        only_adds = any(x.slot is inner and not x.is_rescaled for x in _sums_of(loop))
        is_hidden = _is_used_once(inner) and _is_used_once(yielded_of(loop)[op.position])
        return [_Link(loop, op.position)] if only_adds and is_hidden else []
    return []


def _is_long(kernel: Kernel, loop: Node, found: _Sum, sums_blocks: bool) -> bool:
    op, dtype = op_of(loop), type_of(found.slot).dtype
    matmuls = [x for x in walk(body_of(loop)) if isinstance(op_of(x), ops.Mma)]
    if found.is_rescaled and (matmuls or not found.adds_reductions):
        return False
    if not isinstance(op, ops.Iterate):
        return found.adds_reductions
    steps = op.count.interval()[1]
    if found.adds_reductions:
        return steps > (_FEW_STEPS if dtype == dtypes.widened(dtype) else 1)
    if not matmuls:
        return steps > _FEW_STEPS
    depth = steps * kernel.dimensions[op.axis].tile
    if sums_blocks or any(type_of(operands_of(x)[0]).dtype.bitwidth() < 32 for x in matmuls):
        return VERY_DEEP < depth < math.inf
    return depth > _DEEP


class _Compensator(Rewriter):
    """A remainder is f32 at least, and so are the additions to it."""

    def __init__(self, sums: Sequence[_Sum]) -> None:
        super().__init__()
        self.sums = sums
        self.links = {(link.node, link.position): x for x in sums for link in x.links}
        self.totals: dict[Node, Node] = {}
        """For each slot, what the step's terms are added to in the end."""
        self.remainders: dict[Node, Node] = {}
        self.endings = {x.last: x for x in sums}
        terms = (y.others[0] for x in sums for y in x.additions if _function_of(y.node))
        self.wide_reductions = {x for x in terms if _is_sum(x) and _is_used_once(x)}

    def visit(self, node: Node, operands: list[Node]) -> Node:
        op = op_of(node)
        if node in self.wide_reductions:
            return self.add(op, self._wide(operands[0]))
        if isinstance(op, ops.Yield):
            operands += (self.remainders[x.slot] for x in self._sums_in(node.graph))
        for position in range(len(operands)):
            if found := self.links.get((node, position)):
                operands = self._on_remainder(found, _Link(node, position), operands)
        if isinstance(op, ops.Loop):
            operands += map(self._zero, self._sums_in(op.body))
        new = self.copy(node, op, operands)
        if isinstance(op, ops.Carried):
            self._carry_remainders(node)
        return self._added(self.endings[node], new) if node in self.endings else new

    def _sums_in(self, body: Graph) -> list[_Sum]:
        return [x for x in self.sums if x.slot.graph is body]

    def _carry_remainders(self, slot: Node) -> None:
        """They follow the last of the loop's own slots."""
        if not isinstance(op_of(slot.next), ops.Carried):
            first = sum(isinstance(op_of(x), ops.Carried) for x in slot.graph.nodes)
            for position, found in enumerate(self._sums_in(slot.graph), first):
                own = type_of(found.slot)
                wide = replace(own, dtype=dtypes.widened(own.dtype))
                self.remainders[found.slot] = self.add(ops.Carried(position, wide))

    def _on_remainder(self, found: _Sum, link: _Link, operands: list[Node]) -> list[Node]:
        if _function_of(link.node):
            operands = list(map(self._wide, operands))
        if link == found.links[0]:
            total = self._wide(operands[link.position])
            if found.is_rescaled:
                total = self._apply(functions.MUL, total, operands[1 - link.position])
            self.totals[found.slot] = total
            operands[link.position] = self.remainders[found.slot]
        return operands

    def _added(self, found: _Sum, terms: Node) -> Node:
        """The next total. One that is not finite leaves no remainder, which would be NaN."""
        before, dtype = self.totals[found.slot], type_of(found.slot).dtype
        total = self._cast(self._apply(functions.ADD, before, terms), dtype)
        after, zero = self._wide(total), self._zero(found)
        infinity = self.add(ops.Constant(repr(math.inf), type_of(after).dtype))
        is_finite = self._apply(functions.LT, self._apply(functions.ABS, after), infinity)
        # A Vulkan driver may take floats for reals, and this keeps it from cancelling `before`.
        after = self.add(ops.Select(), is_finite, after, zero)
        lost = self._apply(functions.SUB, terms, self._apply(functions.SUB, after, before))
        self.remainders[found.slot] = self.add(ops.Select(), is_finite, lost, zero)
        return total

    def _zero(self, found: _Sum) -> Node:
        return self.add(ops.Constant(repr(0.0), dtypes.widened(type_of(found.slot).dtype)))

    def _apply(self, function: functions.Function, *operands: Node) -> Node:
        return self.add(ops.Elementwise(function), *operands)

    def _cast(self, x: Node, dtype: dtypes.DataType) -> Node:
        return x if type_of(x).dtype == dtype else self.add(ops.Cast(dtype), x)

    def _wide(self, x: Node) -> Node:
        return self._cast(x, dtypes.widened(type_of(x).dtype))
