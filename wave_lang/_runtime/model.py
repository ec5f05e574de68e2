"""`load`, and what it returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from wave_lang._runtime.iree_drivers import driver_named
from wave_lang._runtime.programs import open_program
from wave_lang._runtime.session import Session, Shared, shared_by_sessions
from wave_lang._runtime.threads import threads_for
from wave_lang._runtime.vmfb import Source
from wave_lang.errors import ArgumentError, LoadError, OptionError


class LoadedModel:
    """Called like the model that was exported. Only `load` and `session` make one.

    `functions` has each entry point by its name, and so has an attribute, which hides any method of
    that name. They share their state.
    """

    def __init__(self, session: Session) -> None:
        self.functions: Mapping[str, Callable[..., Any]] = {
            name: partial(session.call, own) for name, own in session.shared.functions.items()
        }
        vars(self).update({**self.functions, "functions": self.functions})
        self.__session = session
        only, *others = self.functions.values()
        self.__main = self.functions.get("main") if others else only

    def __getattr__(self, name: str) -> Callable[..., Any]:
        known = ", ".join(vars(self).get("functions", ()))
        raise AttributeError(f"the model has no function '{name}', only {known}")

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if self.__main is None:
            raise ArgumentError(
                f"the model has the functions {', '.join(self.functions)}, and none is main",
                f"call one by its name, as in model.{next(iter(self.functions))}(...)",
            )
        return self.__main(*args, **kwargs)

    def session(self, *, seed: int | None = None) -> LoadedModel:
        """The same weights, with state of its own, which starts as it was exported."""
        return LoadedModel(Session(self.__session.shared, seed))

    def reset(self) -> None:
        """Puts its state back as it was exported, and starts the numbers of its `seed` again."""
        self.__session.reset()


def _source_of(source: Any) -> tuple[Source, str]:
    if isinstance(source, str | os.PathLike):
        return Path(source), os.fspath(source)
    try:
        data = memoryview(source)
    except TypeError:
        raise LoadError(
            f"load cannot read a {type(source).__name__}",
            "give a path, bytes, or compile(None).map_memory()",
        ) from None
    return data.cast("B") if data.contiguous and data.nbytes else data.tobytes(), "the VMFB"


def open_shared(
    source: Source, what: str, parameters: object, threads: int | None, is_mapped: bool
) -> Shared:
    chosen = threads_for(threads)
    program = open_program(source, what, parameters, chosen, is_mapped)
    signature = next(iter(program.contents.signatures.values()))
    if threads is not None and not driver_named(signature.driver).is_hosted:
        raise OptionError(f"threads is given, but {what} is for {signature.gpu}", "leave it out")
    return shared_by_sessions(program, chosen, what)


def load(
    source: str | os.PathLike[str] | bytes | memoryview,
    *,
    parameters: object = None,
    threads: int | None = None,
    mmap: bool = False,
    seed: int | None = None,
) -> LoadedModel:
    """Load a VMFB that `export(...).compile(...)` wrote, from a path or from memory.

    External weights come from `parameters`: a path, an archive, a module, a state dict, a list of
    those, or a dict of those by scope. The model keeps a copy, so they may change afterwards.

    A call has up to `threads`. With `mmap` the file is read in place, where processes share it, and
    must not change. A `seed` makes the model's random numbers repeat.

    The file holds machine code, so load only what you would run as a program.
    """
    if not isinstance(mmap, bool):
        raise OptionError(f"mmap is {mmap!r}", "give True or False")
    return LoadedModel(Session(open_shared(*_source_of(source), parameters, threads, mmap), seed))
