"""What a VMFB says about itself: its format, its target, and how its model is called.

This is stored as JSON, in the reflection attribute `ATTRIBUTE` of the entry function.
`docs/export.md` describes the fields. A change to them needs a new `FORMAT_VERSION`, and a
migration in `from_fields`.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NotRequired, TypedDict

from wave_lang.errors import LoadError

LAYERS = "wave_lang.layers"
"""An optional reflection attribute: by each kernel's symbol, the layer of each of its uses."""
FIRST_FORMAT_IN_PLACE = 5
"""Earlier files were written for a runtime that copied arguments, and may overwrite them."""
ATTRIBUTE = "wave_lang.signature"
FORMAT_VERSION = 5

Leaf = dict[str, Any]


class ExternalWeight(TypedDict):
    scope: str
    names: list[str]
    shape: list[int]
    element: str
    dtype: NotRequired[str]


@dataclass
class Signature:
    inputs: list[Leaf]
    outputs: list[Leaf]
    input_tree: str
    output_tree: str
    parameters: list[str]
    """The names of the positional arguments."""
    ranges: dict[str, list[int | None]]
    cpu: str = ""
    features: list[str] = field(default_factory=list)
    scratch_bytes: int = 0
    gpu: str = ""
    driver: str = "local-task"
    weights: list[ExternalWeight] = field(default_factory=list)
    has_state: bool = False
    report: Sequence[Sequence[str]] = ()
    """The fields of each `Work`."""
    format: int = FORMAT_VERSION

    def dumps(self) -> str:
        """In the newest format, whose number comes first."""
        fields = asdict(self) | {"format": FORMAT_VERSION}
        return json.dumps({"format": fields.pop("format"), **fields})


def _damaged(what: str) -> LoadError:
    return LoadError(f"{what} has a damaged signature", "export the model again")


def parse(text: str, what: str) -> Signature:
    try:
        return from_fields(json.loads(text), what)
    except ValueError:
        raise _damaged(what) from None


def from_fields(fields: Any, what: str) -> Signature:
    """An earlier format lacks some fields, whose defaults are right for it."""
    try:
        version = fields["format"]
        if version in range(1, FORMAT_VERSION + 1):
            return Signature(**fields)
    except (KeyError, TypeError):
        raise _damaged(what) from None
    raise LoadError(
        f"{what} has format {version}, and this release reads up to {FORMAT_VERSION}",
        "upgrade wave-lang-portable",
    )
