"""Fusion: groups a graph's nodes into stages, each of which becomes one loop nest.

Most nodes are rematerialised where they are used. The rest are anchors: an anchor is computed in
exactly one stage, and is kept in scratch memory only if another stage uses it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

from torch import fx
from torch.fx import Node

from wave_lang._codegen.cpu.contractions import sharing_of
from wave_lang._codegen.cpu.lanes import first_of, lane_of
from wave_lang._codegen.cpu.layout import Pattern, consecutive_dim, pattern
from wave_lang._codegen.cpu.machine import Machine
from wave_lang._codegen.passes.demanded_elements import DemandedElements, Limit, widest
from wave_lang._codegen.passes.dependence import fixed_by_address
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
    walk,
    walk_nested,
    yielded_of,
)
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.printer import value_names
from wave_lang._ir.types import Dims, show

_LONGEST_CHAIN = 40  # of nodes computed at their use, which bounds the emitter's recursion
_SEVERAL_RESULTS = ops.Combining | ops.Sort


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
    reduction: ops.Reduce | None = None
    """The first reduction among `nodes`. The others run along the same dimension."""
    mma: Node | None = None
    """If there is one, the `nodes` are its epilogue, computed from the accumulators."""
    contraction: Contraction | None = None
    alone: ops.Op | None = None
    """If it shares no stage: a scan, a sort, a take, packing into words or a volatile access.

    The stage then has one node, or one for each result of a scan or a sort.
    """
    let: Node | None = None
    """If there is one, the stage only defines its variable."""
    nodes: list[Node] = field(default_factory=list)
    updates: list[tuple[Node, Node]] = field(default_factory=list)
    """Carried values to overwrite, each with its new value."""
    uses: set[Node] = field(default_factory=set)
    """The anchors and carried values that it loads from scratch memory."""

    @property
    def has_work(self) -> bool:
        return bool(self.nodes or self.updates)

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


@dataclass(frozen=True, kw_only=True)
class FusedKernel(Kernel):
    anchors: set[Node]
    shuffles: set[Node]
    """The takes that stay within a vector, and so fuse like elementwise work."""
    demanded: DemandedElements
    steps: list[Step]

    @cached_property
    def names(self) -> dict[Node, str]:
        return value_names(self)

    def describe(self, stage: Stage) -> str:
        names = self.names
        work = [f"{op_of(n).name} {names.get(n) or ''.join(op_of(n).writes)}" for n in stage.nodes]
        work += (f"update {names[slot]}" for slot, _ in stage.updates)
        across = f" across {stage.across}" if stage.across else ""
        return f"stage {show(stage.dims)} lane {stage.lane}{across}: {', '.join(work)}"

    def remarks(self) -> Iterator[str]:
        return self._outline(self.steps, "")

    def _outline(self, steps: Iterable[Step], indent: str) -> Iterator[str]:
        for step in steps:
            if isinstance(step, Loop):
                yield f"{indent}stages of {self.names[step.node]}:"
                yield from self._outline(step.steps, indent + "  ")
            elif step.has_work:
                yield indent + self.describe(step)

    def limit(self, stage: Stage, dim: str) -> Limit:
        """Where the stage's loop over the dimension may stop."""
        ordering = stage.alone if isinstance(stage.alone, _SEVERAL_RESULTS) else stage.reduction
        if ordering and ordering.dim == dim:
            return ordering.limit
        nodes = (*stage.nodes, *(slot for slot, _ in stage.updates))
        return widest(self.demanded.of(node, dim) for node in nodes)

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
            innermost = stored_lane(self, source)
            return innermost if lane in type_of(source).dims and innermost != lane else None
        if not isinstance(op_of(source), ops.Access):
            return None
        transposed = pattern(self, source, lane) == Pattern.TRANSPOSED
        innermost = consecutive_dim(self, source) if transposed else None
        return innermost if innermost in self.lanes else None


def stages_in(steps: Iterable[Step]) -> Iterator[Stage]:
    for step in steps:
        yield from stages_in(step.steps) if isinstance(step, Loop) else [step]


def storage_of(node: Node) -> Node:
    """The node whose scratch memory holds this one's value."""
    op = op_of(node)
    return carried_of(operands_of(node)[0])[op.position] if isinstance(op, ops.Result) else node


