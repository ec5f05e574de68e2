# RUN: %python %s | filecheck %s

from support import GPU_TILES, MK, MN, NK, M, N, product, show, tkl, tkw


# CHECK-LABEL: kernel the_epilogue_joins_the_matmul_in_its_loop
# CHECK: stages of [[LOOP:%[0-9]+]]:
# CHECK-NEXT: stage [N, K] lane N across K: pack
# CHECK-NEXT: stage [M, N] lane N: mma {{%[0-9]+}}, write c
# CHECK-NOT: stage
# CHECK: [[LOOP]] = iterate
@show("fuse", GPU_TILES)
def the_epilogue_joins_the_matmul_in_its_loop(a: MK, b: NK, c: MN):
    tkw.write(tkw.erf(product(a, b)), c)


# CHECK-LABEL: kernel a_costly_value_with_two_users_is_an_anchor
# CHECK: stage [N] lane N: exp {{%[0-9]+}}, sum
# CHECK-NEXT: stage [N] lane N: write out
@show("fuse", subs={N: 4096})
def a_costly_value_with_two_users_is_an_anchor(x: MN, out: MN):
    weights = tkw.exp(tkw.read(x))
    tkw.write(weights / tkw.sum(weights, dim=N), out)


# CHECK-LABEL: kernel a_read_with_two_users_is_not
# CHECK: stage [N] lane N: max {{%[0-9]+$}}
# CHECK-NEXT: stage [N] lane N: write out
@show("fuse", subs={N: 4096})
def a_read_with_two_users_is_not(x: MN, out: MN):
    tkw.write(tkw.read(x) - tkw.max(tkw.read(x), dim=N), out)


# CHECK-LABEL: kernel a_transposed_write_gives_the_stage_a_second_dimension
# CHECK: stage {{.*}} lane {{[MN]}} across {{[MN]}}: write out
@show("fuse")
def a_transposed_write_gives_the_stage_a_second_dimension(x: MN, out: tkl.Memory[N, M, tkl.f32]):
    tkw.write(tkw.read(x), out)
