# RUN: %python %s | filecheck %s

from support import GPU_TILES, MK16, MN, NK16, K, M, N, product, show, tkl, tkw

KN16 = tkl.Memory[K, N, tkl.f16]


# CHECK-LABEL: kernel factors_that_waves_share_are_staged_with_wide_loads
# CHECK: shared a.0: f16[M, K] 64x32
# CHECK: [[A:%.*]] = read a
# CHECK: stage [[A]] tile=a.0 layout=<K:8 K:16 M:1 M:2 M:4 M:8 M:16 M:32>
# CHECK: [[FETCHED:%.*]] = fetch tile=a.0
# CHECK: multiply {{.*}}[[FETCHED]]
@show("promote", GPU_TILES, target="gfx942")
def factors_that_waves_share_are_staged_with_wide_loads(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel a_factor_of_one_wave_is_read_where_it_lies
# CHECK-NOT: shared a.
# CHECK: shared b.0
# CHECK-NOT: shared a.
# CHECK: iterate
@show("promote", [*GPU_TILES[:4], GPU_TILES[-1]], target="gfx942")
def a_factor_of_one_wave_is_read_where_it_lies(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel amd_transposes_as_it_stores
# CHECK: shared b.1: f16[N, K] 64x32
# CHECK: stage {{.*}} tile=b.1 layout=<N:2 N:4 N:8 N:16 N:32 K:4 K:8 K:16>
@show("promote", GPU_TILES, target="gfx942")
def amd_transposes_as_it_stores(a: MK16, b: KN16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel nvidia_copies_without_waiting_and_keeps_the_order
# CHECK: shared b.1: f16[K, N] 32x64
# CHECK: copy a{{.*}} width=8
# CHECK-NEXT: copy b{{.*}} width=8
# CHECK-NEXT: wait tile=a.0
@show("promote", GPU_TILES, target="sm_80")
def nvidia_copies_without_waiting_and_keeps_the_order(a: MK16, b: KN16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel a_transposition_is_coalesced_on_both_sides
# CHECK: copy a
# CHECK: fetch tile=a.0
@show("promote", target="sm_80")
def a_transposition_is_coalesced_on_both_sides(a: MN, out: tkl.Memory[N, M, tkl.f32]):
    tkw.write(tkw.read(a), out)


# CHECK-LABEL: kernel rows_are_swizzled
# CHECK: shared a.0: f16[M, K] 64x32 swizzle=(row >> 1) % 4 * 8
@show("avoid_conflicts", GPU_TILES, target="sm_80")
def rows_are_swizzled(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel rows_that_leave_a_swizzle_no_room_are_padded
# CHECK: shared b.{{.}}: f16[N, K] 64x80 padding=
@show(
    "avoid_conflicts",
    [*GPU_TILES[:2], tkw.TilingConstraint(K, 80), *GPU_TILES[3:]],
    target="gfx950",
)
def rows_that_leave_a_swizzle_no_room_are_padded(a: MK16, b: KN16, c: MN):
    tkw.write(product(a, b), c)
