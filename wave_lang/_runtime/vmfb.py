"""Reads a VMFB, and finds damage in it before any of it is used."""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
import zipfile
import zlib
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path

from wave_lang._runtime.failures import check_memory
from wave_lang.errors import LoadError, OptionError

IS_RANDOM = "wave_lang.is_random"
"""A reflection attribute of a function that draws numbers, from the seed that `SET_SEED` takes."""
SET_SEED = "__set_seed"
ALIGNMENT = 64
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # its signature, and the sizes of the fields that follow
_TAIL_BYTES = 1 << 16

Source = bytes | memoryview | Path


@dataclass(frozen=True)
class Image:
    """A VMFB in memory, which has passed its checks."""

    memory: mmap.mmap
    data: memoryview
    members: dict[str, tuple[int, int]]
    """The offset and the length of each."""
    identity: Hashable | None
    """That of its file, as it was when it was read."""

    def bytes_at(self, span: tuple[int, int]) -> memoryview:
        return self.data[span[0] :][: span[1]]

    def keep_only(self, spans: Iterable[tuple[int, int]]) -> None:
        """Gives the system the pages that none of them reaches."""
        page, end = mmap.PAGESIZE, 0
        for start, length in sorted([*map(tuple, spans), (len(self.data), 0)]):
            first, last = -(-end // page) * page, start // page * page
            if first < last:
                self.memory.madvise(mmap.MADV_DONTNEED, first, last - first)
            end = max(end, start + length)


def damaged(what: str, problem: object) -> LoadError:
    return LoadError(
        f"{what} is truncated, damaged or not a VMFB: {problem}",
        "copy the file again, or export the model again",
    )


def _identity(descriptor: int) -> Hashable:
    """Two writes can have one time, but the directory at the end has every member's checksum."""
    own = os.fstat(descriptor)
    tail = os.pread(descriptor, _TAIL_BYTES, max(own.st_size - _TAIL_BYTES, 0))
    return own.st_dev, own.st_ino, own.st_size, own.st_mtime_ns, zlib.crc32(tail)


def identity_of(source: Source) -> Hashable | None:
    """Equal for one file with the same contents. What is not a file has none."""
    if not (isinstance(source, Path) and source.is_file()):
        return None
    with source.open("rb") as file:
        return _identity(file.fileno())


def read(source: Source, what: str, is_mapped: bool = False) -> Image:
    """Unless it `is_mapped`, one private copy, which is what has been checked."""
    try:
        memory, identity = _in_memory(source, what, is_mapped)
    except (MemoryError, OSError) as error:
        check_memory(error, f"loading {what}")
        raise
    try:
        return Image(memory, memoryview(memory), _checked_members(memory), identity)
    except (zipfile.BadZipFile, struct.error, ValueError, OverflowError, RuntimeError) as error:
        raise damaged(what, error) from None


def _in_memory(source: Source, what: str, is_mapped: bool) -> tuple[mmap.mmap, Hashable | None]:
    if isinstance(source, Path) and source.is_file():
        with source.open("rb") as file:
            identity, size = _identity(file.fileno()), os.fstat(file.fileno()).st_size
            if is_mapped and size:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), identity
            file.readinto(memory := large_memory(size))
        return memory, identity
    if is_mapped and not (isinstance(source, Path) and not source.exists()):
        raise OptionError(f"mmap is True, but {what} is not a file", "give the path of one")
    data = source.read_bytes() if isinstance(source, Path) else source
    (memory := large_memory(len(data))).write(data)
    return memory, None


def large_memory(size: int) -> mmap.mmap:
    """In huge pages where the system has them, since weights are swept from end to end."""
    memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _checked_members(memory: mmap.mmap) -> dict[str, tuple[int, int]]:
    """A VMFB is a zip, whose members are found by offsets that are written inside others.

    So they must have their checksums, and still lie where the compiler put them: from the start to
    the directory, with only padding between.
    """
    if not zipfile.is_zipfile(memory):  # type: ignore[arg-type]
        raise ValueError("its end is missing")
    archive, end = zipfile.ZipFile(memory), 0  # type: ignore[call-overload]
    found: dict[str, tuple[int, int]] = {}
    for member in archive.infolist():
        if not 0 <= member.header_offset - end < (ALIGNMENT if end else 1):
            raise ValueError(f"{member.filename!r} is out of place")
        signature, *sizes = _LOCAL_HEADER.unpack_from(memory, member.header_offset)
        start = member.header_offset + _LOCAL_HEADER.size + sum(sizes)
        if signature != b"PK\3\4" or (not end and start % ALIGNMENT):
            raise ValueError(f"the header of {member.filename!r} has changed")
        end = start + member.file_size
        if zlib.crc32(memoryview(memory)[start:end]) != member.CRC:
            raise ValueError(f"{member.filename!r} fails its checksum")
        found.setdefault(member.filename, (start, member.file_size))
    if not end or not 0 <= archive.start_dir - end < ALIGNMENT:
        raise ValueError("its directory is incomplete")
    return found
