# RUN: %python %s | filecheck %s

from support import (
    ATTENTION,
    GPU_TILES,
    MK,
    MN,
    NK,
    B,
    K,
    M,
    N,
    product,
    show,
    streaming_attention,
    tkl,
    tkw,
)

from wave_lang._runtime import host

Q, KEYS, VALUES, OUT = ATTENTION


# CHECK-LABEL: kernel only_the_factor_in_the_lanes_is_packed
# CHECK: lanes [N,
# CHECK: [[A:%.*]] = read a
# CHECK: [[B:%.*]] = read b
# CHECK: [[PACKED:%.*]] = pack [[B]] lane=N panels=True
# CHECK: mma [[A]], [[PACKED]]
@show("pack_operands", GPU_TILES)
def only_the_factor_in_the_lanes_is_packed(a: MK, b: NK, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel lanes_follow_the_output
# CHECK: pack {{.*}} lane=M panels=True
@show("pack_operands", GPU_TILES)
def lanes_follow_the_output(a: MK, b: NK, c: tkl.Memory[N, M, tkl.f32]):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel narrow_factors_are_widened_once
# CHECK: pack {{.*}} lane=K : f16[M, K]
# CHECK: pack {{.*}} lane=N panels=True : f16[N, K]
@show("pack_operands", GPU_TILES)
def narrow_factors_are_widened_once(
    a: tkl.Memory[M, K, tkl.f16], b: tkl.Memory[N, K, tkl.f16], c: MN
):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel queries_are_the_lanes_and_are_packed_once
# CHECK: lanes [M,
# CHECK: pack {{.*}} lane=M panels=True : f32[M, B]
# CHECK: iterate
@show("hoist_packs", GPU_TILES, {B: 64, N: 64})
def queries_are_the_lanes_and_are_packed_once(q: Q, k: KEYS, v: VALUES, out: OUT):
    streaming_attention(q, k, v, out)


# CHECK-LABEL: kernel a_few_rows_are_summed_along_the_depth
# CHECK: lanes [K,
# CHECK-NOT: = {{pack|mma}}
# CHECK: [[TERMS:%.*]] = mul
# CHECK: sum [[TERMS]]
@show("pack_operands", GPU_TILES, {M: 4})
def a_few_rows_are_summed_along_the_depth(a: MK, b: NK, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel but_not_if_the_depth_is_strided
# CHECK: mma
@show("pack_operands", GPU_TILES, {M: 4})
def but_not_if_the_depth_is_strided(a: MK, b: tkl.Memory[K, N, tkl.f32], c: MN):
    tkw.write(product(a, b), c)


host.features = lambda: host.FEATURES["x86-64-v4"] | {"avx512_vnni"}
host.best_cpu = lambda: "x86-64-v4"


# CHECK-LABEL: kernel both_factors_of_a_dot_instruction_are_words
# CHECK: packwords {{.*}} lane=K
# CHECK: packwords {{.*}} lane=N panels=True
@show("pack_operands", GPU_TILES, cpu="host")
def both_factors_of_a_dot_instruction_are_words(
    a: tkl.Memory[M, K, tkl.i8], b: tkl.Memory[N, K, tkl.i8], c: tkl.Memory[M, N, tkl.i32]
):
    first = [tkl.Register[M, N, tkl.i32](0)]
    tkw.write(tkw.iterate(K, first)(lambda acc: tkw.mma(tkw.read(a), tkw.read(b), acc)), c)
