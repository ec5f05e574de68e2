"""Reads a VMFB, and finds damage in it before IREE's runtime, which checks no sums, can use it."""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
import zipfile
import zlib
from pathlib import Path

from wave_lang.errors import LoadError

IS_RANDOM = "wave_lang.is_random"
"""A reflection attribute of a function that draws numbers, from the seed that `SET_SEED` takes."""
SET_SEED = "__set_seed"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # its signature, and the sizes of the fields that follow
_ALIGNMENT = 64


def damaged(what: str, problem: object) -> LoadError:
    return LoadError(
        f"{what} is truncated, damaged or not a VMFB: {problem}",
        "copy the file again, or export the model again",
    )


def read(source: bytes | memoryview | Path, what: str) -> mmap.mmap:
    """One private copy, which is what has been checked."""
    if isinstance(source, Path) and source.is_file():
        with source.open("rb") as file:
            memory = _large_memory(os.fstat(file.fileno()).st_size)
            file.readinto(memory)
    else:
        data = source.read_bytes() if isinstance(source, Path) else source
        memory = _large_memory(len(data))
        memory.write(data)
    try:
        _check(memory)
    except (zipfile.BadZipFile, struct.error, ValueError, OverflowError, RuntimeError) as error:
        raise damaged(what, error) from None
    return memory


def _large_memory(size: int) -> mmap.mmap:
    """In huge pages where the system has them, since weights are swept from end to end."""
    memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _check(memory: mmap.mmap) -> None:
    """A VMFB is a zip, in which the runtime reads the first header and the members' bytes.

    It finds the members by offsets in the first. So they must have their checksums, and still lie
    where the compiler put them: from the start to the directory, with only padding between.
    """
    if not zipfile.is_zipfile(memory):  # type: ignore[arg-type]
        raise ValueError("its end is missing")
    archive, end = zipfile.ZipFile(memory), 0  # type: ignore[call-overload]
    for member in archive.infolist():
        if not 0 <= member.header_offset - end < (_ALIGNMENT if end else 1):
            raise ValueError(f"{member.filename!r} is out of place")
        signature, *sizes = _LOCAL_HEADER.unpack_from(memory, member.header_offset)
        start = member.header_offset + _LOCAL_HEADER.size + sum(sizes)
        if signature != b"PK\3\4" or (not end and start % _ALIGNMENT):
            raise ValueError(f"the header of {member.filename!r} has changed")
        end = start + member.file_size
        if zlib.crc32(memoryview(memory)[start:end]) != member.CRC:
            raise ValueError(f"{member.filename!r} fails its checksum")
    if not end or not 0 <= archive.start_dir - end < _ALIGNMENT:
        raise ValueError("its directory is incomplete")
