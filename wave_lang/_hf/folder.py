"""A saved model: a folder with the VMFB, transformers' configurations, and our own description.

`docs/transformers.md` describes the fields. A change to them needs a new `FORMAT_VERSION`.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from wave_lang._files import replacing
from wave_lang._hf.layout import Layout
from wave_lang.errors import LoadError

FORMAT_VERSION = 1
INDEX, PROGRAM = "wave_lang.json", "model.vmfb"


@dataclass
class Description:
    kind: str
    """The name of our class."""
    weight_format: str | None
    caches: list[Layout] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    """Of a `WaveModel`, in order."""

    def write(self, folder: Path) -> None:
        with replacing(folder / INDEX) as draft:
            draft.write_text(json.dumps({"format": FORMAT_VERSION, **asdict(self)}))


def description_in(folder: Path) -> Description | None:
    """None if the folder is not one of ours."""
    if not (path := folder / INDEX).is_file():
        return None
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("format")) > FORMAT_VERSION:
            raise LoadError(
                f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}",
                "upgrade wave-lang-portable",
            )
        return Description(**fields | {"caches": [Layout(**x) for x in fields["caches"]]})
    except LoadError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LoadError(f"{path} is damaged: {error!r}", "save the model again") from None