def stored_lane(kernel: Kernel, node: Node) -> str | None:
    if isinstance(op_of(node), ops.Pack):
        return lane_of(kernel, node)
    return first_of(kernel.lanes, type_of(node).dims)


def fuse(kernel: Kernel, machine: Machine) -> FusedKernel:
    """Needs final tiles and lanes. Gives the same graph with its anchors placed in stages."""
    demanded = DemandedElements(kernel)
    shuffles = {x for x in walk(kernel.body) if _is_shuffle(kernel, x, demanded, machine.lanes)}
    fused = FusedKernel(
        **{f.name: getattr(kernel, f.name) for f in fields(Kernel)},
        anchors=_find_anchors(kernel, shuffles),
        shuffles=shuffles,
        demanded=demanded,
        steps=[],
    )
    fused.steps.extend(_Region(fused).fill(kernel.body))
    return fused


def _is_shuffle(kernel: Kernel, node: Node, demanded: DemandedElements, lanes: int) -> bool:
    if not isinstance(op := op_of(node), ops.Take) or not 0 < op.distance < lanes:
        return False
    (dim,) = op.reduced_dims
    is_whole = demanded.of(node, dim) in (None, kernel.dimensions[dim].extent)
    return is_whole and lane_of(kernel, node) == dim


def _looped(kernel: Kernel, dims: Dims) -> Dims:
    """The dimensions without those that have exactly one element in every program."""
    tiled = kernel.dimensions
    return tuple(
        d for d in dims if tiled[d].span != index.ONE or not kernel.tiles_exactly(tiled[d])
    )


def _swept(sink: Node, node: Node) -> Dims:
    """The loops in which the sink would compute the node. An accumulator is needed only once."""
    if isinstance(op := op_of(sink), ops.PartialSort):
        return tuple(dim for dim in domain_of(sink) if dim != op.into)
    starts = isinstance(op_of(sink), ops.Mma) and operands_of(sink)[2] is node
    return (
        result_dims(sink)
        if starts and node not in operands_of(sink)[:2] and len(node.users) == 1
        else domain_of(sink)
    )


def _work_of(node: Node) -> object:
    """It is the same for the nodes that give the results of one scan or sort."""
    op, operands = op_of(node), operands_of(node)
    if isinstance(op, ops.Combining):
        return node.graph, replace(op, position=0), operands
    return (node.graph, op, operands[0]) if isinstance(op, ops.Sort) else node


def _is_picked_from(node: Node, free: set[Node], shuffles: set[Node]) -> bool:
    """Whether a user wants elements of it that are not its own."""
    for user in set(node.users) - shuffles:
        op = op_of(user)
        is_payload = isinstance(op, ops.Sort) and operands_of(user)[1] is node
        if isinstance(op, ops.Yield | ops.Take) or (is_payload and node not in free):
            return True
    return False


def _find_anchors(kernel: Kernel, shuffles: set[Node]) -> set[Node]:
    loops_around = dict(walk_nested(kernel.body))
    iterated = set(axes_of(list(loops_around)))
    anchors = {node for node in loops_around if _is_pinned(kernel, op_of(node))} - shuffles
    free = set(anchors)  # no dearer to compute again than to load
    for node in loops_around:
        if _is_trivial(node, free):
            free.add(node)

    sinks: dict[Node, set[Node]] = {}  # the anchors in whose stages a node would be computed
    height: dict[Node, int] = {}
    for node in reversed(loops_around):
        if node in anchors:
            continue
        inlined = [user for user in node.users if user not in anchors]
        sinks[node] = set(node.users).difference(inlined).union(*(sinks[u] for u in inlined))
        sinks[node] = set({_work_of(sink): sink for sink in sinks[node]}.values())
        height[node] = 1 + max((height[user] for user in inlined), default=0)
        sinks_into_loop = any(len(loops_around[x]) > len(loops_around[node]) for x in sinks[node])
        is_moved_by_loop = not iterated.isdisjoint(_looped(kernel, domain_of(node)))
        if (
            _is_gathered_often(kernel, node, sinks[node], sinks_into_loop)
            or (node not in free and _would_repeat(kernel, node, sinks[node], free))
            or (sinks_into_loop and (node not in free or is_moved_by_loop))
            or _is_picked_from(node, free, shuffles)
            or (
                node in shuffles
                and {lane_of(kernel, x) for x in sinks[node]} != {lane_of(kernel, node)}
            )
            or height[node] > _LONGEST_CHAIN
        ):
            anchors.add(node)
    return anchors


