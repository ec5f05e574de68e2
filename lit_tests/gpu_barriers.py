# RUN: %python %s | filecheck %s

from support import GPU_TILES, MK, MK16, MN, NK16, K, M, N, product, show, tkw

from wave_lang.kernel.wave.scheduling.schedule import SchedulingType


# CHECK-LABEL: kernel one_copy_takes_two_in_a_step
# CHECK-NOT: {{ barrier\b}}
# CHECK: iterate
# CHECK: barrier
# CHECK-NEXT: stage
# CHECK-NEXT: stage
# CHECK-NEXT: barrier
# CHECK-NEXT: fetch
# CHECK-NOT: {{ barrier\b}}
@show("place_barriers", GPU_TILES, target="gfx942")
def one_copy_takes_two_in_a_step(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel two_copies_take_one
# CHECK-NOT: {{ barrier\b}}
# CHECK: iterate
# CHECK: barrier
# CHECK-NOT: {{ barrier\b}}
@show(
    "place_barriers",
    GPU_TILES,
    target="gfx942",
    schedule=SchedulingType.PREFETCH,
    multi_buffer_count=2,
)
def two_copies_take_one(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel one_follows_the_waits
# CHECK-NOT: {{ barrier\b}}
# CHECK: wait tile=b.1
# CHECK-NEXT: barrier
# CHECK-NEXT: copy
# CHECK-NOT: {{ barrier\b}}
@show("place_barriers", GPU_TILES, target="sm_80", schedule=SchedulingType.PREFETCH)
def one_follows_the_waits(a: MK16, b: NK16, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel a_thread_needs_none_for_its_own_elements
# CHECK-NOT: {{ barrier\b}}
@show("place_barriers", target="sm_80")
def a_thread_needs_none_for_its_own_elements(x: MK):
    @tkw.iterate(K, [])
    def steps():
        tkw.write(tkw.read(x) + 1, x)


# CHECK-LABEL: kernel data_that_passes_through_a_tensor_needs_one
# CHECK-NOT: {{ barrier\b}}
# CHECK: write
# CHECK-NEXT: barrier tensors=True
# CHECK-NEXT: read
# CHECK-NOT: {{ barrier\b}}
@show("place_barriers", GPU_TILES[:2], target="sm_80")
def data_that_passes_through_a_tensor_needs_one(x: MN, out: MN):
    i, j = map(tkw.IndexMapping.iterator, range(2))
    tkw.write(1, x)
    tkw.write(tkw.read(x, mapping=tkw.IndexMapping(2, {M: i, N: j + 1}, {M: i, N: j})), out)
