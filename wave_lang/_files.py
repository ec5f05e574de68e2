"""Files that are safe to be killed over: no reader sees half of one, and scratch is cleared up."""

from __future__ import annotations

import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str], private: bool = False) -> Iterator[Path]:
    """A new empty file, which takes the place of `path` if the block ends without an error.

    A `private` one is for its owner alone, and replaces a link in place of the link's target.
    """
    final = Path(path if private else os.path.realpath(path))
    draft = final.with_name(f".{final.name[:100]}.{secrets.token_hex(8)}.tmp")
    try:
        draft.touch(0o600 if private else 0o666, exist_ok=False)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    try:
        yield draft
        draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder, locked while it is in use. Those of killed processes are removed."""
    # A lock may not reach another host that shares the folder.
    prefix = f"wave-lang-scratch-{os.getuid()}@{os.uname().nodename.replace('/', '')}@"
    with tempfile.TemporaryDirectory(prefix=prefix) as name:
        folder = Path(name)
        with suppress(OSError):
            for other in os.listdir(folder.parent):
                if other.startswith(prefix):
                    _remove_if_abandoned(folder.parent / other)
        with _opened(folder) as descriptor:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                (folder / "locked").touch()
            (folder / "files").mkdir()
            try:
                yield folder / "files"
            finally:
                (folder / "locked").unlink(missing_ok=True)  # or two would be removing it


def _remove_if_abandoned(folder: Path) -> None:
    with suppress(OSError), _opened(folder) as descriptor:
        if os.fstat(descriptor).st_uid == os.getuid() and (folder / "locked").exists():
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
