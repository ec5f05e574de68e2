"""`wave-lang inspect`, which runs none of a file's code."""

from __future__ import annotations

import argparse
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

from wave_lang._cli.loading import result_names
from wave_lang._runtime import host, vmfb
from wave_lang._runtime.contents import contents_of
from wave_lang._runtime.parameters import checkpoints
from wave_lang._runtime.parameters.formats import TensorType, type_in
from wave_lang._runtime.plan import Plan
from wave_lang._runtime.programs import lacking
from wave_lang._runtime.report import Report, Work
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
    def size(x: int | list[int | str] | None) -> str:
        if not isinstance(x, list):
            return "?" if x is None else str(x)
        symbol, factor, offset = x
        added = f" + {offset}".replace("+ -", "- ") * (offset != 0)
        return f"{factor} * " * (factor != 1) + names[str(symbol)] + added

    if "value" in leaf:
        return f"fixed at {leaf['value']!r}"
    shape = f"[{', '.join(map(size, leaf['shape']))}]" if "shape" in leaf else ""
    note = ", changed in place" if leaf.get("is_updated") else ""
    return f"{leaf.get('dtype') or leaf['scalar']}{shape}{note}"


def _show_model(path: Path) -> None:
    contents = contents_of(vmfb.read(path, str(path)), str(path))
    signatures = contents.signatures
    first = next(iter(signatures.values()))
    print(f"format   {first.format}")
    targets: Sequence[Plan | Signature] = contents.plans or [first]
    for target in targets:
        more = sorted(set(target.features) - host.FEATURES.get(target.cpu, frozenset()))
        shown = (first.gpu or target.cpu) + f" with {', '.join(more)}" * bool(more and targets[1:])
        missing = ", ".join(lacking(target))
        print(f"target   {shown}" + f" (this CPU lacks {missing})" * bool(missing))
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
        print("  returns" if signature.outputs else "  returns nothing")
        for result, leaf in zip(result_names(signature), signature.outputs, strict=True):
            print(f"    {result}: {_describe(leaf, names)}")
        if signature.report:
            print("  layers")
            print(textwrap.indent(str(Report(Work(*x) for x in signature.report)), "    "))


def run(options: argparse.Namespace) -> None:
    path = Path(options.file)
    if path.suffix not in (*checkpoints.SUFFIXES, ".json") and not path.is_dir():
        _show_model(path)
        return
    for key, entry in checkpoints.index_of(path).items():
        kind = type_in(entry.metadata) or TensorType("bytes", [entry.length])
        print(f"{key}: {kind.dtype}{kind.shape}")
