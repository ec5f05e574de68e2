"""Schedules that the author gives: by tag, or as an edited schedule file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from wave_lang._codegen.gpu.dependences import Body, Plan
from wave_lang._codegen.gpu.kernel import GpuKernel
from wave_lang._codegen.gpu.ops import Copy, Fetch, Multiply, Stage, Wait
from wave_lang._codegen.scheduling import Hint, LoopSchedule, Selection
from wave_lang._ir import ops
from wave_lang._ir.graph import notes_of, op_of, walk
from wave_lang.errors import KernelError, OptionError

_KINDS = {
    "Read": (ops.Read, Copy, Fetch),
    "Write": (ops.Write, Stage),
    "MMA": (Multiply, ops.Iterate, ops.Result),
}


def _selects(selection: Selection, kernel: GpuKernel, node: Node) -> bool:
    op = op_of(node)
    is_shared = isinstance(op, Stage | Fetch) or (
        isinstance(op, ops.Access) and op.memory not in kernel.buffers
    )
    return (
        notes_of(node).get("tag") == selection.tag
        and not isinstance(op, Wait)
        and isinstance(op, _KINDS.get(selection.kind or "", ops.Op))
        and selection.is_shared in (None, is_shared)
    )


def manual_plan(body: Body, schedule: LoopSchedule) -> Plan:
    def found(selection: Selection) -> list[Node]:
        return [node for node in body.nodes if _selects(selection, body.kernel, node)]

    leads, ranks, given = {}, {}, {}
    for lead, stage in enumerate(reversed(schedule.stages)):
        for position, group in enumerate(stage):
            for selection in group:
                for node in found(selection):
                    leads[node], ranks[node], given[node] = lead, (position, lead), selection
    order: list[Node | Hint] = []
    for item in schedule.order:
        order += [item] if isinstance(item, Hint) else found(item)
    plan = body.plan(leads, [*order, *sorted(ranks, key=ranks.__getitem__)])
    for node, lead in leads.items():
        if plan.leads[node] > lead:
            raise KernelError(
                f"{body.label(node)} is in a later stage than an operation that needs its result",
                "move it to an earlier set_stage",
                given[node].location,
            )
    return plan


def check_tags(kernel: GpuKernel, schedules: Sequence[LoopSchedule]) -> None:
    tags = {tag: node for node in walk(kernel.body) if (tag := notes_of(node).get("tag"))}
    loops = {notes_of(n).get("tag") for n in walk(kernel.body) if isinstance(op_of(n), ops.Iterate)}
    for schedule in schedules:
        for selection in schedule.selections():
            if selection.tag not in tags:
                raise KernelError(
                    f"{kernel.name} has no operation with the tag {selection.tag!r}",
                    f"use one of {', '.join(sorted(tags))}" if tags else "pass tag= in the kernel",
                    selection.location,
                )
        if schedule.loop.tag not in loops:
            raise KernelError(
                f"{schedule.loop.tag!r} is not the tag of a counted loop",
                "pipeline a tkw.iterate that has a TilingConstraint",
                schedule.loop.location,
            )


_HEADER = """\
# Each line is a stage and an operation, in the order in which one step runs them. An operation in
# an earlier stage works on a later step. Change stages, move lines, and pass override_schedule.
"""


def schedule_file(kernel: GpuKernel) -> str:
    lines = []
    for name, slots in kernel.schedules:
        lines += [f"loop {name}", *(f"{slot.stage} {slot.label}" for slot in slots)]
    return _HEADER + "".join(f"{line}\n" for line in lines)


@dataclass(frozen=True)
class ScheduleFile:
    path: str
    text: str

    def fault(self, line: int | None, problem: str, cure: str = "") -> OptionError:
        where = f"{self.path}:{line}" if line else self.path
        return OptionError(f"{where}: {problem}", cure or "begin from this kernel's dump_schedule")

    def loops(self) -> dict[str, list[tuple[int, int, str]]]:
        """Each line's number, stage and operation."""
        found: dict[str, list[tuple[int, int, str]]] = {}
        for number, line in enumerate(self.text.splitlines(), start=1):
            first, *rest = line.partition("#")[0].split() or [""]
            if first == "loop" and rest and " ".join(rest) not in found:
                lines = found[" ".join(rest)] = []
            elif found and rest and first.isascii() and first.isdecimal() and int(first) < 8:
                lines.append((number, int(first), rest[0]))
            elif first:
                problem = f"{line.strip()[:60]!r} is neither a new loop nor a stage of one"
                raise self.fault(number, problem, "write a stage from 0 to 7, then an operation")
        if not found:
            raise self.fault(None, "the schedule has no loop")
        return found

    def plan(self, body: Body, lines: Sequence[tuple[int, int, str]]) -> Plan:
        waiting = {body.label(node).split()[0]: node for node in body.nodes}
        last = max((stage for _, stage, _ in lines), default=0)
        leads, numbers = {}, {}
        for number, stage, name in lines:
            if (node := waiting.pop(name, None)) is None:
                raise self.fault(number, f"{name} is repeated, or is not in this loop")
            leads[node], numbers[node] = last - stage, number
        for name in waiting:
            raise self.fault(None, f"{name} is missing")
        for node, lead in leads.items():
            name = body.label(node).split()[0]
            if lead and node in body.pinned:
                problem = f"{name} has an effect or needs the step before, so it cannot run ahead"
                raise self.fault(numbers[node], problem, f"put it in stage {last}")
            for needed in body.needs[node]:
                if (-leads[needed], numbers[needed]) > (-lead, numbers[node]):
                    problem = f"{name} comes before {body.label(needed)}, which it needs"
                    raise self.fault(numbers[node], problem, "move it down, or to a later stage")
        return Plan(list(leads), leads)
