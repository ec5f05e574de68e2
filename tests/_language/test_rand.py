"""`rand` and `randn` are Philox's numbers, and the same everywhere."""

import functools
import math

import pytest
import torch
from conftest import sometimes
from helpers import Function, K, M, N, build, compiled, elementwise, run

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang._language.ops.random import philox

# From Random123's tests/kat_vectors: the counter, the key and the result.
KNOWN_ANSWERS = """
00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8
ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd
243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1
"""
SEED, START = 0x9234_5678_9ABC_DEF0, 2**32 - 1000
Plane = tkl.Memory[M, N, tkl.f32]


def test_the_known_answers(target):
    @tkw.wave()
    def kernel(given: tkl.Memory[K, N, tkl.u32], out: tkl.Memory[M, N, tkl.u32]):
        i = tkw.IndexMapping.iterator(0)
        rows = (tkw.IndexMapping(1, {K: row, N: i}, {N: i}) for row in range(6))
        words = [tkw.cast(tkw.read(given, mapping=row), tkl.u64) for row in rows]
        for row, word in enumerate(philox(words[:4], words[4:])):
            mapping = tkw.IndexMapping(1, {N: i}, {M: row, N: i})
            tkw.write(tkw.cast(word, tkl.u32), out, mapping=mapping)

    words = torch.tensor([int(x, 16) for x in KNOWN_ANSWERS.split()]).view(3, 10).T
    given = words[:6].contiguous().to(torch.uint32)
    found = run(build(kernel, target, {K: 6, M: 4, N: 3}), given, shape=(4, 3), dtype=torch.uint32)
    assert found.tolist() == words[6:].tolist()


def tiles(rows, columns):
    return [tkw.WorkgroupConstraint(M, rows, 0), tkw.WorkgroupConstraint(N, columns, 1)]


def draw(target, constraints=None):
    @tkw.wave(constraints)
    def kernel(seed: tkl.u64, uniform: Plane, normal: Plane):
        counters = tkw.self_index(M, tkl.i64) * N + tkw.self_index(N, tkl.i64) + START
        tkw.write(tkw.rand(seed, counters), uniform)
        tkw.write(tkw.randn(seed, counters), normal)

    built, out = build(kernel, target, dynamic=[M, N]), torch.empty(2, 150, 333)
    assert target in ("interpreter", "cpu") or built.isa
    built(SEED, *out)
    return out.flatten(1)


@functools.cache
def interpreted():
    return draw("interpreter")


def test_the_values_follow_from_the_words():
    """`philox` also runs on Python's integers."""
    for place, (uniform, normal) in enumerate(interpreted().T[:3000].tolist()):
        count = START + place
        words = [x % 2**32 for x in philox([count, count >> 32, 0, 0], [SEED, SEED >> 32])]
        assert uniform == (words[0] >> 8) / 2**24
        radius = math.sqrt(-2 * math.log(torch.tensor(words[2] >> 1 | 1).float().item() / 2**31))
        angle = math.pi * ((words[3] + 2**31) % 2**32 - 2**31 >> 7 | 1) / 2**25
        assert normal == pytest.approx(radius * math.sin(angle), rel=2e-6)


def test_the_distributions():
    uniform, normal = interpreted().double()
    count = len(uniform)
    assert uniform.min() >= 0 and uniform.max() < 1
    for ranks in (uniform, torch.special.ndtr(normal)):  # Kolmogorov's test, at one in a thousand
        assert (ranks.sort()[0] - torch.arange(count) / count).abs().max() < 1.95 / count**0.5
    together = torch.stack([uniform, uniform.roll(1), normal, normal.abs(), normal.roll(1)])
    assert (together.corrcoef() - torch.eye(5)).abs().max() < 4 / count**0.5


def test_every_vector_width_gives_the_same_bits(any_target):
    assert torch.equal(draw(any_target, tiles(3, 40)), interpreted())


@pytest.mark.parametrize("target", [sometimes(x, 2) for x in ("sm_80", "gfx942", "vulkan")])
def test_every_gpu_gives_the_same_bits(target):
    assert torch.equal(draw(target, tiles(2, 64)), interpreted())


def test_only_the_values_of_seed_and_counter_matter():
    def values(seed, dtype, subs=()):
        kernel = elementwise(lambda x: tkw.rand(seed(), tkw.cast(x, dtype)), tkl.i64, tkl.f32)
        built = build(kernel, "interpreter", dict(subs), [N])
        return run(built, torch.arange(-5, 5), shape=10).tolist()

    expected = values(lambda: -7, tkl.i64)
    assert values(lambda: 2**64 - 7, tkl.u64) == expected
    assert values(lambda: tkw.scalar(-7, tkl.i8), tkl.i32) == expected
    assert values(lambda: K - 9, tkl.index, {K: 2}) == expected
    assert not {*values(lambda: 2**32 - 7, tkl.i64)} & {*expected}


@pytest.mark.sampled(2)
def test_dropout_has_a_gradient_and_can_be_exported():
    @tkw.torch_op
    @tkw.wave()
    def dropout(x: tkl.Memory[N, tkl.f32], seed: tkl.i64, out: tkl.Memory[N, tkl.f32]):
        is_kept = tkw.rand(seed, tkw.self_index(N, tkl.i64)) >= 0.5
        tkw.write(tkw.select(is_kept, tkw.read(x) * 2.0, 0.0), out)

    x = torch.ones(99, requires_grad=True)
    (y := dropout(x, 5)).sum().backward()
    assert {*y.tolist()} == {0, 2} and torch.equal(x.grad, y)
    assert torch.equal(compiled(Function(lambda x: dropout(x, 5)), x.detach())(x.detach()), y)
