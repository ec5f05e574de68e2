"""`sort`, `topk`, `argmax` and `argmin`."""

import math

import pytest
import torch
from conftest import sometimes
from helpers import K, M, N, build, run, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang._ir.dtypes import to_torch


def awkward(dtype, *shape):
    """With many equal values and, for floats, all the special ones."""
    if dtype == tkl.bool:
        return torch.rand(shape) < 0.5
    if not to_torch(dtype).is_floating_point:
        limits = torch.iinfo(to_torch(dtype))
        choices = [limits.min, limits.max, limits.max // 2 + 1, 0, 1, 77, 100]
        return torch.tensor(choices, dtype=to_torch(dtype))[torch.randint(7, shape)]
    special = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40])
    x = torch.where(torch.rand(shape) < 0.2, special[torch.randint(7, shape)], torch.randn(shape))
    return torch.where(torch.rand(shape) < 0.3, x.round(), x).to(to_torch(dtype))


def sorter(dtype, dim, descending):
    @tkw.wave()
    def kernel(
        x: tkl.Memory[M, N, dtype], out: tkl.Memory[M, N, dtype], at: tkl.Memory[M, N, tkl.i32]
    ):
        values, places = tkw.sort(tkw.read(x), dim=dim, descending=descending)
        tkw.write(values, out)
        tkw.write(places, at)

    return kernel


def check_sort(kernel, x, axis, descending):
    out, at = torch.empty_like(x), torch.empty(x.shape, dtype=torch.int32)
    kernel(x, out, at)
    values, places = x.sort(stable=True, dim=axis, descending=descending)
    same(at.long(), places)
    assert out.view(torch.uint8).equal(x.gather(axis, places).view(torch.uint8)) or x.isnan().any()
    same(out, values)


@pytest.mark.parametrize(
    ("axis", "shape", "descending"),
    [(1, (3, 37), False), (1, (2, 300), True), (0, (9, 70), True)],
)
def test_sort(axis, shape, descending, any_target):
    dims = (M, N)
    kernel = build(
        sorter(tkl.f32, dims[axis], descending),
        any_target,
        {dims[axis]: shape[axis]},
        [dims[1 - axis]],
    )
    check_sort(kernel, awkward(tkl.f32, *shape), axis, descending)


@pytest.mark.parametrize(
    "dtype", [tkl.f16, tkl.bf16, tkl.f64, tkl.i8, tkl.u8, tkl.i32, tkl.i64, tkl.bool]
)
@pytest.mark.sampled(2)
def test_sort_of_every_dtype(dtype, target):
    kernel = build(sorter(dtype, N, False), target, {M: 2, N: 150})
    check_sort(kernel, awkward(dtype, 2, 150), 1, False)


def test_sort_in_place_and_of_ragged_rows(any_target):
    @tkw.wave([tkw.WorkgroupConstraint(M, 1, 0)])
    def kernel(x: tkl.Memory[M, N, tkl.f32], lengths: tkl.Memory[M, tkl.i32]):
        tkw.set_symbol(N, tkw.read(lengths))
        tkw.write(tkw.sort(tkw.read(x), N)[0], x)

    x, lengths = torch.randn(4, 200), torch.tensor([0, 1, 130, 200], dtype=torch.int32)
    expected = x.clone()
    for row, length in zip(expected, lengths, strict=True):
        row[:length] = row[:length].sort()[0]
    build(kernel, any_target, {N: 200}, [M])(x, lengths)
    same(x, expected)


def top(k):
    @tkw.wave()
    def kernel(
        x: tkl.Memory[M, N, tkl.f32], out: tkl.Memory[M, k, tkl.f32], at: tkl.Memory[M, k, tkl.i32]
    ):
        values, places = tkw.topk(tkw.read(x) * 2.0, k, N)
        tkw.write(values, out)
        tkw.write(places, at)

    return kernel


def check_top(kernel, x, k):
    out, at = torch.empty(len(x), k), torch.empty(len(x), k, dtype=torch.int32)
    kernel(x, out, at)
    values, places = (2 * x).sort(stable=True, descending=True)
    same((out, at.long()), (values[:, :k], places[:, :k]))


@pytest.mark.parametrize(("length", "k"), [(1500, 3), (1500, 50), (100, 70)])
def test_topk_of_a_number(length, k, any_target):
    rising = torch.arange(float(length))
    x = torch.stack([awkward(tkl.f32, length), torch.randn(length), rising, -rising, rising * 0])
    check_top(build(top(k), any_target, {N: length}, [M]), x, k)


def test_topk_of_a_dynamic_number():
    kernel, x = build(top(K), "cpu", {N: 3000}, [M, K]), torch.randn(2, 3000)
    for k in 0, 1, 300, 2500:
        check_top(kernel, x, k)


@pytest.mark.parametrize("dtype", [tkl.f32, sometimes(tkl.i8), sometimes(tkl.bool)])
@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_the_place_of_an_extreme(name, dtype, any_target):
    @tkw.wave()
    def kernel(x: tkl.Memory[M, N, dtype], out: tkl.Memory[M, tkl.i32]):
        tkw.write(getattr(tkw, name)(tkw.read(x), dim=N), out)

    x = awkward(dtype, 40, 19)
    found = run(build(kernel, any_target, {N: 19}, [M]), x, shape=40, dtype=torch.int32)
    same(found.long(), getattr(x.float(), name)(1))
