"""Turns what PyTorch, IREE or a fault of ours raises during an export into an error of ours."""

from __future__ import annotations

import errno
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from wave_lang._location import Location, users_line
from wave_lang.errors import ExportError, WaveError

_LONGEST_MESSAGE = 3000


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's allocator for the CPU has no exception of its own."""
    return (
        isinstance(error, MemoryError | torch.OutOfMemoryError)
        or getattr(error, "errno", None) == errno.ENOMEM
        or any(x in str(error) for x in ("can't allocate memory", "std::bad_alloc"))
    )


@contextmanager
def explained(problem: str, kind: type[WaveError] = ExportError) -> Iterator[None]:
    """An error about a file passes as it is, since it names the file."""
    try:
        yield
    except WaveError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise kind(
                f"{problem}: this process is out of memory",
                "free some, use smaller examples, or call aot.externalize_module_parameters(model)",
            ) from error
        if isinstance(error, OSError) and error.filename:
            raise
        frames = reversed(traceback.extract_tb(error.__traceback__))
        at = users_line([Location(x.filename, x.lineno or 0) for x in frames], or_any=False)
        said = f"{type(error).__name__}: {str(error)[:_LONGEST_MESSAGE]}".rstrip(": ")
        raise kind(
            f"{at}: {problem}\n    {at.source}\n  {said}" if at else f"{problem}\n  {said}",
            "check that the model runs on these examples, and rewrite what the message names",
        ) from error
