"""`scan` and `reduce` by a function, reverse loops, and reductions of several dimensions."""

import math

import pytest
import torch
from helpers import B, K, M, N, build, close, run, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.errors import CheckError, DTypeError, KernelError, ShapeError, UnsupportedError

Matrix = tkl.Memory[M, N, tkl.f32]


def then(earlier, later):
    """Composes `h -> a * h + b`, which does not commute."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def recurrence(a, b, axis, reverse=False):
    h, found = torch.zeros(()), {}
    for i in reversed(range(a.shape[axis])) if reverse else range(a.shape[axis]):
        h = found[i] = h * a.select(axis, i) + b.select(axis, i)
    return torch.stack([found[i] for i in sorted(found)], axis)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("axis", "shape"), [(1, (3, 37)), (0, (21, 70)), (1, (70, 1))])
def test_a_linear_recurrence(axis, shape, reverse, any_target):
    @tkw.wave()
    def kernel(a: Matrix, b: Matrix, out: Matrix):
        tkw.write(tkw.scan(then, (tkw.read(a), tkw.read(b)), (M, N)[axis], reverse)[1], out)

    a, b = torch.rand(shape), torch.randn(shape)
    compiled = build(kernel, any_target, {(M, N)[axis]: shape[axis]}, [(N, M)[axis]])
    close(run(compiled, a, b, shape=shape), recurrence(a, b, axis, reverse))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_in_steps_of_a_dynamic_length(reverse, any_target):
    @tkw.wave([tkw.TilingConstraint(N, 16)])
    def kernel(a: Matrix, b: Matrix, out: Matrix):
        @tkw.iterate(N, init_args=[tkl.Register[M, tkl.f32](0.0)], reverse=reverse)
        def state(h):
            pair = tkw.read(a), tkw.read(b)
            decay, gain = tkw.scan(then, pair, dim=N, reverse=reverse)
            tkw.write(states := h * decay + gain, out)
            place = tkw.self_index(N, tkl.i32)
            last = (tkw.min if reverse else tkw.max)(place, dim=N)
            return tkw.sum(tkw.select(place == last, states, 0.0), dim=N)

    compiled = build(kernel, any_target, {}, [M, N])
    for shape in (3, 53), (2, 32), (1, 5):
        a, b = torch.rand(shape), torch.randn(shape)
        close(run(compiled, a, b, shape=shape), recurrence(a, b, 1, reverse))


def test_a_scan_of_mixed_dtypes_that_captures_a_tile(any_target):
    @tkw.wave()
    def kernel(x: Matrix, cap: tkl.Memory[M, tkl.f32], out: Matrix, at: tkl.Memory[M, N, tkl.i32]):
        highest = tkw.read(cap)

        def larger(a, b):
            wins = tkw.minimum(b[0], highest) > tkw.minimum(a[0], highest)
            return tkw.select(wins, b[0], a[0]), tkw.select(wins, b[1], a[1])

        values, places = tkw.scan(larger, [tkw.read(x), tkw.self_index(N, tkl.i32)], dim=N)
        tkw.write(values, out)
        tkw.write(places, at)

    x, cap = torch.randn(5, 19), torch.rand(5)
    out, at = torch.empty(5, 19), torch.empty(5, 19, dtype=torch.int32)
    build(kernel, any_target, {N: 19}, [M])(x, cap, out, at)
    capped = x.minimum(cap[:, None])
    expected = torch.stack([capped[:, : i + 1].argmax(1) for i in range(19)], 1)
    same((at.long(), out), (expected, x.gather(1, expected)))


@pytest.mark.parametrize(("axis", "length"), [(1, 45), (0, 45), (1, 0)])
def test_a_reduction_keeps_its_order_and_begins_with_init(axis, length, any_target):
    dim, other = (M, N)[axis], (N, M)[axis]

    @tkw.wave()
    def kernel(a: Matrix, b: Matrix, out: tkl.Memory[other, tkl.f32]):
        tkw.write(tkw.reduce(then, (tkw.read(a), tkw.read(b)), (1.0, 5.0), dim=dim)[1], out)

    a, b = (torch.rand(11, length).movedim(1, axis).contiguous() + 0.5 for _ in "ab")
    expected = torch.full((11,), 5.0)
    for i in range(length):
        expected = expected * a.select(axis, i) + b.select(axis, i)
    close(run(build(kernel, any_target, {dim: length}, [other]), a, b, shape=11), expected)


def test_reductions_of_several_dimensions(any_target):
    @tkw.wave()
    def kernel(x: tkl.Memory[B, M, N, tkl.f32], out: tkl.Memory[M, tkl.f32]):
        tile = tkw.read(x)
        product = tkw.reduce(lambda a, b: a * b, tile, 2.0, dim=(B, N))
        tkw.write(tkw.sum(tile, 1.0, dim=(B, N)) + tkw.max(tile, dim=[N, B]) + product, out)

    x = torch.rand(3, 7, 5) + 0.5
    expected = x.sum((0, 2)) + 1 + x.amax((0, 2)) + 2 * x.prod(2).prod(0)
    close(run(build(kernel, any_target, {B: 3, N: 5}, [M]), x, shape=7), expected)


def test_scans_stay_within_a_wave(target):
    waves = [tkw.WorkgroupConstraint(N, 32, 0), tkw.WaveConstraint(N, 16)]

    @tkw.wave(waves)
    def kernel(x: Matrix, out: Matrix):
        tile = tkw.read(x)
        highest = tkw.scan(tkw.maximum, tile, dim=N, reverse=True)
        tkw.write(highest + tkw.sort(tile, N)[0] + tkw.cumsum(tile * 0.0, dim=N, block=True), out)

    x = torch.randn(2, 53)
    parts = (p.flip(1).cummax(1)[0].flip(1) + p.sort(1)[0] for p in x.split(16, 1))
    close(run(build(kernel, target, {M: 2, N: 53}), x, shape=(2, 53)), torch.cat(list(parts), 1))


def test_a_reverse_loop_with_a_start_and_a_step(any_target):
    @tkw.wave([tkw.TilingConstraint(N, 1, start=1, iters=N - 1)])
    def kernel(x: Matrix, out: tkl.Memory[M, tkl.f32]):
        @tkw.iterate(N, init_args=[tkl.Register[M, tkl.f32](0.0)], step=2, reverse=True)
        def horner(total):
            return total * 0.5 + tkw.read(x)

        tkw.write(horner, out)

    x = torch.randn(3, 10)
    expected = x[:, 1::2] @ 0.5 ** torch.arange(5.0)
    close(run(build(kernel, any_target, {}, [M, N]), x, shape=3), expected)


def test_a_division_by_zero_in_the_function_raises():
    @tkw.wave()
    def kernel(x: tkl.Memory[N, tkl.i32], out: tkl.Memory[N, tkl.i32]):
        tkw.write(tkw.scan(lambda a, b: a * b // b, tkw.read(x), dim=N), out)

    x = torch.tensor([3, 2, 1], dtype=torch.int32)
    assert run(kernel, x, shape=3, dtype=torch.int32).tolist() == [3, 3, 3]
    with pytest.raises(CheckError, match="division by zero"):
        run(kernel, x - 1, shape=3, dtype=torch.int32)


def recur(x):
    @tkw.iterate(K, init_args=[tkl.Register[M, tkl.f32](0.0)])
    def state(h):
        return h * 0.5 + tkw.cast(tkw.self_index(K, tkl.i32), tkl.f32)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda x: tkw.scan(x, tkw.maximum, dim=N), KernelError, "function of two values"),
        (lambda x: tkw.scan(tkw.maximum, x), ShapeError, "pass dim=N"),
        (lambda x: tkw.scan(lambda a, b: a + b * x, x, dim=N), ShapeError, "put that tile in"),
        (lambda x: tkw.scan(lambda a, b: a > b, x, dim=N), DTypeError, "i1 in the place of"),
        (lambda x: tkw.scan(lambda a, b: a[0], (x, x), dim=N), KernelError, "1 values, but"),
        (lambda x: tkw.scan(lambda a, b: tkw.sum(a, b, M), x, N), KernelError, "dimension M"),
        (lambda x: tkw.scan(lambda a, b: tkw.sum(a, dim=M), x, N), UnsupportedError, "has a sum"),
        (lambda x: tkw.reduce(tkw.maximum, x, x, dim=N), ShapeError, "reduced dimension N"),
        (lambda x: tkw.reduce(then, (x, x), -math.inf, dim=N), KernelError, "init of reduce"),
        (recur, ShapeError, r"(?s)whole tile of K at once.*tkw\.scan"),
    ],
)
def test_mistakes(body, error, message):
    @tkw.wave()
    def kernel(x: Matrix, out: Matrix):
        tkw.write(body(tkw.read(x)), out)

    with pytest.raises(error, match=message) as caught:
        kernel(torch.ones(2, 3), torch.ones(2, 3))
    assert caught.value.location.file == __file__
