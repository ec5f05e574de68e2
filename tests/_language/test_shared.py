"""Allocations and atomics: memory that waves or workgroups have in common."""

import pytest
import torch
from helpers import TORCH, Function, K, M, N, build, close, compiled, gemm_tiling, run, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.wave.symbolic_constraints import SymbolicAlias

i, j = map(tkw.IndexMapping.iterator, range(2))
BINS, U = tkl.sym.BINS, tkl.sym.U
INTS, GRID = tkl.Memory[M, tkl.i32], tkl.Memory[M, N, tkl.i32]
BY_VALUE = tkw.IndexMapping(1, {BINS: tkw.IndexMapping.dynamic_val(0)}, {M: i})


def ints(*shape, high=10):
    return torch.randint(high, shape, dtype=torch.int32)


def waves_along(dim, workgroup, wave):
    return [tkw.WorkgroupConstraint(dim, workgroup, 0), tkw.WaveConstraint(dim, wave)]


def test_a_gemm_that_stages_its_own_operands(any_target):
    @tkw.wave(gemm_tiling(32, 32, 16))
    def kernel(
        a: tkl.Memory[M, K, tkl.f16], b: tkl.Memory[N, K, tkl.f16], c: tkl.Memory[M, N, tkl.f32]
    ):
        stages = [tkw.allocate((dim, K), (32, 16), tkl.f16, padding=4) for dim in (M, N)]

        @tkw.iterate(K, init_args=[tkl.Register[M, N, tkl.f32](0.0)])
        def total(acc):
            for memory, stage in zip((a, b), stages, strict=True):
                tkw.write(tkw.read(memory), stage)
            tkw.shared_memory_barrier()
            tkw.set_wave_prio(1)
            return tkw.mma(*map(tkw.read, stages), acc)

        tkw.write(total, c)

    a, b = torch.randn(70, 41).half(), torch.randn(33, 41).half()
    out = run(build(kernel, any_target, dynamic=[M, N, K]), a, b, shape=(70, 33))
    close(out, a.float() @ b.float().T)


@pytest.mark.parametrize("through", ["allocation", "tensor"])
def test_waves_see_each_others_writes(through, target):
    @tkw.wave(waves_along(M, 24, 8))
    def kernel(x: INTS, spare: INTS, out: INTS):
        memory, place = tkw.allocate([M], [24], tkl.i32), 23 - i
        if through == "tensor":
            memory, place = spare, i // 24 * 24 + 23 - i % 24
        tkw.write(tkw.cumsum(tkw.read(x), dim=M), memory)
        tkw.workgroup_barrier()
        tkw.write(tkw.read(memory, mapping=tkw.IndexMapping(1, {M: place}, {M: i})), out)

    x = ints(72)
    out = run(build(kernel, target, {M: 72}), x, ints(72), shape=72, dtype=torch.int32)
    same(out, x.view(9, 8).cumsum(1).view(3, 24).flip(1).flatten().int())


def test_a_tile_that_passes_data_through_a_tensor_keeps_its_size():
    @tkw.wave([tkw.WorkgroupConstraint(M, 8192, 0)])
    def kernel(x: INTS, spare: INTS, out: INTS):
        tkw.write(tkw.read(x), spare)
        tkw.write(tkw.read(spare, mapping=tkw.IndexMapping(1, {M: 8191 - i}, {M: i})), out)

    x = ints(8192)
    same(
        run(build(kernel, subs={M: 8192}), x, ints(8192), shape=8192, dtype=torch.int32), x.flip(0)
    )


def test_waves_that_fold_apart_and_together(any_target):
    @tkw.wave([*waves_along(N, 32, 8), tkw.WorkgroupConstraint(M, 3, 1)])
    def kernel(x: GRID, out: GRID):
        tile = tkw.read(x) - 20
        own = tkw.max(tile, dim=N) + tkw.mma(tile, tile, tkl.Register[M, tkl.i32](0))
        joint = tkw.max(tile, dim=N, block=True) * tkw.cumsum(tile, dim=N, block=True)
        tkw.write(own + joint, out)

    x = ints(5, 45)
    out = run(build(kernel, any_target, {M: 5, N: 45}), x, shape=(5, 45), dtype=torch.int32)
    own = [(t.amax(1, True) + (t * t).sum(1, True)).expand_as(t) for t in (x - 20).split(8, 1)]
    joint = [t.amax(1, True) * t.cumsum(1) for t in (x - 20).split(32, 1)]
    same(out, (torch.cat(own, 1) + torch.cat(joint, 1)).int())


