"""The tuning file: for a kernel, a class of sizes and a machine, the choices that were fastest."""

from __future__ import annotations

import fcntl
import json
import numbers
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from wave_lang._codegen.target import CompiledTarget
from wave_lang._files import replacing
from wave_lang._ir import index
from wave_lang._ir.index import Expr
from wave_lang._jit import cache
from wave_lang._language.definition import Definition
from wave_lang.errors import KernelWarning

KIND, FORMAT = "wave-lang tuning", 1
_LARGEST = 1 << 20


@dataclass(frozen=True)
class Choice:
    subs: Mapping[str, int] = field(default_factory=dict)
    blocks: Mapping[str, int] = field(default_factory=dict)
    """The most elements of a dimension in one block."""
    lane: str | None = None

    def applied_to(self, target: CompiledTarget) -> CompiledTarget:
        return target.tuned(self.blocks, self.lane)


@dataclass(frozen=True)
class Entry:
    name: str
    kernel: str
    machine: str
    sizes: Mapping[str, int]
    """Each stands for the sizes above half of it, and up to it."""
    choice: Choice

    @property
    def key(self) -> tuple[object, ...]:
        return self.kernel, self.machine, sorted(self.sizes.items())

    def conditions(self, static: Mapping[str, int]) -> tuple[Expr, ...]:
        """Expressions that are all 0 for sizes of its class."""
        sizes = {s: index.wrap(static[s]) if s in static else index.var(s) for s in self.sizes}
        outside = (
            (index.less(n, sizes[s]), index.less(sizes[s], n // 2 + 1))
            for s, n in self.sizes.items()
        )
        return tuple(x for pair in outside for x in pair if x != index.ZERO)


def size_class(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def path() -> Path:
    chosen = os.environ.get("WAVE_TUNING_FILE")
    return Path(chosen).expanduser() if chosen else cache.folder() / "tuning.json"


_unsaved: dict[Path, list[Entry]] = {}
"""Results that could not be written, which this process still uses."""
_reported: set[tuple[Path, str]] = set()


def _report(file: Path, problem: str) -> None:
    if (file, problem) not in _reported:
        _reported.add((file, problem))
        cure = "move it away, or set WAVE_TUNING_FILE to another path"
        warnings.warn(
            f"the tuning file {file} {problem}\n  Fix: {cure}", KernelWarning, stacklevel=2
        )


def _counts(data: Any, most: float) -> dict[str, int]:
    if not all(type(n) is int and 0 < n <= most for n in data.values()):
        raise ValueError(f"{str(data)[:80]} should hold whole numbers above 0")
    return dict(data)


def _entry(data: Any) -> Entry:
    own = data["choice"]
    names = [data[key] for key in ("name", "kernel", "machine")]
    if not all(isinstance(x, str) for x in (*names, own["lane"] or "")):
        raise ValueError("a name is no string")
    choice = Choice(_counts(own["subs"], _LARGEST), _counts(own["blocks"], _LARGEST), own["lane"])
    return Entry(names[0], names[1], names[2], _counts(data["sizes"], 1 << 62), choice)


def _read(file: Path) -> list[Entry] | None:
    """None, with a warning, if it is not ours to change."""
    try:
        data = json.loads(file.read_bytes())
        if not isinstance(data, dict) or data.get("kind") != KIND:
            raise ValueError("it is another program's")
        if data["format"] != FORMAT:
            raise ValueError(f"it has format {data['format']!r}, and this release reads {FORMAT}")
        return list(map(_entry, data["entries"]))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except PermissionError as error:
        if not os.path.exists(file):  # as in a cache folder that is someone else's
            return []
        _report(file, f"is ignored: {error}")
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        _report(
            file, f"is ignored: {f'it lacks {error}' if isinstance(error, KeyError) else error}"
        )
    return None


def save(entry: Entry) -> None:
    """Other processes' entries are kept."""
    file = path()
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = os.open(file.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            if (old := _read(file)) is not None:
                entries = [asdict(x) for x in (*(x for x in old if x.key != entry.key), entry)]
                text = json.dumps({"kind": KIND, "format": FORMAT, "entries": entries}, indent=1)
                with replacing(file) as draft:
                    draft.write_text(text + "\n")
                return
        finally:
            os.close(folder)
    except OSError as error:
        _report(file, f"cannot be written: {error}")
    _unsaved[file] = [entry, *(x for x in _unsaved.get(file, ()) if x.key != entry.key)]


def choices_for(
    definition: Definition,
    subs: Mapping[str, object],
    target: CompiledTarget,
    static: Mapping[str, int],
) -> Iterator[tuple[Choice, tuple[Expr, ...]]]:
    """Those that the `static` sizes allow, largest first, with their conditions on the others."""
    file = path()
    named = [
        x for x in (*_unsaved.get(file, ()), *(_read(file) or ())) if x.name == definition.name
    ]
    if not named:
        return
    (kernel, symbols), own = definition.identity(subs), target.machine_name()
    known = {s: n for s, n in {**subs, **static}.items() if isinstance(n, numbers.Integral)}
    for entry in sorted(named, key=lambda x: -sum(n.bit_length() for n in x.sizes.values())):
        if (entry.kernel, entry.machine) == (kernel, own) and symbols.issuperset(entry.sizes):
            conditions = entry.conditions({s: int(n) for s, n in known.items() if s in entry.sizes})
            if index.ONE not in conditions:
                yield entry.choice, conditions


def choice_for(
    definition: Definition,
    subs: Mapping[str, object],
    target: CompiledTarget,
    static: Mapping[str, int],
) -> Choice:
    """For code that has only one variant: that of the largest sizes."""
    return next((x for x, _ in choices_for(definition, subs, target, static)), Choice())
