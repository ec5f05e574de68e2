"""Compiled kernels on disk. The cache only saves time: a fault in it is a miss, never an error.

An entry is the SHA-256 of its key and of what follows, then one line of JSON, then the binary.
It is code that will be run, so one that another user could have written is not read.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import stat
import threading
import time
from pathlib import Path
from typing import Any

import wave_lang
from wave_lang._codegen import iree_compile
from wave_lang._files import replacing
from wave_lang.errors import OptionError

_DIGEST_BYTES = 32
_ENTRY = re.compile(r"[0-9a-f]{64}\.kernel")
_DRAFT = re.compile(rf"\.{_ENTRY.pattern}\.[0-9a-f]{{16}}\.tmp")
_DRAFT_SECONDS = 3600  # after which its writer must have been killed


class Compiling:
    """One thread compiles at a time. A forked child has no other thread, so it starts afresh."""

    lock = threading.RLock()


os.register_at_fork(after_in_child=lambda: setattr(Compiling, "lock", threading.RLock()))


def is_set(name: str, default: bool) -> bool:
    value = os.environ.get(name)
    return default if not value else value.lower() not in ("0", "false", "off", "no")


def _count(name: str, default: int, unit: str) -> int:
    value = os.environ.get(name) or str(default)
    if not value.isdecimal():
        raise OptionError(f"{name} is {value!r}", f"give a number of {unit}")
    return int(value)


def folder() -> Path:
    if chosen := os.environ.get("WAVE_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("wave-lang")


@functools.cache
def _own_version() -> bytes:
    """The release and the source itself, which an editable install changes without a release."""
    digest = hashlib.sha256(wave_lang.__version__.encode())
    for path in sorted(Path(wave_lang.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


def digest_of(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def key_of(*parts: str) -> str:
    return digest_of(_own_version().hex(), iree_compile.version(), *parts)


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _content_of(path: Path) -> bytes | None:
    """Of an entry that is whole, and that only this user or root can have written."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            is_private = status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022
            if not is_private or not stat.S_ISREG(status.st_mode):
                return None
            entry = os.read(descriptor, status.st_size)
        finally:
            os.close(descriptor)
    except OSError:
        return None
    digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return content if digest == _digest(path.stem, content) else None


def _trim(base: Path, most: int) -> None:
    """Removes abandoned drafts, and the least recently used entries beyond `most` bytes."""
    entries = []
    for name in os.listdir(base):
        with contextlib.suppress(OSError):
            if _ENTRY.fullmatch(name) and (status := os.lstat(base / name)).st_uid == os.geteuid():
                entries.append((status.st_mtime_ns, status.st_size, name))
            elif _DRAFT.fullmatch(name) and (
                time.time() - os.lstat(base / name).st_mtime > _DRAFT_SECONDS
            ):
                os.unlink(base / name)
    total = sum(size for _, size, _ in entries)
    for _, size, name in sorted(entries):
        if total <= most:
            break
        total -= size
        # Only the checksum shows that it is no saved kernel with a name like an entry's.
        if _content_of(base / name) is not None:
            (base / name).unlink(missing_ok=True)


def is_cache_enabled() -> bool:
    return is_set("WAVE_CACHE_ON", True)


class CacheManager:
    """The entries in one folder.

    What `wave_compile` asks for is counted, and the latest of it kept in `session_cache`. A variant
    that a call needs is neither: its kernel holds it.
    """

    def __init__(self, base_dir: str | os.PathLike[str] | None = None) -> None:
        self.base_dir = folder() if base_dir is None else Path(base_dir)
        self.session_cache: dict[str, bytes] = {}
        self.cache_hits = self.cache_misses = 0
        self._default_folder = folder()
        self._room = 0
        """The bytes that may be stored before the folder is measured again."""

    def _remember(self, key: str, content: bytes) -> None:
        limit = _count("WAVE_CACHE_LIMIT", 16, "kernels")
        self.session_cache.pop(key, None)
        self.session_cache[key] = content
        for oldest in list(self.session_cache)[: -limit or None]:
            self.session_cache.pop(oldest, None)

    def _read(self, key: str) -> bytes | None:
        if content := _content_of(path := self.base_dir / f"{key}.kernel"):
            with contextlib.suppress(OSError):
                os.utime(path, follow_symlinks=False)
        return content

    def _write(self, key: str, content: bytes) -> None:
        cap = _count("WAVE_CACHE_MAX_MB", 1024, "megabytes") << 20
        size = _DIGEST_BYTES + len(content)
        self.base_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        if size > cap:
            return
        if size > self._room:
            self._room = max(cap // 64, size)
            _trim(self.base_dir, cap - self._room)
        self._room -= size
        with replacing(self.base_dir / f"{key}.kernel", private=True) as draft:
            draft.write_bytes(_digest(key, content) + content)

    def load(self, key: str, counted: bool) -> tuple[Any, bytes] | None:
        if not is_cache_enabled() or is_set("WAVE_ALWAYS_COMPILE", False):
            return None
        content = self.session_cache.get(key) or self._read(key)
        if content is None:
            self.cache_misses += counted
            return None
        if counted:
            self.cache_hits += 1
            self._remember(key, content)
        recipe, _, binary = content.partition(b"\n")
        return json.loads(recipe), binary

    def store(self, key: str, recipe: object, binary: bytes, counted: bool) -> None:
        if not is_cache_enabled():
            return
        content = json.dumps(recipe).encode() + b"\n" + binary
        if counted:
            self._remember(key, content)
        with contextlib.suppress(OSError):
            self._write(key, content)


_manager: CacheManager | None = None


def get_cache_manager() -> CacheManager:
    """A change of `WAVE_CACHE_DIR` starts a new one."""
    if _manager is None or _manager._default_folder != folder():
        reset_cache_manager()
    assert _manager is not None
    return _manager


def reset_cache_manager(base_dir: str | os.PathLike[str] | None = None) -> None:
    """Forget what is in memory and the counts, and use this folder from now on."""
    global _manager
    _manager = CacheManager(base_dir)
