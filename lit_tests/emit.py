# RUN: %python %s | filecheck %s

from support import GPU_TILES, MK, MN, NK, VECTOR, M, N, product, show, tkl, tkw


# CHECK-LABEL: hal.executable.source private @wave_epilogue_is_fused
# CHECK: #iree_codegen.no_pipeline
# CHECK: // stage [N, K] lane N across K: pack
# CHECK: // stage [M, N] lane N: mma {{%[0-9]+}}, write c
# CHECK-NOT: // stage
# CHECK: return
@show("mlir", GPU_TILES)
def epilogue_is_fused(a: MK, b: NK, bias: tkl.Memory[N, tkl.f32], c: MN):
    tkw.write(tkw.erf(product(a, b) + tkw.read(bias)), c)


# CHECK-LABEL: hal.executable.source private @wave_six_rows_by_four_vectors
# CHECK: scf.for {{.*}} -> ({{(vector<16xf32>, ){23}vector<16xf32>}})
@show("mlir", GPU_TILES, cpu="x86-64-v4")
def six_rows_by_four_vectors(a: MK, b: NK, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: hal.executable.source private @wave_softmax_takes_three_passes
# CHECK-NOT: math.exp
# CHECK: // stage [N] lane N: max
# CHECK: // stage [N] lane N: exp {{%[0-9]+}}, sum
# CHECK: // stage [N] lane N: write out
@show("mlir", subs={N: 4096})
def softmax_takes_three_passes(x: MN, out: MN):
    weights = tkw.exp(tkw.read(x) - tkw.max(tkw.read(x), dim=N))
    tkw.write(weights / tkw.sum(weights, dim=N), out)


# CHECK-LABEL: hal.executable.source private @wave_whole_tiles_need_no_mask_and_no_scratch
# CHECK-NOT: masked
# CHECK-NOT: memref.alloc
# CHECK: {{^ *}}return
@show("mlir")
def whole_tiles_need_no_mask_and_no_scratch(x: VECTOR, out: VECTOR):
    tkw.write(tkw.exp(tkw.read(x)) * 2, out)


# CHECK-LABEL: hal.executable.source private @wave_only_the_edge_is_masked
# CHECK: scf.for
# CHECK-NOT: masked
# CHECK: vector.store
# CHECK: scf.for
# CHECK: vector.maskedload
# CHECK: vector.maskedstore
@show("mlir", dynamic=[M])
def only_the_edge_is_masked(x: VECTOR, out: VECTOR):
    tkw.write(tkw.read(x) * 2, out)
