"""Reads a `.pt2` file without letting PyTorch unpickle anything that the file supplies."""

from __future__ import annotations

import io
import json
import pickle
import re
import shutil
import zipfile
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import torch
from torch.export import ExportedProgram

from wave_lang._files import scratch_folder
from wave_lang._pytorch import pytree

_EXAMPLES = ("/sample_inputs/", "serialized_example_inputs.pt")
_SAVED_BY_TORCH = (".pt", "serialized_state_dict.json", "serialized_constants.json")


class PickledObjects(ValueError):
    """The file needs more than tensors and plain containers."""


def load(file: BinaryIO) -> ExportedProgram:
    """PyTorch gets a copy, whose checksums are known to hold and whose pickles we have written."""
    with scratch_folder() as folder:
        _copy_safely(zipfile.ZipFile(file), path := folder / "program.pt2")
        return torch.export.load(path)


def _copy_safely(source: zipfile.ZipFile, path: Path) -> None:
    pickled = _pickled_tensors(source)
    with zipfile.ZipFile(path, "w") as copy:
        for member in source.infolist():
            name = member.filename.lower()  # PyTorch's reader ignores case
            if "/aotinductor/" in name:  # machine code, which it would load
                continue
            with copy.open(member.filename, "w", force_zip64=True) as target:
                if name.endswith(_SAVED_BY_TORCH) or PurePosixPath(name).name in pickled:
                    target.write(_saved_again(source.read(member), name))
                else:
                    shutil.copyfileobj(source.open(member), target, 1 << 20)


def _pickled_tensors(archive: zipfile.ZipFile) -> set[str]:
    """The names of their files. Any other object that the archive lists is refused."""
    found = set()
    for member in archive.infolist():
        if member.filename.lower().endswith(("_weights_config.json", "_constants_config.json")):
            for key, entry in json.loads(archive.read(member))["config"].items():
                if not re.fullmatch(r"(weight|tensor)_\d+", entry["path_name"]):
                    raise PickledObjects(f"it holds pickled objects, such as '{key}'")
                if entry["use_pickle"]:
                    found.add(entry["path_name"])
    return found


def _saved_again(data: bytes, name: str) -> bytes:
    """Examples that are instances of the program's own containers are left out."""
    if not data:
        return data
    try:
        tensors = torch.load(io.BytesIO(data), weights_only=True)
    except pickle.UnpicklingError:
        needed = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
        containers = {f"{kind.__module__}.{kind.__qualname__}" for kind in pytree.SUPPORTED_NODES}
        others = [x for x in needed if x not in containers and not x.startswith("torch.")]
        if not others and any(part in name for part in _EXAMPLES):
            return b""
        named = ", ".join(others or needed) or name
        raise PickledObjects(f"it holds pickled objects, such as {named}") from None
    torch.save(tensors, saved := io.BytesIO())
    return saved.getvalue()
