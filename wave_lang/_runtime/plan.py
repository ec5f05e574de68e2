"""A plan: a model's host program as the launcher walks it, and how a VMFB stores its plans.

A plan needs neither IREE's runtime nor its bytecode, so a file that has one outlives them.
`docs/export.md` describes the fields. A change to them needs a new `FORMAT_VERSION`.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from wave_lang._runtime import signature as _signature
from wave_lang._runtime.signature import Signature
from wave_lang.errors import LoadError

FORMAT_VERSION = 1
INDEX, DATA = "wave_lang.plans.json", "wave_lang.plans.bin"
"""The members of the VMFB's zip that hold the `Contents`, and the bytes that only plans need."""
STORED_SCOPE = "wave_lang.stored"
"""That of the parameters that are a plan's `weights`."""

Span = tuple[int, int]
"""An offset in the file, and a length."""
Panels = tuple[int, int]
"""The axis and the width of a packed weight's panels."""


@dataclass(frozen=True)
class Routine:
    """A register is the index of a 32-bit word, or the complement of that of a reference."""

    start: int
    words: int
    references: int
    argument_types: str
    """`i`, `I`, `f` or `F` for a number of 32 or 64 bits, and `r` for a tensor."""
    result_types: str
    arguments: list[int]


@dataclass(frozen=True)
class StoredWeight:
    """One that the file holds for another CPU's plan, perhaps in other panels."""

    span: Span
    shape: list[int]
    """Before it is packed."""
    itemsize: int
    stored: Panels | None
    wanted: Panels | None


@dataclass
class Plan:
    steps: list[str]
    """The code has an index into these for each step, and then its operands (`csrc/steps.cpp`)."""
    code: int
    """The segment that holds it, as 32-bit words."""
    functions: list[Routine]
    exports: dict[str, int]
    initializer: int | None
    seed_setter: int | None
    global_bytes: int
    global_references: int
    cpu: str = ""
    features: list[str] = field(default_factory=list)
    segments: list[Span] = field(default_factory=list)
    kernels: dict[str, int] = field(default_factory=dict)
    """Of each of Wave's own kernels, the distance between the workgroups that have work."""
    weights: dict[str, StoredWeight] = field(default_factory=dict)
    layers: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """By function and kernel, the layer of each use."""


@dataclass
class Contents:
    signatures: dict[str, Signature]
    random: list[str]
    """The functions that draw numbers."""
    plans: Sequence[Plan]
    """The best first. A file for a GPU has none, nor has one of a format before 5."""

    def dumps(self) -> str:
        return json.dumps({"format": FORMAT_VERSION, **asdict(self)})


def _plan(fields: dict[str, Any]) -> Plan:
    fields["functions"] = [Routine(**x) for x in fields["functions"]]
    fields["weights"] = {key: StoredWeight(**x) for key, x in fields["weights"].items()}
    return Plan(**fields)


def parse(text: bytes, what: str) -> Contents:
    fields = json.loads(text)
    if fields["format"] != FORMAT_VERSION:
        raise LoadError(
            f"{what} has plans of format {fields['format']}, "
            f"and this release reads up to {FORMAT_VERSION}",
            "upgrade wave-lang-portable",
        )
    signatures = {name: _signature.from_fields(x, what) for name, x in fields["signatures"].items()}
    return Contents(signatures, fields["random"], list(map(_plan, fields["plans"])))
