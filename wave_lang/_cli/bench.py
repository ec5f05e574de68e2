"""`wave-lang bench`."""

from __future__ import annotations

import argparse
import statistics
import time
from typing import Any

import numpy as np

from wave_lang._cli import profile
from wave_lang._cli.inspect import dynamic_sizes
from wave_lang._cli.loading import load_function
from wave_lang._cli.progress import step
from wave_lang._runtime.arrays import numpy_dtype
from wave_lang._runtime.element_types import ELEMENT_TYPES
from wave_lang._runtime.signature import Leaf, Signature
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
        return size(leaf.get("size", True))
    shape, is_float = list(map(size, leaf["shape"])), ELEMENT_TYPES[leaf["dtype"]].is_float
    values = np.random.default_rng(0).standard_normal(shape) if is_float else np.ones(shape)
    return np.asarray(values).astype(numpy_dtype(leaf["dtype"]))


def run(options: argparse.Namespace) -> None:
    with step("Loading"):
        function = load_function(options)
    leaves, symbols = (
        function.caller.inputs,
        _symbols(function.caller.signature, dict(options.size)),
    )
    arguments, times = tuple(_argument(leaf, symbols) for leaf in leaves), []
    with step(f"Running {options.runs} times"):
        function(arguments)
        for _ in range(options.runs):
            start = time.perf_counter()
            function(arguments)
            times.append((time.perf_counter() - start) * 1e3)
    pairs = zip(leaves, arguments, strict=True)
    shown = (f"{leaf['name']}={list(x.shape) if 'dtype' in leaf else repr(x)}" for leaf, x in pairs)
    print(f"{function.name}({', '.join(shown)}) on {function.threads} threads")
    print(f"median {statistics.median(times):.3f} ms, from {min(times):.3f} to {max(times):.3f}")
    if options.profile:
        with step("Profiling"):
            found = profile.milliseconds(function, arguments, options.runs, options.file)
        profile.show(found)
