"""A program with state of its own, and the turns that calls take at that state."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Mapping
from typing import NamedTuple

from wave_lang._runtime.backend import Entry, Program
from wave_lang._runtime.caller import Caller
from wave_lang._runtime.seeds import seeds_from
from wave_lang._runtime.threads import Threads
from wave_lang.errors import LaunchError


class Function(NamedTuple):
    caller: Caller
    entry: Entry
    is_random: bool


class Shared(NamedTuple):
    """What the sessions of one loaded model have in common."""

    program: Program
    functions: Mapping[str, Function]
    threads: Threads
    what: str


def shared_by_sessions(program: Program, threads: Threads, what: str) -> Shared:
    functions = {}
    for name, signature in program.contents.signatures.items():
        caller = Caller(signature, what)
        entry = program.entry(name, caller, threads, what)
        functions[name] = Function(caller, entry, name in program.contents.random)
    return Shared(program, functions, threads, what)


class Session:
    def __init__(self, shared: Shared, seed: int | None) -> None:
        self.shared, self._seed = shared, seed
        self.turn, self._is_in_call = threading.RLock(), False
        self.reset()
        if self._state is not None:
            with _FORKING:
                _WITH_STATE.add(self)

    def reset(self) -> None:
        program, _, threads, what = self.shared
        seeds, state = seeds_from(self._seed), program.new_state(threads, what)
        with self.turn:
            self._next_seed, self._state = seeds, state

    def call(self, function: Function, /, *args: object, **kwargs: object) -> object:
        caller, entry, is_random = function
        arguments = caller.flatten(args, kwargs)
        if self._state is None:
            return caller.unflatten(
                entry(arguments, None, self._next_seed() if is_random else None)
            )
        with self.turn:
            if self._is_in_call:
                raise LaunchError(
                    f"{self.shared.what} is called by a signal's handler, in the midst of a call",
                    "give the handler a session() of its own",
                )
            try:
                self._is_in_call = True
                results = entry(arguments, self._state, self._next_seed() if is_random else None)
            finally:
                self._is_in_call = False
        return caller.unflatten(results)


_WITH_STATE: weakref.WeakSet[Session] = weakref.WeakSet()
_FORKING = threading.RLock()
_held: list[Session] = []


def _await_calls() -> None:
    """A fork waits for the calls that are changing state, so that the child gets all of it."""
    _FORKING.acquire()
    for session in list(_WITH_STATE):
        session.turn.acquire()
        _held.append(session)


def _resume_calls() -> None:
    while _held:
        _held.pop().turn.release()
    _FORKING.release()


os.register_at_fork(
    before=_await_calls, after_in_parent=_resume_calls, after_in_child=_resume_calls
)
