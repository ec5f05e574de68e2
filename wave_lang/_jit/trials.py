"""Checks and times variants of a kernel, for the tuner."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from wave_lang._codegen import targets
from wave_lang._codegen.cpu.machine import Machine, machine_for
from wave_lang._codegen.cpu.pipeline import cpu_passes, passes_before_coarsening
from wave_lang._codegen.cpu.scratch import scratch_bytes_of
from wave_lang._codegen.cpu.target import CpuTarget, cpu_name
from wave_lang._codegen.gpu.fit import for_gpu
from wave_lang._codegen.gpu.pipeline import tiling_passes
from wave_lang._codegen.gpu.target import GpuTarget
from wave_lang._codegen.interpreter.grid import interpret
from wave_lang._codegen.launch import evaluate
from wave_lang._codegen.passes.checks import lower_checks
from wave_lang._codegen.passes.tiling_legality import resizable_dims
from wave_lang._codegen.pipeline import run_passes
from wave_lang._codegen.target import CompiledTarget
from wave_lang._ir.kernel import Kernel
from wave_lang._jit import arguments as checks
from wave_lang._jit.benchmark import like
from wave_lang._jit.kernel import WaveKernel
from wave_lang._jit.options import WaveCompileOptions
from wave_lang._jit.tuning import Choice, size_class
from wave_lang._language.definition import Definition
from wave_lang.errors import KernelWarning, UnsupportedError

BURST = 0.01  # seconds, for one sample
_LAUNCHES = 10


class Bench:
    """Runs candidates on copies of what the kernel writes."""

    def __init__(
        self, definition: Definition, subs: Mapping[str, Any], args: Sequence[object]
    ) -> None:
        self.definition, self.subs, self.target = definition, subs, self._target(args)
        plain = self.kernel_for(Choice())
        outline = plain._signature()
        if outline.logs or outline.names_threads:
            raise UnsupportedError(
                f"{definition.name} has a debug_log or names threads, so its time says nothing",
                "tune a kernel of tiles, with no debug_log",
                definition.location,
            )
        given = checks.bind(definition.name, outline.parameters, args, {}, plain._signed)
        self.given = {k: x.detach() if isinstance(x, Tensor) else x for k, x in given.items()}
        self.sizes = checks.check_shapes(definition.name, outline.parameters, given)
        self.copies = {name: like(given[name]) for name in outline.written}
        on_cpu = {k: x.cpu() if isinstance(x, Tensor) else x for k, x in self.given.items()}
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore", KernelWarning)
            self.expected = interpret(self._graph(plain), on_cpu, self.sizes)

    def kernel_for(self, choice: Choice) -> WaveKernel:
        kernel = WaveKernel(
            self.definition,
            {**self.subs, **choice.subs},
            WaveCompileOptions(target=self.target.name),
        )
        kernel._choice = choice
        return kernel

    def _target(self, args: Sequence[object]) -> CompiledTarget:
        return CpuTarget(machine_for(cpu_name(None)))

    def _graph(self, kernel: WaveKernel) -> Kernel:
        return kernel._graph(self.sizes, self.target.name)

    def _machine(self, choice: Choice) -> Machine:
        return cast(CpuTarget, choice.applied_to(self.target)).machine

    def resizable(self, kernel: WaveKernel) -> dict[str, int]:
        """The dimensions whose blocks may have any size, with their extents."""
        plain = self._graph(kernel)
        return {
            dim: evaluate(plain.dimensions[dim].extent, self.sizes)
            if dim in plain.dimensions
            else 1
            for dim in resizable_dims(self._before_blocks(plain))
        }

    def longest_block(self, extent: int) -> int:
        return extent

    def _before_blocks(self, kernel: Kernel) -> Kernel:
        return run_passes(kernel, passes_before_coarsening(self._machine(Choice())))

    def lowered(self, kernel: WaveKernel, choice: Choice) -> Kernel:
        """Far enough to tell candidates apart."""
        return run_passes(lower_checks(self._graph(kernel)), cpu_passes(self._machine(choice)))

    def obstacle(self, lowered: Kernel) -> str | None:
        """Why it should not be run, though it can be compiled."""
        needed = scratch_bytes_of(lowered, machine := self._machine(Choice()))
        return f"its tiles need {needed:,} bytes" if needed > machine.scratch_bytes else None

    def _reset(self) -> list[object]:
        for name, copy in self.copies.items():
            copy.copy_(self.given[name])
        return list({**self.given, **self.copies}.values())

    def error(self, kernel: WaveKernel) -> float:
        """The largest difference from the interpreter, as a share of the largest value."""
        kernel(*self._reset())
        found = 0.0
        for name, expected in self.expected.items():
            a, b = self.copies[name].cpu().double(), expected.to(self.copies[name].dtype).double()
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


class GpuBench(Bench):
    """The card's own clock times the launches."""

    def _target(self, args: Sequence[object]) -> CompiledTarget:
        device = next(x.device for x in args if isinstance(x, Tensor))
        return cast(CompiledTarget, targets.target_named(targets.target_for_device(device).name))

    def longest_block(self, extent: int) -> int:
        return size_class(extent)

    def _tiled(self, kernel: Kernel, choice: Choice) -> Kernel:
        gpu = cast(GpuTarget, choice.applied_to(self.target)).gpu
        return run_passes(for_gpu(lower_checks(kernel), gpu=gpu), tiling_passes())

    def _before_blocks(self, kernel: Kernel) -> Kernel:
        return self._tiled(kernel, Choice())

    def lowered(self, kernel: WaveKernel, choice: Choice) -> Kernel:
        return self._tiled(self._graph(kernel), choice)

    def obstacle(self, lowered: Kernel) -> None: ...

    def seconds(self, kernel: WaveKernel) -> float:
        outline, args = kernel._signature(), self._reset()
        calls = 1 if outline.read & outline.written else _LAUNCHES
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(calls):
            kernel(*args)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / calls
