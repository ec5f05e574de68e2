"""Multiversioning: other code for the same kernel, which a launch takes if its sizes suit.

All the versions are in one binary, so a saved or exported kernel has them too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from wave_lang._codegen.cpu.machine import Machine
from wave_lang._codegen.cpu.pipeline import cpu_passes, passes_after_coarsening, passes_to_coarsen
from wave_lang._codegen.cpu.privatise import pays, private_memories, privatise
from wave_lang._codegen.passes.simplify import simplify
from wave_lang._codegen.pipeline import Pass, run_passes
from wave_lang._ir import index, ops
from wave_lang._ir.graph import map_ops, op_of, operands_of, type_of, walk
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Buffer

_PRIVATE_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Version:
    condition: Expr
    kernel: Kernel


def versions_of(
    kernel: Kernel, machine: Machine, run: Callable[[Kernel, Sequence[Pass]], Kernel]
) -> list[Version]:
    """The first whose condition holds runs. The last has none, and `run` takes it through passes.

    Each has the `derived` variables of those after it.
    """
    room = min(machine.scratch_bytes // 16, _PRIVATE_ELEMENTS)
    found = [Version(index.ONE, run(kernel, cpu_passes(machine)))]
    for symbol in _thin_sizes(kernel):
        thin = replace(_with_sizes(kernel, {symbol: 1}), derived=found[0].kernel.derived)
        found.insert(
            0, Version(index.equal(index.var(symbol), 1), run_passes(thin, cpu_passes(machine)))
        )
    if private_memories(kernel):
        kernel = replace(kernel, derived=found[0].kernel.derived)
        coarse = run_passes(kernel, passes_to_coarsen(machine, _PRIVATE_ELEMENTS))
        if (condition := pays(coarse, room)) != index.ZERO:
            passes: list[Pass] = [
                ("privatise", partial(privatise, room=room)),
                *passes_after_coarsening(machine),
            ]
            version = Version(condition, run_passes(coarse, passes))
            found = [version] if condition == index.ONE else [version, *found]
    return found


def _thin_sizes(kernel: Kernel) -> Iterator[str]:
    """The dynamic sizes that make a kernel's one matmul a gemv when they are 1."""
    if sum(isinstance(op_of(x), ops.Mma) for x in walk(kernel.body)) != 1 or not kernel.dynamic:
        return
    if any(buffer.constant for buffer in kernel.buffers.values()):
        return  # those are packed ahead, for every version alike
    for mma in (x for x in walk(simplify(kernel).body) if isinstance(op_of(x), ops.Mma)):
        left, right = (set(type_of(x).dims) for x in operands_of(mma)[:2])
        for dim in (kernel.dimensions[name] for name in sorted(left ^ right)):
            if dim.axis is not None and dim.tile > 1 and str(dim.extent) in kernel.dynamic:
                yield str(dim.extent)


def _with_sizes(kernel: Kernel, sizes: Mapping[str, int]) -> Kernel:
    def fixed(buffer: Buffer) -> Buffer:
        declared = tuple(x.substitute(sizes) for x in buffer.declared)
        physical = tuple(x and x.substitute(sizes) for x in buffer.physical)
        return replace(buffer, declared=declared, physical=physical)

    return replace(
        kernel,
        parameters=tuple(fixed(p) if isinstance(p, Buffer) else p for p in kernel.parameters),
        body=map_ops(kernel.body, lambda op: op.substitute(sizes)),
        grid=tuple(count.substitute(sizes) for count in kernel.grid),
        dimensions={
            name: replace(x, extent=x.extent.substitute(sizes), start=x.start.substitute(sizes))
            for name, x in kernel.dimensions.items()
        },
    )
