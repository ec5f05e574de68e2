"""Reads files of parameters into IREE's index: its archive, safetensors and their shards, GGUF."""

from __future__ import annotations

import json
import math
import mmap
import re
import shutil
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors

from wave_lang._files import is_stream, scratch_folder
from wave_lang._runtime import failures
from wave_lang._runtime.parameters import formats
from wave_lang._runtime.parameters.formats import Entry, TensorType
from wave_lang.errors import LoadError

if TYPE_CHECKING:
    import iree.runtime as rt

SUFFIXES = (".irpa", ".safetensors", ".gguf")
_INDEX = ".safetensors.index.json"
_USUAL_NAMES = ("model.safetensors", f"model{_INDEX}")


@dataclass(frozen=True)
class Access:
    is_mapped: bool = True
    writable: bool = False


def index_of(path: Path) -> rt.ParameterIndex:
    from wave_lang._runtime import vm

    add(index := vm.parameter_index(), path, Access())
    return index


def add(index: rt.ParameterIndex, path: Path, access: Access) -> None:
    """A file, the index of a sharded checkpoint, or a folder that holds one of those."""
    if path.is_dir():
        path = _checkpoint_in(path)
    if path.suffix.lower() == ".json":
        _add_shards(index, path, access)
    elif is_stream(path) and not path.is_file():
        with scratch_folder() as folder, path.open("rb") as stream:
            with (copy := folder / "parameters").open("wb") as file:
                shutil.copyfileobj(stream, file)
            _add_file(index, copy, access, str(path))
    else:
        _add_file(index, path, access, str(path))


def _checkpoint_in(folder: Path) -> Path:
    """As `transformers` chooses, or else the only one."""
    names = sorted(x.name for x in folder.iterdir() if not x.name.startswith("."))
    found = (
        [x for x in _USUAL_NAMES if x in names][:1]
        or [x for x in names if x.endswith(_INDEX)]
        or [x for x in names if x.endswith(SUFFIXES)]
    )
    if not found:
        raise LoadError(
            f"{folder} holds no file of parameters",
            f"give a folder with a file that ends in {', '.join(SUFFIXES)} or {_INDEX}",
        )
    if len(found) > 1:
        raise LoadError(
            f"{folder} holds several files of parameters: {', '.join(found)}",
            "give the one that you mean, or a list of them",
        )
    return folder / found[0]


def _add_shards(index: rt.ParameterIndex, path: Path, access: Access) -> None:
    from wave_lang._runtime import vm

    shards: dict[str, dict[str, rt.ParameterIndexEntry]] = {}
    for key, name in _weight_map(path).items():
        if name not in shards:
            if not (shard := path.parent / name).is_file():
                raise LoadError(
                    f"{path} puts '{key}' in {name!r}, which is missing",
                    "keep every shard beside the index",
                )
            _add_file(own := vm.parameter_index(), shard, access, str(shard))
            shards[name] = dict(own.items())
        if (entry := shards[name].get(key)) is None:
            raise LoadError(
                f"{path} puts '{key}' in {name!r}, which lacks it",
                "use the index and the shards of one checkpoint",
            )
        vm.add_entry(index, entry)


def _weight_map(path: Path) -> dict[str, str]:
    cure = f"give a checkpoint's model{_INDEX}"
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is truncated, damaged or not JSON: {error}", cure) from None
    places = fields.get("weight_map") if isinstance(fields, dict) else None
    if not isinstance(places, dict):
        raise LoadError(f"{path} has no weight_map, so it is not an index of shards", cure)
    for key, name in places.items():
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise LoadError(
                f"{path} puts '{key}' in {name!r}, which is not a file in its folder",
                "name each shard as it is called beside the index",
            )
    return places


def _add_file(index: rt.ParameterIndex, path: Path, access: Access, what: str) -> None:
    """The format is told by the contents."""
    from wave_lang._runtime import vm

    with path.open("r+b" if access.writable else "rb") as file:
        if access.is_mapped and path.stat().st_size:
            mode = mmap.ACCESS_WRITE if access.writable else mmap.ACCESS_COPY
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mode))
        else:
            data = memoryview(bytearray(file.read()))
    magic = bytes(data[:4])
    try:
        if magic == b"IRPA":
            _check_irpa(data, what)
            vm.add_archive(index, data, access.writable)
            return
        if magic == b"GGUF":
            from wave_lang._runtime.parameters import gguf_file

            entries = list(gguf_file.entries(path, data, what))
        else:
            entries = list(safetensors_entries(path, data, what))
    except LoadError:
        raise
    except (
        *failures.FAULTS,
        safetensors.SafetensorError,
        struct.error,
        LookupError,
        TypeError,
        AttributeError,
        OverflowError,
    ) as error:
        reason = failures.reason(error)[:200]
        raise LoadError(
            f"{what} is truncated, damaged or not a file of parameters: {reason}",
            "copy it again, or save the parameters again as .irpa or .safetensors",
        ) from None
    for x in entries:
        index.add_buffer(x.key, x.data, writable=access.writable, metadata=x.metadata.decode())


def _check_irpa(data: memoryview, what: str) -> None:
    _, major, _, *_, storage, size = formats.IRPA_HEADER.unpack_from(data)
    if major > 0:
        raise LoadError(f"{what} has format {major}", "upgrade wave-lang-portable")
    if storage + size > len(data):
        raise ValueError(f"it has {len(data):,} of its {storage + size:,} bytes")


def safetensors_entries(path: Path, data: memoryview, what: str) -> Iterator[Entry]:
    """The library has checked that the tensors follow one another up to the file's end."""
    entries, end = {}, len(data)
    with safetensors.safe_open(path, "np") as file:
        notes = file.metadata() or {}
        for key in reversed(file.offset_keys()):
            stored = file.get_slice(key)
            name, shape = stored.get_dtype(), stored.get_shape()
            bits = re.search(r"\d+", name)
            start = end - math.prod(shape) * (int(bits[0]) if bits else 8) // 8
            kind = TensorType(formats.SAFETENSORS_DTYPES.get(name, name), shape)
            entries[key], end = Entry(key, data[start:end], kind.metadata), start
    if end != 8 + int.from_bytes(data[:8], "little"):
        raise ValueError("it changed while it was read")
    if int(version := notes.get(formats.VERSION_KEY, 1)) > 1:
        raise LoadError(f"{what} has format {version}", "upgrade wave-lang-portable")
    yield from reversed(entries.values())
    for alias, key in json.loads(notes.get(formats.ALIASES_KEY, "{}")).items():
        yield Entry(alias, entries[key].data, entries[key].metadata)
