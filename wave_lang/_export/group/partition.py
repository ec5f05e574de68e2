"""Chooses the nodes whose values are stored. Each is the root of a group, which inlines the rest.

Needs a graph of primitives. A node is inlined where that repeats little work, and a reduction only
where it is computed once for each of its results and leaves enough to share out among threads.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection, Iterable, Iterator

import torch
from torch.fx import Graph, Node

from wave_lang._export.decompose import primitives
from wave_lang._export.graph.editing import arguments, value
from wave_lang._export.graph.positions import shape_of
from wave_lang._export.group import fusible
from wave_lang._export.group.lifting import Lifter
from wave_lang._ir import functions, ops
from wave_lang._ir.index import ONE, Expr
from wave_lang._library.terms import Fold, Matmul, Scan, Term, parts_of

_CHEAP = 2  # operations that several groups may each repeat
_STORE = 24  # what storing an element and loading it again costs, in simple operations
_ENOUGH_ROWS = 8
_LARGEST_REGION = 400
_DYNAMIC = 64  # a guess at any dynamic size


def estimate(size: Expr) -> int:
    return max(size.substitute(dict.fromkeys(size.variables, _DYNAMIC)).offset, 1)


def elements_along(group: Lifter, dims: Iterable[str]) -> int:
    return math.prod(estimate(group.elements.extents[str(ops.coordinate(x))]) for x in dims)


class Partition:
    def __init__(self, graph: Graph, kept: Collection[object]) -> None:
        self.fusible = {x for x in graph.nodes if x.target not in kept and not fusible.refusal(x)}
        self.groups: dict[Node, Lifter] = {}
        self.pinned: set[Node] = set()
        """The roots that something outside the groups needs, so their axes stay in order."""
        self._stored: set[Node] = set()
        self._pending: list[tuple[int, Node]] = []
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self._costs: dict[Node, int] = {}
        for node in graph.nodes:
            self._costs[node] = self._cost(node) if node in self.fusible else 0
            for x in () if node in self.fusible else node.all_input_nodes:
                while x in self.fusible and x.target in fusible.RESHAPES:
                    x = x.all_input_nodes[0]
                self.pinned.add(x)
                self._store(x)
        while self._pending:
            _, root = heapq.heappop(self._pending)
            self.groups[root] = group = self._group_of(root)
            for x in group.inputs:
                self._store(x)

    def _store(self, node: Node) -> None:
        if node in self.fusible and node not in self._stored:
            self._stored.add(node)
            heapq.heappush(self._pending, (-self._places[node], node))

    def _cost(self, node: Node) -> int:
        """With all that is behind it. Arithmetic on coordinates is free."""
        operands = [x for x in node.all_input_nodes if isinstance(value(x), torch.Tensor)]
        behind = sum(self._costs[x] for x in operands)
        if node.target in (*fusible.FOLDS, *fusible.MATMULS, primitives.scan):
            return _STORE
        is_index = value(node).dtype in (torch.int64, torch.bool) and all(
            x in self.fusible and not self._costs[x] and not _loads(x, self.fusible)
            for x in operands
        )
        is_free = is_index or node.target in (*fusible.VIEWS, *fusible.GENERATORS)
        return min(behind + (not is_free), _STORE)

    def _region(self, root: Node) -> set[Node]:
        """What only the root needs."""
        inside, pending = {root}, [(-self._places[x], x) for x in root.all_input_nodes]
        heapq.heapify(pending)
        while pending and len(inside) < _LARGEST_REGION:
            _, node = heapq.heappop(pending)
            is_open = node in self.fusible and node not in self._stored and node not in inside
            if is_open and inside.issuperset(node.users):
                inside.add(node)
                for x in node.all_input_nodes:
                    heapq.heappush(pending, (-self._places[x], x))
        return inside

    def _group_of(self, root: Node) -> Lifter:
        while True:
            region = self._region(root)

            def may_inline(node: Node, region: set[Node] = region) -> bool:
                if node not in self.fusible or node.target in fusible.VIEWS:
                    return node in self.fusible
                is_cheap = node in region or self._costs[node] <= _CHEAP
                return is_cheap and node not in self._stored

            group = Lifter(root, may_inline)
            misfits = (x for x in _misfits(group) if x is not root)
            if (node := max(misfits, default=None)) is None:
                return group
            self._store(node)


def _loads(node: Node, among: Collection[Node]) -> bool:
    """Whether it is a view of a tensor that is no group's."""
    while node in among and node.target in fusible.VIEWS:
        node = node.all_input_nodes[0]
    return node not in among


