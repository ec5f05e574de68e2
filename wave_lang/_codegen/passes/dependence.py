"""Dependence analysis: along which dimensions one element may touch what another has written.

Two accesses meet where their indices are equal. Those equations are solved with the second access's
coordinates primed. A dimension is independent if they force its two coordinates to be the same.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import fx

from wave_lang._ir import index, ops
from wave_lang._ir.graph import op_of, operands_of, type_of, walk_nested
from wave_lang._ir.index import Call, Expr
from wave_lang._ir.types import Dims, is_hidden

_MOST_PLACES = 128  # in one memory; past that, the pairs are too many to try


@dataclass(frozen=True)
class _Place:
    """The addresses of an access."""

    index: tuple[Expr, ...]
    bounds: ops.Bounds
    dims: Dims
    varying: tuple[tuple[str, Dims | None], ...]
    """The variables that differ between elements, each with any dimensions that determine it."""
    writes: bool
    combiner: str | None
    """An atomic's function. Atomics that share one may come in any order."""
    loops: tuple[str | None, ...]
    """For a plain write, the axis of each loop around it, or None for a while loop."""


def dependent_dims(graph: fx.Graph, dims: Collection[str]) -> dict[str, str]:
    """Those of `dims` that cannot be shared out, each with the memory that forbids it."""
    found: dict[str, str] = {}
    for memory, places in _places(graph).items():
        wanted = {dim for dim in dims if dim not in found and not _is_own_axis(dim, places)}
        if len(places) > _MOST_PLACES:
            found |= dict.fromkeys(wanted, memory)
            continue
        repeated = ((place, place) for place in places if wanted and _overwrites_itself(place))
        for first, second in itertools.chain(_conflicts(places), repeated):
            if wanted and (same := _same_coordinates(first, second)) is not None:
                found |= dict.fromkeys(wanted - same, memory)
                wanted &= same
    return found


def reordered_by_steps(loop: ops.Iterate, dims: Collection[str]) -> str | None:
    """A memory whose accesses would meet in another order if the loop took a single step.

    `dims` are its axis and those that follow it. A store that lacks them all is a carried value.
    """
    for memory, places in _places(loop.body, loop).items():
        if any(_is_own_axis(dim, places) for dim in dims):
            continue
        if len(places) > _MOST_PLACES:
            return memory
        for first, second in _conflicts(places):
            if not any(x.writes and dim in x.dims for x in (first, second) for dim in dims):
                continue
            same = _same_coordinates(first, second)
            is_across = same is not None and same.isdisjoint(dims)
            if is_across and (loop.reverse or _runs_back(first, second, loop.axis)):
                return memory
    return None


def fixed_by_address(
    first: ops.Access, second: ops.Access, determined: Mapping[str, Dims]
) -> frozenset[str] | None:
    """The dimensions along which two elements with one address agree, or None if none meet.

    A variable has one value for both only if they agree along the dimensions that `determined` has
    for it.
    """

    def place(op: ops.Access) -> _Place:
        own = {str(ops.coordinate(dim)): (dim,) for dim in op.dims} | dict(determined)
        varying = tuple((name, own.get(name)) for name in sorted(op.variables))
        return _Place(op.index, op.bounds, op.dims, varying, True, None, ())

    return _same_coordinates(place(first), place(second))


def _conflicts(places: Sequence[_Place]) -> Iterator[tuple[_Place, _Place]]:
    for first, second in itertools.combinations(places, 2):
        commute = first.combiner is not None and first.combiner == second.combiner
        if (first.writes or second.writes) and not commute:
            yield first, second


def _overwrites_itself(place: _Place) -> bool:
    """Whether one step of a loop may write where another has."""
    same = _same_coordinates(place, place) if place.loops else None
    return same is not None and not same.issuperset(place.loops)


def _is_own_axis(dim: str, places: Sequence[_Place]) -> bool:
    axes = zip(*(place.index for place in places), strict=True)
    return any(set(axis) == {ops.coordinate(dim)} for axis in axes)


