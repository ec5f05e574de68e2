"""Sums in kernels are as accurate as PyTorch's, however many terms they have."""

import math

import pytest
import torch
from conftest import sometimes
from helpers import TORCH, K, M, N, build, close, gemm, run, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw

TARGETS = ["interpreter", "cpu", *map(sometimes, ["sm_80", "gfx942", "vulkan"])]
ROWS = tkl.Memory[M, K, tkl.f32]
TOTALS = tkl.Memory[M, tkl.f32]


def terms(length):
    """Equal terms are all rounded the same way, which is the worst case."""
    return torch.stack([torch.full((length,), 0.1), torch.rand(length)])


def accurate(actual, exact, tolerance=5e-7):
    torch.testing.assert_close(actual.double(), exact, rtol=tolerance, atol=0)


def stepping(tile):
    return [tkw.WorkgroupConstraint(M, 2, 0), tkw.TilingConstraint(K, tile)]


def summing(step, dtype=tkl.f32):
    @tkw.wave(stepping(64))
    def total(x: tkl.Memory[M, K, dtype], out: tkl.Memory[M, dtype]):
        found = tkw.iterate(K, init_args=[tkl.Register[M, dtype](0.0)])(
            lambda acc: step(acc, tkw.read(x))
        )
        tkw.write(found, out)

    return total


def sized(kernel, target, is_dynamic=False, **sizes):
    subs = {getattr(tkl.sym, name): n for name, n in sizes.items()}
    return build(kernel, target, subs, [K] if is_dynamic else [])


STEPS = {
    "init": lambda acc, x: tkw.sum(x, acc, dim=K),
    "plus": lambda acc, x: tkw.sum(x, dim=K) + acc,
    "minus": lambda acc, x: acc - tkw.sum(-x, dim=K),
    "twice": lambda acc, x: acc + tkw.sum(x * 0.5, dim=K) + tkw.sum(x, dim=K) * 0.5,
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("form", ["init", *map(sometimes, list(STEPS)[1:])])
def test_a_sum_that_a_loop_carries(target, form):
    x = terms(3_000_001 if target == "cpu" else 30_001)
    kernel = sized(summing(STEPS[form]), target, form != "plus", M=2, K=x.shape[1])
    accurate(run(kernel, x, shape=2), x.double().sum(1))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [tkl.bf16, sometimes(tkl.f16)])
def test_a_narrow_sum_is_rounded_as_if_once(target, dtype):
    x = terms(40_000).to(TORCH[dtype])
    kernel = sized(summing(STEPS["init"], dtype), target, M=2, K=x.shape[1])
    same(run(kernel, x, shape=2, dtype=x.dtype), x.sum(1))


@pytest.mark.parametrize("target", TARGETS)
def test_infinities_and_overflow_in_a_carried_sum(target):
    x = torch.ones(6, 5000)
    x[0, 7], x[1, 7], x[2, 7], x[2, 4000], x[3, 7] = (
        math.inf,
        -math.inf,
        math.inf,
        -math.inf,
        math.nan,
    )
    x[4] = 1e36
    kernel = sized(summing(STEPS["init"]), target, True, M=6, K=5000)
    same(run(kernel, x, shape=6), x.sum(1))


@pytest.mark.parametrize("target", TARGETS)
def test_a_sum_through_nested_loops(target):
    @tkw.wave([*stepping(16), tkw.TilingConstraint(N, 1)])
    def nested(x: tkl.Memory[M, N, K, tkl.f32], out: TOTALS):
        @tkw.iterate(N, init_args=[tkl.Register[M, tkl.f32](0.0)])
        def outer(acc):
            @tkw.iterate(K, init_args=[acc])
            def inner(acc):
                return tkw.sum(tkw.sum(tkw.read(x), dim=N), acc, dim=K)

            return inner

        tkw.write(outer, out)

    x = terms(500 * 32)
    kernel = sized(nested, target, M=2, N=500, K=32)
    accurate(run(kernel, x.view(2, 500, 32), shape=2), x.double().sum(1))


@pytest.mark.parametrize("target", TARGETS)
def test_a_running_sum(target):
    @tkw.wave(stepping(32))
    def running(x: ROWS, out: ROWS):
        @tkw.iterate(K, init_args=[tkl.Register[M, tkl.f32](0.0)])
        def _(before):
            tkw.write(tkw.cumsum(tkw.read(x), dim=K) + before, out)
            return tkw.sum(tkw.read(x), before, dim=K)

    x = terms(20_000)
    accurate(run(sized(running, target, M=2, K=20_000), x, shape=(2, 20_000)), x.double().cumsum(1))


