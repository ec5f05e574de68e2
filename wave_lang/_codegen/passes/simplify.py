"""Rewrites that never change a result."""

from __future__ import annotations

from dataclasses import replace

from torch.fx import Node

from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.graph import (
    Rewriter,
    body_of,
    carried_of,
    op_of,
    operands_of,
    type_of,
    walk,
    without_dead_code,
    yielded_of,
)
from wave_lang._ir.kernel import AnyKernel, Kernel


def simplify(kernel: AnyKernel) -> AnyKernel:
    """Needs nothing. Gives a graph without broadcasts, common subexpressions or dead code."""
    return replace(kernel, body=without_dead_code(_Simplifier(kernel).run(kernel.body)))


class _Simplifier(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel
        self.seen: dict[tuple[object, ...], Node] = {}

    def visit(self, node: Node, operands: list[Node]) -> Node:
        op = op_of(node)
        if isinstance(op, ops.Broadcast):
            return operands[0]
        if isinstance(op, ops.Squeeze) and op.dim not in type_of(operands[0]).dims:
            return operands[0]
        if isinstance(op, ops.Bitcast) and type_of(operands[0]).dtype == op.dtype:
            return operands[0]
        if isinstance(op, ops.Cast):
            source = op_of(operands[0])
            if type_of(operands[0]).dtype == op.dtype:
                return operands[0]
            if isinstance(source, ops.Index) and _is_predicate(source):
                op, operands = replace(source, dtype=op.dtype), list(operands_of(operands[0]))
        if op.is_structural or op.writes or op.reads & self.kernel.changed:
            return self.copy(node, op, operands)
        # Coordinates differ inside a loop, so a value is shared only within its own region.
        key = (self.regions[-1], op, *operands)
        if key not in self.seen:
            self.seen[key] = self.add(op, *operands)
        return self.seen[key]


def _is_predicate(op: ops.Index) -> bool:
    """Whether it is 0 or 1, which the cast to its own dtype has kept."""
    low, high = op.expr.interval()
    return low >= 0 and high <= 1 and op.dtype != dtypes.f8e8m0fnu  # which has no 0


def inline_single_steps(kernel: Kernel) -> Kernel:
    """Needs final step counts. Gives each loop of exactly one step as its body alone."""

    class Inliner(Rewriter):
        def visit(self, node: Node, operands: list[Node]) -> Node | None:
            op = op_of(node)
            if isinstance(op, ops.Result) and _runs_once(loop := operands_of(node)[0]):
                return self.new[yielded_of(loop)[op.position]]
            if not _runs_once(node):
                return self.copy(node, op, operands)
            self.new.update(zip(carried_of(node), operands, strict=True))
            self.new[node] = node
            body = body_of(node).nodes
            self.visit_all(n for n in body if not isinstance(n.target, ops.Carried | ops.Yield))
            return None

    return replace(kernel, body=without_dead_code(Inliner().run(kernel.body)))


def _runs_once(node: Node) -> bool:
    op = op_of(node)
    if not isinstance(op, ops.Iterate) or (op.start, op.count) != (index.ZERO, index.ONE):
        return False
    if any(op.counter in op_of(inner).variables for inner in walk(op.body)):
        return False
    # Such a value keeps its old padding, which the body alone would not do.
    return all(op.axis not in type_of(slot).dims for slot in carried_of(node))
