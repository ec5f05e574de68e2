"""Compiled kernels on disk. The cache only saves time: a fault in it is a miss, never an error.

An entry is the SHA-256 of its key and of what follows, then one line of JSON, then the binary.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import wave_lang
from wave_lang._files import replacing
from wave_lang.compiler import iree_compile

_DIGEST_BYTES = 32


def _is_set(name: str, default: bool) -> bool:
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


def load(key: str) -> tuple[Any, bytes] | None:
    if not _is_set("WAVE_CACHE_ON", True) or _is_set("WAVE_ALWAYS_COMPILE", False):
        return None
    try:
        entry = (folder() / f"{key}.kernel").read_bytes()
    except OSError:
        return None
    digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if digest != _digest(key, content):
        return None
    facts, _, binary = content.partition(b"\n")
    return json.loads(facts), binary


def store(key: str, facts: Any, binary: bytes) -> None:
    if not _is_set("WAVE_CACHE_ON", True):
        return
    content = json.dumps(facts).encode() + b"\n" + binary
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(folder() / f"{key}.kernel") as draft:
            draft.write_bytes(_digest(key, content) + content)
