"""Fusion: groups a graph's nodes into stages, each of which becomes one loop nest.

Most nodes are computed where they are used. The rest are anchors: an anchor is computed in exactly
one stage, and is kept in scratch memory only if another stage uses it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from torch import fx
from torch.fx import Node

from wave_lang._codegen.cpu.lanes import first_of, lane_of
from wave_lang._codegen.cpu.layout import Pattern, consecutive_dim, pattern
from wave_lang._codegen.passes.demanded_elements import Limit, Needs, widest
from wave_lang._ir import functions, index, ops
from wave_lang._ir.graph import (
    axes_of,
    body_of,
    carried_of,
    domain_of,
    op_of,
    operands_of,
    result_dims,
    type_of,
    walk_nested,
    yielded_of,
)
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Dims

_LONGEST_CHAIN = 40  # of nodes computed at their use, which bounds the emitter's recursion


@dataclass(eq=False)
class Contraction:
    """A loop that carries one mma's accumulator. Its first step starts it and its last ends it."""

    loop: Node
    slot: Node
    first: Node


@dataclass(eq=False)
class Stage:
    dims: Dims
    lane: str | None
    across: str | None = None
    """A dimension that some tiles have innermost. These are transposed in square blocks."""
    fold: ops.Reduce | None = None
    """The first reduction among `nodes`. The others run along the same dimension."""
    mma: Node | None = None
    """If there is one, the `nodes` are computed from its accumulators."""
    contraction: Contraction | None = None
    alone: ops.Op | None = None
    """If its one node shares no stage: a scan, a take, packing into words or a volatile access."""
    let: Node | None = None
    """If there is one, the stage only defines its variable."""
    nodes: list[Node] = field(default_factory=list)
    updates: list[tuple[Node, Node]] = field(default_factory=list)
    """Carried values to overwrite, each with its new value."""
    uses: set[Node] = field(default_factory=set)
    """The anchors and carried values that it loads from scratch memory."""

    @property
    def roots(self) -> list[Node]:
        """What its nodes and updates are computed from."""
        operands = [x for node in self.nodes for x in operands_of(node)]
        return [*operands, *(value for _, value in self.updates)]


@dataclass(eq=False)
class Loop:
    """A conditional is a loop of one step or none."""

    node: Node
    steps: list[Stage | Loop]
    finish: Stage | None = None
    """The stage of a contraction, which nodes after the loop may join."""


Step = Stage | Loop


@dataclass
class Schedule:
    kernel: Kernel
    anchors: set[Node]
    needs: Needs
    steps: list[Step] = field(default_factory=list)

    def limit(self, stage: Stage, dim: str) -> Limit:
        """Where the stage's loop over the dimension may stop."""
        if stage.fold and stage.fold.dim == dim:
            return stage.fold.limit
        nodes = (*stage.nodes, *(slot for slot, _ in stage.updates))
        return widest(self.needs.of(node, dim) for node in nodes)

    def sources(self, roots: Iterable[Node]) -> list[Node]:
        """The anchors and the reads at which computing these nodes begins."""
        seen: dict[Node, None] = {}
        pending = list(roots)
        while pending:
            node = pending.pop()
            if node not in seen:
                seen[node] = None
                pending += () if node in self.anchors else operands_of(node)
        return [n for n in seen if n in self.anchors or isinstance(op_of(n), ops.Read)]

    def across(self, source: Node, lane: str | None, stored: bool) -> str | None:
        """The dimension to transpose with, if the access or stored tile needs that."""
        if stored:
            innermost = stored_lane(self.kernel, source)
            return innermost if lane in type_of(source).dims and innermost != lane else None
        if not isinstance(op_of(source), ops.Access):
            return None
        transposed = pattern(self.kernel, source, lane) == Pattern.TRANSPOSED
        innermost = consecutive_dim(self.kernel, source) if transposed else None
        return innermost if innermost in self.kernel.lanes else None


def stages_in(steps: Iterable[Step]) -> Iterator[Stage]:
    for step in steps:
        yield from stages_in(step.steps) if isinstance(step, Loop) else [step]


def holder(node: Node) -> Node:
    """The node whose scratch memory holds this one's value."""
    op = op_of(node)
    return carried_of(operands_of(node)[0])[op.position] if isinstance(op, ops.Result) else node


def stored_lane(kernel: Kernel, node: Node) -> str | None:
    if isinstance(op_of(node), ops.Pack):
        return lane_of(kernel, node)
    return first_of(kernel.lanes, type_of(node).dims)


def schedule(kernel: Kernel) -> Schedule:
    plan = Schedule(kernel, set(), Needs(kernel))
    _find_anchors(plan)
    plan.steps = _Region(plan).fill(kernel.body)
    return plan


def _looped(kernel: Kernel, dims: Dims) -> Dims:
    """The dimensions without those that have exactly one element in every program."""
    tiled = kernel.dimensions
    return tuple(
        d for d in dims if tiled[d].span != index.ONE or not kernel.tiles_exactly(tiled[d])
    )


