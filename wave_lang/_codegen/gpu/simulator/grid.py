"""Runs a whole launch."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wave_lang._codegen.gpu.simulator.formats import TensorMap
from wave_lang._codegen.gpu.simulator.hopper import Hopper
from wave_lang._codegen.gpu.simulator.machine import Launch, Machine
from wave_lang._codegen.gpu.simulator.memory import OURS, Memory
from wave_lang._codegen.gpu.simulator.program import Operation, Program, parse
from wave_lang._codegen.gpu.simulator.ptx import control, spaces
from wave_lang._codegen.gpu.simulator.ptx.threads import Shape as Shape
from wave_lang._codegen.gpu.simulator.ptx.threads import Threads
from wave_lang._codegen.interpreter.grid import take_turns
from wave_lang._runtime.overlap import span_of
from wave_lang.errors import SimulationError

_THREADS_PER_BATCH = 8192
_CELLS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@functools.lru_cache(maxsize=16)
def _prepared(text: str) -> tuple[Program, dict[Operation, Callable[..., object]]]:
    return parse(text), {}


def _memory(name: str, tensor: Tensor, is_written: bool, cell: int) -> Memory:
    """From the tensor's first element to its last, where it lies."""
    flat = tensor.detach().as_strided((span_of(tensor),), (1,)).view(_CELLS[cell]).numpy()
    return Memory(name, flat, is_shared=False, may_change=is_written)


def simulate(
    text: str,
    tensors: Mapping[str, Tensor],
    written: Collection[str],
    constants: Sequence[int],
    grid: tuple[int, int],
    waits: bool,
    maps: Sequence[Sequence[Any]] = (),
) -> None:
    """`waits` says that workgroups may wait for each other.

    Each of the `maps` is what `cuTensorMapEncodeTiled` would be given.
    """
    program, rules = _prepared(text)
    memories = [_memory(name, x, name in written, x.element_size()) for name, x in tensors.items()]
    for memory in memories:
        memory.is_fenced = program.has_fences
    launch = Launch(program, memories, constants, grid[0], rules, [TensorMap(*x) for x in maps])

    def run(workgroups: range, pause: Callable[[], None]) -> None:
        Machine(launch, workgroups, pause).run(program.body)

    _in_batches(run, grid[0] * grid[1], program.threads, memories, waits)


def simulate_ptx(
    text: str,
    tensors: Mapping[str, Tensor],
    written: Collection[str],
    constants: Sequence[int],
    shape: Shape,
    waits: bool = False,
    maps: Sequence[Sequence[Any]] = (),
    symbol: str = "",
) -> None:
    """Of the entry with this `symbol`, or of the first."""
    program, threads = control.prepared(text, symbol), math.prod(shape.block)
    if threads > program.entry.most_threads:
        raise SimulationError(f"the PTX allows fewer threads than the launch's {threads}", OURS)
    code = program.entry.instructions
    memories = [_memory(name, x, name in written, 1) for name, x in tensors.items()]
    for memory in memories:
        memory.cells = memory.cells.view("u1")
        memory.is_fenced = any(x.words[0] in ("fence", "membar") for x in code)
    parameters = [*itertools.starmap(spaces.address_of, enumerate(memories)), *constants]

    def run(workgroups: range, pause: Callable[[], None]) -> None:
        own = spaces.Spaces(
            program.entry, memories, parameters, workgroups, threads, shape.shared_bytes
        )
        hopper = None
        if any(x.words[0] == "hopper" for x in code):
            hopper = Hopper(
                own.shared, (len(workgroups), threads), memories, [TensorMap(*x) for x in maps]
            )
        control.run(program, Threads(program.entry, own, shape, workgroups, hopper), pause)
        if hopper:
            hopper.finish()

    _in_batches(run, math.prod(shape.grid), threads, memories, waits)


def _in_batches(
    run_batch: Callable[[range, Callable[[], None]], None],
    workgroups: int,
    threads: int,
    memories: Sequence[Memory],
    waits: bool,
) -> None:
    def run(first: int, count: int, pause: Callable[[], None] = lambda: None) -> None:
        with np.errstate(all="ignore"):
            run_batch(range(first, first + count), pause)

    if waits:
        for memory in memories:
            memory.takes_turns = True
        take_turns(workgroups, run)
        return
    batch = _THREADS_PER_BATCH // threads
    for first in range(0, workgroups, batch):
        run(first, min(batch, workgroups - first))
