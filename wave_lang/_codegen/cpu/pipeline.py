"""The CPU's passes, in order."""

from __future__ import annotations

from functools import partial

from wave_lang._codegen.cpu.coarsen import L1_ELEMENTS, coarsen
from wave_lang._codegen.cpu.fusion import fuse
from wave_lang._codegen.cpu.gemv import sum_thin_products
from wave_lang._codegen.cpu.lanes import choose_lanes
from wave_lang._codegen.cpu.machine import Machine
from wave_lang._codegen.cpu.pack import pack_operands
from wave_lang._codegen.cpu.scratch import plan_scratch
from wave_lang._codegen.cpu.short_rows import join_short_rows
from wave_lang._codegen.cpu.strip_mining import strip_mine
from wave_lang._codegen.cpu.workgroup_order import restore_order
from wave_lang._codegen.passes.hoist import hoist_invariants
from wave_lang._codegen.passes.simplify import simplify
from wave_lang._codegen.passes.waves import merge_waves
from wave_lang._codegen.pipeline import Pass


def passes_before_coarsening(machine: Machine) -> list[Pass]:
    """They keep the author's tiles, so the tuner can see which of those are free to change."""
    return [
        ("simplify", simplify),
        ("restore_order", restore_order),
        ("merge_waves", merge_waves),
        ("hoist_invariants", hoist_invariants),
        ("join_short_rows", join_short_rows),
        ("sum_thin_products", sum_thin_products),
        ("choose_lanes", partial(choose_lanes, machine=machine)),
        ("pack_operands", partial(pack_operands, machine=machine)),
        ("hoist_packs", hoist_invariants),
    ]


def passes_to_coarsen(machine: Machine, elements: int = L1_ELEMENTS) -> list[Pass]:
    blocking = partial(coarsen, machine=machine, elements=elements)
    return [*passes_before_coarsening(machine), ("coarsen", blocking)]


def passes_after_coarsening(machine: Machine) -> list[Pass]:
    return [
        ("strip_mine", strip_mine),
        ("fuse", partial(fuse, machine=machine)),
        ("plan_scratch", partial(plan_scratch, machine=machine)),
    ]


def cpu_passes(machine: Machine) -> list[Pass]:
    return [*passes_to_coarsen(machine), *passes_after_coarsening(machine)]
