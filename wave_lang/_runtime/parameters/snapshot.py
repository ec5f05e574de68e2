"""A loaded model's own copy of its external weights.

Some weights are read in place on every call, so they must not change. Most are packed at load and
not read after that, so the copy is a file with no name, of which only the pages in use take memory.
"""

from __future__ import annotations

import errno
import mmap
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from wave_lang._runtime.arrays import Array, bytes_of
from wave_lang.errors import LoadError
from wave_lang.support.logging import runtime_logger

_ALIGNMENT = 64  # which kernels need to use memory in place


@dataclass(frozen=True)
class Weight:
    scope: str
    key: str
    pieces: Callable[[], Iterable[Array]]
    """Its contents, in order."""


class Snapshot:
    def __init__(self, weights: Sequence[Weight]) -> None:
        # /tmp is often in memory.
        folder = os.environ.get("TMPDIR") or "/var/tmp"
        try:
            with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
                self._memory, spans = _stored(weights, file)
        except OSError as error:
            runtime_logger.warning(
                "The model's copy of its weights stays in memory, as %s cannot hold it: %s. "
                "Set TMPDIR to a folder that can.",
                folder,
                error.strerror,
            )
            with open(os.memfd_create("weights"), "r+b", buffering=0) as file:
                self._memory, spans = _stored(weights, file)
        self.scopes: dict[str, dict[str, memoryview]] = {}
        for weight, span in zip(weights, spans, strict=True):
            self.scopes.setdefault(weight.scope, {})[weight.key] = memoryview(self._memory)[span]

    def fingerprint(self) -> tuple[int, ...]:
        """The checksum of each weight."""
        found = []
        for weights in self.scopes.values():
            for data in weights.values():
                found.append(zlib.crc32(data))
                self.release_pages()
        return tuple(found)

    def release_pages(self) -> None:
        """They come back when they are read."""
        self._memory.madvise(mmap.MADV_DONTNEED)


def _stored(weights: Sequence[Weight], file: BinaryIO) -> tuple[mmap.mmap, list[slice]]:
    spans = []
    for weight in weights:
        start = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
        for piece in weight.pieces():
            _write(file, bytes_of(piece).data, weight.key)
        spans.append(slice(start, file.tell()))
    file.truncate(file.tell() + 1)  # an empty file cannot be mapped
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), spans


def _write(file: BinaryIO, data: memoryview, key: str) -> None:
    """The system reads `data`, so a mapped file that has shrunk gives an error and no SIGBUS."""
    try:
        while data:
            data = data[file.write(data) :]
    except OSError as error:
        if error.errno != errno.EFAULT:
            raise
        raise LoadError(
            f"the file that holds '{key}' has been truncated since it was opened", "open it again"
        ) from None
