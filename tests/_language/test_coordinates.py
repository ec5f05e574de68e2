"""`at=`, `mask=` and `other=` on accesses, and the atomics that came with them."""

import math

import pytest
import torch
import torch.nn.functional as F
from conftest import sometimes
from helpers import K, M, N, between_unmapped_pages, build, close, run, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang._ir.dtypes import to_torch
from wave_lang.errors import ArgumentError, DTypeError, MappingError, ShapeError

Matrix = tkl.Memory[M, N, tkl.f32]


def place(dim):
    return tkw.self_index(dim, tkl.i32)


@tkw.wave()
def neighbours(x: Matrix, shift: tkl.i32, out: Matrix):
    left = tkw.read(x, at={N: place(N) - shift}, other=-math.inf)
    below = tkw.read(x, at={M: place(M) + 1, N: place(N) + 2}, other=0.0)
    tkw.write(tkw.maximum(left, below), out)


@pytest.mark.parametrize("at_end", [False, True])
def test_shifted_reads(at_end, any_target):
    x = between_unmapped_pages(torch.randn(5, 75), at_end)
    expected = F.pad(x, (3, -3), value=-math.inf).maximum(F.pad(x, (-2, 2, -1, 1)))
    same(run(build(neighbours, any_target, {}, [M, N]), x, 3, shape=(5, 75)), expected)


def test_an_affine_place_is_a_vector_load():
    code = build(neighbours, "cpu", {}, [M, N]).asm
    assert "vector.load" in code and "vector.gather" not in code


def test_a_tensor_keeps_its_declared_sizes():
    with pytest.raises(ArgumentError, match="make the sizes of N agree"):
        run(neighbours, torch.ones(2, 3), 1, shape=(2, 4))


def test_a_gather_a_scatter_and_their_masks(any_target):
    @tkw.wave()
    def kernel(table: tkl.Memory[K, N, tkl.f32], ids: tkl.Memory[M, tkl.i64], out: Matrix):
        row = tkw.read(ids)
        found = tkw.read(table, at={K: row}, mask=(row >= 0) & (place(N) % 3 != 0), other=9.0)
        tkw.write(found, out, at={M: M - 1 - place(M)}, mask=row != 2)

    table, ids = torch.randn(6, 19), torch.tensor([5, -1, 2, 0, 6])
    expected = F.pad(table, (0, 0, 0, 1), value=9.0)[ids].index_fill(1, torch.arange(0, 19, 3), 9.0)
    expected[2] = 77
    compiled = build(kernel, any_target, {}, [M, N, K])
    same(run(compiled, table, ids, shape=(5, 19)), expected.flip(0))


def test_a_place_that_wraps_is_taken_as_it_is(target):
    @tkw.wave()
    def kernel(x: tkl.Memory[K, tkl.f32], out: tkl.Memory[N, tkl.f32]):
        hashed = tkw.read(x, at={K: place(N) * 1103515245 % K})
        tkw.write(hashed + tkw.read(x, at={K: 2}) + tkw.read(x, at={K: (place(N) + 5) % K}), out)

    x, i = torch.randn(11), torch.arange(40, dtype=torch.int32)
    expected = x[i * 1103515245 % 11] + x[2] + x[(i + 5) % 11]
    close(run(build(kernel, target, {}, [K, N]), x, shape=40), expected)


def test_a_place_from_outside_a_loop_stays_where_it_was(target):
    @tkw.wave([tkw.TilingConstraint(N, 8)])
    def kernel(x: tkl.Memory[N, tkl.f32], out: tkl.Memory[N, tkl.f32]):
        first = place(N)

        @tkw.iterate(N, init_args=[])
        def steps():
            tkw.write(tkw.read(x, at={N: first}), out)

    x = torch.randn(24)
    same(run(build(kernel, target, {N: 24}), x, shape=24), x[:8].repeat(3))


