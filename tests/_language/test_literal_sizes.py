import pytest
import torch
from helpers import M, N, build, close, run, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.errors import ArgumentError, ConstraintError, ShapeError
from wave_lang.kernel.wave.wave_sim import wave_sim

Points, Square = tkl.Memory[N, 3, tkl.f32], tkl.Memory[3, 3, tkl.f32]


def test_equal_sizes_are_one_dimension_and_repeats_count_from_the_right(any_target):
    @tkw.wave()
    def norms(x: Points, matrix: Square, out: tkl.Memory[N, 3, 3, tkl.f32]):
        points = tkw.read(x)
        length = tkw.sum(points * points, dim=3)
        scaled = tkw.read(matrix) * points + tkl.Register[3, 3, tkl.f32](1.0)
        rows = tkw.sum(scaled, dim=matrix.shape[1])
        columns = tkw.sum(scaled, dim=matrix.shape[0])
        tkw.write(rows * length + columns / matrix.shape[0], out)

    x, matrix = torch.randn(70, 3), torch.randn(3, 3)
    scaled = matrix * x[:, None] + 1
    rows, columns = scaled.sum(2, keepdim=True), scaled.sum(1, keepdim=True)
    found = run(build(norms, any_target, dynamic=[N]), x, matrix, shape=(70, 3, 3))
    close(found, rows * x.square().sum(1)[:, None, None] + columns / 3)


@pytest.mark.parametrize("size", [0, 1, 2])
def test_a_small_size_is_no_address_space(size):
    spaced = tkl.Memory[N, size, tkl.AddressSpace.GLOBAL_MEMORY.value, tkl.f32]

    for pairs in (tkl.Memory[N, size, tkl.f32], spaced):

        @wave_sim()
        def copy(x: pairs, out: pairs):
            tkw.write(tkw.read(x), out)

        same(run(copy, x := torch.randn(4, size), shape=(4, size)), x)


def test_a_size_can_be_tiled_iterated_and_multiplied_along(target):
    @tkw.wave([tkw.TilingConstraint(40, 16), tkw.WorkgroupConstraint(24, 16, 0)])
    def project(
        x: tkl.Memory[M, 40, tkl.f32],
        w: tkl.Memory[24, 40, tkl.f32],
        out: tkl.Memory[M, 24, tkl.f32],
    ):
        @tkw.iterate(40, init_args=[tkl.Register[M, 24, tkl.f32](0.0)])
        def total(acc):
            return tkw.mma(tkw.read(x), tkw.read(w), acc)

        tkw.write(total, out)

    x, w = torch.randn(5, 40), torch.randn(24, 40)
    close(run(build(project, target, dynamic=[M]), x, w, shape=(5, 24)), x @ w.T)


def test_a_size_is_checked_even_where_a_mapping_reaches_the_tensor():
    i = tkw.IndexMapping.iterator(0)

    @tkw.wave()
    def last(x: Points, out: tkl.Memory[N, tkl.f32]):
        mapping = tkw.IndexMapping(1, {N: i, 3: 2}, {N: i})
        tkw.write(tkw.read(x, mapping=mapping), out)

    same(run(last, x := torch.randn(4, 3), shape=4), x[:, 2])
    with pytest.raises(ArgumentError, match=r"shape \(4, 2\), but is declared \[N, 3\]"):
        run(last, torch.randn(4, 2), shape=4)


def repeat(tile):
    return tkw.iterate(4, init_args=[tile])(lambda carried: carried * 2)


@pytest.mark.parametrize(
    ("body", "constraints", "error", "message"),
    [
        (lambda tile: tkw.sum(tile, dim=3), [], ShapeError, "dim=3 is ambiguous"),
        (lambda tile: tkw.sum(tile, dim=1), [], ShapeError, r"along 1, .* \[3', 3\]"),
        (lambda tile: tkw.sum(tile, dim=-1), [], ShapeError, "-1 where a dimension belongs"),
        (repeat, [], ShapeError, r"range\(4\)"),
        (abs, [tkw.WorkgroupConstraint(64, M, 0)], ConstraintError, "none of size 64"),
    ],
)
def test_a_number_that_names_no_one_dimension_is_refused(body, constraints, error, message):
    @tkw.wave(constraints)
    def kernel(x: Square, out: Square):
        tkw.write(body(tkw.read(x)), out)

    with pytest.raises(error, match=message):
        run(kernel, torch.ones(3, 3), shape=(3, 3))
