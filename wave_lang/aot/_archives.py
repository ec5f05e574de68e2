"""The two files of parameters: IREE's archive, and safetensors.

We write both ourselves, from each tensor's own memory, as their makers' writers can neither store a
tied weight once under two names nor do without a copy.
"""

from __future__ import annotations

import json
import math
import mmap
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch

from wave_lang.errors import LoadError, OptionError

_PREFIX = b"PYTORCH:"
_HEADER, _ENTRY = struct.Struct("<4sHH10Q"), struct.Struct("<QI8Q")
_ALIGNMENT = 64
_SAFETENSORS = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_VERSION_KEY, _ALIASES_KEY = "wave_lang.format", "wave_lang.aliases"


@dataclass(frozen=True)
class Entry:
    """Entries with the very same `data` are stored once."""

    key: str
    data: Any
    """A buffer of bytes."""
    metadata: bytes = b""


def metadata_of(dtype: torch.dtype, shape: Sequence[int]) -> bytes:
    facts = ("is_complex", "is_floating_point", "is_signed", "itemsize")
    fields = {
        "type": "Tensor",
        "dtype": str(dtype).removeprefix("torch."),
        "shape": list(shape),
        "dtype_desc": {"class_name": "dtype", **{fact: getattr(dtype, fact) for fact in facts}},
    }
    return _PREFIX + json.dumps(fields).encode()


def type_in(metadata: bytes) -> tuple[torch.dtype, list[int]] | None:
    try:
        fields = json.loads(metadata.removeprefix(_PREFIX)) if metadata.startswith(_PREFIX) else {}
        dtype, shape = getattr(torch, fields["dtype"]), list(map(int, fields["shape"]))
    except (ValueError, KeyError, AttributeError, TypeError):
        return None
    return (dtype, shape) if isinstance(dtype, torch.dtype) else None


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def write_irpa(file: BinaryIO, entries: Sequence[Entry]) -> None:
    places, texts, table, size = dict[int, int](), bytearray(), bytearray(), 0
    for entry in entries:
        if id(entry.data) not in places:
            places[id(entry.data)], size = size, _rounded(size + len(entry.data), _ALIGNMENT)
        ranges: list[int] = []
        for text in (entry.key.encode(), entry.metadata):
            ranges += len(texts), len(text)
            texts += text
        packed = _ENTRY.pack(
            _ENTRY.size, 2, 0, *ranges, _ALIGNMENT, places[id(entry.data)], len(entry.data)
        )
        table += packed.ljust(_rounded(len(packed), 16), b"\0")
    first = _rounded(_HEADER.size, 16)
    storage = _rounded(first + len(table) + len(texts), _ALIGNMENT)
    segments = first, len(table), first + len(table), len(texts), storage, size
    header = _HEADER.pack(b"IRPA", 0, 0, _HEADER.size, 0, 0, len(entries), *segments)
    file.write(header.ljust(first, b"\0") + table + texts)
    for entry in {id(entry.data): entry for entry in entries}.values():
        file.seek(storage + places[id(entry.data)])
        file.write(entry.data)
    file.truncate(storage + size)


def write_safetensors(file: BinaryIO, entries: Sequence[Entry]) -> None:
    names = {dtype: name for name, dtype in _SAFETENSORS.items()}
    typed = {
        entry.key: type_in(entry.metadata) or (torch.uint8, [len(entry.data)]) for entry in entries
    }
    firsts, header, aliases, size = dict[int, Entry](), dict[str, Any](), {}, 0
    for entry in sorted(entries, key=lambda x: -typed[x.key][0].itemsize):  # keeps each aligned
        dtype, shape = typed[entry.key]
        if dtype not in names:
            raise OptionError(f"safetensors cannot hold '{entry.key}', of {dtype}", "save to .irpa")
        if (first := firsts.setdefault(id(entry.data), entry)) is not entry:
            aliases[entry.key] = first.key
            continue
        span = [size, size := size + len(entry.data)]
        header[entry.key] = {"dtype": names[dtype], "shape": shape, "data_offsets": span}
    notes = {"format": "pt", _VERSION_KEY: "1", _ALIASES_KEY: json.dumps(aliases)}
    text = json.dumps({"__metadata__": notes, **header}).encode()
    text = text.ljust(_rounded(len(text) + 8, _ALIGNMENT) - 8)
    file.write(struct.pack("<Q", len(text)) + text)
    for entry in firsts.values():
        file.write(entry.data)


def _add_safetensors(index: Any, data: memoryview, path: object, writable: bool) -> None:
    start = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(bytes(data[8:start]))
    notes = header.pop("__metadata__", None) or {}
    if int(notes.get(_VERSION_KEY, 1)) > 1:
        raise LoadError(f"{path} has format {notes[_VERSION_KEY]}", "upgrade wave-lang-portable")
    header |= {
        alias: header[key] for alias, key in json.loads(notes.get(_ALIASES_KEY, "{}")).items()
    }
    for key, fields in header.items():
        dtype, (first, last) = _SAFETENSORS[fields["dtype"]], fields["data_offsets"]
        own = data[start + first : start + last]
        if first < 0 or len(own) != math.prod(fields["shape"]) * dtype.itemsize:
            raise ValueError(f"'{key}' is cut short")
        index.add_buffer(
            key, own, writable=writable, metadata=metadata_of(dtype, fields["shape"]).decode()
        )


def add_file(index: Any, path: str | os.PathLike[str], is_mapped: bool, writable: bool) -> object:
    """To IREE's `ParameterIndex`. The format is told by the contents. Gives their memory."""
    from wave_lang.launch import runtime

    with Path(path).open("r+b" if writable else "rb") as file:
        if is_mapped and os.fstat(file.fileno()).st_size:
            access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_COPY
            data = memoryview(mmap.mmap(file.fileno(), 0, access=access))
        else:
            data = memoryview(bytearray(file.read()))
    try:
        magic = bytes(data[:4])
        if magic == b"IRPA":
            _, major, _, *_, storage, size = _HEADER.unpack_from(data)
            if major > 0:
                raise LoadError(f"{path} has format {major}", "upgrade wave-lang-portable")
            if storage + size > len(data):
                raise ValueError(f"it has {len(data):,} of its {storage + size:,} bytes")
        if magic in (b"IRPA", b"GGUF"):
            runtime.add_archive(index, data, magic.decode().lower(), writable)
        else:
            _add_safetensors(index, data, path, writable)
    except LoadError:
        raise
    except (
        *runtime.FAULTS,
        struct.error,
        LookupError,
        TypeError,
        AttributeError,
        OverflowError,
    ) as error:
        raise LoadError(
            f"{path} is truncated, damaged or not a file of parameters: {str(error)[:200]}",
            "save the parameters again, as .irpa or .safetensors",
        ) from None
    return data.obj
