"""The conditions of an access. Each is an expression that must be below 0, in one normal form."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from wave_lang._ir import index, ops
from wave_lang._ir.index import Call, Expr, Interval, Var

Known = Mapping[str, Interval]
NEVER = index.ZERO


def normal(guard: Expr) -> Expr:
    """Divides by what the terms share, so that neighbours in a vector get the same guard."""
    factor = math.gcd(*(factor for _, factor in guard.terms)) or 1
    return Expr(((m, c // factor) for m, c in guard.terms), guard.offset // factor)


def needed(guards: Iterable[Expr], known: Known | None = None) -> tuple[Expr, ...]:
    """Without those that always hold. Of two that differ by a number, the stricter stays."""
    kept: dict[object, Expr] = {}
    for guard in map(normal, guards):
        low, high = guard.interval(known)
        if low >= 0:
            return (NEVER,)
        if high >= 0 and guard.offset >= kept.get(guard.terms, guard).offset:
            kept[guard.terms] = guard
    return tuple(kept.values())


def split(when: Expr) -> tuple[Expr, ...]:
    """The guards of a predicate."""
    if len(when.terms) == 1 and not when.offset:
        atoms = when.terms[0][0]
        tests = [a.args for a in atoms if isinstance(a, Call) and a.function == "lt"]
        rest = tuple(a for a in atoms if not isinstance(a, Call) or a.function != "lt")
        return needed([*(a - b for a, b in tests), *([Expr([(rest, -1)])] if rest else [])])
    return needed([-when])


def predicate(guards: Iterable[Expr]) -> Expr:
    return index.product(index.less(guard, 0) for guard in guards)


def both(when: Expr, *more: Expr) -> Expr:
    return predicate(needed([*split(when), *more]))


def below(dim: str, limit: Expr | int) -> Expr:
    return ops.coordinate(dim) - limit


def tightened(expr: Expr, known: Known) -> Expr:
    """The same value, without the choices and divisions that the known ranges decide."""

    def call(function: str, *values: Expr | int) -> Expr:
        args = list(map(index.wrap, values))
        a, b = args[0], args[-1]
        if function in ("min", "max", "lt"):
            low, high = (a - b).interval(known)
            if high < 0 or low >= 0:
                smaller, larger = (a, b) if high < 0 else (b, a)
                return {"min": smaller, "max": larger, "lt": index.wrap(int(high < 0))}[function]
        if function in ("floordiv", "mod") and (by := b.value or 0) > 0:
            whole = Expr(((m, c // by) for m, c in a.terms if c % by == 0), a.offset // by)
            low, high = (rest := a - whole * by).interval(known)
            if low >= 0 and high < by:
                return rest if function == "mod" else whole
        return index.FUNCTIONS[function](*args)

    def variable(v: Var) -> Expr | int:
        low, high = known.get(v.name, (0, 1))
        return int(low) if low == high else index.var(v.name, v.signed)

    return index.wrap(expr.fold(variable, call)) if expr.terms else expr
