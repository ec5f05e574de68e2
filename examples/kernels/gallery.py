"""Checks each kernel of this folder against PyTorch, and times the two.

python examples/kernels/gallery.py [NAME ...]     or     python examples/kernels/NAME.py
"""

import importlib
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

NAMES = sorted({path.stem for path in Path(__file__).parent.glob("*.py")} - {"gallery"})


class Case(NamedTuple):
    name: str
    ours: Callable
    peer: Callable
    expected: Callable | None = None
    """What `ours` should give, where that is not what `peer` gives."""


def with_gradients(function, *inputs):
    """A function that runs the forward and the backward pass, and gives the results of both."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    seed = torch.randn(function(*inputs).shape, generator=torch.Generator().manual_seed(0))

    def both():
        result = function(*leaves)
        return result, *torch.autograd.grad(result, leaves, seed)

    return both


def check(case):
    found, expected = case.ours(), (case.expected or case.peer)()
    pairs = zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]
    for ours, theirs in pairs:
        tolerance = 1e-4 * theirs.abs().max().item() * theirs.is_floating_point()
        torch.testing.assert_close(ours.to(theirs.dtype), theirs, rtol=0, atol=tolerance)


def seconds(function, calls):
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def run(cases):
    for case in cases():
        check(case)
        rounds = [(seconds(case.ours, 2), seconds(case.peer, 2)) for _ in range(5)]
        ours, peer = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"{case.name:50}{ours:8.2f} ms  PyTorch {peer:8.2f} ms  {peer / ours:5.2f}x")


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"no kernel is called {unknown.pop()}; choose from {', '.join(NAMES)}")
    for name in sys.argv[1:] or NAMES:
        run(importlib.import_module(name).cases)
