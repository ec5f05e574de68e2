"""Places barriers where one thread may touch what another has.

Each barrier goes as late as it can, just before the access that needs it. In straight code that
gives the fewest. A loop is a circle, so there every place for the first barrier is tried.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import fx
from torch.fx import Node

from wave_lang._codegen.gpu.kernel import GpuKernel
from wave_lang._codegen.gpu.layout import layout_of
from wave_lang._codegen.gpu.ops import (
    Barrier,
    Copy,
    Drain,
    OnTile,
    TmaWait,
    Turn,
    Wait,
    WarpgroupMultiply,
)
from wave_lang._ir import index, ops
from wave_lang._ir.graph import Rewriter, op_of, operands_of, walk
from wave_lang._ir.index import Expr

_UNKNOWN = index.var("$unknown", signed=True)
_EARLIER = index.var("$earlier")
_MOST_VISITS = 100_000  # of nodes, after which the search for fewer barriers ends


@dataclass(frozen=True)
class _Touch:
    node: Node
    memory: str
    is_write: bool
    where: tuple[Expr, ...]
    """A tile's slot, or the index of an access, in terms of the current step."""


Pending = frozenset[_Touch]
"""What has happened since the last barrier that covers it."""
Barriers = dict[Node, bool]
"""The nodes that have one before them, and whether it covers tensors."""


def place_barriers(kernel: GpuKernel) -> GpuKernel:
    """Needs `places`. Gives a graph with a barrier between any two accesses that could race."""
    barriers = _Placer(kernel).place()

    class Inserter(Rewriter):
        def visit(self, node: Node, operands: list[Node]) -> Node:
            if node in barriers:
                self.notes = {}
                self.add(Barrier(barriers[node]))
                self.follow(node)
            return self.copy(node, op_of(node), operands)

    return replace(kernel, body=Inserter().run(kernel.body))


