"""`wave-lang run`."""

from __future__ import annotations

import argparse
import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wave_lang._cli.loading import load_function, result_names
from wave_lang._files import replacing
from wave_lang._runtime import arrays
from wave_lang._runtime.element_types import ELEMENT_TYPES, name_of
from wave_lang._runtime.parameters import formats
from wave_lang._runtime.parameters.formats import Entry, TensorType
from wave_lang._runtime.signature import Leaf
from wave_lang.errors import ArgumentError, LoadError, OptionError

_SUFFIXES = (".npy", ".npz", ".safetensors")


def _from_safetensors(path: Path) -> Iterator[tuple[str, Any]]:
    from wave_lang._runtime.parameters.checkpoints import safetensors_entries

    for entry in safetensors_entries(path, memoryview(bytearray(path.read_bytes())), str(path)):
        if (kind := formats.type_in(entry.metadata)) and kind.dtype in ELEMENT_TYPES:
            data = np.frombuffer(entry.data, np.uint8)
            yield entry.key, arrays.from_bytes(data, kind.dtype, kind.shape, as_tensor=False)


def _read(path: Path) -> Any:
    """One array, or a dict of them. Nothing is unpickled."""
    from safetensors import SafetensorError

    if path.suffix not in _SUFFIXES:
        raise OptionError(f"{path} is of no known kind", f"give a file of {', '.join(_SUFFIXES)}")
    try:
        if path.suffix == ".safetensors":
            return dict(_from_safetensors(path))
        with path.open("rb") as file:
            found = np.load(file, allow_pickle=False)
            return found if isinstance(found, np.ndarray) else dict(found)
    except (ValueError, EOFError, zipfile.BadZipFile, SafetensorError) as error:
        raise LoadError(
            f"{path} is truncated, damaged or holds no plain arrays: {error}", "save it again"
        ) from None


def _number(text: str) -> Any:
    """None, unless it is one."""
    try:
        value = json.loads(text.lower())
    except ValueError:
        return None
    return value if isinstance(value, int | float) else None


def _arguments(sources: Sequence[str], leaves: Sequence[Leaf]) -> tuple[object, ...]:
    """What has no name goes to the first argument that has no value."""
    names, given, unnamed = [leaf["name"] for leaf in leaves], {}, []
    usage = f"give {', '.join(names) or 'none'}, as NAME=FILE.npy or in .npz or .safetensors files"
    for source in sources:
        name, _, text = source.partition("=")
        name, text = (name, text) if text and not Path(source).exists() else ("", source)
        value = _read(Path(text)) if (number := _number(text)) is None else number
        if isinstance(value, dict) and name:
            raise OptionError(f"{text} names its own arrays", f"leave {name}= out")
        for key, own in value.items() if isinstance(value, dict) else [(name, value)]:
            if not key:
                unnamed.append(own)
            elif key in given or key not in names:
                raise ArgumentError(f"'{key}' is repeated, or is no argument of the model", usage)
            else:
                given[key] = own
    rest = [name for name in names if name not in given]
    if len(unnamed) > len(rest):
        raise ArgumentError(f"the model takes {len(names)} arguments, but got more", usage)
    if len(unnamed) < len(rest):
        raise ArgumentError(f"argument '{rest[len(unnamed)]}' is missing", usage)
    given |= zip(rest, unnamed, strict=True)
    return tuple(_as_declared(leaf, given[leaf["name"]]) for leaf in leaves)


def _as_declared(leaf: Leaf, value: Any) -> object:
    """A file holds a number as an array."""
    is_number = "scalar" in leaf and isinstance(value, np.ndarray) and not value.ndim
    return value.item() if is_number else value


def _write(results: Mapping[str, Any], suffix: str, draft: Path) -> None:
    if suffix == ".safetensors":
        kinds = {key: TensorType(name_of(x.dtype), list(x.shape)) for key, x in results.items()}
        entries = [Entry(k, arrays.bytes_of(x).data, kinds[k].metadata) for k, x in results.items()]
        formats.write_safetensors(draft, entries)
    elif suffix == ".npy":
        with draft.open("wb") as file:
            np.save(file, *results.values())
    else:
        with zipfile.ZipFile(draft, "w") as archive:
            for name, x in results.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, x)


def _check_output(output: Path, leaves: Sequence[Leaf]) -> None:
    if output.suffix not in _SUFFIXES:
        raise OptionError(f"--output is {output}", f"end it in one of {', '.join(_SUFFIXES)}")
    if output.suffix == ".npy" and len(leaves) != 1:
        raise OptionError(f"{output} holds one array, and there are {len(leaves)}", "write .npz")
    for dtype in (leaf["dtype"] for leaf in leaves if "dtype" in leaf):
        if output.suffix != ".safetensors" and not arrays.is_numpys_own(dtype):
            raise OptionError(f"{output} cannot hold {dtype}", "write .safetensors")


def run(options: argparse.Namespace) -> None:
    function = load_function(options, seed=options.seed)
    caller, output = function.caller, Path(options.output)
    changed = [caller.inputs[position] for position in caller.updated]
    _check_output(output, [*caller.outputs, *changed])
    with replacing(output) as draft:
        arguments = _arguments(options.inputs, caller.inputs)
        found = [*function(arguments), *(arguments[position] for position in caller.updated)]
        named = zip(result_names(caller.signature), caller.signature.outputs, strict=True)
        names = [name for name, leaf in named if "value" not in leaf]
        names += [f"changed.{leaf['name']}" for leaf in changed]
        results = dict(zip(names, map(np.asarray, found), strict=True))
        _write(results, output.suffix, draft)
    for name, x in results.items():
        print(f"{name}: {x.dtype}{list(x.shape)}")
