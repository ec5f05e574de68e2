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
    tkl,
    tkw,
    zeros,
)

Q, KEYS, VALUES, OUT = HALF_ATTENTION


# CHECK-LABEL: kernel waves_of_64_lanes_are_laid_out_anew
# CHECK: threads 128
# CHECK: layout [M, N] <N:2 N:4 M:1 M:2 M:4 M:32 N:32>
@show("distribute", GPU_TILES, target="sm_80")
def waves_of_64_lanes_are_laid_out_anew(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel scores_feed_the_next_product_in_their_registers
# CHECK: multiply
# CHECK-NOT: convert
# CHECK-NOT: tile=tile
# CHECK: write
@show("assign_layouts", QUERY_TILES, {B: 64, N: 64}, target="gfx942")
def scores_feed_the_next_product_in_their_registers(q: Q, k: KEYS, v: VALUES, out: OUT):
    half_attention(q, k, v, out)


# CHECK-LABEL: kernel a_read_is_repeated_for_each_layout
# CHECK-COUNT-2: read bias
# CHECK-NOT: convert
# CHECK: write {{.*}} other
@show("assign_layouts", GPU_TILES, target="sm_80")
def a_read_is_repeated_for_each_layout(
    a: MK16, b: NK16, bias: MN, c: MN, other: tkl.Memory[N, M, tkl.f32]
):
    values = tkw.read(bias)
    tkw.write(product(a, b) + values, c)
    tkw.write(values, other)


# CHECK-LABEL: kernel a_small_change_of_lanes_is_an_exchange
# CHECK: [[LARGEST:%.*]] = max
# CHECK: convert [[LARGEST]]
@show("assign_layouts", [tkw.WorkgroupConstraint(M, 16, 0)], {B: 16, N: 16, K: 16}, target="gfx942")
def a_small_change_of_lanes_is_an_exchange(q: Q, k: KEYS, x: tkl.Memory[M, B, tkl.f32]):
    largest = tkw.max(tkw.mma(tkw.read(k), tkw.read(q), zeros(M, K)), dim=K)
    tkw.write(tkw.cumsum(tkw.read(x), dim=B) * largest, x)


# CHECK-LABEL: kernel a_change_of_waves_goes_through_shared_memory
# CHECK: [[LARGEST:%.*]] = max
# CHECK: stage [[LARGEST]] tile=[[TILE:tile.[0-9]]]
# CHECK: fetch tile=[[TILE]]
@show(
    "assign_layouts", [tkw.WorkgroupConstraint(M, 64, 0)], {B: 16, K: 16, N: 128}, target="gfx942"
)
def a_change_of_waves_goes_through_shared_memory(q: Q, k: KEYS, x: tkl.Memory[N, M, tkl.f32]):
    largest = tkw.max(tkw.mma(tkw.read(k), tkw.read(q), zeros(M, K)), dim=K)
    tkw.write(tkw.read(x) * largest, x)
