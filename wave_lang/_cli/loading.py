"""One function of a VMFB, which the commands call with flat arguments."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from wave_lang._runtime.model import open_shared
from wave_lang._runtime.seeds import seeds_from
from wave_lang._runtime.session import Shared
from wave_lang._runtime.signature import Signature
from wave_lang._runtime.structure import Structure, UnknownType
from wave_lang.errors import OptionError


class FlatFunction:
    def __init__(self, shared: Shared, name: str, seed: int | None) -> None:
        self.name, self.program, self.threads = name, shared.program, shared.threads.each
        self.caller, self.entry, is_random = shared.functions[name]
        self._state = shared.program.new_state(shared.threads, shared.what)
        self._next_seed = seeds_from(seed) if is_random else lambda: None

    def __call__(self, arguments: tuple[object, ...]) -> list[Any]:
        return self.entry(arguments, self._state, self._next_seed())


def load_function(options: argparse.Namespace, seed: int | None = None) -> FlatFunction:
    shared = open_shared(
        Path(options.file), options.file, options.parameters, options.threads, False
    )
    names = list(shared.functions)
    name = options.function or (names[0] if len(names) == 1 else "main")
    if name not in names:
        raise OptionError(
            f"the model has no function {name}", f"pass --function with one of {', '.join(names)}"
        )
    return FlatFunction(shared, name, seed)


def result_names(signature: Signature) -> list[str]:
    """The keys that lead to each, joined by dots. One without a name is a `result`."""
    try:
        paths = Structure.parse(signature.output_tree).paths()
    except UnknownType:
        paths = [(position,) for position in range(len(signature.outputs))]
    named = (x if x and isinstance(x[0], str) else ("result", *x) for x in paths)
    return [".".join(map(str, path)) for path in named]
