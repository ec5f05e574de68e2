# RUN: %python %s | filecheck %s

from support import GPU_TILES, MK, MN, NK, N, product, show, tkw


# CHECK-LABEL: kernel one_stage_needs_none
# CHECK: scratch 0 bytes
# CHECK-NOT: place
@show("plan_scratch")
def one_stage_needs_none(x: MN, out: MN):
    tkw.write(tkw.exp(tkw.read(x)), out)


# CHECK-LABEL: kernel a_packed_operand_lies_in_panels
# CHECK: place [[PACKED:%[0-9]+]]: f32[256, 256] lane=N width=16
# CHECK: [[PACKED]] = pack
@show("plan_scratch", GPU_TILES)
def a_packed_operand_lies_in_panels(a: MK, b: NK, c: MN):
    tkw.write(product(a, b), c)


# Rows are padded by a cache line, and the third takes the place of the first.
# CHECK-LABEL: kernel only_tiles_that_are_live_together_lie_apart
# CHECK: place {{.*}} f32[1, 4096] lane=N width=4112 offset=0
# CHECK: place {{.*}} f32[1, 4096] lane=N width=4112 offset=4112
# CHECK: place {{.*}} f32[1, 4096] lane=N width=4112 offset=0
@show("plan_scratch", subs={N: 4096})
def only_tiles_that_are_live_together_lie_apart(x: MN, out: MN):
    row = tkw.read(x)
    for _ in range(3):
        weights = tkw.exp(row)
        row = weights / tkw.sum(weights, dim=N)
    tkw.write(row, out)
