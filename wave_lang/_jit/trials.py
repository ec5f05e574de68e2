"""Checks and times variants of a kernel, for the tuner."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from wave_lang._codegen.cpu.machine import machine_for
from wave_lang._codegen.cpu.pipeline import cpu_passes
from wave_lang._codegen.cpu.target import CpuTarget, cpu_name
from wave_lang._codegen.interpreter.grid import interpret
from wave_lang._codegen.passes.checks import lower_checks
from wave_lang._codegen.pipeline import run_passes
from wave_lang._ir.kernel import Kernel
from wave_lang._jit import arguments as checks
from wave_lang._jit.benchmark import like
from wave_lang._jit.kernel import WaveKernel
from wave_lang._jit.options import WaveCompileOptions
from wave_lang._jit.tuning import Choice
from wave_lang._language.definition import Definition
from wave_lang.errors import KernelWarning, OptionError, UnsupportedError

BURST = 0.01  # seconds, for one sample


class Bench:
    """Runs candidates on copies of what the kernel writes."""

    def __init__(
        self, definition: Definition, subs: Mapping[str, Any], args: Sequence[object]
    ) -> None:
        self.definition, self.subs = definition, subs
        self.target = CpuTarget(machine_for(cpu_name(None)))
        plain = self.kernel_for(Choice())
        outline = plain._signature()
        if outline.logs or outline.names_threads:
            raise UnsupportedError(
                f"{definition.name} has a debug_log or names threads, so its time says nothing",
                "tune a kernel of tiles, with no debug_log",
                definition.location,
            )
        given = checks.bind(definition.name, outline.parameters, args, {}, plain._signed)
        if checks.device_of(given).type != "cpu":
            raise OptionError("only kernels for the CPU can be tuned", "pass CPU tensors")
        self.given = {k: x.detach() if isinstance(x, Tensor) else x for k, x in given.items()}
        self.sizes = checks.check_shapes(definition.name, outline.parameters, given)
        self.copies = {name: like(given[name]) for name in outline.written}
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore", KernelWarning)
            self.expected = interpret(plain._graph(self.sizes), self.given, self.sizes)

    def kernel_for(self, choice: Choice) -> WaveKernel:
        kernel = WaveKernel(
            self.definition, {**self.subs, **choice.subs}, WaveCompileOptions(target="cpu")
        )
        kernel._choice = choice
        return kernel

    def lowered(self, kernel: WaveKernel, choice: Choice) -> Kernel:
        passes = cpu_passes(self.target.tuned(choice.blocks, choice.lane).machine)
        return run_passes(lower_checks(kernel._graph(self.sizes)), passes)

    def _reset(self) -> list[object]:
        for name, copy in self.copies.items():
            copy.copy_(self.given[name])
        return list({**self.given, **self.copies}.values())

    def error(self, kernel: WaveKernel) -> float:
        """The largest difference from the interpreter, as a share of the largest value."""
        kernel(*self._reset())
        found = 0.0
        for name, expected in self.expected.items():
            a, b = self.copies[name].double(), expected.to(self.copies[name].dtype).double()
            gaps = torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs())
            if gaps.any():
                is_float = expected.is_floating_point()
                scale = b.nan_to_num(0, 0, 0).abs().max().item() if is_float else 0
                found = max(
                    found, gaps.nan_to_num(math.inf).max().item() / scale if scale else math.inf
                )
        return found

    def seconds(self, kernel: WaveKernel) -> float:
        """A kernel that reads what it writes is given the first values each time."""
        outline, args = kernel._signature(), self._reset()
        total, calls = 0.0, 0
        while total < BURST and calls < 1000:
            args = self._reset() if outline.read & outline.written else args
            start = time.perf_counter()
            kernel(*args)
            total, calls = total + time.perf_counter() - start, calls + 1
        return total / calls

    def race(self, kernels: Sequence[WaveKernel], rounds: int) -> list[list[float]]:
        samples = [[self.seconds(kernel) for kernel in kernels] for _ in range(rounds)]
        return [list(own) for own in zip(*samples, strict=True)]
