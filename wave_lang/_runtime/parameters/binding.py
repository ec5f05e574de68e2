"""Finds and checks the external weights of a model that is being loaded."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from wave_lang._runtime import vm
from wave_lang._runtime.element_types import DTYPES, SIGNED
from wave_lang._runtime.parameters.archive import ParameterArchive, ParameterArchiveBuilder
from wave_lang._runtime.parameters.formats import TensorType, type_in
from wave_lang._runtime.parameters.snapshot import Snapshot, Weight
from wave_lang._runtime.signature import ExternalWeight
from wave_lang.errors import LoadError

if TYPE_CHECKING:
    import iree.runtime as rt


def _entries(source: object) -> dict[str, Tensor | rt.ParameterIndexEntry]:
    if isinstance(source, list | tuple):
        return {key: entry for part in source for key, entry in _entries(part).items()}
    if isinstance(source, torch.nn.Module | Mapping):
        tensors = source.state_dict() if isinstance(source, torch.nn.Module) else source
        return {key: x for key, x in tensors.items() if isinstance(x, Tensor)}
    if isinstance(source, str | os.PathLike):
        source = ParameterArchive(source)
    elif not isinstance(source, ParameterArchive | ParameterArchiveBuilder):
        raise LoadError(
            f"parameters is of type {type(source).__name__}",
            "give a path, an archive, a module, a state dict, or a dict of those by scope",
        )
    return dict(source.index.items())


def snapshot_of(wanted: Sequence[ExternalWeight], given: object, what: str) -> Snapshot | None:
    """None for a model that holds its own weights."""
    if not wanted:
        if given is not None:
            raise LoadError(
                f"{what} holds its own weights, so the parameters would be ignored",
                "call aot.externalize_module_parameters(model) before the export",
            )
        return None
    if given is None:
        raise LoadError(
            f"the weights of {what} are external",
            'pass them, as in aot.load(path, parameters="weights.irpa")',
        )
    scopes = dict.fromkeys(weight["scope"] for weight in wanted)
    if isinstance(given, Mapping) and not any(isinstance(x, Tensor) for x in given.values()):
        entries = {scope: _entries(given.get(scope, ())) for scope in scopes}
    else:
        entries = dict.fromkeys(scopes, _entries(given))
    found = {(x["scope"], x["names"][0]): _found(x, entries[x["scope"]]) for x in wanted}
    return Snapshot(list(found.values()))


def _found(
    weight: ExternalWeight, entries: Mapping[str, Tensor | rt.ParameterIndexEntry]
) -> Weight:
    name = next((name for name in weight["names"] if name in entries), None)
    if name is None:
        raise LoadError(
            f"the parameters of scope '{weight['scope']}' lack '{weight['names'][0]}'",
            "save them from the model that was exported, with the same prefix",
        )
    entry, shape, dtypes = entries[name], weight["shape"], _dtypes_for(weight)
    if isinstance(entry, Tensor):
        if entry.is_meta or entry.layout != torch.strided:
            raise LoadError(f"'{name}' is not a dense tensor with data", "load the weights first")
        stored: TensorType | None = TensorType(entry.dtype, list(entry.shape))
        size, data = entry.nbytes, entry.detach
    else:
        stored, size = type_in(entry.metadata), entry.length
        data = partial(vm.entry_bytes, entry)
    place = weight["scope"], weight["names"][0]
    if stored and stored.is_quantised and dtypes[0].is_floating_point and stored.has_shape(shape):
        return Weight(*place, partial(_dequantised, name, data(), str(stored.dtype), dtypes[0]))
    is_alike = not stored or (stored.dtype in dtypes and stored.has_shape(shape))
    if not is_alike or size != math.prod(shape) * dtypes[0].itemsize:
        has = f"is {stored}" if stored and not is_alike else f"has {size} bytes"
        raise LoadError(
            f"parameter '{name}' {has}, but was exported as {TensorType(dtypes[0], shape)}",
            "convert it, or export the model again",
        )
    return Weight(*place, lambda: [data()])


def _dtypes_for(weight: ExternalWeight) -> list[torch.dtype]:
    """Without a `dtype` there is only MLIR's type, which does not say if an integer has a sign."""
    if "dtype" in weight:
        return [getattr(torch, weight["dtype"])]
    first = DTYPES.get(weight["element"], torch.int64)
    return [first, *(x for x in SIGNED if SIGNED[x].lstrip("su") == SIGNED[first].lstrip("su"))]


def _dequantised(name: str, data: Tensor, kind: str, dtype: torch.dtype) -> Iterator[Tensor]:
    from wave_lang._runtime.parameters import gguf_file

    try:
        yield from gguf_file.dequantised(data, kind, dtype)
    except NotImplementedError:
        raise LoadError(
            f"parameter '{name}' is quantised as {kind}, which the gguf package cannot read",
            "upgrade gguf, or convert the file to another type",
        ) from None
