"""Strip-mines a loop of single steps that walks along the rows of a tensor.

Each step wants a column, which lies in as many cache lines as it has elements. So a strip of
columns is transposed into memory of the workgroup's own before its steps, or out of it after them.
"""

from __future__ import annotations

from dataclasses import replace

from torch import fx
from torch.fx import Node

from wave_lang._codegen.cpu.lanes import lane_of, single_steps
from wave_lang._codegen.cpu.layout import Pattern, consecutive_dim, pattern
from wave_lang._codegen.passes.building import KernelRewriter
from wave_lang._ir import index, ops
from wave_lang._ir.graph import (
    carried_of,
    domain_of,
    op_as,
    op_of,
    operands_of,
    type_of,
    walk,
    yielded_of,
)
from wave_lang._ir.kernel import Kernel

_STRIP = 32


def strip_mine(kernel: Kernel) -> Kernel:
    """Needs final tiles and lanes. Gives a loop over strips around each such loop."""
    columns = {loop: _columns(kernel, loop) for loop in single_steps(kernel)}
    if not any(columns.values()):
        return kernel
    miner = _StripMiner(kernel, columns)
    return replace(miner.rewritten(), lanes=(*kernel.lanes, *miner.strips))


def _columns(kernel: Kernel, loop: Node) -> list[Node]:
    """The accesses in its body that may move: no other could tell."""
    op, found = op_as(ops.Iterate, loop), []
    memories = [getattr(op_of(node), "memory", None) for node in walk(kernel.body)]
    lane = lane_of(kernel, max(op.body.nodes, key=lambda node: len(domain_of(node))))
    for node in op.body.nodes:
        own = op_of(node)
        if not isinstance(own, ops.Read | ops.Write) or own.volatile or not own.is_permutation:
            continue
        is_alone = own.memory not in kernel.changed or memories.count(own.memory) == 1
        is_plain = own.when == index.ONE and own.variables <= {
            *kernel.dynamic,
            *map(str, own.index),
        }
        is_across = lane in own.dims and pattern(kernel, node, lane) == Pattern.TRANSPOSED
        is_bounded = (op.axis, op.limit) in own.bounds
        if (
            is_alone
            and is_plain
            and is_across
            and is_bounded
            and consecutive_dim(kernel, node) == op.axis
        ):
            found.append(node)
    return found


class _StripMiner(KernelRewriter[Kernel]):
    def __init__(self, kernel: Kernel, columns: dict[Node, list[Node]]) -> None:
        super().__init__(kernel)
        self.columns, self.strips = columns, list[str]()
        self.staged: dict[Node, ops.Access] = {}
        """For each column, the same access to the memory that holds its strip."""
        self.results: dict[Node, list[Node]] = {}

    def visit(self, node: Node, operands: list[Node]) -> Node | None:
        op = op_of(node)
        if own := self.staged.get(node):
            return self.add(own.as_write(), operands[-1]) if op.writes else self.add(own.as_read())
        if isinstance(op, ops.Result) and (results := self.results.get(operands_of(node)[0])):
            return results[op.position]
        if not self.columns.get(node):
            return self.copy(node, op, operands)
        self.results[node] = self._in_strips(node, operands)
        return next(iter(self.results[node]), None)

    def _in_strips(self, loop: Node, first: list[Node]) -> list[Node]:
        op, slots = op_as(ops.Iterate, loop), carried_of(loop)
        strip, types = self.new_dimension(op.axis, _STRIP), list(map(type_of, slots))
        self.dimensions[strip] = replace(self.dimensions[strip], extent=op.limit)
        self.strips.append(strip)
        start = ops.step_number(strip) * _STRIP
        steps = replace(op, start=start, count=index.minimum(op.count - start, _STRIP))

        def one_step(carried: list[Node]) -> list[Node]:
            self.new.update(zip(slots, carried, strict=True))
            self.visit_all(list(op.body.nodes)[len(slots) : -1])
            return [self.new[x] for x in yielded_of(loop)]

        def one_strip(carried: list[Node]) -> list[Node]:
            copies = [self._stage(node, op.axis, strip) for node in self.columns[loop]]
            for tensor, own in (pair for pair in copies if pair[0].reads):
                self.add(own.as_write(), self.add(tensor))
            last = self.loop(steps, carried, one_step, types)
            for tensor, own in (pair for pair in copies if pair[0].writes):
                self.add(tensor, self.add(own.as_read()))
            return last

        count = index.ceildiv(op.count, _STRIP)
        strips = ops.Iterate(fx.Graph(), strip, op.limit, count=count, reverse=op.reverse)
        return self.loop(strips, first, one_strip, types)

    def _stage(self, node: Node, axis: str, strip: str) -> tuple[ops.Access, ops.Access]:
        """The accesses of a whole strip: to the tensor, and to the memory that holds it."""
        op, lane = op_as(ops.Access, node), lane_of(self.kernel, node)
        assert lane is not None
        others = (dim for dim in op.dims if dim not in (axis, lane))
        buffer = self.allocate(op.memory, (*others, strip, lane), op.dtype)
        own = replace(op, memory=buffer.name, index=self.at(buffer), in_range=True)
        self.staged[node] = replace(own, index=self.at(buffer, {strip: ops.step_number(axis)}))
        renamed = {str(ops.coordinate(axis)): ops.coordinate(strip)}
        dims = tuple(strip if dim == axis else dim for dim in op.dims)
        bounds = tuple((strip if dim == axis else dim, limit) for dim, limit in op.bounds)
        whole = (replace(x.substitute(renamed), dims=dims, bounds=bounds) for x in (op, own))
        return next(whole), next(whole)
