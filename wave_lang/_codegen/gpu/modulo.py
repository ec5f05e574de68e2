"""Modulo scheduling: each step begins an interval after the last, and no unit is booked twice.

An operation keeps one kind of unit busy for its instructions over the number of such units, and its
result is ready a delay after that. Pinned operations are placed as early as they can be, and the
rest as late, which keeps values in registers for the least time.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

from torch.fx import Node

from wave_lang._codegen.gpu.dependences import Body, Plan
from wave_lang._codegen.gpu.kernel import GpuKernel
from wave_lang._codegen.gpu.layout import layout_of
from wave_lang._codegen.gpu.ops import Convert, Copy, Fetch, Multiply, Stage, Wait
from wave_lang._codegen.scheduling import COSTS
from wave_lang._ir import ops
from wave_lang._ir.graph import domain_of, op_of, operands_of, type_of, walk

_MOST_LEAD = 3


def _work(kernel: GpuKernel, node: Node) -> tuple[str, str, int]:
    """The unit, the delay, and about how many instructions."""
    op = op_of(node)
    if op.regions:
        return "VALU", "VALU", sum(_work(kernel, inner)[2] for inner in walk(op.regions[0]))
    if isinstance(op, Wait) or op.is_structural:
        return "VALU", "VALU", 0
    value = operands_of(node)[0] if isinstance(op, Stage | ops.ReductionLike) else node
    count = layout_of(value).count(kernel.sizes(domain_of(value)))
    if isinstance(op, Multiply):
        steps = kernel.dimensions[op.axis("k")].tile // op.instruction.size("k")
        return "MMA", "MMA", (count >> len(op.instruction.c.registers)) * steps
    if isinstance(op, Stage | Fetch):
        delay = "WRITE_SHARED" if op.writes else "READ_SHARED"
        return "SHARED_MEMORY", delay, -(-count // kernel.gpu.widest(type_of(value).dtype))
    if isinstance(op, ops.Access):
        delay = (
            "GLOBAL_TO_SHARED"
            if isinstance(op, Copy)
            else "WRITE_GLOBAL"
            if op.writes
            else "READ_GLOBAL"
        )
        return "GLOBAL_MEMORY", delay, -(-count // kernel.gpu.widest(op.dtype))
    return (
        ("SHUFFLE", "SHUFFLE", count)
        if isinstance(op, ops.ReductionLike | Convert)
        else ("VALU", "VALU", count)
    )


def modulo_plan(body: Body, given: Mapping[str, int]) -> Plan:
    costs = {**COSTS, **given}
    units, busy, latency = {}, {}, {}
    for node in body.nodes:
        units[node], delay, count = _work(body.kernel, node)
        busy[node] = -(-count // costs[f"{units[node]}_UNITS"])
        latency[node] = busy[node] + costs[f"{delay}_DELAY"]
    users = defaultdict(list)
    for node in body.nodes:
        for needed in body.needs[node]:
            users[needed].append(node)

    def attempt(interval: int) -> dict[Node, int] | None:
        times: dict[Node, int] = {}
        booked: set[tuple[str, int]] = set()

        def book(node: Node, starts: range) -> bool:
            for start in starts:
                wanted = {(units[node], (start + i) % interval) for i in range(busy[node])}
                if booked.isdisjoint(wanted):
                    booked.update(wanted)
                    times[node] = start
                    return True
            return False

        for node in (node for node in body.nodes if node in body.pinned):
            ready = max((times[x] + latency[x] for x in body.needs[node] if x in times), default=0)
            if not book(node, range(ready, interval)):
                return None
        for node in (node for node in reversed(body.nodes) if node not in body.pinned):
            last = min((times[x] - latency[node] for x in users[node]), default=interval - 1)
            if not book(node, range(last, last - interval, -1)):
                return None
        # The last operation ends its interval, which leaves room there for those before it.
        shift = interval - 1 - max(times.values())
        times = {node: time + shift for node, time in times.items()}
        return times if min(times.values()) >= -_MOST_LEAD * interval else None

    totals: Counter[str] = Counter()
    for node in body.nodes:
        totals[units[node]] += busy[node]
    interval = max(1, *totals.values())
    while (times := attempt(interval)) is None:
        interval += interval // 8 + 1
    order = sorted(body.nodes, key=lambda node: (times[node] % interval, times[node]))
    return body.plan({node: -(time // interval) for node, time in times.items()}, order)