def test_an_alias_gives_each_wave_a_slot(target):
    @tkw.wave([*waves_along(N, 16, 8), SymbolicAlias(U, N, lambda size: size / 8)])
    def kernel(x: GRID, out: tkl.Memory[M, U, tkl.i32]):
        tkw.write(tkw.sum(tkw.read(x), dim=N), out)

    x = ints(3, 37)
    out = run(build(kernel, target, {M: 3, N: 37, U: 5}), x, shape=(3, 5), dtype=torch.int32)
    same(out, torch.stack([part.sum(1) for part in x.split(8, 1)], 1).int())


@tkw.wave()
def take_tickets(bins: INTS, counts: tkl.Memory[BINS, tkl.i32], tickets: INTS):
    found = tkw.atomic_add(1, counts, mapping=BY_VALUE, mapping_dynamic_vals=[tkw.read(bins)])
    tkw.write(found, tickets)


def test_each_atomic_add_finds_a_different_value(any_target):
    bins, counts = ints(100_003, high=3), torch.zeros(3, dtype=torch.int32)
    kernel = build(take_tickets, any_target, dynamic=[M, BINS])
    tickets = run(kernel, bins, counts, shape=len(bins), dtype=torch.int32)
    same(counts, bins.bincount().int())
    for value, count in enumerate(counts):
        same(tickets[bins == value].sort().values, torch.arange(count).int())


def test_atomics_are_exported():
    op = tkw.torch_op(take_tickets)
    model = Function(lambda bins: (op(bins, counts := bins.new_zeros(10)), counts)[1])
    bins = ints(5000)
    same(compiled(model, bins)(bins), bins.bincount().int())


def test_every_program_applies_an_atomic_that_lacks_its_dimension(target):
    @tkw.wave([*waves_along(N, 16, 8), tkw.HardwareConstraint(threads_per_wave=64)])
    def kernel(x: GRID, least: INTS, programs: INTS):
        tkw.atomic_min(tkw.min(tkw.read(x), dim=N), least)
        tkw.atomic_add(1, programs)

    x, least, programs = ints(3, 70, high=999), ints(3) + 999, torch.zeros(3, dtype=torch.int32)
    build(kernel, target, {M: 3, N: 70})(x, least, programs)
    same(least, x.amin(1))
    assert programs.tolist() == [10] * 3


def test_a_histogram_in_an_allocation(target):
    in_waves_style = tkw.IndexMapping(
        1, {BINS: tkw.IndexMapping.dynamic_val(0)}, {BINS: i}, {BINS: i}
    )

    @tkw.wave([*waves_along(M, 128, 32), tkw.HardwareConstraint(threads_per_wave=64)])
    def kernel(bins: INTS, counts: tkl.Memory[BINS, tkl.i32]):
        shared = tkw.allocate([BINS], [BINS], tkl.i32)
        tkw.write(0, shared)
        ones = tkl.Register[BINS, tkl.i32](1)
        tkw.atomic_add(ones, shared, mapping=in_waves_style, mapping_dynamic_vals=[tkw.read(bins)])
        tkw.write(tkw.read(shared), counts)

    bins = ints(100)
    same(
        run(build(kernel, target, {M: 100, BINS: 10}), bins, shape=10, dtype=torch.int32),
        bins.bincount().int(),
    )


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.half, torch.bfloat16, torch.int8]
)
def test_scatter_add(dtype, target):
    values = tkl.Memory[M, N, next(key for key, value in TORCH.items() if value == dtype)]

    @tkw.wave()
    def kernel(x: values, rows: GRID, out: values):
        same_place = tkw.IndexMapping(2, {M: i, N: j}, {M: i, N: j})
        tkw.scatter_add(tkw.read(x), tkw.read(rows), 0, out, same_place)

    x, rows, out = ints(70, 19, high=3).to(dtype), ints(70, 19), ints(10, 19).to(dtype)
    expected = out.scatter_add(0, rows.long(), x)
    build(kernel, target, {M: 70, N: 19})(x, rows, out)
    same(out, expected)
