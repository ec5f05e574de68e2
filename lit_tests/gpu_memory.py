# RUN: %python %s | filecheck %s

from support import GPU_TILES, MK16, MN, NK16, K, M, N, product, show, tkw, zeros


def two_products(a, b, d, c):
    tkw.write(product(a, b) + product(a, d), c)


# CHECK-LABEL: kernel loops_in_turn_share_memory
# CHECK: place b.1: bytes 0 to 4096
# CHECK: place a.0: bytes 4096 to 8192
# CHECK: place d.3: bytes 0 to 4096
# CHECK: place a.2: bytes 4096 to 8192
@show("place_shared", GPU_TILES, target="gfx942")
def loops_in_turn_share_memory(a: MK16, b: NK16, d: NK16, c: MN):
    two_products(a, b, d, c)


# CHECK-LABEL: kernel unless_that_is_turned_off
# CHECK: place a.2: bytes 12288 to 16384
@show("place_shared", GPU_TILES, target="gfx942", minimize_shared_allocs=False)
def unless_that_is_turned_off(a: MK16, b: NK16, d: NK16, c: MN):
    two_products(a, b, d, c)


def in_one_loop(a, b, d, e, c):
    @tkw.iterate(K, [zeros(M, N)])
    def total(acc):
        return tkw.mma(tkw.read(d), tkw.read(e), tkw.mma(tkw.read(a), tkw.read(b), acc))

    tkw.write(total, c)


# CHECK-LABEL: kernel tiles_of_one_loop_stay_apart
# CHECK: place {{.*}} to 16384
@show("place_shared", GPU_TILES, target="gfx942")
def tiles_of_one_loop_stay_apart(a: MK16, b: NK16, d: MK16, e: NK16, c: MN):
    in_one_loop(a, b, d, e, c)


# CHECK-LABEL: kernel unless_they_would_not_fit
# CHECK-COUNT-2: place {{.*}} bytes 0 to 32768
@show(
    "place_shared", [*GPU_TILES[:2], tkw.TilingConstraint(K, 256), *GPU_TILES[3:]], target="gfx942"
)
def unless_they_would_not_fit(a: MK16, b: NK16, d: MK16, e: NK16, c: MN):
    in_one_loop(a, b, d, e, c)