@pytest.mark.parametrize("dtype", [tkl.i32, tkl.f32, *map(sometimes, [tkl.u32, tkl.i64, tkl.f16])])
@pytest.mark.parametrize(("name", "reduce"), [("add", "sum"), ("max", "amax"), ("min", "amin")])
def test_atomics_at_places(name, reduce, dtype, target):
    @tkw.wave()
    def kernel(x: tkl.Memory[N, dtype], bins: tkl.Memory[N, tkl.i32], out: tkl.Memory[K, dtype]):
        own = tkw.read(bins)
        getattr(tkw, f"atomic_{name}")(tkw.read(x), out, at={K: own}, mask=own != 3)

    x, bins = torch.randint(9, (150,)), torch.randint(7, (150,), dtype=torch.int32)
    out = torch.full((7,), 4).to(to_torch(dtype))
    build(kernel, target, {}, [N, K])(x.to(out.dtype), bins, out)
    expected = torch.full((7,), 4).scatter_reduce(0, bins[bins != 3].long(), x[bins != 3], reduce)
    same(out.long(), expected)


@pytest.mark.parametrize("dtype", [tkl.i32, tkl.f32, *map(sometimes, [tkl.u8, tkl.i64, tkl.bf16])])
def test_one_element_wins_each_compare_and_swap(dtype, target):
    @tkw.wave()
    def claim(
        slots: tkl.Memory[N, tkl.i32], table: tkl.Memory[K, dtype], old: tkl.Memory[N, dtype]
    ):
        own = tkw.cast(place(N) + 1, dtype)
        tkw.write(tkw.atomic_cas(0, own, table, at={K: tkw.read(slots)}), old)

    slots = torch.arange(100, dtype=torch.int32) % 7
    table = torch.tensor([0, 0, 200, 0, 0, 0, 0, 0]).to(to_torch(dtype))
    old = run(build(claim, target, {}, [N, K]), slots, table, shape=100, dtype=table.dtype).long()
    winners = (old == 0).nonzero()[:, 0]
    assert sorted(slots[winners].tolist()) == [0, 1, 3, 4, 5, 6] and table[2] == 200
    same(table.long()[slots[winners]], winners + 1)
    same(old[old != 0], table.long()[slots[old != 0]])


@pytest.mark.parametrize("target", ["interpreter", "cpu", "sm_80"])
def test_a_lock(target):
    held, volatile = tkl.sym.HELD, tkw.MemoryAccessFlags.VOLATILE

    @tkw.wave([tkw.WorkgroupConstraint(M, 1, 0)])
    def kernel(x: Matrix, lock: tkl.Memory[1, tkl.i32], total: tkl.Memory[N, tkl.f32]):
        @tkw.iterate(held, start=1, condition=held > 0, init_args=[])
        def wait():
            tkw.set_symbol(held, tkw.atomic_cas(0, 1, lock, at={1: 0}, flags=volatile))

        tkw.write(tkw.read(total) + tkw.read(x), total)
        tkw.write(0, lock, flags=volatile)

    x, total = torch.randint(9, (6, 20)).float(), torch.zeros(20)
    build(kernel, target, {M: 6, N: 20})(x, torch.zeros(1, dtype=torch.int32), total)
    same(total, x.sum(0))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        (lambda: {"at": {K: 0}}, MappingError, r"x has \[M, N\]"),
        (lambda: {"at": [0, 0]}, MappingError, "as a dict"),
        (lambda: {"at": {N: tkw.scalar(1.0, tkl.f32)}}, DTypeError, "must be an integer tile"),
        (lambda: {"mask": place(N)}, DTypeError, "mask must be i1"),
        (lambda: {"other": place(N)}, DTypeError, "one dtype"),
        (lambda: {"mask": place(K) > 0}, ShapeError, "K is not among"),
    ],
)
def test_mistakes(keywords, error, message):
    @tkw.wave()
    def kernel(x: Matrix, out: Matrix):
        tkw.write(tkw.read(x, **keywords()), out)

    with pytest.raises(error, match=message) as caught:
        build(kernel, subs={M: 4, N: 9, K: 2})
    assert caught.value.location.file == __file__
