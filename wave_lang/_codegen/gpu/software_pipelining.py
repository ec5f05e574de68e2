"""Rewrites loops so that some operations work on later steps.

What runs ahead begins in a prologue, and its values wait in carried slots or in further copies of a
shared tile. There is no epilogue: what runs ahead has no effects, so at the end it repeats the last
step. That works for any count, 0 included.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.gpu.dependences import Body, Plan, is_cheap
from wave_lang._codegen.gpu.kernel import GpuKernel
from wave_lang._codegen.gpu.ops import (
    Copy,
    Drain,
    OnTile,
    Stage,
    TmaCopy,
    TmaWait,
    WarpgroupMultiply,
)
from wave_lang._codegen.scheduling import Hint
from wave_lang._ir import index, ops
from wave_lang._ir.graph import Rewriter, carried_of, op_of, operands_of, type_of, walk, yielded_of
from wave_lang._ir.index import Expr


def pipelined(kernel: GpuKernel, plans: Mapping[Node, tuple[Body, Plan]], least: int) -> GpuKernel:
    """A tile that is staged ahead gets at least `least` copies."""
    if not plans:
        return kernel
    tiles = dict(kernel.shared)
    for body, plan in plans.values():
        for writer in body.nodes:
            if isinstance(op := op_of(writer), Stage | Copy):
                needed = [
                    plan.leads[writer]
                    - plan.leads[reader]
                    + (plan.order.index(writer) < plan.order.index(reader))
                    for reader in body.nodes
                    if op.tile in op_of(reader).reads
                ]
                copies = max(*needed, 1, least if plan.leads[writer] else 1)
                tiles[op.tile] = replace(tiles[op.tile], copies=copies)
    kernel = replace(kernel, shared=tiles)
    return replace(kernel, body=_Pipeliner(kernel, plans).run(kernel.body))


class _Pipeliner(Rewriter):
    def __init__(self, kernel: GpuKernel, plans: Mapping[Node, tuple[Body, Plan]]) -> None:
        super().__init__()
        self.kernel, self.plans = kernel, plans
        self.numbers = itertools.count()
        self.values: dict[str, Expr] = {}
        """For the operation that is being copied: its step's number, and its variables."""
        self.slots: dict[str, Expr] = {}

    def visit(self, node: Node, operands: list[Node]) -> Node:
        op = op_of(node).substitute(self.values) if self.values else op_of(node)
        if isinstance(op, OnTile) and op.tile in self.slots:
            op = replace(op, slot=self.slots[op.tile])
        if isinstance(op, WarpgroupMultiply):
            op = replace(op, slots=tuple(map(self.slots.get, op.tiles, op.slots)))
        if node in self.plans and isinstance(op, ops.Iterate):
            return self._loop(op, *self.plans[node], operands)
        return self.copy(node, op, operands)

    def _run(
        self, body: Body, node: Node, step: Expr, slot: Expr, get: Callable[[Node], Node]
    ) -> Node:
        """Copies one operation for a step. `get` finds that step's value of an earlier one."""
        loop, outer = op_of(body.loop), (self.values, self.slots)
        assert isinstance(loop, ops.Iterate)
        used = body.values_used(node)
        staged = (x.tile for x in map(op_of, body.nodes) if isinstance(x, Stage | Copy))
        self.slots = self.slots | {t: slot for t in staged if self.kernel.shared[t].copies > 1}
        self.values = self.values | {loop.counter: step}
        inner = [node, *(x for region in op_of(node).regions for x in walk(region))]
        variables = {name for x in (*inner, *filter(is_cheap, used)) for name in op_of(x).variables}
        for value in loop.body.nodes:
            op = op_of(value)
            if isinstance(op, ops.Let) and op.variable in variables:
                name = f"{op.variable}.{next(self.numbers)}"
                self.add(ops.Let(name), self.new[operands_of(value)[0]])
                self.values[op.variable] = index.var(name, signed=True)
            elif value in used and is_cheap(value):
                self.visit_all([value])
            elif value in used:
                self.new[value] = get(value)
        self.visit_all([node])
        self.values, self.slots = outer
        return self.new[node]

    def _loop(self, op: ops.Iterate, body: Body, plan: Plan, first: list[Node]) -> Node:
        leads, last = plan.leads, index.maximum(op.count - 1, 0)
        nodes = [item for item in plan.order if isinstance(item, Node)]
        yielded = next(iter(reversed(op.body.nodes)))
        waits: dict[Node, int] = {}
        """For how many steps each value is carried."""
        for node in (*nodes, yielded):
            for value in body.values_used(node):
                if value in leads and leads[value] > leads.get(node, 0):
                    waits[value] = max(waits.get(value, 0), leads[value] - leads.get(node, 0))

        early: dict[tuple[Node, int], Node] = {}
        for time in range(-max(leads.values(), default=0), 0):
            for node in nodes:
                if (step := time + leads[node]) >= 0:
                    early[node, step] = self._run(
                        body,
                        node,
                        index.minimum(step, last),
                        index.wrap(step),
                        lambda value, step=step: early[value, step],  # type: ignore[misc]
                    )

        queue = [(value, age) for value, most in waits.items() for age in range(1, most + 1)]
        counter = ops.step_number(op.axis)
        with self.region() as region:
            self.visit_all(carried_of(body.loop))
            ages = {(slot, 0): self.new[slot] for slot in carried_of(body.loop)}
            for position, (value, age) in enumerate(queue, start=len(first)):
                self.follow(value)
                ages[value, age] = self.add(ops.Carried(position, type_of(value)))

            def run(node: Node, lead: int) -> Node:
                step = index.minimum(counter + lead, last) if lead else counter
                return self._run(
                    body, node, step, counter + lead, lambda x: ages[x, leads.get(x, 0) - lead]
                )

            for item in plan.order:
                if isinstance(item, Hint):
                    self.notes = {}
                    self.add(item)
                else:
                    ages[item, 0] = run(item, leads[item])
            ending = run(yielded, 0)
            ending.args = (*ending.args, *(ages[value, age - 1] for value, age in queue))
        assert len(ending.args) == len(yielded_of(body.loop)) + len(queue)
        self.follow(body.loop)
        first += (early[value, leads[value] - age] for value, age in queue)
        loop = self.add(replace(op, body=region), *first)
        self._drain(index.maximum(op.count, 0), {node: leads[node] for node in nodes})
        return loop

    def _drain(self, steps: Expr, leads: Mapping[Node, int]) -> None:
        """Waits for the copies that have run ahead of the last step."""
        copies = {x.tile: (x, n) for node, n in leads.items() if isinstance(x := op_of(node), Copy)}
        if tiles := [name for name, (x, n) in copies.items() if n and not isinstance(x, TmaCopy)]:
            self.add(Drain(tuple(tiles)))
        for node, lead in leads.items():
            if isinstance(op := op_of(node), TmaWait):
                self.follow(node)
                for ahead in range(lead, copies[op.tile][1]):
                    self.add(replace(op, slot=steps + ahead))
