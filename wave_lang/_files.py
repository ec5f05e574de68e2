"""Writing a file so that no reader ever sees half of it."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A new empty file, which takes the place of `path` if the block ends without an error."""
    final = Path(os.path.realpath(path))
    draft = final.with_name(f".{final.name[:100]}.{secrets.token_hex(8)}.tmp")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    try:
        yield draft
        draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)
