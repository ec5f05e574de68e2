"""Where in the user's source something was written."""

from __future__ import annotations

import linecache
import os
import sys
from dataclasses import dataclass
from types import FrameType

_PACKAGE = os.path.dirname(__file__) + os.sep
_LIBRARY = os.path.join(_PACKAGE, "library") + os.sep


@dataclass(frozen=True)
class Location:
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


def caller() -> Location | None:
    """The innermost frame that is not the compiler's. Library kernels count as user code."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        ours = file.startswith(_PACKAGE) and not file.startswith(_LIBRARY)
        generated = frame.f_code.co_name == "__init__" and file == "<string>"  # by a dataclass
        if not ours and not generated:
            return Location(file, frame.f_lineno)
        frame = frame.f_back
    return None