def _misfits(group: Lifter) -> Iterator[Node]:
    """The inlined nodes that should be stored. Storing the last of them may mend the others."""
    loops: dict[Node, Term] = {}
    for node, visits in group.visits.items():
        terms = [x for x in visits.values() if isinstance(x, Term)]
        if not terms or node.target in (*fusible.VIEWS, *fusible.GENERATORS):
            continue
        count = sum(elements_along(group, group.elements.dims_in(at)) for at, _ in visits)
        repeats = count / math.prod(map(estimate, shape_of(node))) - 1
        if loop := _loop_of(node, terms[0]):
            loops[node] = loop
            (at, guard), *others = visits
            is_along = not isinstance(loop.op, Scan) or _scans_the_result(group, node, at)
            if repeats > 0 or others or guard != ONE or not is_along:
                yield node
        elif repeats > 0 and repeats * sum(x.cost for x in parts_of(terms[0])) > _STORE:
            yield node
        if compared := _compared_with_its_extreme(group, node):
            yield compared
    yield from _badly_nested(group, loops)


def _loop_of(node: Node, term: Term) -> Term | None:
    if node.target not in (*fusible.FOLDS, *fusible.MATMULS, primitives.scan):
        return None
    while isinstance(term.op, ops.Cast):
        (term,) = term.operands
    return term if isinstance(term.op, Fold | Matmul | Scan) else None


def _scans_the_result(group: Lifter, node: Node, at: tuple[Expr, ...]) -> bool:
    row, column = at
    is_whole = group.elements.extents.get(str(column)) == shape_of(node)[1]
    is_apart = group.elements.dims_in([row]).isdisjoint(ops.coordinates_in(column))
    return column in group.at and is_whole and is_apart


def _compared_with_its_extreme(group: Lifter, node: Node) -> Node | None:
    """Computed twice, a product may be rounded once and fused once, and so miss its own maximum."""
    is_fold = node.target in (primitives.reduce, primitives.scan)
    if not is_fold or arguments(node)["combiner"] not in ("maximum", "minimum"):
        return None
    x, is_shared = node.all_input_nodes[0], False
    while x in group.visits and x.target in (*fusible.VIEWS, primitives.take):
        x, is_shared = x.all_input_nodes[0], is_shared or len(x.users) > 1
    if x not in group.visits or not value(x).is_floating_point():
        return None
    term = next(iter(group.visits[x].values()))
    parts = parts_of(term) if isinstance(term, Term) else ()
    multiplies = any(getattr(part.op, "function", None) == functions.MUL for part in parts)
    return x if multiplies and (is_shared or len(x.users) > 1) else None


def _badly_nested(group: Lifter, loops: dict[Node, Term]) -> Iterator[Node]:
    """Loops are for each element of the result, or all for each of the same rows of it."""
    dims = [dim for x in group.at for dim in ops.coordinates_in(x)]
    whole = [node for node, x in loops.items() if isinstance(x.op, Matmul | Scan)]
    rows: frozenset[str] | None = None
    for node, loop in sorted(loops.items(), reverse=True):
        if not loop.free.issubset(dims):
            yield node
        elif isinstance(loop.op, Matmul):
            left, right = (x.free for x in loop.operands)
            is_last = len(left ^ right) == 2 and left ^ right == set(dims[-2:])
            if loop.free != set(dims) or not is_last or node is not max(whole):
                yield node
        elif isinstance(loop.op, Scan):
            if loop.free != set(dims) or node is not max(whole):
                yield node
        elif whole:
            yield node
        elif loop.free != set(dims):
            rows = loop.free if rows is None else rows
            if loop.free != rows or elements_along(group, rows) < _ENOUGH_ROWS:
                yield node
