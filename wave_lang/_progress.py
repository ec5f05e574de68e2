"""Shows on a terminal what a long job is doing."""

from __future__ import annotations

import importlib.util
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

_T = TypeVar("_T")
_doing: ContextVar[list[str] | None] = ContextVar("doing", default=None)
"""From the job down to its current step."""


def is_visible() -> bool:
    is_terminal = getattr(sys.stderr, "isatty", bool)()
    return bool(is_terminal and importlib.util.find_spec("rich"))


@contextmanager
def step(doing: str, delay: float = 2) -> Iterator[None]:
    """The outermost has a spinner and a clock, from that many seconds on until it ends."""
    if (steps := _doing.get()) is not None:
        steps.append(doing)
        try:
            yield
        finally:
            steps.pop()
    elif is_visible():
        with _display([doing], delay):
            yield
    else:
        yield


@contextmanager
def _display(steps: list[str], delay: float) -> Iterator[None]:
    from rich.console import Console, RenderableType
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    start, spinner, token = time.monotonic(), Spinner("dots"), _doing.set(steps)

    def line() -> RenderableType:
        seconds = time.monotonic() - start
        spinner.text = Text(f"{': '.join(dict.fromkeys(steps))} ({seconds:.0f} s)")
        return spinner if seconds >= delay else ""

    console = Console(stderr=True)
    try:
        with Live(console=console, transient=True, redirect_stdout=False, get_renderable=line):
            yield
    finally:
        _doing.reset(token)


def counted(doing: str, items: Sequence[_T]) -> Iterator[_T]:
    """Within a step, the items, with how far they have got."""
    steps = _doing.get() or []
    depth = len(steps)
    for number, item in enumerate(items, 1):
        steps[depth:] = [f"{doing}, {number} of {len(items)}"]
        yield item
    del steps[depth:]
