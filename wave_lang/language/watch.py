"""Finds the variables that a kernel's trace depends on, so that rebinding one is noticed."""

from __future__ import annotations

import contextlib
import dis
import inspect
import site
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from wave_lang.launch._native import holds

Watched = tuple[tuple[int, object, object, object], ...]

NEVER_CURRENT: Watched = ((0, {}, "", ...),)
"""Sends every call of a kernel through Python."""


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def watch(function: Callable[..., Any]) -> Watched:
    """The globals and closure cells of the function, and of the user's functions among them."""
    installed = tuple(site.getsitepackages())
    found: dict[tuple[int, str], tuple[Any, str, Any]] = {}
    pending = [function]
    while pending:
        function = pending.pop()
        scope, code = function.__globals__, function.__code__
        variables: list[tuple[Any, str, Any]] = [
            (scope, name, scope[name]) for name in _global_names(code) if name in scope
        ]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the cell is empty
                variables.append((cell, name, cell.cell_contents))
        for holder, name, value in variables:
            is_new = (id(holder), name) not in found
            found[id(holder), name] = holder, name, value
            if is_new and inspect.isfunction(value):
                is_ours = (value.__module__ or "").startswith("wave_lang.")
                if not is_ours and not value.__code__.co_filename.startswith(installed):
                    pending.append(value)
    return tuple((0, *entry) for entry in found.values())


def has_changed(watched: Watched) -> bool:
    return not holds(watched)
