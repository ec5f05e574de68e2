"""Finds the specialisation that a call of a generic kernel needs."""

from __future__ import annotations

import collections
import operator
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from wave_lang._language.annotations import MemoryType
from wave_lang._language.definition import Definition
from wave_lang._language.generic import Generic, listed
from wave_lang._language.signature import (
    NO_DEFAULT,
    Constant,
    Declaration,
    Declarations,
    concrete,
    key_of,
)
from wave_lang.errors import KernelWarning

MOST_SPECIALISATIONS = 256
"""That a table keeps. Past it, the oldest goes."""
MOST_VALUES = 16
"""That a constant may take without a warning."""
MISSES = (TypeError, AttributeError, KeyError)
"""What `split` and the table raise for a call that is new, or wrong."""

Splitter = Callable[..., tuple[object, tuple[object, ...]]]


class Entry(NamedTuple):
    function: Callable[..., Any]
    pick: Callable[[tuple[object, ...]], tuple[object, ...]]
    """Its arguments, from the values that `split` gives."""


def _key_parts(p: Declaration, key_function: str) -> list[str]:
    if isinstance(p.annotation, Constant):
        if {*p.annotation.kinds} <= {bool, int, str, type(None)} and not p.annotation.literals:
            return [p.name, f"{p.name}.__class__"]
        return [f"{key_function}({p.name})"]
    tests = [f"{p.name} is None"] * p.is_optional
    tests += [f"{p.name}.dtype"] * bool(p.variable and isinstance(p.annotation, MemoryType))
    return [" or ".join(tests)] if tests else []


def splitter(parameters: Declarations) -> Splitter:
    """A function with these parameters, which returns a key and the values that are no constants.

    It is generated so that Python itself binds keywords and defaults, many times faster than a loop
    would. Only the parameters' names, which are identifiers, go into its text.
    """
    key_function = "key_of" + "_" * max(map(len, parameters), default=0)
    key = "".join(f"{x}, " for p in parameters.values() for x in _key_parts(p, key_function))
    values = "".join(f"{name}, " for name, p in parameters.items() if not p.is_constant)
    split: Splitter = eval(
        f"lambda {listed(parameters)}: (({key}), ({values}))", {key_function: key_of}
    )
    defaulted = [p for p in parameters.values() if p.default is not NO_DEFAULT]
    split.__defaults__ = tuple(p.default for p in defaulted if not p.is_keyword_only)
    split.__kwdefaults__ = {p.name: p.default for p in defaulted if p.is_keyword_only}
    return split


class Table:
    """A repeated call is `key, values = split(...)`, and a look into `entries`."""

    def __init__(self, generic: Generic, without: Collection[str] = ()) -> None:
        self._parameters = {k: p for k, p in generic.parameters.items() if k not in without}
        self.split = splitter(self._parameters)
        self.entries: dict[object, Entry] = {}

    def add(
        self, arguments: Mapping[str, object], function: Callable[..., Any], takes: Iterable[str]
    ) -> None:
        """Calls with such `arguments` will go to `function`, with those that it `takes`."""
        names = [name for name, p in self._parameters.items() if not p.is_constant]
        entry = Entry(function, _picker([names.index(name) for name in takes]))
        constants = {name: concrete(x) for name, x in arguments.items() if name not in names}
        self.entries[self.split(**{**arguments, **constants})[0]] = entry
        for key in list(self.entries)[:-MOST_SPECIALISATIONS]:
            self.entries.pop(key, None)


def _picker(places: Sequence[int]) -> Callable[[tuple[object, ...]], tuple[object, ...]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Recompilations:
    """Warns, once for each, of a constant that keeps taking new values."""

    def __init__(self) -> None:
        self._seen: dict[str, set[object]] = collections.defaultdict(set)

    def note(self, definition: Definition) -> None:
        for name, value in definition.constants.items():
            seen = self._seen[name]
            if len(seen) > MOST_VALUES:
                continue
            seen.add(key_of(value))
            if len(seen) > MOST_VALUES:
                warnings.warn(
                    f"the constant '{name}' of {definition.name} has had {len(seen)} values, "
                    f"and each compiles the kernel again\n  Fix: {_cure(name, value)}",
                    KernelWarning,
                    stacklevel=4,
                )


def _cure(name: str, value: object) -> str:
    if isinstance(value, int | float):
        dtype = "i32" if isinstance(value, int) else "f32"
        return f"annotate it as {name}: tkl.{dtype}, which is passed at run time"
    return "make each value once, and pass the same object again"
