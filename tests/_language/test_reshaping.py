"""Slices of a tile, `flatten` and `unflatten`, and `split` and `join`."""

import pytest
import torch
from helpers import B, K, M, N, build, close, run, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.errors import CheckError, ConstraintError, ShapeError, UnsupportedError

Matrix = tkl.Memory[M, N, tkl.f32]
sources = pytest.mark.parametrize("is_computed", [False, True])
"""A read moves to the new coordinates. A scan's result is picked from where it lies."""


def loaded(memory, is_computed, dim=N):
    return tkw.cumsum(tkw.read(memory), dim=dim) if is_computed else tkw.read(memory)


@sources
def test_unflatten_and_flatten(is_computed, any_target):
    @tkw.wave()
    def kernel(x: Matrix, scale: tkl.Memory[B, K, tkl.f32], out: Matrix):
        groups = tkw.unflatten(loaded(x, is_computed), N, (B, K))
        centred = (groups - tkw.max(groups, dim=K)) * tkw.read(scale)
        tkw.write(tkw.flatten(centred, (K, B), N), out)

    x, scale = torch.randn(5, 21), torch.randn(3, 7)
    groups = (x.cumsum(1) if is_computed else x).unflatten(1, (3, 7))
    expected = ((groups - groups.amax(2, keepdim=True)) * scale).mT.flatten(1)
    compiled = build(kernel, any_target, {N: 21, B: 3, K: 7}, [M])
    close(run(compiled, x, scale, shape=(5, 21)), expected)


def test_groups_of_a_tiled_dimension(any_target):
    @tkw.wave([tkw.WorkgroupConstraint(N, 32, 0)])
    def kernel(x: Matrix, out: Matrix):
        groups = tkw.unflatten(tkw.read(x), N, (-1, 4))
        tkw.write(tkw.flatten(groups / tkw.sum(groups, dim=4), (N / 4, 4), N), out)

    x, compiled = torch.rand(3, 76) + 1, build(kernel, any_target, {}, [M, N])
    groups = x.unflatten(1, (-1, 4))
    close(run(compiled, x, shape=(3, 76)), (groups / groups.sum(2, keepdim=True)).flatten(1))


@sources
def test_interleaved_pairs(is_computed, any_target):
    @tkw.wave()
    def rotate(x: Matrix, angle: tkl.Memory[M, N / 2, tkl.f32], out: Matrix):
        even, odd = tkw.split(loaded(x, is_computed))
        cos, sin = tkw.cos(tkw.read(angle)), tkw.sin(tkw.read(angle))
        tkw.write(tkw.join(even * cos - odd * sin, even * sin + odd * cos), out)

    x, angle = torch.randn(5, 38), torch.randn(5, 19)
    pairs = torch.view_as_complex((x.cumsum(1) if is_computed else x).view(5, 19, 2))
    expected = torch.view_as_real(pairs * (1j * angle).exp()).flatten(1)
    sizes = ({N: 38}, [M]) if is_computed else ({}, [M, N])
    close(run(build(rotate, any_target, *sizes), x, angle, shape=(5, 38)), expected)


@sources
@pytest.mark.parametrize(
    ("pick", "size"),
    [
        (lambda x, n: x[..., : n // 2] * x[:, n // 2 :], N / 2),
        (lambda x, n: x[:, ::2] - x[:, 1::2], N / 2),
        (lambda x, n: x[:, 1:] - x[:, :-1], N - 1),
        (lambda x, n: x[:, 3:8] + x[:, -5:], 5),
        (lambda x, n: x[:, 2:17:3] * x[0, 1], 5),
    ],
)
@pytest.mark.sampled(2)
def test_slices(pick, size, is_computed, target):
    @tkw.wave()
    def kernel(x: Matrix, out: tkl.Memory[M, size, tkl.f32]):
        tkw.write(pick(loaded(x, is_computed), N), out)

    x = torch.randn(3, 22)
    expected = pick(x.cumsum(1) if is_computed else x, 22)
    close(run(build(kernel, target, {M: 3, N: 22}), x, shape=tuple(expected.shape)), expected)


@sources
def test_a_flip_and_an_element(is_computed, any_target):
    @tkw.wave()
    def kernel(x: Matrix, out: Matrix):
        tile = loaded(x, is_computed)
        tkw.write(tile[:, ::-1] - tile[:, -1], out)

    x = torch.randn(3, 37)
    y = x.cumsum(1) if is_computed else x
    close(run(build(kernel, any_target, {N: 37}, [M]), x, shape=(3, 37)), y.flip(1) - y[:, -1:])


def test_sizes_that_are_only_known_in_a_call():
    @tkw.wave()
    def kernel(x: Matrix, out: tkl.Memory[M, B, K, tkl.f32]):
        tkw.write(tkw.unflatten(tkw.read(x), N, (B, K)), out)

    x = torch.randn(2, 70 * 3)
    same(run(kernel, x, shape=(2, 70, 3)), x.view(2, 70, 3))
    with pytest.raises(CheckError, match="N to be as long as B times K"):
        run(kernel, x, shape=(2, 70, 4))


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda x: x[:, None], UnsupportedError, "broadcast by the names"),
        (lambda x: x[x], UnsupportedError, r"tkw\.read\(x, at="),
        (lambda x: x[0, 0, 0], ShapeError, "3 subscripts"),
        (lambda x: x[:, 9], ShapeError, "does not lie within N"),
        (lambda x: x[:, 4:12], ShapeError, "does not lie within N"),
        (lambda x: x[:2, :2], ShapeError, "a second time"),
        (lambda x: x[:, ::0], ShapeError, "step of a slice"),
        (lambda x: tkw.split(x)[0], ShapeError, "N to be even"),
        (lambda x: tkw.unflatten(x, N, (2, 4)), ShapeError, "as long as 2 times 4"),
        (lambda x: tkw.flatten(x, (M, K), B), ShapeError, "list some of those"),
    ],
)
def test_mistakes(body, error, message):
    @tkw.wave()
    def kernel(x: Matrix, out: Matrix):
        tkw.write(body(tkw.read(x)), out)

    with pytest.raises(error, match=message) as caught:
        build(kernel, subs={M: 4, N: 9})
    assert caught.value.location.file == __file__


def test_elements_of_another_tile_are_refused():
    @tkw.wave([tkw.WorkgroupConstraint(N, 16, 0)])
    def kernel(x: Matrix, out: Matrix):
        tkw.write(loaded(x, True)[:, ::-1], out)

    with pytest.raises(ConstraintError, match="not in the same tile"):
        build(kernel, subs={M: 2, N: 40})
