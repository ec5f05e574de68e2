"""Gives symbols their values where a kernel's Python code tests them.

To sympy, every symbol is true and unequal to every number, and its own algorithms rely on that. So
while a kernel is traced its methods are wrapped, and answer by value when the user's code asks.
"""

import numbers
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

import sympy
from sympy.logic.boolalg import Boolean, BooleanAtom

from wave_lang._language import bytecode
from wave_lang._language.bytecode import Owner, Term, owner_of
from wave_lang._language.symbols import Resolver
from wave_lang._location import Location
from wave_lang.errors import KernelError, MissingSymbolError

Method = Callable[..., Any]

_VALUES: ContextVar[tuple[Resolver, Mapping[str, object]] | None] = ContextVar(
    "values", default=None
)


@contextmanager
def by_value(
    functions: Iterable[object], resolver: Resolver, more: Mapping[str, object]
) -> Iterator[None]:
    """While the functions run, tests take the resolver's values and those in `more`."""
    if all(owner_of(getattr(x, "__globals__", {})) is Owner.COMPILER for x in functions):
        yield  # wrapping takes longer than tracing a small kernel
        return
    token = _VALUES.set((resolver, more))
    try:
        with _WRAPPERS.installed():
            yield
    finally:
        _VALUES.reset(token)


def _asker() -> FrameType | None:
    """The user's frame, if that is what called the wrapper that calls this."""
    frame: FrameType | None = sys._getframe(2)
    while frame and (owner := owner_of(frame.f_globals)) is not Owner.COMPILER:
        if owner is Owner.USER:
            return frame if _VALUES.get() else None
        frame = frame.f_back
    return None


def _is_symbolic(x: object) -> bool:
    return isinstance(x, sympy.Expr | Boolean) and bool(x.free_symbols)


def _is_number(x: object) -> bool:
    return isinstance(x, numbers.Real | sympy.Number | BooleanAtom)


def _value(expr: sympy.Basic, frame: FrameType) -> object:
    """A number, which is 0 or 1 for a predicate."""
    values = _VALUES.get()
    assert values is not None
    resolver, more = values
    subs = {
        name: int(x) if isinstance(x, bool) else x for name, x in {**more, **resolver.subs}.items()
    }
    known = Resolver(subs)
    known.set_symbols = resolver.set_symbols
    value = known.expand(expr)
    at = Location(frame.f_code.co_filename, frame.f_lineno)
    for name in sorted(symbol.name for symbol in value.free_symbols):
        if name.startswith("$operand"):
            raise KernelError(
                f"Python cannot determine truth values of {expr}, which stands for a tile",
                "in apply_expr, use sympy.Eq, Ne, Piecewise, Min and Max, and & and |",
                at,
            )
        cure = "choose with tkw.select or tkw.conditional, and compare with sympy.Eq or sympy.Ne"
        if not name.startswith("$") and name not in resolver.set_symbols:
            cure = f"give {name} in subs and not in dynamic_symbols; or {cure}"
        problem = f"Python needs the value of {expr} here, and {name} has none while tracing"
        raise MissingSymbolError(problem, cure, at)
    return _plain(value)


def _plain(number: object) -> object:
    """sympy's own numbers are unequal to Python's if one is a float and the other is not."""
    if isinstance(number, BooleanAtom):
        return bool(number)
    if isinstance(number, sympy.Basic):
        return int(number) if number.is_Integer else float(number)
    return number


def _truth(original: Method | None) -> Method:
    def truth(self: sympy.Basic) -> bool:
        if (frame := _asker()) and _is_symbolic(self):
            return bool(_value(self, frame))
        return original(self) if original else not isinstance(self, Sized) or len(self) > 0

    return truth


def _conversion(original: Method | None, kind: Callable[[Any], object]) -> Method:
    """For `range(N)`, `int(N)` and `math.sqrt(N)`."""

    def convert(self: sympy.Basic) -> object:
        if (frame := _asker()) and _is_symbolic(self):
            return kind(_value(self, frame))
        if original is None:
            raise TypeError(f"{type(self).__name__!r} object cannot be interpreted as an integer")
        return original(self)

    return convert


