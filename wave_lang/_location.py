"""Where in the user's source something was written."""

from __future__ import annotations

import contextlib
import itertools
import linecache
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from enum import Enum
from types import FrameType
from typing import Any

_PACKAGE = os.path.dirname(__file__) + os.sep
_LIBRARY = os.path.join(_PACKAGE, "_library") + os.sep
_LAYERS = _LIBRARY + "nn.py"


class LocationCaptureLevel(Enum):
    """How much of each operation's origin goes into the MLIR. Errors always have the line."""

    NONE = 0
    FILE_LINE_COL = 1
    STACK_TRACE = 2
    STACK_TRACE_WITH_SYSTEM = 3


@dataclass
class LocationCaptureConfig:
    level: LocationCaptureLevel = LocationCaptureLevel.NONE


LEVEL = ContextVar("level", default=LocationCaptureLevel.NONE)


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    column: int = 0
    """From 1. It and `stack` are captured only if `LEVEL` asks for them."""
    stack: tuple[Location, ...] = ()
    """The innermost frame first."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    ours = file.startswith(_PACKAGE) and (not file.startswith(_LIBRARY) or file == _LAYERS)
    generated = frame.f_code.co_name == "__init__" and file == "<string>"  # by a dataclass
    return not ours and not generated and file != contextlib.__file__


def _exact(frame: FrameType) -> Location:
    positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
    return Location(frame.f_code.co_filename, frame.f_lineno, (next(positions)[2] or 0) + 1)


def caller() -> Location | None:
    """The innermost frame that is not the compiler's. Library kernels count as user code."""
    innermost, level = sys._getframe(1), LEVEL.get()
    frame = next(filter(_is_users, _frames(innermost)), None)
    if frame is None:
        return None
    if level == LocationCaptureLevel.NONE:
        return Location(frame.f_code.co_filename, frame.f_lineno)
    if level == LocationCaptureLevel.FILE_LINE_COL:
        return _exact(frame)
    everything = level == LocationCaptureLevel.STACK_TRACE_WITH_SYSTEM
    stack = (_exact(f) for f in _frames(innermost) if everything or _is_users(f))
    return replace(_exact(frame), stack=tuple(stack))


def users_line(frames: Sequence[Location], or_any: bool = True) -> Location | None:
    """Of a model's frames, innermost first, the first that is neither PyTorch's nor ours."""
    libraries = _PACKAGE, os.path.dirname(sys.modules["torch"].__file__ or "") + os.sep
    own = (
        frame for frame in frames if not frame.file.startswith((*libraries, "<eval", "<string>"))
    )
    own = (frame for frame in own if frame.file != contextlib.__file__)
    return next(own, frames[0] if frames and or_any else None)


def line_in(stack_trace: str | None) -> Location | None:
    """The model's line, from the stack trace of an FX node."""
    frames = re.findall(r'File "([^"]+)", line (\d+)', stack_trace or "")
    return users_line([Location(file, int(line)) for file, line in reversed(frames)])


def layer_of(meta: Mapping[str, Any]) -> str:
    """The path of the innermost module that an FX node comes from."""
    return next((x[0] for x in reversed(meta.get("nn_module_stack", {}).values()) if x[0]), "")
