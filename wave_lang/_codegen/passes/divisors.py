"""Makes a call raise if it uses the result of an integer division by zero.

No operation traps, since a tile is also computed where it has padding, and on both sides of a
`select`. Instead, a value has a *poison* tile for each line that divides, which is true where the
value comes from a division by zero. A `Check` looks at it where the value is stored, or decides
what runs. A divisor that comes from a masked element poisons nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from torch.fx import Node

from wave_lang._codegen.passes.scans import expand_scans
from wave_lang._ir import dtypes, index, ops
from wave_lang._ir import functions as f
from wave_lang._ir.graph import (
    Rewriter,
    carried_of,
    lets_in,
    location_of,
    op_as,
    op_of,
    operands_of,
    sources_in,
    type_of,
    walk,
    without_dead_code,
    yielded_of,
)
from wave_lang._ir.index import Call, Expr, Interval
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Scalar, TileType
from wave_lang._location import Location

Line = Location | None
Poison = dict[Line, Node]

_PROBLEM = "integer division by zero"
_CURE = "pass other data, or choose another value there, as in tkw.select(b != 0, a // b, 0)"
_A, _B = ops.operand(0), ops.operand(1)
_DIVIDING = (f.DIV, f.REM, f.FMOD)
_ELEMENTWISE = ops.Elementwise | ops.Select | ops.Cast | ops.Bitcast | ops.Index | ops.Broadcast
_MOVING = ops.Squeeze | ops.Take | ops.Let


def check_divisors(kernel: Kernel) -> Kernel:
    """Needs a traced kernel. Gives a `Check` wherever a quotient by zero could take effect."""
    kernel = expand_scans(kernel, only=_divides)
    doubts = _doubtful_divisors(kernel)
    if not doubts:
        return kernel
    return replace(kernel, body=without_dead_code(_Poisoner(kernel, doubts).run(kernel.body)))


def _divides(scan: Node) -> bool:
    """Whether the function of a scan may divide integers."""
    steps = (op for op, _ in op_as(ops.Combining, scan).combiner.steps)
    has_integers = any(not dtypes.is_float(type_of(x).dtype) for x in operands_of(scan))
    return any(
        isinstance(op, ops.Index) or (has_integers and getattr(op, "function", None) in _DIVIDING)
        for op in steps
    )


def _calls(expr: Expr) -> Iterator[Call]:
    for atom in (atom for atoms, _ in expr.terms for atom in atoms if isinstance(atom, Call)):
        yield atom
        for arg in atom.args:
            yield from _calls(arg)


def _divisions(node: Node) -> list[tuple[Expr, ...]]:
    """Each dividend and its divisor."""
    op = op_of(node)
    if isinstance(op, ops.Elementwise):
        divides = op.function in _DIVIDING and not dtypes.is_float(type_of(node).dtype)
        return [(_A, _B)] if divides else []
    calls = (call for expr in op.expressions() for call in _calls(expr))
    return [call.args for call in calls if call.function in ("floordiv", "mod")]


def _doubtful_divisors(kernel: Kernel) -> dict[Node, set[Expr]]:
    """Those that may be 0, but for sizes that divide coordinates: those are 0 in empty tensors."""
    data = {p.name for p in kernel.parameters if isinstance(p, Scalar)}
    # Nothing runs if a dimension that the grid covers is empty.
    covered = (d.extent for d in kernel.dimensions.values() if kernel.tiles_exactly(d))
    known: dict[str, Interval] = {str(x): (1, math.inf) for x in covered if x.atom}
    ranges: dict[Node, Interval] = {}
    doubts: dict[Node, set[Expr]] = {}
    for node in walk(kernel.body):
        op = op_of(node)
        own = {str(ops.operand(i)): ranges[x] for i, x in enumerate(operands_of(node))}
        ranges[node] = _range(node, list(own.values()), known | own)
        if isinstance(op, ops.Let):
            data.add(op.variable)
            known[op.variable] = ranges[operands_of(node)[0]]
        for dividend, divisor in _divisions(node):
            low, high = divisor.interval(known | own)
            is_of_tiles = isinstance(op, ops.Index) and not dividend.variables.isdisjoint(own)
            is_by_data = not divisor.variables.isdisjoint({*data, *own})
            if low <= 0 <= high and (is_of_tiles or is_by_data or divisor == index.ZERO):
                doubts.setdefault(node, set()).add(divisor)
    return doubts


_AS_INDEX = {
    f.ADD: _A + _B,
    f.SUB: _A - _B,
    f.MUL: _A * _B,
    f.NEG: -_A,
    f.MAXIMUM: index.maximum(_A, _B),
    f.MINIMUM: index.minimum(_A, _B),
}


def _range(node: Node, operands: Sequence[Interval], known: Mapping[str, Interval]) -> Interval:
    op, anything = op_of(node), (-math.inf, math.inf)
    if not node.meta["type"] or dtypes.is_float(type_of(node).dtype):
        return anything
    found = anything
    if isinstance(op, ops.Constant):
        found = op.value, op.value
    elif isinstance(op, ops.Index):
        found = op.expr.interval(known)
    elif isinstance(op, ops.Elementwise) and op.function in _AS_INDEX:
        found = _AS_INDEX[op.function].interval(known)
    elif isinstance(op, ops.Broadcast | ops.Squeeze | ops.Cast):
        found = operands[0]
    low, high = dtypes.limits(type_of(node).dtype)
    return found if low <= found[0] and found[1] <= high else (low, high)


def _any(truths: Iterable[Expr]) -> Expr:
    return reduce(index.maximum, truths, index.ZERO)


def _spread(expr: Expr, poisoned: Mapping[str, Expr], divisors: Mapping[Expr, Expr]) -> Expr:
    """Where the expression is poisoned: by a variable, or by a divisor that is 0 and present."""

    def of_atom(atom: index.Atom) -> Expr:
        if not isinstance(atom, Call):
            return poisoned.get(atom.name, index.ZERO)
        parts = [_spread(arg, poisoned, divisors) for arg in atom.args]
        if atom.function == "select":
            return _any([parts[0], index.select(atom.args[0], *parts[1:])])
        if atom.function in ("floordiv", "mod") and atom.args[1] in divisors:
            parts.append(index.equal(atom.args[1], 0) * divisors[atom.args[1]])
        return _any(parts)

    return _any(map(of_atom, dict.fromkeys(atom for atoms, _ in expr.terms for atom in atoms)))


class _Operands(list[Node]):
    """Those of an index expression that is being built."""

    def truth(self, node: Node) -> Expr:
        if node not in self:
            self.append(node)
        return index.less(0, ops.operand(self.index(node)))


class _Poisoner(Rewriter):
    def __init__(self, kernel: Kernel, doubts: Mapping[Node, set[Expr]]) -> None:
        super().__init__()
        self.kernel, self.doubts, self.sources = kernel, doubts, sources_in(kernel.body)
        self.lets = lets_in(kernel.body)
        self.lines = self._lines()
        self.in_divisors = self._in_divisors()
        self.poison: dict[Node, Poison] = {}
        self.present: dict[Node, Node] = {}
        """False where a value comes from a masked element."""

    def _named(self, node: Node) -> dict[str, Node]:
        """What the variables in its expressions stand for."""
        op = op_of(node)
        named = {name: self.lets[name] for name in sorted(op.variables & {*self.lets})}
        operands = operands_of(node) if isinstance(op, _ELEMENTWISE | ops.Access) else ()
        return named | {str(ops.operand(i)): x for i, x in enumerate(operands)}

    def _lines(self) -> dict[Node, dict[Line, None]]:
        """The lines that may poison each value, in a fixed order."""
        lines: dict[Node, dict[Line, None]] = {node: {} for node in self.sources}
        before = -1
        while before != (count := sum(map(len, lines.values()))):
            before = count
            for node, sources in self.sources.items():
                if not op_of(node).writes:
                    for source in sources:
                        lines[node] |= lines[source]
                    if node in self.doubts:
                        lines[node][location_of(node)] = None
        return lines

    def _in_divisors(self) -> set[Node]:
        found: set[Node] = set()
        for node in reversed(self.sources):
            named = self._named(node)
            used = index.variables_in(self.doubts.get(node, ()))
            found.update(named[name] for name in used & named.keys())
            if node in found and isinstance(op_of(node), _ELEMENTWISE | _MOVING):
                found.update(self.sources[node])
        return found

    def visit(self, node: Node, operands: list[Node]) -> Node:
        op = op_of(node)
        if isinstance(op, ops.Nested):
            return self._nested(node, op, operands)
        if isinstance(op, ops.Access) and op.writes:
            self._check_access(node, op, operands)
        new = self.copy(node, op, operands)
        if isinstance(op, ops.Result):
            slots = self._poison_slots(operands_of(node)[0])
            self.poison[node] = {
                line: self.add(ops.Result(position, kind), *operands)
                for position, (own, line, kind) in slots.items()
                if own == op.position
            }
        elif not op.writes:
            self.poison[node] = {line: self._poison(node, line) for line in self.lines[node]}
        if node in self.in_divisors and (present := self._presence(node)):
            self.present[node] = present
        return new

    # Masked elements

    def _presence(self, node: Node) -> Node | None:
        op, operands = op_of(node), [self.new[x] for x in operands_of(node)]
        if isinstance(op, ops.Read):
            bounded = {(ops.coordinate(dim), limit) for dim, limit in op.bounds}
            axes = zip(op.index, self.kernel.memories[op.memory].shape, strict=True)
            inside = (
                index.less(-1, i) * index.less(i, n) for i, n in axes if (i, n) not in bounded
            )
            touched = _wanted(op) * index.product(inside)
            return None if touched == index.ONE else self._truth(touched, operands)
        found = [self.present[x] for x in self.sources[node] if x in self.present]
        if not found or not isinstance(op, _ELEMENTWISE | _MOVING):
            return None
        if isinstance(op, ops.Select):
            sides = (self.present.get(x) or self._constant(True) for x in operands_of(node)[1:])
            return self.add(op, operands[0], *sides)
        present = self._joined(f.AND, found)
        return self.add(op, present) if isinstance(op, ops.Squeeze | ops.Take) else present

    # Poison

    def _constant(self, value: bool) -> Node:
        return self.add(ops.Constant(str(int(value)), dtypes.i1))

    def _truth(self, expr: Expr, operands: Sequence[Node]) -> Node:
        return self.add(ops.Index(expr, dtypes.i1), *operands)

    def _joined(self, function: f.Function, truths: Sequence[Node]) -> Node:
        return reduce(lambda a, b: self.add(ops.Elementwise(function), a, b), truths)

    def _of(self, node: Node, line: Line) -> Node:
        return self.poison.get(node, {}).get(line) or self._constant(False)

    def _variables(self, node: Node, line: Line, operands: _Operands) -> dict[str, Expr]:
        """Where each variable of the node's expressions is poisoned."""
        used = {name: x for name, x in self._named(node).items() if name in op_of(node).variables}
        found = {name: self.poison.get(x, {}).get(line) for name, x in used.items()}
        return {name: operands.truth(x) for name, x in found.items() if x}

    def _own_divisors(self, node: Node, line: Line, operands: _Operands) -> dict[Expr, Expr]:
        """Where each doubtful divisor is present."""
        named, found = self._named(node), {}
        for divisor in sorted(self.doubts.get(node, ()), key=str):
            parts = (self.present.get(named[x]) for x in sorted(divisor.variables & named.keys()))
            found[divisor] = index.product(operands.truth(x) for x in parts if x)
        return found if line == location_of(node) else {}

    def _in_expressions(self, node: Node, line: Line, operands: _Operands) -> Expr:
        facts = self._variables(node, line, operands), self._own_divisors(node, line, operands)
        return _any(_spread(expr, *facts) for expr in op_of(node).expressions())

    def _poison(self, node: Node, line: Line) -> Node:
        op, old = op_of(node), operands_of(node)
        if isinstance(op, ops.Index | ops.Read):
            operands = _Operands(self.new[x] for x in old)
            return self._truth(self._in_expressions(node, line, operands), operands)
        parts = [self.poison[x][line] for x in old if line in self.poison.get(x, ())]
        if isinstance(op, ops.Select):
            chosen = self.add(op, self.new[old[0]], *(self._of(x, line) for x in old[1:]))
            parts = [self._of(old[0], line), chosen]
        elif isinstance(op, ops.Squeeze | ops.Take):
            parts = [self.add(op, x) for x in parts]
        elif isinstance(op, ops.ReductionLike):
            count = 2 if isinstance(op, ops.Mma) else len(old)
            reduced = (self.poison[x][line] for x in old[:count] if line in self.poison.get(x, ()))
            parts = [self._reduced(op, x) for x in reduced]
            parts += (self._of(x, line) for x in old[count:])
        elif node in self.doubts and line == location_of(node):
            zero = self.add(ops.Constant("0", type_of(node).dtype))
            is_zero = self.add(ops.Elementwise(f.EQ), self.new[old[1]], zero)
            parts.append(self._joined(f.AND, [is_zero, *filter(None, [self.present.get(old[1])])]))
        if op.variables:
            parts.append(self._truth(self._in_expressions(node, line, lets := _Operands()), lets))
        return self._joined(f.OR, parts or [self._constant(False)])

    def _reduced(self, op: ops.ReductionLike, poison: Node) -> Node:
        if not isinstance(op, ops.Scan):
            op = ops.Reduce(op.dim, op.limit, f.SUM, block=op.block)
        count = self.add(op, self.add(ops.Cast(dtypes.i32), poison))
        return self.add(ops.Cast(dtypes.i1), count)

    # Where poison is used

    def _lines_into(self, node: Node, sources: Iterable[Node]) -> Iterable[Line]:
        own = [location_of(node)] if node in self.doubts else []
        return dict.fromkeys([*(line for x in sources for line in self.poison.get(x, ())), *own])

    def _check(
        self, line: Line, fails: Expr, operands: Sequence[Node], like: ops.Access | None = None
    ) -> None:
        dims, bounds = (like.dims, like.bounds) if like else ((), ())
        if fails == index.ZERO:
            return
        before, self.location = self.location, line
        self.add(ops.Check.of(dims, bounds, fails, _PROBLEM, _CURE), *operands)
        self.location = before

    def _check_access(self, node: Node, op: ops.Access, new: list[Node]) -> None:
        """A poisoned condition or bound might have let the access happen, so it masks nothing."""
        named = self._named(node)
        doubted = {name for name, x in named.items() if self.poison.get(x)}
        bounds = [(dim, limit) for dim, limit in op.bounds if not limit.variables & doubted]
        if op.memory not in self.kernel.buffers and isinstance(op, ops.Write):
            # Padding passes through an allocation.
            dims = (self.kernel.dimensions[dim] for dim in op.dims)
            bounds += ((d.name, d.extent) for d in dims if d.tile * d.waves > 1)
        for line in self._lines_into(node, named.values()):
            operands = _Operands(new[: len(new) - isinstance(op, ops.Store)])
            fails = self._in_expressions(node, line, operands)
            if isinstance(op, ops.Store) and line in self.poison.get(operands_of(node)[-1], ()):
                fails = _any([fails, operands.truth(self.poison[operands_of(node)[-1]][line])])
            opened = {
                name: index.select(
                    _any(map(operands.truth, self.poison[named[name]].values())),
                    1,
                    index.var(name, signed=True),
                )
                for name in sorted(op.when.variables & doubted)
            }
            in_condition = _spread(op.when, {}, self._own_divisors(node, line, operands))
            fails = _any([fails * index.less(0, op.when.substitute(opened)), in_condition])
            self._check(line, fails, operands, replace(op, bounds=tuple(bounds)))

    def _check_value(self, value: Node) -> None:
        for line, poison in self.poison.get(value, {}).items():
            self._check(line, (operands := _Operands()).truth(poison), operands)

    def _poison_slots(self, loop: Node) -> dict[int, tuple[int, Line, TileType]]:
        """By position, the carried values that are added: whose poison each is, and from where."""
        carried = carried_of(loop)
        slots = (
            (position, line, TileType(type_of(slot).dims, dtypes.i1))
            for position, slot in enumerate(carried)
            for line in self.lines[slot]
        )
        return dict(enumerate(slots, start=len(carried)))

    def _nested(self, node: Node, op: ops.Nested, operands: list[Node]) -> Node:
        for line in self._lines_into(node, self._named(node).values()):
            self._check(line, self._in_expressions(node, line, lets := _Operands()), lets)
        slots, carried = self._poison_slots(node), carried_of(node)
        first = [self._of(operands_of(node)[own], line) for own, line, _ in slots.values()]
        if isinstance(op, ops.While):
            self._check_value(operands_of(node)[0])
        with self.region() as body:
            for slot in carried:
                self.new[slot] = self.add(op_of(slot))
            for position, (own, line, kind) in slots.items():
                poison = self.add(ops.Carried(position, kind))
                self.poison.setdefault(carried[own], {})[line] = poison
            self.visit_all(
                n for n in op.body.nodes if not isinstance(n.target, ops.Carried | ops.Yield)
            )
            last = yielded_of(node)
            if isinstance(op, ops.While):
                self._check_value(last[0])
            more = [self._of(last[own], line) for own, line, _ in slots.values()]
            self.add(ops.Yield(), *(self.new[x] for x in last), *more)
        self.follow(node)
        return self.add(replace(op, body=body), *operands, *first)


def _wanted(op: ops.Access) -> Expr:
    below = (index.less(ops.coordinate(dim), limit) for dim, limit in op.bounds)
    return index.less(0, op.when) * index.product(below)
