"""Finds and checks the external weights of a model that is being loaded."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from wave_lang.aot import _archives
from wave_lang.aot.params import ParameterArchive, ParameterArchiveBuilder
from wave_lang.errors import LoadError
from wave_lang.launch import runtime
from wave_lang.lowering.types import DTYPES, SIGNED


def _entries(source: Any, files: list[mmap.mmap]) -> dict[str, Any]:
    """IREE's entries, by key. The files that are opened for them are added to `files`."""
    if isinstance(source, list | tuple):
        return {key: entry for part in source for key, entry in _entries(part, files).items()}
    if isinstance(source, str | os.PathLike):
        path, source = source, ParameterArchive()
        memory = _archives.add_file(source.index, path, is_mapped=True, writable=False)
        files += [memory] if isinstance(memory, mmap.mmap) else []
    elif isinstance(source, torch.nn.Module | Mapping):
        tensors = source.state_dict() if isinstance(source, torch.nn.Module) else source
        source = ParameterArchiveBuilder()
        for name, tensor in tensors.items():
            source.add_tensor(name, tensor)
    elif not isinstance(source, ParameterArchive | ParameterArchiveBuilder):
        raise LoadError(
            f"parameters is of type {type(source).__name__}",
            "give a path, an archive, a module, a state dict, or a dict of those by scope",
        )
    return dict(source.index.items())


def providers_for(
    wanted: Sequence[Mapping[str, Any]], given: Any, what: str, files: list[mmap.mmap]
) -> list[Any]:
    if not wanted:
        if given is not None:
            raise LoadError(
                f"{what} holds its own weights, so the parameters would be ignored",
                "call aot.externalize_module_parameters(model) before the export",
            )
        return []
    if given is None:
        raise LoadError(
            f"the weights of {what} are external",
            'pass them, as in aot.load(path, parameters="weights.irpa")',
        )
    is_scoped = isinstance(given, Mapping) and not any(
        isinstance(x, Tensor) for x in given.values()
    )
    providers = []
    for scope in dict.fromkeys(weight["scope"] for weight in wanted):
        entries = _entries(given.get(scope, ()) if is_scoped else given, files)
        own = {
            weight["names"][0]: _found(weight, entries)
            for weight in wanted
            if weight["scope"] == scope
        }
        providers.append(runtime.provider_of(scope, own))
    return providers


def _found(weight: Mapping[str, Any], entries: Mapping[str, Any]) -> Any:
    name = next((name for name in weight["names"] if name in entries), None)
    if name is None:
        raise LoadError(
            f"the parameters of scope '{weight['scope']}' lack '{weight['names'][0]}'",
            "save them from the model that was exported, with the same prefix",
        )
    entry, dtype = entries[name], DTYPES.get(weight["element"], torch.int64)
    stored = _archives.type_in(entry.metadata)
    is_right = entry.length == math.prod(weight["shape"]) * dtype.itemsize
    if stored:
        is_alike = SIGNED.get(stored[0], "").lstrip("su") == SIGNED[dtype].lstrip("su")
        is_right = is_right and is_alike and stored[1] == weight["shape"]
    if not is_right:
        has = f"is {stored[0]} of shape {stored[1]}" if stored else f"has {entry.length} bytes"
        raise LoadError(
            f"parameter '{name}' {has}, but was exported as {dtype} of shape {weight['shape']}",
            "convert it, or export the model again",
        )
    return entry
