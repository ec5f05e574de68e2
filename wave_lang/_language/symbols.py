"""Symbols as users write them, in sympy, and their conversion to index expressions."""

import functools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, TypeAlias

import sympy

from wave_lang._codegen import limits
from wave_lang._ir import index
from wave_lang._ir.index import ONE, Expr
from wave_lang._location import Location, caller
from wave_lang.errors import ConstraintError, MissingSymbolError, UnsupportedError

IndexSymbol: TypeAlias = sympy.Symbol
IndexExpr: TypeAlias = sympy.Expr
IndexLike: TypeAlias = sympy.Expr | int


def index_symbol(name: str) -> IndexSymbol:
    """The symbol of this name. It stands for a whole number that is 0 or more."""
    return sympy.Symbol(name, integer=True, nonnegative=True)


class _SymbolNamespace:
    """`sym.M` is `index_symbol("M")`."""

    def __getattr__(self, name: str) -> IndexSymbol:
        if name.startswith("__"):
            raise AttributeError(name)
        return index_symbol(name)


sym = _SymbolNamespace()


def get_workgroup_symbol(i: int) -> IndexSymbol:
    """The id of the running workgroup along grid axis `i`."""
    return index_symbol(f"$WG{i}")


GLOBAL_ADDRESS_SPACE = index_symbol("$GLOBAL_ADDRESS_SPACE")
SHARED_ADDRESS_SPACE = index_symbol("$SHARED_ADDRESS_SPACE")
THREAD_IDS = tuple(index_symbol(f"$T{axis}") for axis in range(3))
THREAD_0, THREAD_1, THREAD_2 = THREAD_IDS
DEVICE_IDS = tuple(index_symbol(f"$DD{axis}") for axis in range(3))
MOST_TILE = index_symbol("$MOST_TILE")
"""For the library: how long a tile the target has room for. A CPU has no limit."""
ITER_ARG = "$GET_ITER_ARG_"
LANE = "$lane"
"""The dimension of a tile that has a value for each thread."""


def GET_ITER_ARG(i: int) -> IndexSymbol:
    """Carried value `i`, in the condition of a loop."""
    return sympy.Symbol(f"{ITER_ARG}{i}", integer=True)


Fraction = tuple[Expr, Expr]


class NotAnIndexError(UnsupportedError):
    """The expression is more than integer arithmetic."""


class RepeatedSize(sympy.Symbol):  # type: ignore[misc]
    """A dimension that is written as a number which a later one of its shape has too."""

    size: int


def with_literals(dims: Sequence[Any]) -> list[Any]:
    """Makes dimensions of numbers. Equal ones are told apart from the right, as in `[3', 3]`."""
    found = list(dims)
    places = [i for i, x in enumerate(dims) if isinstance(x, numbers.Integral)]
    for place in (i for i in places if not isinstance(dims[i], bool)):
        size = int(dims[place])
        found[place] = sympy.Integer(size)
        later = sum(dims[i] == size for i in places if i > place)
        if later and size >= 0 and not isinstance(dims[place], sympy.Basic):
            found[place] = RepeatedSize(str(size) + "'" * later, integer=True, nonnegative=True)
            found[place].size = size
    return found


def literal_size(dim: object) -> int | None:
    """That of a dimension which is written as a number."""
    if isinstance(dim, RepeatedSize):
        return dim.size
    return int(dim) if isinstance(dim, numbers.Integral) else None


def dim_name(dim: sympy.Expr) -> str:
    if isinstance(dim, sympy.Symbol):
        return str(dim.name)
    return str(dim) if isinstance(dim, numbers.Integral) else _in_brackets(dim)


@functools.lru_cache(1024)
def _in_brackets(dim: sympy.Expr) -> str:
    return f"({dim})"


def scale_of(dim: sympy.Expr) -> tuple[sympy.Rational, sympy.Expr]:
    """The two factors of a dimension such as `K / 2`. For any other, the first is 1."""
    factor, rest = dim.as_coeff_Mul(rational=True)
    return (factor, rest) if factor > 0 and rest.is_Symbol else (sympy.S.One, dim)


