"""Finds and checks the external weights of a model that is being loaded."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wave_lang._runtime import arrays
from wave_lang._runtime.arrays import Array
from wave_lang._runtime.element_types import BY_MLIR_TYPE, ELEMENT_TYPES, name_of
from wave_lang._runtime.parameters.formats import TensorType, type_in
from wave_lang._runtime.parameters.snapshot import Snapshot, Weight
from wave_lang._runtime.signature import ExternalWeight
from wave_lang.errors import LoadError

if TYPE_CHECKING:
    import iree.runtime as rt


def _entries(source: Any) -> dict[str, Array | rt.ParameterIndexEntry]:
    if isinstance(source, list | tuple):
        return {key: entry for part in source for key, entry in _entries(part).items()}
    if isinstance(source, Mapping) or hasattr(source, "state_dict"):
        tensors = source if isinstance(source, Mapping) else source.state_dict()
        return {key: x for key, x in tensors.items() if arrays.is_array(x)}
    import iree.runtime as rt  # which the GPUs' bundle lacks

    from wave_lang._runtime.parameters import checkpoints

    if isinstance(source, str | os.PathLike):
        index: Any = checkpoints.index_of(Path(source))
    elif not isinstance(index := getattr(source, "index", None), rt.ParameterIndex):
        raise LoadError(
            f"parameters is of type {type(source).__name__}",
            "give a path, an archive, a module, a state dict, or a dict of those by scope",
        )
    return dict(index.items())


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
    if isinstance(given, Mapping) and not any(map(arrays.is_array, given.values())):
        entries = {scope: _entries(given.get(scope, ())) for scope in scopes}
    else:
        entries = dict.fromkeys(scopes, _entries(given))
    found = {(x["scope"], x["names"][0]): _found(x, entries[x["scope"]]) for x in wanted}
    return Snapshot(list(found.values()))


def _found(weight: ExternalWeight, entries: Mapping[str, Array | rt.ParameterIndexEntry]) -> Weight:
    name = next((name for name in weight["names"] if name in entries), None)
    if name is None:
        raise LoadError(
            f"the parameters of scope '{weight['scope']}' lack '{weight['names'][0]}'",
            "save them from the model that was exported, with the same prefix",
        )
    entry: Any = entries[name]
    shape, dtypes = weight["shape"], _dtypes_for(weight)
    data: Callable[[], Any]
    if not arrays.is_array(entry):
        from wave_lang._runtime import vm

        stored, size, data = type_in(entry.metadata), entry.length, partial(vm.entry_bytes, entry)
    else:
        array = entry if arrays.is_tensor(entry) else arrays.as_array(entry, f"parameter '{name}'")
        if arrays.is_tensor(array) and (array.is_meta or str(array.layout) != "torch.strided"):
            raise LoadError(f"'{name}' is not a dense tensor with data", "load the weights first")
        stored, size = TensorType(name_of(array.dtype), list(array.shape)), array.nbytes
        data = partial(arrays.bytes_of, array)
    place, element = (weight["scope"], weight["names"][0]), ELEMENT_TYPES[dtypes[0]]
    if stored and stored.is_quantised and element.is_float and stored.has_shape(shape):
        return Weight(*place, partial(_dequantised, name, data(), stored.dtype, dtypes[0]))
    is_alike = not stored or (stored.dtype in dtypes and stored.has_shape(shape))
    if not is_alike or size != math.prod(shape) * element.bits // 8:
        has = f"is {stored}" if stored and not is_alike else f"has {size} bytes"
        raise LoadError(
            f"parameter '{name}' {has}, but was exported as {TensorType(dtypes[0], shape)}",
            "convert it, or export the model again",
        )
    return Weight(*place, lambda: [data()])


def _dtypes_for(weight: ExternalWeight) -> list[str]:
    """Without a `dtype` there is only MLIR's type, which does not say if an integer has a sign."""
    if "dtype" in weight:
        return [weight["dtype"]]
    first = BY_MLIR_TYPE.get(weight["element"], "int64")
    return [first, f"u{first}"] if first.startswith("int") else [first]


def _dequantised(name: str, data: Any, kind: str, dtype: str) -> Iterator[Array]:
    from wave_lang._runtime.parameters import gguf_file

    try:
        yield from gguf_file.dequantised(data, kind, dtype)
    except NotImplementedError:
        raise LoadError(
            f"parameter '{name}' is quantised as {kind}, which the gguf package cannot read",
            "upgrade gguf, or convert the file to another type",
        ) from None
