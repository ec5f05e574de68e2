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

from wave_lang.kernel.wave.scheduling.schedule import SchedulingType

Q, KEYS, VALUES, OUT = HALF_ATTENTION


def tiles(m, n):
    return [*map(tkw.WorkgroupConstraint, (M, N), (m, n), (0, 1)), tkw.TilingConstraint(K, 32)]


# CHECK-LABEL: kernel the_rows_are_those_that_both_products_have
# CHECK: multiply {{.*}} instruction=wgmma.f16 axes=('M', 'K', 'B')
# CHECK: multiply {{.*}} instruction=wgmma.f16 axes=('M', 'N', 'K')
@show("group_waves", QUERY_TILES, {B: 64, N: 64}, target="sm_90a")
def the_rows_are_those_that_both_products_have(q: Q, k: KEYS, v: VALUES, out: OUT):
    half_attention(q, k, v, out)


# CHECK-LABEL: kernel a_product_turns_to_have_64_rows
# CHECK: multiply {{.*}} instruction=wgmma.f16 axes=('N', 'M', 'K')
@show("group_waves", tiles(16, 64), target="sm_90a")
def a_product_turns_to_have_64_rows(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel fewer_rows_keep_the_waves_apart
# CHECK: multiply {{.*}} instruction=mma.sync
@show("group_waves", tiles(32, 48), target="sm_90a")
def fewer_rows_keep_the_waves_apart(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel many_accumulators_take_a_second_group
# CHECK: threads 256
# CHECK: layout [M, N] <N:2 N:4 M:1 M:2 M:4 M:16 M:32 M:64>
@show("distribute", tiles(128, 128), target="sm_90a")
def many_accumulators_take_a_second_group(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel the_edge_of_a_box_is_its_extent
# CHECK: shared a.0: f16[M, K] 64x32 panel=32 swizzle=(row >> 1) % 4 * 8
# CHECK: boxcopy a[{{.*}}] if() tile=a.0 {{.*}} extents=(M, 1000)
# CHECK: boxwait tile=a.0
# CHECK: groupmultiply {{.*}} tiles=('a.0', 'b.1') width=64
@show("promote", GPU_TILES, {K: 1000}, [M], target="sm_90a")
def the_edge_of_a_box_is_its_extent(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel every_other_row_is_no_box
# CHECK: boxcopy a[
# CHECK-NEXT: {{ copy b\[}}
# CHECK: {{ wait tile=b.1}}
# CHECK-NEXT: fence
# CHECK-NEXT: barrier
# CHECK-NEXT: groupmultiply
@show("place_fences", GPU_TILES, target="sm_90a")
def every_other_row_is_no_box(a: MK16, b: NK16, c: MN):
    i, j = map(tkw.IndexMapping.iterator, range(2))
    even = tkw.IndexMapping(2, {N: 2 * i, K: j}, {N: i, K: j})

    @tkw.iterate(K, [zeros(M, N)])
    def total(acc):
        return tkw.mma(tkw.read(a), tkw.read(b, mapping=even), acc)

    tkw.write(total, c)


# CHECK-LABEL: kernel boxes_take_one_barrier_and_no_fence
# CHECK-NOT: {{ (barrier|fence)\b}}
# CHECK: iterate
# CHECK: boxwait tile=b.1
# CHECK-NEXT: barrier
# CHECK-NEXT: boxcopy
# CHECK-NOT: {{ (barrier|fence)\b}}
# CHECK: yield
# CHECK-NEXT: boxwait tile=a.0 slot=32
# CHECK-NEXT: boxwait tile=a.0 slot=33
# CHECK-NOT: {{ (barrier|fence|drain)\b}}
@show("place_fences", GPU_TILES, target="sm_90a", schedule=SchedulingType.PREFETCH_ATTENTION)
def boxes_take_one_barrier_and_no_fence(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel a_ring_is_released_a_step_after_its_product
# CHECK: shared a.0: f16[M, K] 64x32 copies=4
# CHECK-NOT: {{ (barrier|fence)\b}}
# CHECK: groupmultiply {{.*}} is_awaited=False
# CHECK-NEXT: release tile=a.0 age=1 when=lt(0, $step.K)
# CHECK-NEXT: release tile=b.1 age=1
# CHECK-NEXT: yield
# CHECK-NEXT: release tile=a.0
@show("place_fences", GPU_TILES, target="sm_90a", schedule=SchedulingType.PREFETCH)
def a_ring_is_released_a_step_after_its_product(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel a_fetched_ring_is_fenced_before_its_release
# CHECK: fetch tile=a.0
# CHECK-NEXT: fence
# CHECK-NEXT: release tile=a.0
@show("place_fences", tiles(32, 16), target="sm_90a", schedule=SchedulingType.PREFETCH)
def a_fetched_ring_is_fenced_before_its_release(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)