class Resolver:
    """Converts sympy to index expressions, replacing the symbols that have values."""

    def __init__(self, subs: Mapping[str, object]) -> None:
        self.subs: dict[str, object] = {MOST_TILE.name: 1 << 30, **subs}
        self.unresolved: dict[str, Location | None] = {}
        """Each symbol that was met without a value, and where it was first met."""
        self.set_symbols: dict[str, Expr] = {}
        """The values that `set_symbol` has given at this point of the kernel."""
        self.thread: Callable[[int], Expr] | None = None
        """Gives a thread's id along an axis, while the kernel's function runs."""
        self._bound: Mapping[str, Expr] = {}
        self._at: Location | None = None
        self._open: list[str] = []

    def fraction(
        self, value: object, at: Location | None = None, bound: Mapping[str, Expr] | None = None
    ) -> Fraction:
        """A numerator and a denominator. `bound` gives the values of local symbols."""
        self._at, self._open = at or caller(), []
        self._bound = {**self.set_symbols, **(bound or {})}
        try:
            return self._fraction(value)
        except RecursionError:
            raise limits.too_deep(self._at) from None

    def index(
        self, value: object, at: Location | None = None, bound: Mapping[str, Expr] | None = None
    ) -> Expr:
        """The value, rounded down."""
        top, bottom = self.fraction(value, at, bound)
        result = top // bottom
        if not all(-(2**63) <= n < 2**63 for n in (result.offset, *(n for _, n in result.terms))):
            raise NotAnIndexError(
                "multiplied out, an expression has a number of more than 64 bits",
                "make it smaller, or multiply tiles, which wrap",
                self._at,
            )
        return result

    def count(self, value: object, what: str, at: Location | None) -> int:
        """A whole number of at least 1 that must be known when compiling."""
        top, bottom = self.fraction(value, at)
        for name in sorted(top.variables | bottom.variables):
            raise MissingSymbolError(
                f"{what} is {value}, and {name} has no value when compiling",
                f"write a number here, or give {name} in subs and not in dynamic_symbols",
                at,
            )
        if top % bottom != index.ZERO or (top // bottom).offset < 1:
            found = top // bottom if top % bottom == index.ZERO else f"{top}/{bottom}"
            raise ConstraintError(
                f"{what} is {found}" + (f" (from {value})" if str(found) != str(value) else ""),
                "make it a whole number of at least 1",
                at,
            )
        return (top // bottom).offset

    @contextmanager
    def as_if(self, set_symbols: Mapping[str, Expr]) -> Iterator[None]:
        """Use these set symbols for a while, and forget any that are set meanwhile."""
        before, self.set_symbols = self.set_symbols, dict(set_symbols)
        yield
        self.set_symbols = before

    def expand(self, value: object) -> sympy.Basic:
        """The sympy expression with every value from `subs` put in."""
        expr = sympy.sympify(value)
        fixed = self.subs.keys() - self.set_symbols.keys()
        for _ in range(len(self.subs) + 1):
            symbols = expr.free_symbols
            known = {s: self.subs[s.name] for s in symbols if s.name in fixed}
            known |= {s: s.size for s in symbols if isinstance(s, RepeatedSize)}
            if not known:
                break
            expr = sympy.sympify(expr.xreplace(known))
        return expr

    def _whole(self, value: object) -> Expr:
        top, bottom = self._fraction(value)
        return top // bottom

    def _symbol(self, symbol: sympy.Symbol) -> Fraction:
        name = symbol.name
        if name in self._bound:
            return self._bound[name], ONE
        if isinstance(symbol, RepeatedSize):
            return index.wrap(symbol.size), ONE
        if symbol in THREAD_IDS:
            if self.thread is None:
                raise UnsupportedError(
                    f"THREAD_{name[-1]} names a thread, and a tiling is the same for all of them",
                    "use it only inside the kernel's function",
                    self._at,
                )
            before = self._at, self._open, self._bound
            found = self.thread(THREAD_IDS.index(symbol))
            self._at, self._open, self._bound = before
            return found, ONE
        if name.startswith(("$GPR_NUM", "$MMA_")) and name not in self.subs:
            raise UnsupportedError(
                f"{name[1:]} belongs to a lane layout, and each target chooses its own",
                "use tkw.self_index for coordinates",
                self._at,
            )
        if symbol in DEVICE_IDS:
            return index.ZERO, ONE
        if name not in self.subs:
            self.unresolved.setdefault(name, self._at)
            return index.var(name), ONE
        if name in self._open:
            raise MissingSymbolError(
                f"subs defines {name} in terms of itself", f"give {name} a number", self._at
            )
        self._open.append(name)
        result = self._fraction(self.subs[name])
        self._open.pop()
        return result

    def _product(self, factors: Iterable[Expr]) -> Expr:
        total = ONE
        for factor in factors:
            if len(total.terms) * len(factor.terms) > limits.EXPRESSION_FACTORS:
                raise limits.too_long(self._at)
            total = limits.bounded(total * factor, self._at)
        return total

    def _fraction(self, value: object) -> Fraction:
        top, bottom = self._converted(value)
        return limits.bounded(top, self._at), limits.bounded(bottom, self._at)

    def _converted(self, value: Any) -> Fraction:
        if isinstance(value, sympy.Symbol):
            return self._symbol(value)
        if isinstance(value, numbers.Rational) and abs(int(value.numerator)) < 2**63:
            return index.wrap(int(value.numerator)), index.wrap(int(value.denominator))
        if isinstance(value, float | sympy.Float) and float(value).is_integer():
            return self._fraction(int(value))
        if value is sympy.true or value is sympy.false:
            return index.wrap(int(bool(value))), ONE
        if isinstance(value, sympy.Piecewise):
            result = index.ZERO
            for choice, condition in reversed(value.args):
                result = index.select(self._whole(condition), self._whole(choice), result)
                limits.bounded(result, self._at)
            return result, ONE
        if isinstance(value, sympy.Pow) and (power := self.expand(value.exp)).is_Integer:
            if abs(power) > limits.POWER:
                raise limits.too_long(self._at)
            top, bottom = (self._product([x] * abs(power)) for x in self._fraction(value.base))
            return (top, bottom) if power >= 0 else (bottom, top)
        if type(value) in _RULES or type(value) is sympy.Mul:
            try:
                parts = list(map(self._fraction, value.args))
                if type(value) is sympy.Mul:
                    return self._product(x[0] for x in parts), self._product(x[1] for x in parts)
                return _RULES[type(value)](*parts)
            except NotAnIndexError:
                pass  # ceiling(sqrt(N)), say, which is still whole once N has a value
        is_symbolic = isinstance(value, sympy.Basic) and not value.is_Rational
        if is_symbolic and (number := self.expand(value)).is_Rational:
            return self._fraction(number)
        raise NotAnIndexError(
            f"{value!r} is not an expression of 64-bit integers",
            "build it from whole numbers and symbols with + - * / // %, comparisons, "
            "floor, ceiling, Min, Max and Piecewise",
            self._at,
        )


def _add(a: Fraction, b: Fraction) -> Fraction:
    return (a[0] + b[0], a[1]) if a[1] == b[1] else (a[0] * b[1] + b[0] * a[1], a[1] * b[1])


def _less(a: Fraction, b: Fraction) -> Expr:
    sign = ONE if a[1].interval()[0] >= 0 and b[1].interval()[0] >= 0 else a[1] * b[1]
    return index.less(a[0] * b[1] * sign, b[0] * a[1] * sign)


def _equal(a: Fraction, b: Fraction) -> Expr:
    return index.equal(a[0] * b[1], b[0] * a[1])


def _common(function: Callable[[Expr, Expr], Expr], args: Iterable[Fraction]) -> Fraction:
    """Applies, over a common denominator, a function that commutes with positive scaling."""
    return reduce(lambda a, b: (function(a[0] * b[1], b[0] * a[1]), a[1] * b[1]), args)


def _ceiling(top: Expr, bottom: Expr) -> Expr:
    return index.ceildiv(top, bottom) if bottom.interval()[0] > 0 else -(-top // bottom)


def _truth(a: Fraction) -> Expr:
    low, high = a[0].interval()
    return a[0] if low >= 0 and high <= 1 else 1 - index.equal(a[0], 0)


def all_of(truths: Iterable[Expr]) -> Expr:
    """Their product. Each negation would double its terms, so past a few it becomes one atom."""
    total = ONE
    for truth in truths:
        total *= index.less(0, truth) if len(total.terms) > 32 and truth.offset else truth
    return total


_RULES: dict[type, Callable[..., Fraction]] = {
    sympy.floor: lambda a: (a[0] // a[1], ONE),
    sympy.ceiling: lambda a: (_ceiling(*a), ONE),
    sympy.Abs: lambda a: (index.maximum(a[0], -a[0]), index.maximum(a[1], -a[1])),
    sympy.Lt: lambda a, b: (_less(a, b), ONE),
    sympy.Gt: lambda a, b: (_less(b, a), ONE),
    sympy.Le: lambda a, b: (1 - _less(b, a), ONE),
    sympy.Ge: lambda a, b: (1 - _less(a, b), ONE),
    sympy.Eq: lambda a, b: (_equal(a, b), ONE),
    sympy.Ne: lambda a, b: (1 - _equal(a, b), ONE),
    sympy.Not: lambda a: (1 - _truth(a), ONE),
    sympy.ITE: lambda c, a, b: (index.select(c[0], a[0], b[0]), ONE),
}
_RULES |= {  # of a list of operands
    sympy.Add: lambda *args: reduce(_add, args),
    sympy.Mod: lambda *args: _common(Expr.__mod__, args),
    sympy.Min: lambda *args: _common(index.minimum, args),
    sympy.Max: lambda *args: _common(index.maximum, args),
    sympy.And: lambda *args: (all_of(map(_truth, args)), ONE),
    sympy.Or: lambda *args: (reduce(index.maximum, map(_truth, args)), ONE),
}