def _is_pinned(kernel: Kernel, op: ops.Op) -> bool:
    """Whether it must happen once and in order, or has a loop nest of its own."""
    has_effects = bool(op.writes or op.reads & kernel.changed)
    return (
        has_effects or op.is_structural or isinstance(op, ops.ReductionLike | ops.Pack | ops.Take)
    )


def _is_trivial(node: Node, free: set[Node]) -> bool:
    op, operands = op_of(node), operands_of(node)
    return (
        isinstance(op, ops.Constant | ops.Argument)
        or (isinstance(op, ops.Cast | ops.Bitcast | ops.Squeeze) and operands[0] in free)
        or (isinstance(op, ops.Index) and not operands and bool((op.expr - op.expr.offset).atom))
        or (isinstance(op, ops.Read) and (op.is_permutation or (op.in_range and not operands)))
    )


def _is_gathered_often(kernel: Kernel, node: Node, sinks: set[Node], in_loop: bool) -> bool:
    """Whether it is a read that plain loads cannot serve, which is repeated or reduced."""
    return isinstance(op_of(node), ops.Read) and any(
        in_loop or len(sinks) > 1 or op_of(sink).reduced_dims
        for sink in sinks
        if not op_of(sink).is_structural
        and pattern(kernel, node, lane_of(kernel, sink)) != Pattern.DIRECT
    )


def _would_repeat(kernel: Kernel, node: Node, sinks: set[Node], free: set[Node]) -> bool:
    """Whether it would be computed for several sinks, or along a dimension that it lacks."""
    # Not a product: fused into a sum it would round differently from its other uses.
    adds = getattr(op_of(node), "function", None) in (functions.ADD, functions.SUB)
    if len(sinks) > 1 and not (adds and free.issuperset(operands_of(node))):
        return True
    dims = set(_looped(kernel, domain_of(node)))
    computed = (sink for sink in sinks if not op_of(sink).is_structural)
    return any(
        set(_looped(kernel, _swept(sink, node))) - _jammed(kernel, sink) > dims for sink in computed
    )


def _jammed(kernel: Kernel, sink: Node) -> set[str]:
    """Along this dimension, several rows share what is computed for one."""
    return {sharing.rows} if (sharing := sharing_of(kernel, sink)) else set()


def _scalars_of(graph: fx.Graph) -> set[Node]:
    """Those that can be computed first, where their stage parts no others."""
    found: set[Node] = set()
    for node in graph.nodes:
        op, inner = op_of(node), (x for x in operands_of(node) if x.graph is graph)
        is_plain = not (op.is_structural or op.reads or op.writes or op.variables)
        if is_plain and not domain_of(node) and found.issuperset(inner):
            found.add(node)
    return found


def _is_same_element(a: ops.Op, b: ops.Op) -> bool:
    """Whether two accesses meet only element by element, so that one loop nest can have both."""
    if not isinstance(a, ops.Read | ops.Write) or not isinstance(b, ops.Read | ops.Write):
        return False
    coordinates = {ops.coordinate(dim) for dim in a.dims}
    is_same = a.index == b.index and set(a.dims) == set(b.dims) and not (a.volatile or b.volatile)
    is_direct = all(name[0] != "#" for name in index.variables_in(a.index))
    return is_same and is_direct and coordinates.issubset(a.index)


def _never_meet(a: ops.Op, b: ops.Op) -> bool:
    if not isinstance(a, ops.Write) or not isinstance(b, ops.Write):
        return False
    return not (a.volatile or b.volatile) and fixed_by_address(a, b, {}) is None