def _places(graph: fx.Graph, loop: ops.Iterate | None = None) -> dict[str, list[_Place]]:
    """In program order, for each memory that is stored to, and is accessed more than once."""
    nodes = dict(walk_nested(graph))
    changed = {name for node in graph.nodes for name in op_of(node).writes if not is_hidden(name)}
    accesses: dict[str, list[tuple[fx.Node, ops.Access]]] = {}
    for node in nodes:
        if isinstance(op := op_of(node), ops.Access) and op.memory in changed:
            accesses.setdefault(op.memory, []).append((node, op))
    accesses = {memory: own for memory, own in accesses.items() if len(own) > 1 or nodes[own[0][0]]}
    if not accesses:
        return {}
    values = _Values(nodes, changed, loop)
    return {memory: [values.place(*x) for x in own] for memory, own in accesses.items()}


class _Values:
    """Numbers the nodes, so that equal values get one name, and finds those that steps change."""

    def __init__(
        self,
        nodes: Mapping[fx.Node, Sequence[fx.Node]],
        changed: set[str],
        loop: ops.Iterate | None,
    ) -> None:
        self.around = nodes
        self.first: dict[fx.Node, fx.Node] = {}
        """The first node that has the same value."""
        self.numbers: dict[fx.Node, int] = {}
        self.stepping: set[fx.Node] = set()
        self.stepping_variables = {loop.counter} if loop else set()
        seen: dict[tuple[object, ...], fx.Node] = {}
        for node, around in nodes.items():
            op, operands = op_of(node), operands_of(node)
            is_pure = not (op.is_structural or op.writes or op.reads & changed or op.is_volatile)
            key = (node.graph, op, *(self.first.get(x, x) for x in operands))
            self.first[node] = seen.setdefault(key, node) if is_pure else node
            if isinstance(op, ops.Iterate):
                self.stepping_variables.add(op.counter)
            if not loop and not any(isinstance(op_of(x), ops.Loop) for x in around):
                continue
            is_derived = op.variables & self.stepping_variables or self.stepping & {*operands}
            if not is_pure or op.reduced_dims or is_derived:
                self.stepping.add(node)
                if isinstance(op, ops.Let):
                    self.stepping_variables.add(op.variable)

    def place(self, node: fx.Node, op: ops.Access) -> _Place:
        varying: dict[str, Dims | None] = dict.fromkeys(op.variables & self.stepping_variables)
        varying |= {name: None for name in op.variables if name.startswith("$wave.")}
        varying |= {str(ops.coordinate(dim)): (dim,) for dim in op.dims}
        named = {}
        for position, operand in enumerate(operands_of(node)):
            if (own := str(ops.operand(position))) in op.variables:
                first = self.first.get(operand, operand)
                name = f"$value.{self.numbers.setdefault(first, len(self.numbers))}"
                named[own] = index.var(name, signed=True)
                varying[name] = None if operand in self.stepping else type_of(operand).dims
        op = op.substitute(named)
        combiner = op.name if isinstance(op, ops.Atomic) and not op.volatile else None
        around = map(op_of, self.around[node] if isinstance(op, ops.Write) else ())
        loops = tuple(getattr(x, "axis", None) for x in around if isinstance(x, ops.Loop))
        return _Place(
            op.index, op.bounds, op.dims, tuple(varying.items()), bool(op.writes), combiner, loops
        )


