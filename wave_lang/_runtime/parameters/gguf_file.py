"""The tensors of a GGUF file, and the values of the quantised ones."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wave_lang._runtime.arrays import numpy_dtype
from wave_lang._runtime.parameters.formats import SAFETENSORS_DTYPES, Entry, TensorType
from wave_lang.errors import LoadError

try:
    import gguf
except ImportError:
    raise LoadError("reading a GGUF file needs the package gguf", "pip install gguf") from None

_CHUNK_BLOCKS = 1 << 15


class _Reader(gguf.GGUFReader):
    """It stops at the end of a damaged file, and goes past a type that is newer than itself."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        found = super()._get(offset, dtype, count, override_order)
        if len(found) < count:
            raise ValueError("its end is missing")
        return found

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        types = {field.name: int(field.parts[4][0]) for field in fields}
        self.unknown = {key: x for key, x in types.items() if x not in gguf.GGML_QUANT_SIZES}
        super()._build_tensors(start_offs, [x for x in fields if x.name not in self.unknown])


def entries(path: Path, data: memoryview, what: str) -> Iterator[Entry]:
    """`data` is the file's contents."""
    reader = _Reader(path)
    if reader.byte_order != "I":
        raise LoadError(f"{what} is big-endian", "convert it with gguf-convert-endian")
    for x in reader.tensors:
        name = x.tensor_type.name  # those that are not quantised have safetensors' names
        kind = TensorType(SAFETENSORS_DTYPES.get(name, name), x.shape.tolist()[::-1], is_gguf=True)
        yield Entry(x.name, data[x.data_offset :][: x.n_bytes], kind.metadata)
    for key, number in reader.unknown.items():
        yield Entry(key, b"", TensorType(f"GGML type {number}", [], is_gguf=True).metadata)


def dequantised(data: NDArray[np.uint8], name: str, dtype: str) -> Iterator[NDArray[Any]]:
    """The bytes of a tensor of the type `name` as flat pieces. Raises `NotImplementedError`."""
    if (kind := gguf.GGMLQuantizationType.__members__.get(name)) is None:
        raise NotImplementedError(name)
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    for first in range(0, len(blocks), _CHUNK_BLOCKS):
        yield gguf.dequantize(blocks[first:][:_CHUNK_BLOCKS], kind).astype(numpy_dtype(dtype))
