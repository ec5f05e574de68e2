"""Runs a whole launch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wave_lang._codegen.gpu.simulator.formats import TensorMap
from wave_lang._codegen.gpu.simulator.machine import Launch, Machine
from wave_lang._codegen.gpu.simulator.memory import Memory
from wave_lang._codegen.gpu.simulator.program import Operation, Program, parse
from wave_lang._codegen.interpreter.grid import take_turns
from wave_lang._runtime.overlap import span_of

_THREADS_PER_BATCH = 8192
_CELLS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@functools.lru_cache(maxsize=16)
def _prepared(text: str) -> tuple[Program, dict[Operation, Callable[..., object]]]:
    return parse(text), {}


def _memory(name: str, tensor: Tensor, is_written: bool) -> Memory:
    """From the tensor's first element to its last, where it lies."""
    flat = tensor.detach().as_strided((span_of(tensor),), (1,)).view(_CELLS[tensor.element_size()])
    return Memory(name, flat.numpy(), is_shared=False, may_change=is_written)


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
    memories = [_memory(name, tensor, name in written) for name, tensor in tensors.items()]
    for memory in memories:
        memory.is_fenced = program.has_fences
    launch = Launch(program, memories, constants, grid[0], rules, [TensorMap(*x) for x in maps])
    workgroups = grid[0] * grid[1]

    def run(first: int, count: int, pause: Callable[[], None] = lambda: None) -> None:
        with np.errstate(all="ignore"):
            Machine(launch, range(first, first + count), pause).run(program.body)

    if waits:
        for memory in memories:
            memory.takes_turns = True
        take_turns(workgroups, run)
        return
    batch = _THREADS_PER_BATCH // program.threads
    for first in range(0, workgroups, batch):
        run(first, min(batch, workgroups - first))
