"""The passes of a GPU, in order."""

from __future__ import annotations

from functools import partial

from wave_lang._codegen.gpu.allocation import place_shared
from wave_lang._codegen.gpu.assign import assign_layouts
from wave_lang._codegen.gpu.banks import avoid_conflicts
from wave_lang._codegen.gpu.barriers import place_barriers
from wave_lang._codegen.gpu.distribution import distribute
from wave_lang._codegen.gpu.fences import place_fences
from wave_lang._codegen.gpu.fit import fit_tiles, join_waves
from wave_lang._codegen.gpu.hardware import Gpu
from wave_lang._codegen.gpu.instructions import narrow_factors, select_instructions
from wave_lang._codegen.gpu.localise import localise
from wave_lang._codegen.gpu.long_rows import cut_long_rows
from wave_lang._codegen.gpu.ping_pong import pair_barriers, place_turns
from wave_lang._codegen.gpu.producer import choose_producer, make_rings
from wave_lang._codegen.gpu.promote import promote
from wave_lang._codegen.gpu.schedule import schedule
from wave_lang._codegen.gpu.sorting import expand_sorts
from wave_lang._codegen.gpu.waits import count_waits
from wave_lang._codegen.gpu.warpgroups import group_waves
from wave_lang._codegen.passes.hoist import hoist_invariants
from wave_lang._codegen.passes.scans import expand_scans
from wave_lang._codegen.passes.simplify import simplify
from wave_lang._codegen.passes.summation import compensate_sums
from wave_lang._codegen.pipeline import Pass
from wave_lang._codegen.scheduling import Scheduling
from wave_lang._codegen.target import Settings


def tiling_passes(halvings: int = 0) -> list[Pass]:
    return [
        ("simplify", simplify),
        ("merge_waves", join_waves),
        ("fit_tiles", partial(fit_tiles, halvings=halvings)),
    ]


def gpu_passes(gpu: Gpu, settings: Settings, scheduling: Scheduling, halvings: int) -> list[Pass]:
    is_hopper = gpu.name == "sm_90a"
    is_staggered = any(x.is_staggered for x in scheduling.manual)
    asynchronous = gpu.vendor == "nvidia" or settings.use_global_to_shared
    return [
        *tiling_passes(halvings),
        ("expand_scans", expand_scans),
        ("expand_sorts", expand_sorts),
        ("cut_long_rows", cut_long_rows),
        ("narrow_factors", narrow_factors),
        ("hoist_invariants", hoist_invariants),
        ("compensate_sums", compensate_sums),
        ("localise", localise),
        ("select_instructions", select_instructions),
        *[("group_waves", group_waves)] * is_hopper,
        ("distribute", distribute),
        ("promote", partial(promote, asynchronous=asynchronous)),
        ("assign_layouts", assign_layouts),
        *[("choose_producer", partial(choose_producer, scheduling=scheduling))] * is_hopper,
        ("schedule", partial(schedule, scheduling=scheduling)),
        *[("make_rings", partial(make_rings, scheduling=scheduling))] * is_hopper,
        ("count_waits", count_waits),
        ("avoid_conflicts", avoid_conflicts),
        ("place_shared", partial(place_shared, minimise=settings.minimize_shared_allocs)),
        *[("place_turns", partial(place_turns, scheduling=scheduling))] * is_staggered,
        ("place_barriers", place_barriers),
        *[("pair_barriers", pair_barriers)] * is_staggered,
        *[("place_fences", place_fences)] * is_hopper,
    ]
