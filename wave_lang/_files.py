"""Files that are safe to be killed over: no reader sees half of one, and scratch is cleared up."""

from __future__ import annotations

import errno
import fcntl
import os
import secrets
import shutil
import stat
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

_FilePath = str | os.PathLike[str]
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")
_ABANDONED_SECONDS = 24 * 3600


def is_stream(path: _FilePath) -> bool:
    """A FIFO, a device or an open descriptor, which can be written to but not replaced."""
    if os.path.abspath(path).startswith(_DESCRIPTORS):
        return True
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def replacing(path: _FilePath, private: bool = False) -> AbstractContextManager[Path]:
    """A new empty file, which takes the place of `path` if the block ends without an error.

    It gets the old file's permissions. A stream stays, and is sent the contents. A `private` file
    is for its owner alone, and replaces a link in place of the link's target.
    """
    if private:
        return _replacing_entry(Path(path))
    return _sending(path) if is_stream(path) else _replacing_file(path)


@contextmanager
def _replacing_entry(final: Path) -> Iterator[Path]:
    """Whoever owns the folder clears away the drafts of killed processes."""
    draft = final.with_name(f".{final.name[:100]}.{secrets.token_hex(8)}.tmp")
    draft.touch(0o600, exist_ok=False)
    try:
        yield draft
        draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _sending(path: _FilePath) -> Iterator[Path]:
    with scratch_folder() as folder:
        (draft := folder / "draft").touch()
        yield draft
        with draft.open("rb") as source, open(path, "wb") as stream:
            shutil.copyfileobj(source, stream)


@contextmanager
def _replacing_file(path: _FilePath) -> Iterator[Path]:
    """The draft has a folder to itself, which also holds whatever its writer puts beside it."""
    final = Path(os.path.realpath(path))
    with ExitStack() as stack:
        try:
            if final.is_dir():
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
            draft = (
                stack.enter_context(_locked_folder(final.parent, ".wave-lang-draft")) / final.name
            )
            draft.touch()
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        usual = draft.stat()
        yield draft
        with suppress(OSError):  # some file systems have no permissions
            if final.exists():
                _copy_permissions(final, draft)
            else:
                draft.chmod(stat.S_IMODE(usual.st_mode))
        draft.replace(final)


def _copy_permissions(old: Path, new: Path) -> None:
    wanted = old.stat()
    for owners in (-1, wanted.st_gid), (wanted.st_uid, -1):
        with suppress(OSError):
            os.chown(new, *owners)
    with suppress(OSError):
        shutil.copystat(old, new)  # for its access control list
    mode = stat.S_IMODE(wanted.st_mode)
    if new.stat().st_gid != wanted.st_gid:  # this group gets what anyone had
        mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    new.chmod(mode)
    os.utime(new)


def scratch_folder() -> AbstractContextManager[Path]:
    """A temporary folder. Those of killed processes are removed."""
    return _locked_folder(Path(tempfile.gettempdir()), "wave-lang-scratch")


@contextmanager
def _locked_folder(parent: Path, stem: str) -> Iterator[Path]:
    """A new folder, locked until it is removed. Any like it that has lost its lock is removed."""
    kind = f"{stem}-{os.getuid()}@"
    # Not the host's name itself, as IREE writes the paths of its sources into a VMFB.
    prefix = f"{kind}{zlib.crc32(os.fsencode(os.uname().nodename)):08x}@"
    with suppress(OSError):
        for name in os.listdir(parent):
            if name.startswith(kind):
                _remove_if_abandoned(parent / name, is_local=name.startswith(prefix))
    while True:  # another process may take it for abandoned before it is locked
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        with ExitStack() as stack:
            try:
                descriptor = stack.enter_context(_opened(folder))
            except FileNotFoundError:
                continue
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if folder.exists():
                yield folder
                return


def _remove_if_abandoned(folder: Path, is_local: bool) -> None:
    """A lock may not reach another host, or not exist on a file system. There, age decides."""
    with suppress(OSError), _opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:
            is_local = False
        found = os.fstat(descriptor)
        is_old = time.time() - found.st_mtime > _ABANDONED_SECONDS
        if found.st_uid == os.getuid() and (is_local or is_old):
            shutil.rmtree(folder)


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