def _equations(
    first: _Place, second: _Place, same: Collection[str]
) -> tuple[list[Expr], dict[str, Expr]]:
    """What is 0 where they meet, given the dimensions that agree; and the coordinates' limits."""
    primed = {
        name: index.var(f"{name}`", signed=not name.startswith("@"))
        for name, dims in second.varying
        if dims is None or not set(dims).issubset(same)
    }
    ours, theirs = first.index, [at.substitute(primed) for at in second.index]
    equations = [a - b for a, b in zip(ours, theirs, strict=True)]
    their_dividends = _dividends(theirs)
    equations += (
        a - their_dividends[k] for k, a in _dividends(ours).items() if k in their_dividends
    )
    limits = {str(ops.coordinate(dim)): limit for dim, limit in first.bounds}
    for dim, limit in second.bounds:
        limits.setdefault(str(ops.coordinate(dim).substitute(primed)), limit.substitute(primed))
    for a, b in zip(ours, theirs, strict=True):
        equations += _within_one_period(a, b, limits)
    return equations, limits


def _within_one_period(a: Expr, b: Expr, limits: Mapping[str, Expr]) -> list[Expr]:
    """Equal remainders have equal dividends, if those are closer than the divisor, as in a roll."""
    calls = [x for x in (a.atom, b.atom) if isinstance(x, Call) and x.function == "mod"]
    if len(calls) < 2 or (period := calls[0].args[1]) != calls[1].args[1]:
        return []
    gap = calls[0].args[0] - calls[1].args[0]
    return [gap] if min(_least(period - gap, limits), _least(period + gap, limits)) > 0 else []


def _dividends(axes: Sequence[Expr]) -> dict[tuple[int, int, Expr], Expr]:
    """What two axes hold the quotient and the remainder of, by those axes and the divisor."""
    return {
        (axes.index(top // by), axis, by): top
        for axis, at in enumerate(axes)
        if isinstance(at.atom, Call) and at.atom.function == "mod"
        for top, by in [at.atom.args]
        if top // by in axes
    }


@functools.lru_cache(maxsize=1 << 14)
def _same_coordinates(first: _Place, second: _Place) -> frozenset[str] | None:
    """The dimensions along which two elements that meet must agree, or None if none meet."""
    if any(limit.interval()[1] <= 0 for _, limit in (*first.bounds, *second.bounds)):
        return None
    same: set[str] = set()
    while True:
        equations, limits = _equations(first, second, same)
        if any(_is_never_zero(x, limits) for x in equations):
            return None
        open_dims = set(first.dims).intersection(second.dims) - same
        found = {dim for dim in open_dims for x in equations if _pins(x, dim, limits)}
        if not found:
            return frozenset(same)
        same |= found


def _runs_back(first: _Place, second: _Place, dim: str) -> bool:
    """Whether an element of the first access may meet an earlier element of the second."""
    if dim not in first.dims or dim not in second.dims:
        return True
    equations, limits = _equations(first, second, ())
    later = {f"@{dim}": index.var(f"@{dim}`") + 1 + index.var("$distance")}
    return not any(_is_never_zero(x.substitute(later), limits) for x in equations)


def _pins(equation: Expr, dim: str, limits: Mapping[str, Expr]) -> bool:
    """Whether it is `stride * (a - b) + rest` for the two coordinates, and the rest is smaller."""
    a, b = f"@{dim}", f"@{dim}`"
    stride = equation.slope(a)
    if stride is None or stride == index.ZERO:
        return False
    rest = equation - stride * (index.var(a) - index.var(b))
    size = stride if stride.interval()[0] >= 0 else -stride
    return _least(size - rest, limits) > 0 and _least(size + rest, limits) > 0


def _is_never_zero(expr: Expr, limits: Mapping[str, Expr]) -> bool:
    step = math.gcd(*(factor for _, factor in expr.terms))
    return bool(step and expr.offset % step) or max(_least(x, limits) for x in (expr, -expr)) > 0


def _least(expr: Expr, limits: Mapping[str, Expr]) -> float:
    """A lower bound, with each coordinate from 0 to below its limit."""
    for name, limit in limits.items():
        slope = expr.slope(name) if name in expr.variables else None
        if slope is not None and slope.interval()[1] <= 0:
            expr = expr.substitute({name: limit - 1})
    known = {name: (0.0, max(limit.interval()[1] - 1, 0)) for name, limit in limits.items()}
    return expr.interval(known)[0]