class _Placer:
    def __init__(self, kernel: GpuKernel) -> None:
        self.kernel = kernel
        self.touches = {
            node: [x for x in self._touches(node) if x.memory not in kernel.rings]
            for node in walk(kernel.body)
        }
        self.laps = 1 + max((tile.copies for tile in kernel.shared.values()), default=1)
        self.visits, self.conflict = 0, functools.cache(self._conflict)
        self.ranges = {}
        for name, dim in kernel.dimensions.items():
            self.ranges[f"@{name}"] = self.ranges[f"@{name}'"] = (0, dim.tile - 1)

    def _touches(self, node: Node) -> list[_Touch]:
        op = op_of(node)
        if isinstance(op, Drain):
            return [_Touch(node, name, True, (_UNKNOWN,)) for name in op.tiles]
        if isinstance(op, WarpgroupMultiply):
            pairs = zip(op.tiles, op.slots, strict=True)
            return [_Touch(node, name, False, (slot,)) for name, slot in pairs if name]
        if isinstance(op, OnTile):
            # All threads see what TMA wrote, but each must be past its wait before the next copy.
            is_write = bool(op.writes) and not isinstance(op, TmaWait)
            return [_Touch(node, op.tile, is_write, (op.slot,))]
        if isinstance(op, ops.Access) and op.memory in self.kernel.changed:
            return [_Touch(node, op.memory, bool(op.writes), op.index)]
        return []

    def place(self) -> Barriers:
        best = self._pruned(self._complete({}))
        for loop in (op for op in map(op_of, walk(self.kernel.body)) if isinstance(op, ops.Loop)):
            inside = set(walk(loop.body))
            for first in (node for node in loop.body.nodes if self.touches[node]):
                count = len(inside & best.keys())
                if count > 1 and first not in best and self.visits < _MOST_VISITS:
                    kept = {node: kind for node, kind in best.items() if node not in inside}
                    other = self._pruned(self._complete({**kept, first: False}))
                    best = other if len(inside & other.keys()) < count else best
        return best

    def _complete(self, barriers: Barriers) -> Barriers:
        """With as many more as are needed."""
        barriers = dict(barriers)
        self._region(self.kernel.body, frozenset(), barriers)
        return barriers

    def _pruned(self, barriers: Barriers) -> Barriers:
        for node in list(barriers):
            fewer = {other: kind for other, kind in barriers.items() if other is not node}
            if self.visits < _MOST_VISITS and self._complete(fewer) == fewer:
                barriers = fewer
        return barriers

    def _region(self, graph: fx.Graph, pending: Pending, barriers: Barriers) -> Pending:
        for node in graph.nodes:
            op, touches = op_of(node), self.touches[node]
            self.visits += 1
            pending = self._after(pending, barriers[node]) if node in barriers else pending
            if isinstance(op, Barrier | Turn):
                pending = self._after(pending, with_tensors=False)
            if touches and not isinstance(op, Wait | Drain):
                met = [old for old in pending if any(self.conflict(old, new) for new in touches)]
                if met:
                    barriers[node] = any(old.memory in self.kernel.buffers for old in met)
                    pending = self._after(pending, barriers[node])
            # A copy lands by its wait, which is what a reader must come after.
            pending |= frozenset(() if isinstance(op, Copy) else touches)
            if isinstance(op, ops.Conditional):
                pending |= self._region(op.body, pending, barriers)
            elif isinstance(op, ops.Loop):
                pending = self._loop(op, pending, barriers)
        return pending

    def _after(self, pending: Pending, with_tensors: bool) -> Pending:
        return frozenset(x for x in pending if x.memory in self.kernel.buffers and not with_tensors)

    def _loop(self, op: ops.Loop, pending: Pending, barriers: Barriers) -> Pending:
        step = ops.step_number(op.axis) if isinstance(op, ops.Iterate) else index.var("$step")
        inner = [op_of(node) for node in walk(op.body)]
        rebound = {x.variable: _UNKNOWN for x in inner if isinstance(x, ops.Let)}
        staged = {x.tile for x in inner if isinstance(x, OnTile) and str(step) in x.slot.variables}

        def moved(touches: Iterable[_Touch], slot: Expr, other: Expr) -> Pending:
            """With these values for the step."""
            values = {
                x: {**rebound, str(step): value} for x, value in ((True, slot), (False, other))
            }
            return frozenset(
                replace(x, where=tuple(e.substitute(values[x.memory in staged]) for e in x.where))
                for x in touches
            )

        runs = isinstance(op, ops.Iterate) and op.count.interval()[0] > 0
        after = frozenset() if runs else pending
        # The step is 0 on the way in, so a slot that is a number is also that far from the step.
        pending = frozenset(
            replace(x, where=(x.where[0] + step,)) if x.memory in staged else x for x in pending
        )
        once = isinstance(op, ops.Iterate) and op.count.interval()[1] <= 1
        for _ in range(1 if once else self.laps):
            pending = self._region(op.body, pending, barriers)
            after |= moved(pending, _UNKNOWN, _UNKNOWN)
            pending = moved(pending, step - 1, step - 1 - _EARLIER)
        return after

    def _conflict(self, old: _Touch, new: _Touch) -> bool:
        are_tensors = self.kernel.buffers.keys() >= {old.memory, new.memory}
        if are_tensors and any(op_of(x.node).is_volatile for x in (old, new)):
            return True  # one thread makes it, for the whole workgroup
        if not old.is_write and not new.is_write:
            return False
        if old.memory != new.memory:
            a, b = (self.kernel.places.get(x.memory) for x in (old, new))
            return bool(a and b and a.overlaps(b))
        if tile := self.kernel.shared.get(old.memory):
            distance = (old.where[0] - new.where[0]).value
            return distance is None or distance % tile.copies == 0
        first, second = op_of(old.node), op_of(new.node)
        functions = {getattr(op, "function", None) for op in (first, second)}
        if None not in functions and len(functions) == 1 and not (old.node.users or new.node.users):
            return False  # atomics whose order nothing sees
        return not self._is_same_thread(old, new) and not self._are_apart(old, new)

    def _is_same_thread(self, old: _Touch, new: _Touch) -> bool:
        """Whether each element that both touch is touched by one thread alone."""
        first, second, layout = op_of(old.node), op_of(new.node), layout_of(new.node)
        assert isinstance(first, ops.Access) and isinstance(second, ops.Access)
        if old.where != new.where or layout != layout_of(old.node) or self._is_gathered(new):
            return False
        has_copies = None in layout.bits and not (old.is_write and new.is_write)
        axes = ((at, ops.coordinates_in(at)) for at in new.where)
        rising = {d[0] for at, d in axes if len(d) == 1 and at.slope(f"@{d[0]}") == index.ONE}
        return not has_copies and rising >= {*first.dims, *second.dims}

    def _is_gathered(self, touch: _Touch) -> bool:
        return len(operands_of(touch.node)) > isinstance(op_of(touch.node), ops.Store)

    def _are_apart(self, old: _Touch, new: _Touch) -> bool:
        primed = {f"@{dim}": index.var(f"@{dim}'") for dim in self.kernel.dimensions}
        for a, b in zip(old.where, new.where, strict=True):
            if not any(name.startswith("#") for name in a.variables | b.variables):
                low, high = (a.substitute(primed) - b).interval(self.ranges)
                if low > 0 or high < 0:
                    return True
        return False
