"""Integer index expressions, kept as polynomials so that equal sums compare equal.

Division and remainder round down, as in Python and sympy, and a divisor of 0 counts as 1.
Predicates are 0 or 1.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import Any

Interval = tuple[float, float]
_NONE = frozenset[str]()


@dataclass(frozen=True)
class Var:
    name: str
    signed: bool = False

    def __hash__(self) -> int:
        return hash(self.name)

    @cached_property
    def text(self) -> str:
        return self.name

    @cached_property
    def variables(self) -> frozenset[str]:
        return frozenset([self.name])


@dataclass(frozen=True)
class Call:
    """One of `FUNCTIONS`, applied to arguments that did not simplify away."""

    function: str
    args: tuple[Expr, ...]

    def __hash__(self) -> int:
        return hash(self.text)

    @cached_property
    def text(self) -> str:
        return f"{self.function}({', '.join(arg.text for arg in self.args)})"

    @cached_property
    def variables(self) -> frozenset[str]:
        return variables_in(self.args)


Atom = Var | Call
Monomial = tuple[Atom, ...]


class Expr:
    """A sum of `terms`, each a product of atoms with a coefficient, plus `offset`."""

    _variables: frozenset[str] | None = None
    _interval: Interval | None = None

    def __init__(self, terms: Iterable[tuple[Monomial, int]] = (), offset: int = 0) -> None:
        named = [
            (m[0].text if len(m) == 1 else "*".join([a.text for a in m]), m, c)
            for m, c in terms
            if c
        ]
        named.sort()
        parts = [x if c == 1 else f"-{x}" if c == -1 else f"{c}*{x}" for x, _, c in named]
        self.terms = tuple([x[1:] for x in named])
        self._terms_text = " + ".join(parts).replace("+ -", "- ")
        self._set_offset(offset)

    def _set_offset(self, offset: int) -> None:
        self.offset, self.text = offset, self._terms_text
        if not self.terms:
            self.text = str(offset)
        elif offset:
            self.text += f" + {offset}" if offset > 0 else f" - {-offset}"

    def _shifted(self, by: int) -> Expr:
        if not by:
            return self
        shifted = Expr.__new__(Expr)
        shifted.terms, shifted._terms_text = self.terms, self._terms_text
        shifted._set_offset(self.offset + by)
        return shifted

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.text == other.text

    def __add__(self, other: Expr | int) -> Expr:
        other = wrap(other)
        if not other.terms:
            return self._shifted(other.offset)
        if not self.terms:
            return other._shifted(self.offset)
        terms = dict(self.terms)
        for monomial, factor in other.terms:
            terms[monomial] = terms.get(monomial, 0) + factor
        return Expr(terms.items(), self.offset + other.offset)

    def __mul__(self, other: Expr | int) -> Expr:
        if isinstance(other, int):
            if other == 1:
                return self
            return Expr([(m, factor * other) for m, factor in self.terms], self.offset * other)
        if not other.terms:
            return self * other.offset
        if not self.terms:
            return other * self.offset
        terms: dict[Monomial, int] = {}
        for left, a in (*self.terms, ((), self.offset)):
            for right, b in (*other.terms, ((), other.offset)):
                monomial = tuple(sorted(left + right, key=lambda atom: atom.text))
                terms[monomial] = terms.get(monomial, 0) + a * b
        offset = terms.pop(())
        return Expr(terms.items(), offset)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Expr | int) -> Expr:
        return self + -other

    def __rsub__(self, other: int) -> Expr:
        return -self + other

    def __floordiv__(self, other: Expr | int) -> Expr:
        return _divide(self, wrap(other))[0]

    def __mod__(self, other: Expr | int) -> Expr:
        return _divide(self, wrap(other))[1]

    @property
    def value(self) -> int | None:
        """The number, if this is one."""
        return None if self.terms else self.offset

    @property
    def atom(self) -> Atom | None:
        """The atom, if this is nothing more than one."""
        if len(self.terms) == 1 and not self.offset:
            monomial, factor = self.terms[0]
            if len(monomial) == 1 and factor == 1:
                return monomial[0]
        return None

    @property
    def content(self) -> int:
        """The largest number that plainly divides it, or 0 for 0."""
        return math.gcd(self.offset, *(factor for _, factor in self.terms))

    @property
    def variables(self) -> frozenset[str]:
        if self._variables is None:
            own = [x.variables for atoms, _ in self.terms for x in atoms]
            self._variables = own[0] if len(own) == 1 else _NONE.union(*own)
        return self._variables

    def fold(self, variable: Callable[[Var], Any], call: Callable[..., Any]) -> Any:
        """Evaluate over any values that have `+` and `*`. A constant gives a plain int."""
        total: Any = self.offset
        for monomial, factor in self.terms:
            term: Any = factor
            for atom in monomial:
                if isinstance(atom, Var):
                    term = term * variable(atom)
                else:
                    term = term * call(atom.function, *(a.fold(variable, call) for a in atom.args))
            total = total + term
        return total

    def substitute(self, values: Mapping[str, Expr | int]) -> Expr:
        if self.variables.isdisjoint(values):
            return self

        def new(atom: Atom) -> Expr | int:
            if isinstance(atom, Var):
                return values[atom.name] if atom.name in values else _lone(atom)
            return FUNCTIONS[atom.function](*(arg.substitute(values) for arg in atom.args))

        terms: dict[Monomial, int] = {(): self.offset}
        for monomial, factor in self.terms:
            parts = [(monomial, 1)]
            if any(not atom.variables.isdisjoint(values) for atom in monomial):
                changed = wrap(reduce(operator.mul, map(new, monomial)))
                parts = [*changed.terms, ((), changed.offset)]
            for own, count in parts:
                terms[own] = terms.get(own, 0) + count * factor
        offset = terms.pop(())
        return Expr(terms.items(), offset)

    def slope(self, name: str) -> Expr | None:
        """How much this grows when the variable grows by one, or None if that varies."""
        own = [x for x in self.terms if any(name in atom.variables for atom in x[0])]
        if len(own) == 1 and len(own[0][0]) == 1 and isinstance(own[0][0][0], Var):
            return wrap(own[0][1])
        part = Expr(own)
        step = part.substitute({name: var(name) + 1}) - part
        return None if name in step.variables else step

    def interval(self, known: Mapping[str, Interval] | None = None) -> Interval:
        """Bounds on the value, both inclusive and perhaps infinite."""
        if not known and self._interval:
            return self._interval
        low: float = self.offset
        high: float = self.offset
        for monomial, factor in self.terms:
            term: Interval = factor, factor
            for atom in monomial:
                term = _interval_product(term, _atom_interval(atom, known or {}))
            low, high = low + term[0], high + term[1]
        if not known:
            self._interval = low, high
        return low, high


def to_data(expr: Expr) -> list[object]:
    """As lists, numbers and strings, which JSON can hold."""

    def atom(x: Atom) -> list[object]:
        return (
            [x.name, x.signed] if isinstance(x, Var) else [x.function, list(map(to_data, x.args))]
        )

    return [expr.offset, *([factor, *map(atom, monomial)] for monomial, factor in expr.terms)]


def from_data(data: Any) -> Expr:
    def atom(name: str, rest: Any) -> Expr:
        return var(name, rest) if isinstance(rest, bool) else FUNCTIONS[name](*map(from_data, rest))

    terms = (product([int(factor), *(atom(*x) for x in atoms)]) for factor, *atoms in data[1:])
    return sum(terms, wrap(int(data[0])))


def wrap(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else _number(value)


@lru_cache(4096, typed=True)
def _number(value: int) -> Expr:
    return Expr((), value)


@lru_cache(4096)
def var(name: str, signed: bool = False) -> Expr:
    """A variable, taken to be 0 or more unless it is `signed`."""
    return _lone(Var(name, signed))


ZERO, ONE = wrap(0), wrap(1)


def _lone(atom: Atom) -> Expr:
    return Expr([((atom,), 1)])


def _call(function: str, *args: Expr) -> Expr:
    return _lone(Call(function, args))


def _divide(top: Expr, bottom: Expr) -> tuple[Expr, Expr]:
    by = bottom.value
    if by is None or (by == 0 and top.terms):  # which stays in sight of `check_divisors`
        if top == ZERO:
            return ZERO, ZERO
        return _call("floordiv", top, bottom), _call("mod", top, bottom)
    if by < 0:
        quotient, remainder = _divide(-top, -bottom)
        return quotient, -remainder
    by = by or 1
    whole = Expr(((m, c // by) for m, c in top.terms if c % by == 0), top.offset // by)
    rest = top - whole * by
    low, high = rest.interval()
    if low >= 0 and high < by:
        return whole, rest
    common = math.gcd(by, *(factor for _, factor in rest.terms))
    if common > 1:
        reduced = Expr(((m, c // common) for m, c in rest.terms), rest.offset // common)
        quotient, remainder = _divide(reduced, wrap(by // common))
        return whole + quotient, remainder * common + rest.offset % common
    quotient, inner = _call("floordiv", rest, bottom), rest.atom
    if isinstance(inner, Call) and inner.function == "floordiv" and (inner.args[1].value or 0) > 0:
        quotient = inner.args[0] // (inner.args[1] * by)
    return whole + quotient, _call("mod", rest, bottom)


def without_remainders(expr: Expr) -> Expr:
    """The same value, with each remainder by a number written in terms of its quotient."""

    def call(function: str, *args: Expr | int) -> Expr:
        a, b = wrap(args[0]), wrap(args[-1])
        if function == "mod" and b.value:
            return a - a // b * b
        return FUNCTIONS[function](*map(wrap, args))

    return wrap(expr.fold(_lone, call)) if "mod(" in expr.text else expr


def ceildiv(top: Expr | int, bottom: Expr | int) -> Expr:
    """Rounds up. The divisor must be positive."""
    return (wrap(top) + bottom - 1) // bottom


def round_up(value: Expr | int, multiple: Expr | int) -> Expr:
    return ceildiv(value, multiple) * multiple


def variables_in(exprs: Iterable[Expr]) -> frozenset[str]:
    return _NONE.union(*[expr.variables for expr in exprs])


def product(factors: Iterable[Expr | int]) -> Expr:
    return reduce(Expr.__mul__, factors, ONE)


def _extreme(function: str, a: Expr, b: Expr) -> Expr:
    low, high = (a - b).interval()
    if high <= 0 or low >= 0:
        return a if (high <= 0) == (function == "min") else b
    return _call(function, *sorted((a, b), key=repr))


def minimum(a: Expr | int, b: Expr | int) -> Expr:
    return _extreme("min", wrap(a), wrap(b))


def maximum(a: Expr | int, b: Expr | int) -> Expr:
    return _extreme("max", wrap(a), wrap(b))


def less(a: Expr | int, b: Expr | int) -> Expr:
    low, high = (wrap(a) - b).interval()
    return ONE if high < 0 else ZERO if low >= 0 else _call("lt", wrap(a), wrap(b))


def equal(a: Expr | int, b: Expr | int) -> Expr:
    low, high = (wrap(a) - b).interval()
    if low > 0 or high < 0:
        return ZERO
    return ONE if low == high else _call("eq", wrap(a), wrap(b))


def select(condition: Expr, a: Expr | int, b: Expr | int) -> Expr:
    """`a` where the condition is not 0, else `b`."""
    if condition.value is not None or wrap(a) == wrap(b):
        return wrap(b if condition == ZERO else a)
    return _call("select", condition, wrap(a), wrap(b))


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "floordiv": Expr.__floordiv__,
    "mod": Expr.__mod__,
    "min": minimum,
    "max": maximum,
    "lt": less,
    "eq": equal,
    "select": select,
}


def _interval_product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _atom_interval(atom: Atom, known: Mapping[str, Interval]) -> Interval:
    if isinstance(atom, Var):
        return known.get(atom.name, (-math.inf if atom.signed else 0, math.inf))
    if atom.function in ("lt", "eq"):
        return 0, 1
    (a_low, a_high), (b_low, b_high) = (arg.interval(known) for arg in atom.args[-2:])
    if atom.function == "min":
        return min(a_low, b_low), min(a_high, b_high)
    if atom.function == "max":
        return max(a_low, b_low), max(a_high, b_high)
    if atom.function == "select":
        return min(a_low, b_low), max(a_high, b_high)
    if atom.function == "mod":
        return min(0, b_low + 1), max(0, b_high - 1)
    if b_low < 0:
        size = max(abs(a_low), abs(a_high))
        return -size, size
    if b_low == b_high > 0:
        low, high = (x if math.isinf(x) else x // b_low for x in (a_low, a_high))
        return low, high
    return min(a_low, 0), max(a_high, 0)