def _swept(sink: Node, node: Node) -> Dims:
    """The loops in which the sink would compute the node. An accumulator is needed only once."""
    starts = isinstance(op_of(sink), ops.Mma) and operands_of(sink)[2] is node
    return (
        result_dims(sink)
        if starts and node not in operands_of(sink)[:2] and len(node.users) == 1
        else domain_of(sink)
    )


def _find_anchors(plan: Schedule) -> None:
    kernel = plan.kernel
    loops_around = dict(walk_nested(kernel.body))
    iterated = set(axes_of(list(loops_around)))

    free: set[Node] = set()  # no dearer to compute again than to load
    for node in loops_around:
        op, operands = op_of(node), operands_of(node)
        fixed = op.writes or op.reads & kernel.changed
        if fixed or op.is_structural or isinstance(op, ops.Fold | ops.Pack | ops.Take):
            plan.anchors.add(node)
            free.add(node)
        elif (
            isinstance(op, ops.Constant | ops.Argument)
            or (isinstance(op, ops.Cast | ops.Squeeze) and operands[0] in free)
            or (isinstance(op, ops.Index) and op.expr.atom and not operands)
            or (isinstance(op, ops.Read) and op.is_permutation)
        ):
            free.add(node)

    sinks: dict[Node, set[Node]] = {}
    height: dict[Node, int] = {}
    for node in reversed(loops_around):
        if node in plan.anchors:
            continue
        op, dims = op_of(node), set(_looped(kernel, domain_of(node)))
        inlined = [user for user in node.users if user not in plan.anchors]
        sinks[node] = set(node.users).difference(inlined).union(*(sinks[u] for u in inlined))
        height[node] = 1 + max((height[user] for user in inlined), default=0)
        depth = len(loops_around[node])
        in_deeper_loop = any(len(loops_around[sink]) > depth for sink in sinks[node])
        computed = [sink for sink in sinks[node] if not op_of(sink).is_structural]
        if isinstance(op, ops.Read):
            awkward = [
                s for s in computed if pattern(kernel, node, lane_of(kernel, s)) != Pattern.DIRECT
            ]
            repeated = len(sinks[node]) > 1 or in_deeper_loop
            if any(repeated or op_of(s).folded_dim for s in awkward):
                plan.anchors.add(node)
        if node not in free:
            # Not a product: fused into a sum it would round differently from its other uses.
            cheap = getattr(op, "function", None) in (functions.ADD, functions.SUB)
            shared = len(sinks[node]) > 1 and not (cheap and free.issuperset(operands_of(node)))
            spread = any(set(_looped(kernel, _swept(sink, node))) > dims for sink in computed)
            if shared or spread or in_deeper_loop:
                plan.anchors.add(node)
        is_yielded = any(isinstance(op_of(user), ops.Yield) for user in node.users)
        is_taken = any(isinstance(op_of(user), ops.Take) for user in node.users)
        if (
            is_yielded
            or is_taken
            or height[node] > _LONGEST_CHAIN
            or (in_deeper_loop and dims & iterated)
        ):
            plan.anchors.add(node)


