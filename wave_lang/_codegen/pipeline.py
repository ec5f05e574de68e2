"""The passes of each target, in order, and the loop that runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from wave_lang._codegen.cpu.coarsen import coarsen
from wave_lang._codegen.cpu.gemv import sum_thin_products
from wave_lang._codegen.cpu.lanes import choose_lanes
from wave_lang._codegen.cpu.machine import Machine
from wave_lang._codegen.cpu.pack import pack_operands
from wave_lang._codegen.cpu.workgroup_order import restore_order
from wave_lang._codegen.gpu.allocation import place_shared
from wave_lang._codegen.gpu.assign import assign_layouts
from wave_lang._codegen.gpu.banks import avoid_conflicts
from wave_lang._codegen.gpu.barriers import place_barriers
from wave_lang._codegen.gpu.distribution import distribute
from wave_lang._codegen.gpu.fences import place_fences
from wave_lang._codegen.gpu.fit import fit_tiles, join_waves
from wave_lang._codegen.gpu.hardware import Gpu
from wave_lang._codegen.gpu.instructions import select_instructions
from wave_lang._codegen.gpu.localise import localise
from wave_lang._codegen.gpu.promote import promote
from wave_lang._codegen.gpu.schedule import Scheduling, schedule
from wave_lang._codegen.gpu.waits import count_waits
from wave_lang._codegen.gpu.warpgroups import group_waves
from wave_lang._codegen.passes.hoist import hoist_invariants
from wave_lang._codegen.passes.simplify import simplify
from wave_lang._codegen.passes.summation import compensate_sums
from wave_lang._codegen.passes.waves import merge_waves
from wave_lang._ir.kernel import AnyKernel
from wave_lang._ir.printer import print_kernel
from wave_lang._ir.verifier import verify
from wave_lang.errors import OptionError

Pass = tuple[str, Callable[[Any], Any]]


def cpu_passes(machine: Machine) -> list[Pass]:
    return [
        ("simplify", simplify),
        ("restore_order", restore_order),
        ("merge_waves", merge_waves),
        ("hoist_invariants", hoist_invariants),
        ("sum_thin_products", sum_thin_products),
        ("choose_lanes", partial(choose_lanes, machine=machine)),
        ("pack_operands", partial(pack_operands, machine=machine)),
        ("hoist_packs", hoist_invariants),
        ("coarsen", partial(coarsen, machine=machine)),
    ]


def gpu_passes(
    gpu: Gpu, scheduling: Scheduling, asynchronous: bool, minimise: bool, halvings: int
) -> list[Pass]:
    is_hopper = gpu.name == "sm_90a"
    return [
        ("simplify", simplify),
        ("merge_waves", join_waves),
        ("fit_tiles", partial(fit_tiles, halvings=halvings)),
        ("hoist_invariants", hoist_invariants),
        ("compensate_sums", compensate_sums),
        ("localise", localise),
        ("select_instructions", select_instructions),
        *[("group_waves", group_waves)] * is_hopper,
        ("distribute", distribute),
        ("promote", partial(promote, asynchronous=asynchronous)),
        ("assign_layouts", assign_layouts),
        ("schedule", partial(schedule, scheduling=scheduling)),
        ("count_waits", count_waits),
        ("avoid_conflicts", avoid_conflicts),
        ("place_shared", partial(place_shared, minimise=minimise)),
        ("place_barriers", place_barriers),
        *[("place_fences", place_fences)] * is_hopper,
    ]


def run_passes(
    kernel: AnyKernel,
    passes: Sequence[Pass],
    print_before: Sequence[str] = (),
    print_after: Sequence[str] = (),
) -> AnyKernel:
    print_before, print_after = (
        [x] if isinstance(x, str) else x for x in (print_before, print_after)
    )
    names = [*(name for name, _ in passes), "all"]
    for name in sorted({*print_before, *print_after} - set(names)):
        raise OptionError(
            f"there is no pass {name!r} to print the IR of", f"list some of {', '.join(names)}"
        )
    for name, run in passes:
        if {name, "all"} & set(print_before):
            print(f"// before {name}\n{print_kernel(kernel)}")
        kernel = run(kernel)
        verify(kernel, after=name)
        if {name, "all"} & set(print_after):
            print(f"// after {name}\n{print_kernel(kernel)}")
    return kernel
