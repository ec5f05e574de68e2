"""Makes a kernel note each access that has an address outside its memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch.fx import Node

from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.graph import Rewriter, location_of, op_of, walk
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Buffer, is_hidden
from wave_lang.errors import BoundsError

FAULTS = "$faults"
"""A hidden parameter. Element `i` becomes 1 if access `i` goes astray."""


def _accesses(kernel: Kernel) -> list[Node]:
    return [
        node
        for node in walk(kernel.body)
        if isinstance(op := op_of(node), ops.Access)
        and not is_hidden(op.memory)
        and not op.may_stray
    ]


def check_bounds(kernel: Kernel) -> Kernel:
    """Needs a traced kernel. Gives it the parameter `FAULTS`, and a write before each access."""
    numbers = {node: number for number, node in enumerate(_accesses(kernel))}

    class Checker(Rewriter):
        def visit(self, node: Node, operands: list[Node]) -> Node:
            op = op_of(node)
            if isinstance(op, ops.Access) and node in numbers:
                pairs = zip(op.index, kernel.memories[op.memory].shape, strict=True)
                inside = index.product(index.less(-1, i) * index.less(i, size) for i, size in pairs)
                at, when = (index.wrap(numbers[node]),), op.when * index.equal(inside, 0)
                self.add(
                    ops.Write(FAULTS, dtypes.i32, op.dims, at, op.bounds, when=when),
                    *operands[: len(operands) - isinstance(op, ops.Store)],
                    self.add(ops.Constant("1", dtypes.i32)),
                )
            return self.copy(node, op, operands)

    faults = Buffer(FAULTS, (FAULTS,), (index.wrap(len(numbers)),), dtypes.i32)
    body = Checker().run(kernel.body)
    return replace(kernel, parameters=(*kernel.parameters, faults), body=body, with_most_tile=None)


def raise_first_fault(kernel: Kernel, faults: Sequence[int]) -> None:
    for node, fault in zip(_accesses(kernel), faults, strict=True):
        if fault and isinstance(op := op_of(node), ops.Access):
            raise BoundsError(
                f"this {op.name} had an address outside {op.memory}",
                "correct the index, or mask it with bounds=; the interpreter shows the address",
                location_of(node),
            )
