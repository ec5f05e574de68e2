"""What a loaded model needs of whatever runs it: our launcher on a CPU, or IREE's runtime."""

from __future__ import annotations

from typing import Any, Protocol

from wave_lang._runtime.caller import Caller
from wave_lang._runtime.plan import Contents
from wave_lang._runtime.threads import Threads


class Entry(Protocol):
    def __call__(self, arguments: tuple[object, ...], state: Any, seed: int | None) -> list[Any]:
        """Checks the flat arguments, and gives the flat results."""


class Program(Protocol):
    """Code and weights, which sessions share."""

    contents: Contents

    def new_state(self, threads: Threads, what: str) -> object | None:
        """What one call at a time may have. None, if calls need nothing of the kind."""

    def entry(self, name: str, caller: Caller, threads: Threads, what: str) -> Entry: ...
