"""Compiled kernels on disk. The cache only saves time: a fault in it is a miss, never an error.

An entry is the SHA-256 of its key and of what follows, then one line of JSON, then the binary.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import threading
from pathlib import Path
from typing import Any

import wave_lang
from wave_lang._files import replacing
from wave_lang.compiler import iree_compile
from wave_lang.errors import OptionError

_DIGEST_BYTES = 32


class Compiling:
    """One thread compiles at a time. A forked child has no other thread, so it starts afresh."""

    lock = threading.RLock()


os.register_at_fork(after_in_child=lambda: setattr(Compiling, "lock", threading.RLock()))


def is_set(name: str, default: bool) -> bool:
    value = os.environ.get(name)
    return default if not value else value.lower() not in ("0", "false", "off", "no")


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


def key_of(*parts: str) -> str:
    text = json.dumps([*parts, iree_compile.version()])
    return hashlib.sha256(_own_version() + text.encode()).hexdigest()


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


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

    def _remember(self, key: str, content: bytes) -> None:
        limit = os.environ.get("WAVE_CACHE_LIMIT") or "16"
        if not limit.isdecimal():
            raise OptionError(f"WAVE_CACHE_LIMIT is {limit!r}", "give a number of kernels")
        self.session_cache.pop(key, None)
        self.session_cache[key] = content
        for oldest in list(self.session_cache)[: -int(limit) or None]:
            self.session_cache.pop(oldest, None)

    def _read(self, key: str) -> bytes | None:
        try:
            entry = (self.base_dir / f"{key}.kernel").read_bytes()
        except OSError:
            return None
        digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        return content if digest == _digest(key, content) else None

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
        facts, _, binary = content.partition(b"\n")
        return json.loads(facts), binary

    def store(self, key: str, facts: Any, binary: bytes, counted: bool) -> None:
        if not is_cache_enabled():
            return
        content = json.dumps(facts).encode() + b"\n" + binary
        if counted:
            self._remember(key, content)
        with contextlib.suppress(OSError):
            self.base_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(self.base_dir / f"{key}.kernel") as draft:
                draft.write_bytes(_digest(key, content) + content)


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
