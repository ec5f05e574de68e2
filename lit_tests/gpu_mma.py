# RUN: %python %s | filecheck %s

from support import GPU_TILES, MK16, MN, NK16, VECTOR, K, M, product, show, tkl, tkw, zeros


# CHECK-LABEL: func.func @wave_mfma
# CHECK-COUNT-8: amdgpu.mfma 16x16x16
# CHECK-NOT: amdgpu.mfma
@show("mlir", GPU_TILES, target="gfx942")
def mfma(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: func.func @wave_wmma
# CHECK-COUNT-8: amdgpu.wmma 16x16x16
@show("mlir", GPU_TILES, target="gfx1201")
def wmma(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: func.func @wave_mma_sync
# CHECK: nvgpu.ldmatrix {{.*}} numTiles = 4 transpose = false
# CHECK-COUNT-16: llvm.nvvm.mma
# CHECK-NOT: llvm.nvvm.mma
@show("mlir", GPU_TILES, target="sm_80")
def mma_sync(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


def wishing(mma_type):
    return [*GPU_TILES[:-1], tkw.HardwareConstraint(64, mma_type=mma_type)]


# CHECK-LABEL: kernel the_authors_shape_is_kept
# CHECK: instruction=mfma.32x32x16.f16
@show("select_instructions", wishing(tkw.MMAType.F32_32x32x8_F16), target="gfx950")
def the_authors_shape_is_kept(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel a_generic_dot_is_a_loop_of_scalar_products
# CHECK: iterate {{.*}} axis=K.4 limit=4 count=8
# CHECK: instruction=fma
@show("promote", wishing(tkw.GenericDot()), target="gfx942")
def a_generic_dot_is_a_loop_of_scalar_products(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel a_product_with_a_vector_is_a_reduction
# CHECK: mul
# CHECK-NEXT: sum {{.*}} dim=K
@show("select_instructions", subs={K: 64}, target="gfx942")
def a_product_with_a_vector_is_a_reduction(a: MK16, x: tkl.Memory[K, tkl.f16], out: VECTOR):
    tkw.write(tkw.mma(tkw.read(a), tkw.read(x), zeros(M)), out)


# CHECK-LABEL: kernel a_masked_read_needs_no_second_mask
# CHECK-NOT: select
# CHECK: write
@show("distribute", GPU_TILES, {K: 100}, target="gfx942")
def a_masked_read_needs_no_second_mask(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)
