"""Kernels that name threads."""

import warnings

import pytest
import torch
from helpers import K, M, N, build, run, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import errors
from wave_lang.kernel.lang.global_symbols import THREAD_0, THREAD_1

ROWS = tkl.Memory[M, N, tkl.i32]
MODE = tkw.ShuffleMode


@pytest.fixture(params=["interpreter", "gfx942", "sm_80", "vulkan"])
def target(request):
    return request.param


def by_rows(function, each=1, lanes=64):
    """A workgroup has two rows, and two waves in each."""
    constraints = [
        tkw.WorkgroupConstraint(N, 2 * lanes * each, 0),
        tkw.WaveConstraint(N, lanes * each),
        tkw.WorkgroupConstraint(M, 2, 1),
        tkw.WaveConstraint(M, 1),
        tkw.HardwareConstraint(threads_per_wave=lanes),
    ]

    @tkw.wave(constraints)
    def kernel(x: ROWS, out: ROWS):
        tkw.write(function(tkw.read(x, elements_per_thread=each)), out)

    return kernel


def result(function, target, each=1, lanes=64):
    """The input and the output, as rows by waves by lanes by each thread's elements."""
    x = torch.randint(1000, (4, 4 * lanes * each), dtype=torch.int32)
    kernel = build(by_rows(function, each, lanes), target, {M: 4, N: x.shape[1]})
    out = run(kernel, x, shape=x.shape, dtype=x.dtype)
    return x.view(4, 4, lanes, each), out.view(4, 4, lanes, each)


@pytest.mark.parametrize(("each", "lanes"), [(1, 64), (4, 32)])
@pytest.mark.sampled(3)
def test_thread_ids(target, each, lanes):
    x, out = result(lambda x: x + THREAD_0 + 1000 * THREAD_1, target, each, lanes)
    first = torch.arange(4 * lanes).view(4, lanes, 1) % (2 * lanes)
    same(out, (x + first + 1000 * (torch.arange(4) % 2).view(4, 1, 1, 1)).int())