class _Region:
    """Places the anchors of one region, each in the earliest stage that can take it."""

    def __init__(self, plan: Schedule) -> None:
        self.plan, self.kernel = plan, plan.kernel
        self.steps: list[Step] = []
        self.floor = 0
        """Just after the last `Let`, whose variable later work may need, or volatile access."""
        self.position: dict[Node, int] = {}
        self.last_read: dict[str, int] = {}
        self.last_written: dict[str, int] = {}

    def fill(self, graph: fx.Graph) -> list[Step]:
        for node in graph.nodes:
            op = op_of(node)
            if isinstance(op, ops.Loop):
                self._loop(node, op)
            elif isinstance(op, ops.Conditional):
                self.position[node] = len(self.steps)
                self.steps.append(Loop(node, _Region(self.plan).fill(op.body)))
            elif isinstance(op, ops.Let):
                self.steps.append(replace(self._stage_for((), None, operands_of(node)), let=node))
                self.floor = len(self.steps)
            elif isinstance(op, ops.Result):
                self.position[node] = self.position[operands_of(node)[0]]
            elif node in self.plan.anchors and not op.is_structural:
                self._place(node)
            if op.is_volatile:
                self.floor = len(self.steps)
            if node in self.position:
                for memory in op.reads:
                    self.last_read[memory] = max(self.position[node], self.last_read.get(memory, 0))
                self.last_written.update(dict.fromkeys(op.writes, self.position[node]))
        return self.steps

    def _stage_for(self, dims: Dims, lane: str | None, roots: Iterable[Node]) -> Stage:
        stage = Stage(_looped(self.kernel, dims), lane)
        for source in self.plan.sources(roots):
            stored = source in self.plan.anchors
            stage.across = stage.across or self.plan.across(source, lane, stored)
            if stored:
                stage.uses.add(source)
        return stage

    def _place(self, node: Node) -> None:
        op, lane = op_of(node), lane_of(self.kernel, node)
        stage = self._stage_for(result_dims(node), lane, operands_of(node))
        stage.across = self.plan.across(node, lane, stored=False) or stage.across
        stage.nodes.append(node)
        if isinstance(op, ops.Fold | ops.Take):
            stage.across = None
        if isinstance(op, ops.Scan | ops.Take | ops.PackWords) or op.is_volatile:
            stage.alone = op
        if isinstance(op, ops.Mma):
            stage.mma = node
        elif isinstance(op, ops.Scan):
            stage.dims = ops.union(stage.dims, (op.dim,))
        elif isinstance(op, ops.Reduce):
            stage.fold, stage.dims = op, ops.union(stage.dims, (op.dim,))
        conflicts = [self.last_written.get(memory, -1) for memory in op.reads | op.writes]
        conflicts += (self.last_read.get(memory, -1) for memory in op.writes)
        self.position[node] = self._merge(stage, max(conflicts, default=-1) + 1)

    def _merge(self, new: Stage, earliest: int) -> int:
        """Add the work of `new` to a stage from `earliest` on, or append it."""
        for source in new.uses & self.position.keys():
            complete_later = isinstance(op_of(source), ops.Reduce)
            earliest = max(earliest, self.position[source] + complete_later)
        for position in range(max(earliest, self.floor), len(self.steps)):
            step = self.steps[position]
            stage = step.finish if isinstance(step, Loop) else step
            local = {source for source in new.uses if self.position.get(source) == position}
            if stage and (local or not stage.mma) and self._fits(stage, new, local):
                stage.nodes += new.nodes
                stage.updates += new.updates
                stage.uses |= new.uses - local
                stage.fold, stage.across = stage.fold or new.fold, stage.across or new.across
                return position
        self.steps.append(new)
        return len(self.steps) - 1

    def _fits(self, stage: Stage, new: Stage, local: set[Node]) -> bool:
        if new.mma or new.alone or stage.alone:
            return False
        if stage.lane != new.lane or set(stage.dims) != set(new.dims):
            return False
        if any(set(_looped(self.kernel, type_of(n).dims)) != set(new.dims) for n in local):
            return False
        if local & self._turned_sources(new):
            return False
        across = {stage.across, new.across} - {None}
        folds = {(fold.dim, fold.limit) for fold in (stage.fold, new.fold) if fold}
        for dim, limit in folds:
            if any(self.plan.limit(x, dim) != limit for x in (stage, new)):
                return False
        if stage.contraction and new.updates:
            return False
        return len(across) + len(folds) + bool(stage.mma) <= 1

    def _turned_sources(self, stage: Stage) -> set[Node]:
        """What a transposed access needs for addresses and masks: in columns, so from scratch."""
        reads = [x for x in self.plan.sources(stage.roots) if x not in self.plan.anchors]
        return {
            source
            for node in (*stage.nodes, *reads)
            if self.plan.across(node, stage.lane, stored=False)
            for source in self.plan.sources(operands_of(node)[: -1 if op_of(node).writes else None])
        }

    def _update(self, slot: Node, value: Node) -> Stage:
        stage = self._stage_for(type_of(slot).dims, stored_lane(self.kernel, slot), [value])
        stage.updates.append((slot, value))
        return stage

    def _loop(self, node: Node, op: ops.Loop) -> None:
        inner = _Region(self.plan)
        if isinstance(op, ops.While):  # the flag is loaded as a step begins
            inner.steps.append(Stage((), None, uses={carried_of(node)[0]}))
        loop = Loop(node, inner.fill(op.body))
        slots, firsts, lasts = carried_of(node), operands_of(node), yielded_of(node)
        if isinstance(op, ops.Iterate) and self._is_contraction(node, op):
            stage = inner.steps[inner.position[lasts[0]]]
            assert isinstance(stage, Stage)
            stage.contraction = Contraction(node, slots[0], firsts[0])
            stage.uses |= self._update(slots[0], firsts[0]).uses
            loop.finish = stage
        else:
            for slot, first, last in zip(slots, firsts, lasts, strict=True):
                self._merge(self._update(slot, first), len(self.steps) - bool(self.steps))
                if last is not slot:
                    inner._merge(inner._update(slot, last), inner._last_use(slot))
        self.steps.append(loop)
        self.position[node] = len(self.steps) - 1

    def _last_use(self, slot: Node) -> int:
        """The first position at which the slot may be overwritten."""
        earliest = 0
        for position, step in enumerate(self.steps):
            if any(slot in stage.uses for stage in stages_in([step])):
                earliest = position + isinstance(step, Loop)
        return earliest

    def _is_contraction(self, loop: Node, op: ops.Iterate) -> bool:
        slots, lasts = carried_of(loop), yielded_of(loop)
        if len(slots) != 1 or op.writes or op.reads & self.kernel.changed:
            return False
        mma = op_of(lasts[0])
        return (
            op.count.interval()[0] >= 1
            and isinstance(mma, ops.Mma)
            and lasts[0].graph is body_of(loop)
            and list(slots[0].users) == [lasts[0]]
            and operands_of(lasts[0])[2] is slots[0]
            and len(lasts[0].users) == 1
            and set(mma.dims) == set(type_of(slots[0]).dims)
            and op.axis not in mma.dims
        )
