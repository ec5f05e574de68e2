"""`wave-lang bench`."""

from __future__ import annotations

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import torch

from wave_lang import aot
from wave_lang._cli import profile
from wave_lang._cli.inspect import dynamic_sizes
from wave_lang._cli.progress import step
from wave_lang._runtime import vm
from wave_lang._runtime.model import open_vmfb
from wave_lang._runtime.signature import LAYERS, Leaf, Signature, dtype_of
from wave_lang._runtime.trees import loaded_tree
from wave_lang.errors import OptionError


def _symbols(signature: Signature, wished: dict[str, int]) -> dict[str, int]:
    places, found = dynamic_sizes(signature), {}
    known = [place for own in places.values() for place in own]
    for name in wished.keys() - set(known):
        cure = f"choose among {', '.join(known)}" if known else "leave --size out"
        raise OptionError(f"{name} is no dynamic size", cure)
    for symbol, own in places.items():
        low, high = signature.ranges[symbol]
        usual = 1 if own[0].endswith(".0") or "." not in own[0] else 128
        found[symbol] = max(low or 0, min(usual, usual if high is None else high))
    for leaf in signature.inputs:
        sizes = {f"{leaf['name']}.{axis}": x for axis, x in enumerate(leaf.get("shape", ()))}
        for place, size in (sizes or {leaf["name"]: leaf.get("size")}).items():
            if place in wished:
                found[size[0]] = (wished[place] - size[2]) // size[1]
    return found


def _argument(leaf: Leaf, symbols: dict[str, int]) -> Any:
    """Integers are 1, which is a fair index and a fair mask."""

    def size(x: int | tuple[str, int, int]) -> int:
        return x if isinstance(x, int) else max(symbols[x[0]] * x[1] + x[2], 0)

    if "dtype" not in leaf:
        return leaf["value"] if "value" in leaf else size(leaf.get("size", True))
    shape, dtype = list(map(size, leaf["shape"])), dtype_of(leaf)
    return (torch.randn(shape) if dtype.is_floating_point else torch.ones(shape)).to(dtype)


def run(options: argparse.Namespace) -> None:
    if options.threads:
        torch.set_num_threads(options.threads)
    module, signatures = open_vmfb(Path(options.file), options.file)
    name = options.function or (next(iter(signatures)) if len(signatures) == 1 else "main")
    if name not in signatures:
        raise OptionError(
            f"the model has no function {name}",
            f"pass --function with one of {', '.join(signatures)}",
        )
    signature = signatures[name]
    symbols = _symbols(signature, dict(options.size))
    leaves = [_argument(leaf, symbols) for leaf in signature.inputs]
    with step("Loading"):
        function = aot.load(options.file, parameters=options.parameters).functions[name]
    args, kwargs = loaded_tree(signature.input_tree).unflatten(leaves)
    times = []
    with step(f"Running {options.runs} times"):
        function(*args, **kwargs)
        for _ in range(options.runs):
            start = time.perf_counter()
            function(*args, **kwargs)
            times.append((time.perf_counter() - start) * 1e3)
    pairs = zip(signature.inputs, leaves, strict=True)
    shown = (f"{leaf['name']}={list(x.shape) if 'dtype' in leaf else repr(x)}" for leaf, x in pairs)
    print(f"{name}({', '.join(shown)}) on {torch.get_num_threads()} threads")
    print(f"median {statistics.median(times):.3f} ms, from {min(times):.3f} to {max(times):.3f}")
    if options.profile:
        del function
        given = [x for leaf, x in zip(signature.inputs, leaves, strict=True) if "value" not in leaf]
        with step("Profiling"):
            events = profile.record(
                options.file, name, signature, given, options.parameters, options.runs
            )
        layers = json.loads(vm.reflections(module, LAYERS).get(name, "{}"))
        profile.show(profile.milliseconds(events, layers, options.runs))