@pytest.mark.parametrize(
    ("mode", "offset", "width", "partner"),
    [
        (MODE.XOR, 37, 64, lambda lane: lane ^ 37),
        (MODE.DOWN, 3, 16, lambda lane: lane + 3 if lane % 16 < 13 else lane),
        (MODE.UP, 1, 64, lambda lane: max(lane - 1, 0)),
        (MODE.IDX, 5, 32, lambda lane: lane // 32 * 32 + 5),
    ],
)
@pytest.mark.sampled(3)
def test_shuffle(target, mode, offset, width, partner):
    def function(x):
        sums, ids = tkw.cumsum(x, dim=N), tkw.scalar(THREAD_0, tkl.i32)
        return sum(tkw.shuffle(value, offset, width, mode) for value in (x, sums, ids))

    x, out = result(function, target, each=2)
    ids = torch.arange(256).view(4, 64, 1) % 128
    expected = x + x.flatten(2).cumsum(2).view_as(x) + ids
    same(out, expected[:, :, list(map(partner, range(64)))].int())


def test_extract(target):
    x, out = result(lambda x: tkw.extract(x, [2]) - tkw.extract_slice(x, [1], [2], [2]), target, 4)
    same(out, x[..., 2:3] - x[..., [1, 3, 1, 3]])


def test_each_thread_copies_a_row_of_its_own(target):
    """There are more such threads than a wave's tile has rows."""
    i, j, row = *map(tkw.IndexMapping.iterator, range(2)), tkw.IndexMapping.dynamic_val(0)
    constraints = [
        tkw.WorkgroupConstraint(M, 64, 0),
        tkw.WaveConstraint(M, 32),
        tkw.TilingConstraint(K, 16),
        tkw.HardwareConstraint(threads_per_wave=64),
    ]
    table = tkl.Memory[M, K, tkl.i32]

    @tkw.wave(constraints)
    def kernel(x: table, order: tkl.Memory[N, tkl.i32], out: table):
        tkw.write(-1, out, mapping=tkw.IndexMapping(2, {M: i, K: j}, {M: i, K: j}))

        @tkw.conditional(THREAD_0 < N)
        def gather():
            own = tkl.Register[N, tkl.i32](THREAD_0) + tkl.Register[N, tkl.i32](2) * 0
            source = tkw.read(
                order, mapping=tkw.IndexMapping(1, {N: row}, {N: i}), mapping_dynamic_vals=own
            )

            @tkw.iterate(K, init_args=[])
            def copy():
                tile, place = {M: i, K: j}, {M: row, K: j}
                found = tkw.read(x, 16, tkw.IndexMapping(2, place, tile), [source])
                tkw.write(found, out, 16, tkw.IndexMapping(2, tile, place), [own])

    x, order = torch.randint(99, (64, 40), dtype=torch.int32), torch.randperm(64)[:50].int()
    out = run(build(kernel, target, {M: 64, N: 50, K: 40}), x, order, shape=x.shape, dtype=x.dtype)
    same(out[:50], x[order])
    assert (out[50:, :16] == -1).all() and (out[50:, 16:] == 77).all()


def test_a_thread_adds_to_a_counter_of_its_own_after_a_loop(target):
    counter = tkw.IndexMapping(
        1, {M: tkw.IndexMapping.dynamic_val(0)}, {M: tkw.IndexMapping.iterator(0)}
    )
    constraints = [
        tkw.WorkgroupConstraint(M, 8, 0),
        tkw.TilingConstraint(K, 4),
        tkw.HardwareConstraint(64),
    ]

    @tkw.wave(constraints)
    def kernel(x: tkl.Memory[K, tkl.i32], out: tkl.Memory[M, tkl.i32]):
        own = tkw.scalar(THREAD_0 % 5, tkl.i32)
        total = tkw.iterate(K, [tkw.scalar(0, tkl.i32)])(
            lambda acc: tkw.sum(tkw.read(x), acc, dim=K)
        )
        tkw.atomic_add(total, out, mapping=counter, mapping_dynamic_vals=[own])

    out = torch.zeros(8, dtype=torch.int32)
    build(kernel, target, {M: 8, K: 10})(torch.ones(10, dtype=torch.int32), out)
    assert out.tolist() == [130, 130, 130, 130, 120, 0, 0, 0]


def test_on_cpu_tensors_it_is_simulated_with_one_warning():
    kernel, x = by_rows(lambda x: x + THREAD_0), torch.zeros(2, 128, dtype=torch.int32)
    for callable_ in (kernel, build(kernel, "cpu", {M: 2, N: 128})):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                same(run(callable_, x, shape=x.shape, dtype=x.dtype), x + torch.arange(128).int())
        (warning,) = caught
        assert "simulated" in str(warning.message) and warning.filename.endswith("helpers.py")


def test_a_stand_in_for_the_cpu_is_not_saved(tmp_path):
    with pytest.raises(errors.OptionError, match="save has no code for the CPU"):
        build(by_rows(lambda x: x + THREAD_0), "cpu", {M: 2, N: 128}).save(tmp_path / "kernel")


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda x: tkw.shuffle(x, 1, 48, MODE.XOR), "width of shuffle is 48"),
        (lambda x: tkw.shuffle(x, -1, 64, MODE.UP), "offset of shuffle is -1"),
        (lambda x: tkw.shuffle(x, 1, 64, "xor"), "mode of shuffle is 'xor'"),
        (lambda x: tkw.extract(x, [1]), "element 1 of a thread, which has 1"),
    ],
)
def test_mistakes(function, problem):
    with pytest.raises(errors.KernelError, match=problem) as caught:
        result(function, "gfx942")
    assert problem.split()[0] in caught.value.problem and "lambda x" in caught.value.location.source
