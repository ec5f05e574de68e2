# RUN: %python %s | filecheck %s

from support import (
    ATTENTION,
    GPU_TILES,
    MK,
    MN,
    NK,
    B,
    K,
    N,
    product,
    show,
    streaming_attention,
    tkl,
    tkw,
)

from wave_lang.kernel.lang.global_symbols import WORKGROUP_0

Q, KEYS, VALUES, OUT = ATTENTION


# CHECK-LABEL: kernel waves_merge
# CHECK: dim M: extent=1024 tile=64 axis=0 start=64*$WG0{{$}}
@show("merge_waves", GPU_TILES)
def waves_merge(a: MK, b: NK, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel reduced_waves_become_workgroups
# CHECK: dim N: extent=1024 tile=32 axis=1 start=64*$WG1 + 32*$WG2
# CHECK: grid [16, 16, 2]
@show("merge_waves", GPU_TILES)
def reduced_waves_become_workgroups(x: MN, out: MN):
    tkw.write(tkw.max(tkw.read(x), dim=N), out)


# CHECK-LABEL: kernel everything_grows
# CHECK: dim K: extent=1024 tile=256
# CHECK: dim M: extent=1024 tile=1024 span=
# CHECK: dim N: extent=1024 tile=256 span=
# CHECK: iterate {{.*}} count=4
@show("coarsen", GPU_TILES)
def everything_grows(a: MK, b: NK, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel one_step_needs_no_loop
# CHECK-NOT: iterate
# CHECK: write
@show("coarsen", GPU_TILES, {K: 200})
def one_step_needs_no_loop(a: MK, b: NK, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel a_used_id_pins_its_dimension
# CHECK: dim M: extent=1024 tile=64 axis=0
# CHECK: dim N: extent=1024 tile=1024
@show("coarsen", GPU_TILES)
def a_used_id_pins_its_dimension(a: MK, b: NK, c: MN):
    tkw.write(product(a, b) + tkw.scalar(WORKGROUP_0, tkl.f32), c)


# CHECK-LABEL: kernel rescaling_pins_the_loop
# CHECK: dim K: extent=1024 tile=32
# CHECK: dim N: extent=128 tile=128
@show("coarsen", GPU_TILES, {B: 64, N: 128})
def rescaling_pins_the_loop(q: Q, k: KEYS, v: VALUES, out: OUT):
    streaming_attention(q, k, v, out)