class _Region:
    """Places the anchors of one region, each in the earliest stage that can take it."""

    def __init__(self, kernel: FusedKernel) -> None:
        self.kernel = kernel
        self.steps: list[Step] = []
        self.floor = 0
        """Just after the last `Let`, whose variable later work may need, or volatile access."""
        self.position: dict[Node, int] = {}
        self.touching: dict[str, list[Node]] = defaultdict(list)
        """The accesses and the loops that have been placed, by memory."""

    def fill(self, graph: fx.Graph) -> list[Step]:
        scalars = _scalars_of(graph)
        for node in sorted(graph.nodes, key=lambda node: node not in scalars):
            op = op_of(node)
            if isinstance(op, ops.Loop):
                self._loop(node, op)
            elif isinstance(op, ops.Conditional):
                self.position[node] = len(self.steps)
                self.steps.append(Loop(node, _Region(self.kernel).fill(op.body)))
            elif isinstance(op, ops.Let):
                self.steps.append(replace(self._stage_for((), None, operands_of(node)), let=node))
                self.floor = len(self.steps)
            elif isinstance(op, ops.Result):
                self.position[node] = self.position[operands_of(node)[0]]
            elif node in self.kernel.anchors and not op.is_structural:
                self._place(node)
            if op.is_volatile:
                self.floor = len(self.steps)
            if node in self.position:
                for memory in (op.reads | op.writes) & self.kernel.changed:
                    self.touching[memory].append(node)
        return self.steps

    def _stage_for(self, dims: Dims, lane: str | None, roots: Iterable[Node]) -> Stage:
        stage = Stage(_looped(self.kernel, dims), lane)
        for source in self.kernel.sources(roots):
            stored = source in self.kernel.anchors
            stage.across = stage.across or self.kernel.across(source, lane, stored)
            if stored:
                stage.uses.add(source)
        return stage

    def _place(self, node: Node) -> None:
        op, lane = op_of(node), lane_of(self.kernel, node)
        stage = self._stage_for(result_dims(node), lane, operands_of(node))
        stage.across = self.kernel.across(node, lane, stored=False) or stage.across
        stage.nodes.append(node)
        picks = isinstance(op, ops.Take) and node not in self.kernel.shuffles
        if picks or isinstance(op, ops.ReductionLike):
            stage.across = None
        if picks or isinstance(op, ops.Scan | ops.PackWords | _SEVERAL_RESULTS) or op.is_volatile:
            stage.alone = op
        if isinstance(op, ops.Mma):
            stage.mma = node
        elif isinstance(op, ops.Scan | _SEVERAL_RESULTS):
            stage.dims = ops.union(stage.dims, (op.dim,))
        elif isinstance(op, ops.Reduce):
            stage.reduction, stage.dims = op, ops.union(stage.dims, (op.dim,))
        earliest = 0
        for memory in op.reads | op.writes:
            for other in (
                x for x in self.touching[memory] if memory in op.writes | op_of(x).writes
            ):
                if _never_meet(op, op_of(other)):
                    continue
                may_share = not stage.across and _is_same_element(op, op_of(other))
                earliest = max(earliest, self.position[other] + (not may_share))
        self.position[node] = self._merge(stage, earliest)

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
                stage.reduction = stage.reduction or new.reduction
                stage.across = stage.across or new.across
                return position
        self.steps.append(new)
        return len(self.steps) - 1

    def _fits(self, stage: Stage, new: Stage, local: set[Node]) -> bool:
        if new.alone and stage.alone:
            is_same_work = _work_of(new.nodes[0]) == _work_of(stage.nodes[0])
            return is_same_work and set(stage.dims) == set(new.dims) and not local
        if new.mma or new.alone or stage.alone:
            return False
        if stage.lane != new.lane or set(stage.dims) != set(new.dims):
            return False
        if any(set(_looped(self.kernel, type_of(n).dims)) != set(new.dims) for n in local):
            return False
        if local & self._transposed_sources(new):
            return False
        across = {stage.across, new.across} - {None}
        reduced = {(op.dim, op.limit) for op in (stage.reduction, new.reduction) if op}
        for dim, limit in reduced:
            if any(self.kernel.limit(x, dim) != limit for x in (stage, new)):
                return False
        if stage.contraction and new.updates:
            return False
        return len(across) + len(reduced) + bool(stage.mma) <= 1

    def _transposed_sources(self, stage: Stage) -> set[Node]:
        """What a transposed access needs for addresses and masks: in columns, so from scratch."""
        reads = [x for x in self.kernel.sources(stage.roots) if x not in self.kernel.anchors]
        return {
            source
            for node in (*stage.nodes, *reads)
            if self.kernel.across(node, stage.lane, stored=False)
            for source in self.kernel.sources(
                operands_of(node)[: -1 if op_of(node).writes else None]
            )
        }

    def _update(self, slot: Node, value: Node) -> Stage:
        stage = self._stage_for(type_of(slot).dims, stored_lane(self.kernel, slot), [value])
        stage.updates.append((slot, value))
        return stage

    def _loop(self, node: Node, op: ops.Loop) -> None:
        inner = _Region(self.kernel)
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