@pytest.mark.parametrize("target", TARGETS)
def test_the_sum_of_an_online_softmax(target):
    @tkw.wave(stepping(32))
    def logsumexp(x: ROWS, out: TOTALS):
        @tkw.iterate(K, init_args=[tkl.Register[M, tkl.f32](v) for v in (-1e30, 0.0)])
        def state(old_max, total):
            row_max = tkw.max(tkw.read(x), old_max, dim=K)
            decayed = total * tkw.exp(old_max - row_max)
            return row_max, tkw.sum(tkw.exp(tkw.read(x) - row_max), decayed, dim=K)

        tkw.write(state[1], out)

    x = terms(32_000)
    x[0, 0] = 1
    exact = (x.double() - x.amax(1, keepdim=True)).exp().sum(1)
    accurate(run(sized(logsumexp, target, M=2, K=32_000), x, shape=2), exact, 1e-6)


@pytest.mark.parametrize("dims", [(M, K), (K, M)], ids=["rows", "columns"])
@pytest.mark.parametrize("length", [sometimes(1025, 2), 300_007])
def test_sum_and_cumsum_of_a_huge_tile(dims, length):
    @tkw.wave([tkw.WorkgroupConstraint(M, 8, 0)])
    def whole(x: tkl.Memory[dims, tkl.f32], sums: tkl.Memory[dims, tkl.f32], out: TOTALS):
        tkw.write(tkw.cumsum(tkw.read(x), dim=K), sums)
        tkw.write(tkw.sum(tkw.read(x), dim=K) + tkw.max(tkw.read(x), dim=K), out)

    x = terms(length).repeat(4, 1)
    stored = x if dims[0] == M else x.T.contiguous()
    sums = torch.empty_like(stored)
    found = run(sized(whole, "cpu", M=8, K=length), stored, sums, shape=8)
    accurate(found, x.double().sum(1) + x.amax(1))
    accurate(sums, stored.double().cumsum(dims.index(K)))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("rows", [sometimes(1, 2), 8])
def test_a_deep_product(target, rows):
    depth = 500_001 if target == "cpu" else 10_001
    a, b = terms(depth).repeat(4, 1)[:rows], torch.ones(8, depth)
    tiling = [tkw.WorkgroupConstraint(M, 8, 0), tkw.WorkgroupConstraint(N, 8, 1)]
    kernel = gemm(constraints=[*tiling, tkw.TilingConstraint(K, 16)])
    found = run(sized(kernel, target, M=rows, N=8, K=depth), a, b, shape=(rows, 8))
    accurate(found, a.double() @ b.double().T, 1e-5)


def test_narrow_factors_are_added_in_order_until_the_product_is_very_deep():
    kernel = build(gemm(tkl.f16), subs={M: 8, N: 16}, dynamic=[K])
    a, b = torch.randn(8, 1000).half(), torch.randn(16, 1000).half()
    in_order = sum(x[:, None] * y for x, y in zip(a.float().T, b.float().T, strict=True))
    assert torch.equal(run(kernel, a, b, shape=(8, 16)), in_order)
    a, b = torch.full((8, 500_001), 0.7).half(), torch.ones(16, 500_001).half()
    accurate(run(kernel, a, b, shape=(8, 16)), a.double() @ b.double().T, 1e-5)


def test_a_product_of_one_deep_tile():
    @tkw.wave()
    def whole(a: ROWS, b: tkl.Memory[N, K, tkl.f32], out: tkl.Memory[M, N, tkl.f32]):
        tkw.write(tkw.mma(tkw.read(a), tkw.read(b), tkl.Register[M, N, tkl.f32](3.0)), out)

    a, b = terms(100_003).repeat(4, 1), torch.ones(9, 100_003)
    found = run(sized(whole, "cpu", M=8, N=9, K=100_003), a, b, shape=(8, 9))
    accurate(found, a.double() @ b.double().T + 3, 5e-6)


def test_the_gradient_of_a_compensated_sum():
    x = torch.randn(2, 3000, requires_grad=True)
    total = tkw.torch_op(summing(lambda acc, x: tkw.sum(x * x, acc, dim=K)))
    total(x).sum().backward()
    close(x.grad, 2 * x.detach())
