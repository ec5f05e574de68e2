"""Weights that stay outside the VMFB, and the files that hold them."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from wave_lang import _pytorch
from wave_lang._files import is_stream, replacing
from wave_lang._runtime.arrays import bytes_of
from wave_lang._runtime.element_types import name_of
from wave_lang._runtime.parameters import checkpoints, formats
from wave_lang._runtime.parameters.formats import Bytes, Entry, TensorType
from wave_lang._runtime.parameters.traits import externalize
from wave_lang._tensors import identity_of
from wave_lang.errors import ArgumentError, LoadError, OptionError

if TYPE_CHECKING:
    import iree.runtime as rt

_FilePath = str | os.PathLike[str]


def _named_tensors(module: torch.nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """Parameters and persistent buffers, under each of their names."""
    if not isinstance(module, torch.nn.Module):
        raise ArgumentError(f"the module is of type {type(module).__name__}", "give an nn.Module")
    for path, part in module.named_modules(prefix=prefix, remove_duplicate=False):
        for name, tensor in (_pytorch.own_parameters(part) | _pytorch.own_buffers(part)).items():
            if tensor is not None and name not in _pytorch.non_persistent_buffers(part):
                yield f"{path}.{name}" if path else name, tensor


def externalize_module_parameters(
    module: torch.nn.Module, *, external_scope: str = "", prefix: str = ""
) -> None:
    """Tag the parameters and persistent buffers, so that an export refers to them by name."""
    externalize(_named_tensors(module, prefix), external_scope)


def save_module_parameters(
    file_path: _FilePath, module: torch.nn.Module, *, prefix: str = ""
) -> None:
    builder = ParameterArchiveBuilder()
    builder.add_module(module, prefix=prefix)
    builder.save(file_path)


class ParameterArchiveBuilder:
    """Tensors are not copied, so what is saved is what they hold then."""

    def __init__(self) -> None:
        from wave_lang._runtime import vm

        self.index = vm.parameter_index()
        self._entries: dict[str, Entry] = {}
        self._bytes: dict[object, tuple[Tensor, Bytes]] = {}

    def _add(self, key: str, data: Bytes, metadata: bytes) -> None:
        if not isinstance(key, str) or key in self._entries:
            raise ArgumentError(f"the key {key!r} is taken, or is no string", "give a new name")
        self._entries[key] = Entry(key, data, metadata)
        self.index.add_buffer(key, data, metadata=metadata.decode() or None)

    def add_tensor(self, name: str, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor) or tensor.is_meta or tensor.layout != torch.strided:
            raise ArgumentError(
                f"'{name}' is not a dense tensor with data", "load the weights first"
            )
        if (key := identity_of(tensor)) not in self._bytes:
            self._bytes[key] = tensor, bytes_of(tensor).data
        kind = TensorType(name_of(tensor.dtype), list(tensor.shape))
        self._add(name, self._bytes[key][1], kind.metadata)

    def add_module(self, module: torch.nn.Module, *, prefix: str = "") -> None:
        for name, tensor in _named_tensors(module, prefix):
            self.add_tensor(name, tensor)

    def add_blob(self, key: str, blob: Any) -> None:
        self._add(key, memoryview(blob).cast("B"), b"")

    def save(self, file_path: _FilePath) -> None:
        """As safetensors if the name ends so. Any other file gets `.irpa`, unless it has that."""
        path = os.fspath(file_path)
        is_safetensors = path.endswith(".safetensors")
        path += "" if is_safetensors or path.endswith(".irpa") or is_stream(path) else ".irpa"
        with replacing(path) as draft:
            self._write(draft, is_safetensors)

    def _write(self, path: Path, is_safetensors: bool) -> None:
        entries = list(self._entries.values())
        if is_safetensors:
            formats.write_safetensors(path, entries)
        else:
            with path.open("wb") as file:
                formats.write_irpa(file, entries)


class ParameterArchiveEntry:
    """A tensor shares the archive's memory."""

    def __init__(self, raw: rt.ParameterIndexEntry) -> None:
        self.raw = raw

    @property
    def key(self) -> str:
        return str(self.raw.key)

    def __repr__(self) -> str:
        return f"ParameterArchiveEntry({self.key!r}, {self.raw.length} bytes)"

    def as_flat_tensor(self) -> Tensor:
        from wave_lang._runtime.vm import entry_bytes

        return torch.from_numpy(entry_bytes(self.raw))

    def as_tensor(self) -> Tensor:
        found = formats.type_in(self.raw.metadata)
        dtype, shape = (vars(torch).get(found.dtype), found.shape) if found else (None, [])
        if found and not isinstance(dtype, torch.dtype):
            raise ArgumentError(
                f"'{self.key}' is {found.dtype}, for which PyTorch has no dtype",
                "use as_flat_tensor",
            )
        if (
            not isinstance(dtype, torch.dtype)
            or math.prod(shape) * dtype.itemsize != self.raw.length
        ):
            raise ArgumentError(f"'{self.key}' has no dtype and shape", "use as_flat_tensor")
        flat = self.as_flat_tensor()
        return flat.view(dtype).reshape(shape) if len(flat) else torch.empty(shape, dtype=dtype)


class ParameterArchive:
    """Reads `.irpa`, `.safetensors` and `.gguf` files, and a sharded checkpoint's index or folder.

    `index` is IREE's `ParameterIndex`.
    """

    def __init__(
        self,
        file_path: _FilePath | None = None,
        *,
        mmap: bool = True,
        readable: bool = True,
        writable: bool = False,
    ) -> None:
        from wave_lang._runtime import vm

        self.index = vm.parameter_index()
        _check_readable(readable)
        if file_path is not None:
            self.load(file_path, mmap=mmap, readable=readable, writable=writable)

    def load(
        self,
        file_path: _FilePath,
        *,
        mmap: bool = True,
        readable: bool = True,
        writable: bool = False,
    ) -> None:
        """With `writable` and `mmap`, a change to a tensor changes the file."""
        if not isinstance(file_path, str | os.PathLike):
            raise LoadError(f"the file of parameters is {file_path!r}", "give a path")
        _check_readable(readable)
        checkpoints.add(self.index, Path(file_path), checkpoints.Access(mmap, writable))

    def items(self) -> list[tuple[str, ParameterArchiveEntry]]:
        return [(key, ParameterArchiveEntry(raw)) for key, raw in self.index.items()]


def _check_readable(readable: bool) -> None:
    if not readable:
        raise OptionError(
            "readable is False, but an archive's tensors can always be read", "leave it out"
        )
