"""Expands scans and reductions by the author's function into shifts, by Hillis and Steele's method.

That takes a step for each doubling of the tile, and needs nothing of a target but `Take`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.passes.building import KernelRewriter
from wave_lang._ir import index, ops
from wave_lang._ir.graph import op_of, walk, without_dead_code
from wave_lang._ir.kernel import AnyKernel


def expand_scans(kernel: AnyKernel, only: Callable[[Node], bool] = lambda node: True) -> AnyKernel:
    """Needs tiles that will not grow. Gives a graph without `Combining` operations."""
    chosen = {x for x in walk(kernel.body) if isinstance(op_of(x), ops.Combining) and only(x)}
    if not chosen:
        return kernel
    expanded = _Expander(kernel, chosen).rewritten()
    return replace(expanded, body=without_dead_code(expanded.body))


class _Expander(KernelRewriter[AnyKernel]):
    def __init__(self, kernel: AnyKernel, chosen: Collection[Node]) -> None:
        super().__init__(kernel)
        self.chosen = chosen
        self.tuples: dict[tuple[object, ...], list[Node]] = {}

    def visit(self, node: Node, operands: list[Node]) -> Node:
        op = op_of(node)
        if node not in self.chosen or not isinstance(op, ops.Combining):
            return self.copy(node, op, operands)
        key = (self.regions[-1], replace(op, position=0), *operands)
        if key not in self.tuples:
            self.tuples[key] = self._scanned(op, operands)
        found = self.tuples[key][op.position]
        if isinstance(op, ops.AssociativeReduce):
            return self.add(ops.Take.along(op.dim, self.origin(op.dim)), found)
        return found

    def _scanned(self, op: ops.Combining, operands: list[Node]) -> list[Node]:
        """A reduction gathers at the first element, as the last may be padding."""
        own, captured = operands[: op.combiner.width], operands[op.combiner.width :]
        is_reduction = not isinstance(op, ops.AssociativeScan)
        looks_ahead = not isinstance(op, ops.AssociativeScan) or op.reverse
        here, tile = ops.coordinate(op.dim), self.tile(op.dim)
        for distance in (1 << n for n in range((tile - 1).bit_length())):
            if looks_ahead:
                end = index.minimum(op.limit, self.origin(op.dim) + tile)
                at, exists = here + distance, index.less(here + distance, end)
            else:
                at, exists = here - distance, index.less(distance - 1, self.local(op.dim))
            other = [self.add(ops.Take.along(op.dim, at), x) for x in own]
            pair = [*own, *other] if is_reduction else [*other, *own]
            combined, has_other = self.combine(op.combiner, pair + captured), self.holds(exists)
            own = [self.select(has_other, *choices) for choices in zip(combined, own, strict=True)]
        return own
