"""`wave-lang inspect`, which runs none of a file's code."""

from __future__ import annotations

import argparse
import math
from pathlib import Path

from wave_lang import aot
from wave_lang._runtime import host
from wave_lang._runtime.model import open_vmfb
from wave_lang._runtime.parameters.checkpoints import SUFFIXES
from wave_lang._runtime.parameters.formats import TensorType, type_in
from wave_lang._runtime.signature import Leaf, Signature


def dynamic_sizes(signature: Signature) -> dict[str, list[str]]:
    """For each symbol, the axes that have it, like `x.0`."""
    found: dict[str, list[str]] = {}
    for leaf in signature.inputs:
        sizes = {f"{leaf['name']}.{axis}": size for axis, size in enumerate(leaf.get("shape", ()))}
        for place, size in (sizes or {leaf["name"]: leaf.get("size")}).items():
            if isinstance(size, list):
                found.setdefault(size[0], []).append(place)
    return found


def _describe(leaf: Leaf, names: dict[str, str]) -> str:
    def size(x: int | list[int | str]) -> str:
        if isinstance(x, int):
            return str(x)
        symbol, factor, offset = x
        return f"{factor} * " * (factor != 1) + names[str(symbol)] + f" + {offset}" * (offset != 0)

    if "value" in leaf:
        return f"fixed at {leaf['value']!r}"
    shape = f"[{', '.join(map(size, leaf['shape']))}]" if "shape" in leaf else ""
    note = ", changed in place" if leaf.get("is_updated") else ""
    return f"{leaf.get('dtype') or leaf['scalar']}{shape}{note}"


def _show_model(path: Path) -> None:
    signatures = open_vmfb(path, str(path))[1]
    first = next(iter(signatures.values()))
    missing = sorted(set(first.features) - host.features())
    print(f"format   {first.format}")
    print(
        f"target   {first.gpu or first.cpu}"
        + f" (this CPU lacks {', '.join(missing)})" * bool(missing)
    )
    count = sum(math.prod(x["shape"]) for x in first.weights)
    scopes = ", ".join(sorted({x["scope"] for x in first.weights}))
    external = f"external: {len(first.weights)} tensors of {count:,} elements, in scope {scopes}"
    print(f"weights  {external if first.weights else 'in the file'}")
    print(f"state    {'kept between calls' if first.has_state else 'none'}")
    for name, signature in signatures.items():
        names = {symbol: f"n{number}" for number, symbol in enumerate(dynamic_sizes(signature))}
        print(f"\n{name}")
        for leaf in signature.inputs:
            print(f"  {leaf['name']}: {_describe(leaf, names)}")
        for symbol, short in names.items():
            low, high = signature.ranges[symbol]
            print(f"  {short} is {low or 0} {'or more' if high is None else f'to {high}'}")
        results = ", ".join(_describe(leaf, names) for leaf in signature.outputs)
        print(f"  returns {results or 'nothing'}")


def run(options: argparse.Namespace) -> None:
    path = Path(options.file)
    if path.suffix not in (*SUFFIXES, ".json") and not path.is_dir():
        _show_model(path)
        return
    for key, entry in aot.ParameterArchive(path).items():
        kind = type_in(entry.raw.metadata) or TensorType("bytes", [entry.raw.length])
        print(f"{key}: {str(kind.dtype).removeprefix('torch.')}{kind.shape}")
