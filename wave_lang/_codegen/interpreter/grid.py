"""Runs a kernel's whole grid, a batch of workgroups at a time."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed

import torch
from torch import Tensor

from wave_lang._codegen.interpreter.evaluate import Programs
from wave_lang._codegen.interpreter.memory import Memory
from wave_lang._codegen.limits import check_for_interpreter
from wave_lang._codegen.passes.checks import lower_checks, raise_first_failure
from wave_lang._codegen.passes.scans import expand_scans
from wave_lang._codegen.passes.summation import compensate_sums
from wave_lang._ir import dtypes, index
from wave_lang._ir.encodings import nearest
from wave_lang._ir.graph import type_of, walk
from wave_lang._ir.kernel import Kernel, wave_id, workgroup_id
from wave_lang._ir.types import CHECKS

_ELEMENTS_PER_BATCH = 1 << 24


def interpret(
    kernel: Kernel,
    arguments: Mapping[str, object],
    sizes: Mapping[str, int],
    in_place: bool = False,
) -> dict[str, Tensor]:
    """The new contents of each written parameter.

    With `in_place` they are also copied into the arguments, even if a check then fails.
    """
    check_for_interpreter(kernel)
    kernel = lower_checks(compensate_sums(expand_scans(kernel)))
    arguments = {**arguments, CHECKS: [0] * len(kernel.assertions)}
    tensors = {
        p.name: nearest(torch.as_tensor(arguments[p.name], dtype=dtypes.to_torch(p.dtype)), p.dtype)
        for p in kernel.parameters
    }
    memory = Memory(kernel, tensors)
    sizes = {**sizes, **{k: tensors[name].shape[i] for k, (name, i) in kernel.actual_sizes.items()}}
    counts = {
        str(workgroup_id(axis)): max(count.substitute(sizes).offset, 0)
        for axis, count in enumerate(kernel.grid)
    }
    workgroups = math.prod(counts.values())
    counts.update({str(wave_id(d.name)): d.waves for d in kernel.dimensions.values()})
    waves = math.prod(d.waves for d in kernel.dimensions.values())
    tiles = (type_of(node).dims for node in walk(kernel.body) if node.meta["type"])
    elements = sum(math.prod(kernel.dimensions[dim].tile for dim in dims) for dims in tiles)
    elements += sum(index.product(buffer.shape).offset for buffer in kernel.allocations)
    batch = max(1, _ELEMENTS_PER_BATCH // (elements * waves))

    def run(first: int, count: int, pause: Callable[[], None] = lambda: None) -> None:
        variables = {name: torch.tensor([size]) for name, size in sizes.items()}
        programs = rest = torch.arange(first * waves, (first + count) * waves)
        for name, size in reversed(counts.items()):
            variables[name], rest = rest % size, rest // size
        Programs(memory, variables, programs // waves, pause).run(kernel.body)

    if kernel.waits:
        memory.allocate(workgroups)
        take_turns(workgroups, run)
    else:
        for first in range(0, workgroups, batch):
            memory.allocate(count := min(batch, workgroups - first))
            run(first, count)
    results = {name: memory.tensors[name] for name in kernel.written - {CHECKS}}
    for name in results if in_place else ():
        torch.as_tensor(arguments[name]).copy_(results[name])
    if kernel.assertions:
        raise_first_failure(kernel.assertions, memory.tensors[CHECKS].tolist())
    return results


def take_turns(workgroups: int, run: Callable[[int, int, Callable[[], None]], None]) -> None:
    """One workgroup runs at a time, and lets the others on between the steps of a while loop."""
    turn, failed = threading.Lock(), threading.Event()

    def pause() -> None:
        turn.release()
        failed.wait(0.001)
        turn.acquire()
        if failed.is_set():
            raise CancelledError

    def work(workgroup: int) -> None:
        with turn, torch.no_grad():
            run(workgroup, 1, pause)

    with ThreadPoolExecutor(max(workgroups, 1)) as pool:
        try:
            for done in as_completed([pool.submit(work, i) for i in range(workgroups)]):
                done.result()
        finally:
            failed.set()