def _comparison(original: Method, is_equality: bool) -> Method:
    def compare(self: sympy.Basic, other: object) -> object:
        if self is not other and (frame := _asker()):
            for expr, number in ((self, other), (other, self)):
                if _is_number(number) and _is_symbolic(expr):
                    return bool(_value(expr, frame) == _plain(number)) == is_equality
        return original(self, other)

    return compare


def _hash(original: Method) -> Method:
    """A set or a dict compares only keys that hash alike, so `N in {1, 2}` needs its value's."""

    def hashed(self: sympy.Basic) -> object:
        if (frame := _asker()) and frame is sys._getframe(1) and _is_symbolic(self):
            collection = bytecode.uses_of(frame.f_code).lookups.get(frame.f_lasti)
            keys = list(_leaves(_evaluated(collection, frame)))
            if any(map(_is_number, keys)) and not any(map(_is_symbolic, keys)):
                return hash(_value(self, frame))
        return original(self)

    return hashed


def _leaves(keys: object) -> Iterator[object]:
    for key in keys if isinstance(keys, Mapping | set | frozenset | tuple) else ():
        yield from _leaves(key) if isinstance(key, tuple) else [key]


def _evaluated(term: Term, frame: FrameType) -> object:
    """None, unless it is had without a call."""
    match term:
        case bytecode.Constant(value):
            return value
        case bytecode.Name(name, is_global):
            return (frame.f_globals if is_global else frame.f_locals).get(name)
        case bytecode.Attribute(base, name):
            return getattr(_evaluated(base, frame), name, None)
        case bytecode.Item(base, key) if isinstance(table := _evaluated(base, frame), Mapping):
            return table.get(_evaluated(key, frame))
        case bytecode.Keys(keys):
            return tuple(_evaluated(key, frame) for key in keys)
    return None


class _Wrappers:
    """They are in place for as long as any thread is tracing."""

    def __init__(self) -> None:
        self.lock, self.traces = threading.Lock(), 0
        self.methods: dict[tuple[type, str], tuple[Method | None, Method]] = {}
        """The original, if the class has one of its own, and its wrapper."""
        for kind in (sympy.Expr, Boolean, sympy.Rel):
            original = vars(kind).get("__bool__")
            self.methods[kind, "__bool__"] = original, _truth(original)
        for kind in (sympy.Basic, sympy.Expr, sympy.Integer, sympy.Rational, sympy.Float):
            for name in vars(kind).keys() & {"__eq__", "__ne__"}:
                original = vars(kind)[name]
                self.methods[kind, name] = original, _comparison(original, name == "__eq__")
        for name, convert in (
            ("__index__", operator.index),
            ("__int__", int),
            ("__float__", float),
        ):
            original = vars(sympy.Expr).get(name)
            self.methods[sympy.Expr, name] = original, _conversion(original, convert)
        for kind in (sympy.Basic, sympy.Expr):
            if original := vars(kind).get("__hash__"):
                self.methods[kind, "__hash__"] = original, _hash(original)
        # With this, PyTorch takes a symbol as `dim`, and hands `torch.sum(x, N)` to the tile.
        self.methods[sympy.Expr, "__torch_function__"] = None, lambda *_, **__: NotImplemented

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self.lock:
            self.traces += 1
            if self.traces == 1:
                for (kind, name), (_, wrapper) in self.methods.items():
                    setattr(kind, name, wrapper)
        try:
            yield
        finally:
            with self.lock:
                self.traces -= 1
                if not self.traces:
                    self._restore()

    def _restore(self) -> None:
        for (kind, name), (original, _) in self.methods.items():
            if original:
                setattr(kind, name, original)
            else:
                delattr(kind, name)


_WRAPPERS = _Wrappers()
