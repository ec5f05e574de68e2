# RUN: %python %s | filecheck %s

from support import MN, VECTOR, M, N, show, tkw

ROWS = [tkw.WorkgroupConstraint(M, 1, 0)]


# CHECK-LABEL: func.func @wave_a_row_in_one_wave
# CHECK-NOT: memref.alloc
# CHECK-COUNT-5: gpu.shuffle xor
# CHECK-NOT: gpu.shuffle
# CHECK-NOT: gpu.barrier
@show("mlir", ROWS, {N: 128}, target="sm_80")
def a_row_in_one_wave(x: MN, out: VECTOR):
    tkw.write(tkw.sum(tkw.read(x), dim=N), out)


# CHECK-LABEL: func.func @wave_a_scan_takes_a_shuffle_for_each_bit_of_the_lane
# CHECK-COUNT-6: gpu.shuffle xor
# CHECK-NOT: gpu.shuffle
@show("mlir", ROWS, {N: 256}, target="gfx942")
def a_scan_takes_a_shuffle_for_each_bit_of_the_lane(x: MN, out: MN):
    tkw.write(tkw.cumsum(tkw.read(x), dim=N), out)


# CHECK-LABEL: kernel waves_meet_in_shared_memory
# CHECK: partial_max {{.*}} : f32[N.8waves]
# CHECK-NEXT: stage
# CHECK-NEXT: fetch
# CHECK-NEXT: max {{.*}} dim=N.8waves
@show("assign_layouts", ROWS, {N: 4096}, target="sm_80")
def waves_meet_in_shared_memory(x: MN, out: VECTOR):
    tkw.write(tkw.max(tkw.read(x), dim=N), out)


# CHECK-LABEL: kernel a_long_scan_adds_the_earlier_waves
# CHECK: partial_sum
# CHECK: [[TOTALS:%.*]] = scan {{.*}} dim=N.8waves
# CHECK-NEXT: wavescan {{.*}}, [[TOTALS]]
@show("assign_layouts", ROWS, {N: 4096}, target="sm_80")
def a_long_scan_adds_the_earlier_waves(x: MN, out: MN):
    tkw.write(tkw.cumsum(tkw.read(x), dim=N), out)
