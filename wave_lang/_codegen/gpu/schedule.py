"""Decides, for each innermost loop, which operations run ahead of their step and in what order."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.gpu.dependences import Body, Plan
from wave_lang._codegen.gpu.kernel import GpuKernel, Slot
from wave_lang._codegen.gpu.manual import ScheduleFile, manual_plan
from wave_lang._codegen.gpu.modulo import modulo_plan
from wave_lang._codegen.gpu.ops import Copy, Fetch, Multiply, Stage, Wait
from wave_lang._codegen.gpu.software_pipelining import pipelined
from wave_lang._codegen.scheduling import Hint, Scheduling
from wave_lang._ir import ops
from wave_lang._ir.graph import notes_of, op_of, walk


class _Roles:
    """The operations that can run ahead, by their part in bringing data to the arithmetic."""

    def __init__(self, body: Body, scheduling: Scheduling) -> None:
        free = [node for node in body.nodes if node not in body.pinned]
        computed: set[Node] = set()
        for node in free:
            if isinstance(op_of(node), Fetch | Multiply | ops.ReductionLike) or computed & {
                *body.needs[node]
            }:
                computed.add(node)
        early = [node for node in free if node not in computed]
        self.body, self.free = body, free
        self.reads, self.copies, self.stages, self.waits = (
            [node for node in early if isinstance(op_of(node), kind)]
            for kind in (ops.Read, Copy, Stage, Wait)
        )
        arrivals = {*self.stages, *self.waits}
        self.fetches = [
            n for n in free if isinstance(op_of(n), Fetch) and arrivals & {*body.needs[n]}
        ]
        moving = body.ancestors([*self.reads, *self.copies, *self.stages])
        self.rest = [node for node in body.nodes if node not in moving]
        size = sum(
            body.kernel.shared[op.tile].bytes
            for op in map(op_of, self.copies)
            if isinstance(op, Copy)
        )
        self.depth = max((scheduling.copies or (3 if 3 * size <= 48 << 10 else 2)) - 1, 1)
        """How many steps ahead a copy begins."""

    def ahead_of(self, fetches: Mapping[Node, int]) -> Plan:
        """Each tile arrives a step before the first fetch of it."""
        leads = dict(fetches)
        for node in reversed(self.free):
            for needed in self.body.needs[node]:
                leads[needed] = max(leads.get(needed, 0), leads.get(node, 0))
        for nodes, more in ((self.stages, 1), (self.copies, self.depth), (self.reads, 1)):
            leads.update({node: leads.get(node, 0) + more for node in nodes})
        order = [*self.waits, *self.copies, *self.reads, *self.rest, *self.stages]
        return self.body.plan(leads, order)


def _prefetch(roles: _Roles) -> Plan:
    return roles.ahead_of({})


def _prefetch_attention(roles: _Roles) -> Plan:
    """A matmul that needs nothing of the step before overlaps that step's arithmetic."""
    return roles.ahead_of({node: 1 for node in roles.free if isinstance(op_of(node), Multiply)})


def _four_stage(roles: _Roles) -> Plan:
    """Reading, storing in shared memory, fetching from there and arithmetic each have a stage."""
    staged = roles.body.ancestors(roles.stages)
    leads = {node: 3 if node in staged else 1 for node in roles.reads}
    leads |= dict.fromkeys(roles.copies, 1 + max(roles.depth, 2))
    leads |= dict.fromkeys(roles.stages, 2) | dict.fromkeys(roles.fetches, 1)
    order = [*roles.waits, *roles.stages, *roles.copies, *roles.reads, *roles.fetches]
    return roles.body.plan(leads, order)


_POLICIES: dict[str, Callable[[_Roles], Plan]] = {
    "PREFETCH": _prefetch,
    "PREFETCH_ATTENTION": _prefetch_attention,
    "FOUR_STAGE": _four_stage,
}


def _is_innermost(op: ops.Op) -> bool:
    """Whether it is a counted loop, and reads tensors but has no inner loop that does."""
    if not isinstance(op, ops.Iterate):
        return False
    inner = (x for x in map(op_of, walk(op.body)) if isinstance(x, ops.Loop))
    nested = (op_of(node) for loop in inner for node in walk(loop.body))
    reads = any(isinstance(op_of(node), ops.Read | Copy) for node in op.body.nodes)
    return reads and not any(isinstance(x, ops.Read | Copy) for x in nested)


def schedule(kernel: GpuKernel, scheduling: Scheduling) -> GpuKernel:
    """Needs each tile's layout. Gives software-pipelined loops, and their `schedules`."""
    text = scheduling.edited
    override = None if text is None else ScheduleFile(scheduling.edited_path, text)
    edited = override.loops() if override else {}
    plans: dict[Node, tuple[Body, Plan]] = {}
    records: dict[str, tuple[Slot, ...]] = {}
    for loop in walk(kernel.body):
        op, tag = op_of(loop), notes_of(loop).get("tag")
        manual = next((x for x in scheduling.manual if x.loop.tag == tag), None)
        if not isinstance(op, ops.Iterate) or not (manual or _is_innermost(op)):
            continue
        body, name = Body(kernel, loop), f"{len(records)} over {op.axis}"
        if override and name in edited:
            plan = override.plan(body, edited.pop(name))
        elif manual:
            plan = manual_plan(body, manual)
        elif op.count.interval()[1] <= 1 or scheduling.kind in ("NONE", "MANUAL"):
            plan = body.plan({}, ())
        elif scheduling.kind == "MODULO":
            plan = modulo_plan(body, scheduling.costs)
        else:
            plan = _POLICIES[scheduling.kind](_Roles(body, scheduling))
        nodes = [item for item in plan.order if isinstance(item, Node)]
        last = max(plan.leads.values(), default=0)
        records[name] = tuple(Slot(body.label(node), last - plan.leads[node]) for node in nodes)
        if last or list(plan.order) != body.nodes:
            plans[loop] = body, _with_hints(plan) if scheduling.with_hints else plan
    for name in edited:
        assert override is not None
        raise override.fault(None, f"{kernel.name} has no loop {name}")
    kernel = pipelined(kernel, plans, scheduling.copies or 1)
    return replace(kernel, schedules=tuple(records.items()))


def _with_hints(plan: Plan) -> Plan:
    """Keeps LLVM from mixing the stages."""
    order: list[Node | Hint] = []
    for item in plan.order:
        before = order[-1] if order else None
        if isinstance(item, Node) and isinstance(before, Node):
            order += [Hint()] * (plan.leads[item] != plan.leads[before])
        order.append(item)
    return Plan(order, plan.leads)
