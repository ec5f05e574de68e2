"""Runs a kernel's whole grid, a batch of workgroups at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from wave_lang.ir import dtypes
from wave_lang.ir.graph import type_of, walk
from wave_lang.ir.kernel import Kernel, wave_id, workgroup_id
from wave_lang.targets.interpreter.evaluate import Programs, held

_ELEMENTS_PER_BATCH = 1 << 24


def interpret(
    kernel: Kernel, arguments: Mapping[str, Any], sizes: Mapping[str, int]
) -> dict[str, Tensor]:
    """The new contents of each written parameter, as differentiable functions of the arguments."""
    memory = {
        p.name: held(torch.as_tensor(arguments[p.name], dtype=dtypes.to_torch(p.dtype)), p.dtype)
        for p in kernel.parameters
    }
    counts = {
        str(workgroup_id(axis)): max(count.substitute(sizes).offset, 0)
        for axis, count in enumerate(kernel.grid)
    }
    workgroups = math.prod(counts.values())
    counts.update({str(wave_id(d.name)): d.waves for d in kernel.dimensions.values()})
    waves = math.prod(d.waves for d in kernel.dimensions.values())
    tiles = (type_of(node).dims for node in walk(kernel.body) if node.meta["type"])
    elements = sum(math.prod(kernel.dimensions[dim].tile for dim in dims) for dims in tiles)
    batch = max(1, _ELEMENTS_PER_BATCH // (elements * waves))

    variables = {name: torch.tensor([size]) for name, size in sizes.items()}
    for first in range(0, workgroups, batch):
        programs = torch.arange(first * waves, min(first + batch, workgroups) * waves)
        rest = programs
        for name, count in reversed(counts.items()):
            variables[name], rest = rest % count, rest // count
        Programs(kernel, memory, variables, len(programs)).run(kernel.body)
    return {name: memory[name] for name in kernel.written}
