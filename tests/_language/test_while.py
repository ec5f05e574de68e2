"""While loops, and conditions and symbols that have results or differ by element."""

import pytest
import sympy
import torch
from helpers import B, Function, M, N, build, compiled, run, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import errors
from wave_lang.kernel.lang.global_symbols import GET_ITER_ARG, WORKGROUP_0

STEP, LIMIT = tkl.sym.STEP, tkl.sym.LIMIT
i, j = map(tkw.IndexMapping.iterator, range(2))
INTS, GRID = tkl.Memory[M, tkl.i32], tkl.Memory[M, N, tkl.i32]
EACH_ROW = [tkw.WorkgroupConstraint(M, 1, 0)]


def ints(*shape):
    return torch.randint(-9, 10, shape, dtype=torch.int32)


@tkw.wave(EACH_ROW)
def collatz(x: INTS, steps: INTS):
    first = [tkw.read(x), tkl.Register[M, tkl.i32](0)]

    @tkw.iterate(STEP, first, start=0, condition=GET_ITER_ARG(0) > 1)
    def walk(value, count):
        return tkw.select(value % 2 == 0, value // 2, 3 * value + 1), count + 1

    tkw.write(walk[1], steps)


def test_each_program_runs_its_own_number_of_steps(target):
    x = torch.tensor([1, 2, 27, 0, 6], dtype=torch.int32)
    out = run(build(collatz, target, {M: 5}), x, shape=5, dtype=torch.int32)
    assert out.tolist() == [0, 1, 111, 0, 8]


def test_a_while_loop_is_exported():
    x = torch.tensor([27, 6], dtype=torch.int32)
    assert compiled(Function(tkw.torch_op(collatz)), x)(x).tolist() == [111, 8]


@pytest.mark.parametrize("tile", [None, 3])
def test_the_axis_is_a_coordinate(tile, any_target):
    @tkw.wave([tkw.TilingConstraint(M, tile)])
    def kernel(x: GRID, first: tkl.i32, limit: tkl.Index, out: GRID):
        tkw.set_symbol(LIMIT, limit)

        @tkw.iterate(M, [], start=first, condition=M < LIMIT)
        def every_other():
            tkw.write(tkw.read(x) + tkw.self_index(M, tkl.i32), out)
            tkw.set_symbol(M, tkw.scalar(M + 2, tkl.i32))

    x, kernel = ints(10, 21), build(kernel, any_target, {M: 10, N: 21})
    rows = torch.arange(10, dtype=torch.int32)[:, None]
    steps = rows // (tile or 1)
    for first, limit in ((1, 6), (4, 4), (0, 20)):
        is_visited = (steps >= first) & (steps < limit) & ((steps - first) % 2 == 0)
        out = run(kernel, x, first, limit, shape=(10, 21), dtype=torch.int32)
        same(out, torch.where(is_visited, x + rows, 77))


@pytest.mark.parametrize("tile", [1, 8])
def test_a_conditional_with_results(tile, target):
    @tkw.wave([tkw.WorkgroupConstraint(M, tile, 0)])
    def kernel(x: GRID, flags: INTS, seen: INTS, out: GRID):
        @tkw.conditional(tkw.read(flags) > 0, else_return=[tkw.read(x)])
        def result():
            tkw.write(1, seen)
            return tkw.read(x) * 2

        tkw.write(result, out)

    x, flags, seen = ints(11, 5), ints(11), torch.zeros(11, dtype=torch.int32)
    out = run(
        build(kernel, target, {M: 11, N: 5}), x, flags, seen, shape=(11, 5), dtype=torch.int32
    )
    same(out, torch.where(flags[:, None] > 0, 2 * x, x))
    same(seen, (flags > 0).int())


def test_a_symbol_and_a_condition_for_each_element(any_target):
    shifted = tkw.IndexMapping(2, {M: i, N: j + LIMIT}, {M: i, N: j})

    @tkw.wave()
    def kernel(x: GRID, offsets: GRID, out: GRID):
        tkw.set_symbol(LIMIT, tkw.read(offsets))
        column = tkw.self_index(N, tkl.i32) + LIMIT

        @tkw.conditional(column >= 0)
        def not_before():
            @tkw.conditional(column < N)
            def inside():
                tkw.write(tkw.read(x, mapping=shifted), out)

    x, offsets = ints(7, 21), ints(7, 21)
    out = run(
        build(kernel, any_target, {M: 7, N: 21}), x, offsets, shape=(7, 21), dtype=torch.int32
    )
    columns = offsets + torch.arange(21)
    same(out, torch.where((columns >= 0) & (columns < 21), x.gather(1, columns % 21), 77))


def test_floor_division(target):
    @tkw.wave()
    def kernel(x: INTS, out: INTS):
        tkw.write(tkw.read(x) // 2 + 100 * (7 // tkw.read(x)), out)

    x = torch.tensor([-7, -2, 3], dtype=torch.int32)
    same(run(build(kernel, target, {M: 3}), x, shape=3, dtype=torch.int32), x // 2 + 100 * (7 // x))


def relay():
    """Each workgroup waits for the next one's total, so run in order they would never end."""
    volatile = {"flags": tkw.MemoryAccessFlags.VOLATILE}
    own, following = (tkw.IndexMapping(0, {M: WORKGROUP_0 + n}, {}) for n in (0, 1))
    mine = tkw.IndexMapping(0, {}, {M: WORKGROUP_0})

    @tkw.wave([tkw.GridConstraint(B), tkw.HardwareConstraint(threads_per_wave=64)])
    def relay(x: tkl.Memory[M, tkl.i32], totals: tkl.Memory[M, tkl.i32]):
        @tkw.iterate(STEP, [], start=0, condition=sympy.Eq(STEP, 0) & (WORKGROUP_0 + 1 < B))
        def wait():
            tkw.set_symbol(STEP, tkw.read(totals, mapping=following, **volatile))

        @tkw.conditional(WORKGROUP_0 + 1 < B, else_return=[tkw.scalar(0, tkl.i32)])
        def rest():
            return tkw.read(totals, mapping=following)

        tkw.write(rest + tkw.read(x, mapping=own), totals, mapping=mine, **volatile)

    return relay


def test_workgroups_may_wait_for_each_other(target):
    x, totals = torch.arange(1, 13, dtype=torch.int32), torch.zeros(12, dtype=torch.int32)
    build(relay(), target, {M: 12, B: 12})(x, totals)
    same(totals, x.flip(0).cumsum(0).flip(0).int())


def test_too_many_waiting_workgroups_and_their_export_are_refused():
    x, totals = torch.ones(2, 5000, dtype=torch.int32)
    with pytest.raises(errors.ArgumentError, match="more than 4096 workgroups"):
        build(relay(), "cpu", {M: 5000, B: 5000})(x, totals)
    op = tkw.torch_op(relay(), {B: 2})
    with pytest.raises(errors.UnsupportedError, match="wait for each other"):
        compiled(Function(lambda x: (op(x, y := x * 0), y)[1]), x[:2])
