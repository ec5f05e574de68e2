# RUN: %python %s | filecheck %s

from support import (
    GPU_TILES,
    HALF_ATTENTION,
    MK16,
    MN,
    NK16,
    QUERY_TILES,
    B,
    K,
    M,
    N,
    half_attention,
    product,
    show,
    tkw,
    zeros,
)

from wave_lang.kernel.lang.global_symbols import GLOBAL_ADDRESS_SPACE
from wave_lang.kernel.wave.scheduling.schedule import SchedulingType
from wave_lang.kernel.wave.wave_schedule import wave_schedule

Q, KEYS, VALUES, OUT = HALF_ATTENTION


# CHECK-LABEL: kernel prefetch
# CHECK: read a[64*$WG0 + @M, @K]
# CHECK: stage
# CHECK: iterate
# CHECK: read a[64*$WG0 + @M, @K + 32*min($step.K + 1, 31)]
# CHECK: fetch
# CHECK: multiply
# CHECK: stage
@show("schedule", GPU_TILES, target="gfx942", schedule=SchedulingType.PREFETCH)
def prefetch(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel copies_run_two_steps_ahead
# CHECK: shared a.0: f16[M, K] 64x32 copies=3
# CHECK: iterate
# CHECK: wait tile=a.0 slot=$step.K pending=3
# CHECK-NEXT: wait tile=b.1 slot=$step.K pending=2
# CHECK-NEXT: copy a{{.*}}min($step.K + 2, 31){{.*}} slot=$step.K + 2
# CHECK: drain
@show("count_waits", GPU_TILES, target="sm_80", schedule=SchedulingType.PREFETCH)
def copies_run_two_steps_ahead(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel four_stages
# CHECK: copies=2
# CHECK: iterate
# CHECK: stage {{.*}} slot=$step.K + 2
# CHECK: read a{{.*}}min($step.K + 3, 31)
# CHECK: fetch {{.*}} slot=$step.K + 1
# CHECK: multiply
@show("schedule", GPU_TILES, target="gfx942", schedule=SchedulingType.FOUR_STAGE)
def four_stages(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel modulo_hides_the_delay_of_a_read
# CHECK: iterate
# CHECK: read a{{.*}}min($step.K + {{[23]}}, 31)
@show("schedule", GPU_TILES, target="gfx942", schedule=SchedulingType.MODULO)
def modulo_hides_the_delay_of_a_read(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel scores_are_a_step_ahead
# CHECK: multiply {{.*}} : f32[K, M]
# CHECK: iterate
# CHECK-DAG: read k[@K + 64*min($step.K + 2, 15)
# CHECK-DAG: read v[@K + 64*min($step.K + 1, 15)
@show(
    "schedule",
    QUERY_TILES,
    {B: 64, N: 64},
    target="gfx942",
    schedule=SchedulingType.PREFETCH_ATTENTION,
)
def scores_are_a_step_ahead(q: Q, k: KEYS, v: VALUES, out: OUT):
    half_attention(q, k, v, out)


# CHECK-LABEL: kernel what_the_loop_writes_is_not_read_ahead
# CHECK-NOT: read c
# CHECK: iterate
# CHECK: read c
@show("schedule", GPU_TILES, target="gfx942", schedule=SchedulingType.PREFETCH)
def what_the_loop_writes_is_not_read_ahead(a: MK16, b: NK16, c: MN):
    @tkw.iterate(K, [])
    def steps():
        tkw.write(tkw.mma(tkw.read(a), tkw.read(b), tkw.read(c)), c)


@wave_schedule()
def only_a_runs_ahead():
    reads = tkw.get_node_by_tag_and_type("a", tkw.Read)
    loads, _ = tkw.partition_by_address_space(reads, GLOBAL_ADDRESS_SPACE)
    with tkw.pipeline(tkw.get_node_by_tag("steps")) as loop:
        loop.set_stage([(loads,)])
        loop.set_stage([(tkw.get_node_by_tag("mma"),)])


# CHECK-LABEL: kernel by_tag
# CHECK: iterate
# CHECK-DAG: read a{{.*}}min($step.K + 1, 31)
# CHECK-DAG: read b[64*$WG1 + @N, 32*$step.K + @K]
@show("schedule", GPU_TILES, target="gfx942", manual=only_a_runs_ahead)
def by_tag(a: MK16, b: NK16, c: MN):
    @tkw.iterate(K, [zeros(M, N)], tag="steps")
    def total(acc):
        return tkw.mma(tkw.read(a, tag="a"), tkw.read(b), acc, tag="mma")

    tkw.write(total, c)
