"""What a file of parameters says of a tensor, and the writers of IREE's archive and safetensors.

We write the archive ourselves, as IREE's writer can neither store a tied weight once under two
names nor do without a copy.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from wave_lang._runtime.element_types import ELEMENT_TYPES
from wave_lang.errors import OptionError

_PREFIX = b"PYTORCH:"
IRPA_HEADER, _ENTRY = struct.Struct("<4sHH10Q"), struct.Struct("<QI8Q")
_ALIGNMENT = 64
SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
VERSION_KEY, ALIASES_KEY = "wave_lang.format", "wave_lang.aliases"
Bytes = bytes | memoryview


@dataclass(frozen=True)
class Entry:
    """Entries with the very same `data` are stored once."""

    key: str
    data: Bytes
    metadata: bytes = b""


@dataclass(frozen=True)
class TensorType:
    dtype: str
    """PyTorch's name, or the file's own for one that PyTorch lacks."""
    shape: list[int]
    is_gguf: bool = False

    def __str__(self) -> str:
        return f"{'torch.' * (self.dtype in ELEMENT_TYPES)}{self.dtype} of shape {self.shape}"

    @property
    def is_quantised(self) -> bool:
        return self.is_gguf and self.dtype not in ELEMENT_TYPES

    def has_shape(self, shape: Sequence[int]) -> bool:
        """GGML does not record leading axes of size 1."""
        rank = max(len(shape), len(self.shape)) * self.is_gguf
        own, other = ([1] * (rank - len(x)) + list(x) for x in (self.shape, shape))
        return own == other

    @property
    def metadata(self) -> bytes:
        name = self.dtype
        fields: dict[str, object] = {"type": "Tensor", "dtype": name, "shape": self.shape}
        if kind := ELEMENT_TYPES.get(name):
            fields["dtype_desc"] = {
                "class_name": "dtype",
                "is_complex": name.startswith("complex"),
                "is_floating_point": kind.is_float,
                "is_signed": not name.startswith(("uint", "bool", "float8_e8m0")),
                "itemsize": kind.bits // 8,
            }
        if self.is_gguf:
            fields["is_gguf"] = True
        return _PREFIX + json.dumps(fields).encode()


def type_in(metadata: bytes) -> TensorType | None:
    if not metadata.startswith(_PREFIX):
        return None
    try:
        fields = json.loads(metadata.removeprefix(_PREFIX))
        name, shape = str(fields["dtype"]), list(map(int, fields["shape"]))
    except (ValueError, KeyError, TypeError):
        return None
    return TensorType(name, shape, "is_gguf" in fields)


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
    first = _rounded(IRPA_HEADER.size, 16)
    storage = _rounded(first + len(table) + len(texts), _ALIGNMENT)
    segments = first, len(table), first + len(table), len(texts), storage, size
    header = IRPA_HEADER.pack(b"IRPA", 0, 0, IRPA_HEADER.size, 0, 0, len(entries), *segments)
    file.write(header.ljust(first, b"\0") + table + texts)
    for entry in {id(entry.data): entry for entry in entries}.values():
        file.seek(storage + places[id(entry.data)])
        file.write(entry.data)
    file.truncate(storage + size)


def write_safetensors(path: Path, entries: Sequence[Entry]) -> None:
    import safetensors

    firsts, tensors, aliases = dict[int, str](), {}, {}
    for entry in entries:
        if (first := firsts.setdefault(id(entry.data), entry.key)) != entry.key:
            aliases[entry.key] = first
            continue
        kind = type_in(entry.metadata) or TensorType("uint8", [len(entry.data)])
        if kind.dtype not in SAFETENSORS_DTYPES.values():
            raise OptionError(
                f"safetensors cannot hold '{entry.key}', of {kind.dtype}", "save to .irpa"
            )
        tensors[entry.key] = safetensors.TensorSpec(
            dtype=kind.dtype,
            shape=kind.shape,
            data_ptr=np.frombuffer(entry.data, np.uint8).ctypes.data,
            data_len=len(entry.data),
        )
    notes = {"format": "pt", VERSION_KEY: "1", ALIASES_KEY: json.dumps(aliases)}
    try:
        safetensors.serialize_file(tensors, path, notes)
    except safetensors.SafetensorError as error:
        raise OSError(f"{path.name} cannot be written: {error}") from None
