# RUN: %python %s | filecheck %s

from support import GPU_TILES, MK, MN, NK, B, M, N, product, show, tkl, tkw


# CHECK-LABEL: kernel declared_tiling
# CHECK: dim K: extent=1024 tile=32
# CHECK: dim M: extent=M tile=32 axis=0 start=64*$WG0 waves=2 wave_stride=32
# CHECK: grid [floordiv(M + 63, 64), 16]
# CHECK: iterate {{.*}} axis=K limit=1024 count=32
# CHECK: read a[@M, @K] if(@M < M, @K < 1024) : f32[M, K]
# CHECK: mma {{.*}} dim=K limit=1024 : f32[M, N]
@show("tracing", GPU_TILES, dynamic=[M])
def declared_tiling(a: MK, b: NK, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel supplied_tiling
# CHECK: dim B: extent=4 tile=1 axis=1
# CHECK: dim M: extent=1024 tile=64 axis=0
# CHECK: dim N: extent=1024 tile=1024{{$}}
@show("tracing")
def supplied_tiling(x: tkl.Memory[B, M, N, tkl.f32], out: tkl.Memory[B, M, N, tkl.f32]):
    tkw.write(tkw.max(tkw.read(x), dim=N), out)


# CHECK-LABEL: kernel mapped
# CHECK: parameter x: f32[1024, 1024] own_size
# CHECK: read x[floordiv(@N, 2), @M + 1]
@show("tracing")
def mapped(x: MN, out: MN):
    i, j = map(tkw.IndexMapping.iterator, range(2))
    tkw.write(tkw.read(x, mapping=tkw.IndexMapping(2, {M: j // 2, N: i + 1}, {M: i, N: j})), out)
