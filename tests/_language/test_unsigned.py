"""`u8`, and the `i8` parameters that take `uint8` tensors."""

import operator

import pytest
import torch
from conftest import sometimes
from helpers import K1, Function, K, M, N, build, compiled, elementwise, gemm, run, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import aot
from wave_lang.errors import ArgumentError, WaveError
from wave_lang.kernel.wave.compile import load_kernel

TARGETS = ["interpreter", "cpu", *(sometimes(x, 3) for x in ("sm_80", "gfx942", "vulkan"))]
on_each = pytest.mark.parametrize("target", TARGETS)
Bytes = tkl.Memory[M, N, tkl.u8]


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


@on_each
def test_arithmetic_and_comparisons(target):
    values = torch.tensor([1, 2, 7, 127, 128, 129, 200, 255], dtype=torch.uint8)
    a, b = torch.cartesian_prod(values, values).T.contiguous()
    tests = [operator.eq, operator.lt, operator.le, operator.gt, operator.ge]

    def formula(x, y, space, divide, select):
        flags = sum(select(test(x, y), x - x + (1 << i), 200) for i, test in enumerate(tests))
        extremes = space.maximum(x, y) * 3 - space.minimum(x, y | 128) + abs(x) + -y
        return (flags ^ extremes) + divide(x, y) * 5 + x // y + (x % y ^ ~space.fmod(y, x)) + x // 3

    def ours(x, y):
        return formula(x, y, tkw, operator.truediv, tkw.select)

    kernel = build(elementwise(ours, tkl.u8, tkl.u8, tkl.u8), target, dynamic=[N])
    expected = formula(a, b, torch, operator.floordiv, torch.where)
    same(run(kernel, a, b, shape=64, dtype=torch.uint8), expected)


@on_each
def test_folds_casts_and_scalars(target):
    @tkw.wave()
    def kernel(x: Bytes, least: tkl.u8, out: tkl.Memory[M, N, tkl.f32]):
        tile = tkw.maximum(tkw.read(x), least)
        folds = [f(tile, dim=N) for f in (tkw.max, tkw.min, tkw.sum, tkw.cumsum)]
        folds.append(tkw.min(tkw.topk(tile, K1, N)[0], dim=K1))
        folds.append(tkw.cast(tkw.cast(tile, tkl.f32) * 1.5, tkl.u8))
        tkw.write(sum(tkw.cast(tile, tkl.f32) * 3**i for i, tile in enumerate(folds)), out)

    compiled_kernel, x = build(kernel, target, {N: 11, K1: 3}, [M]), random_bytes(5, 11)
    for least in (0, 130):
        y = x.clamp(min=least)
        folds = [y.amax(1, True), y.amin(1, True), y.sum(1, True).byte(), y.cumsum(1).byte()]
        folds += [y.topk(3)[0][:, 2:], (y * 1.5).clamp(max=255).byte()]
        expected = sum(tile.float() * 3**i for i, tile in enumerate(folds))
        same(run(compiled_kernel, x, least, shape=(5, 11)), expected)
    for wrong in (-1, 256):
        with pytest.raises(ArgumentError, match="from 0 to 255"):
            run(compiled_kernel, x, wrong, shape=(5, 11))


@on_each
@pytest.mark.parametrize("rows", [2, 40])
def test_mma(rows, target):
    a, b = random_bytes(rows, 50), random_bytes(33, 50)
    kernel = build(gemm(tkl.u8, tkl.i32), target, {M: rows, N: 33, K: 50})
    same(run(kernel, a, b, shape=(rows, 33), dtype=torch.int32), a.int() @ b.int().T)


@pytest.mark.parametrize("target", TARGETS[:4])
def test_bytes_as_indices_and_in_atomics(target):
    i, place = tkw.IndexMapping.iterator(0), tkw.IndexMapping.dynamic_val(0)
    mapping = tkw.IndexMapping(1, {K: place}, {N: i})

    @tkw.wave()
    def bins(
        at: tkl.Memory[N, tkl.u8],
        x: tkl.Memory[N, tkl.u8],
        sums: tkl.Memory[K, tkl.u8],
        least: tkl.Memory[K, tkl.u8],
    ):
        for atomic, memory in ((tkw.atomic_add, sums), (tkw.atomic_min, least)):
            atomic(tkw.read(x), memory, mapping=mapping, mapping_dynamic_vals=[tkw.read(at)])

    at, x = random_bytes(2, 500)
    sums, least = torch.zeros(256).byte(), torch.full((256,), 255).byte()
    expected = sums.index_add(0, at.long(), x), least.scatter_reduce(0, at.long(), x, "amin")
    build(bins, target, {K: 256}, [N])(at, x, sums, least)
    same((sums, least), expected)


def doors(kernel, example, dtype, folder):

    built, as_operator = build(kernel, dynamic=[N]), tkw.torch_op(kernel)
    built.save(folder / "kernel")
    for own in (kernel, built, load_kernel(folder / "kernel")):
        yield lambda x, own=own: run(own, x, shape=len(x), dtype=dtype)
    yield as_operator
    yield compiled(Function(as_operator), example)


@pytest.mark.parametrize("declared", [tkl.u8, tkl.i8])
def test_every_door_refuses_the_other_sign_where_it_matters(declared, tmp_path):
    kernel = elementwise(lambda x: tkw.cast(x, tkl.f32), declared, tkl.f32)
    right, wrong = torch.tensor([255, 3], dtype=torch.uint8), torch.tensor([-1, 3]).char()
    if declared == tkl.i8:
        right, wrong = wrong, right
    for door in doors(kernel, right, torch.float32, tmp_path):
        same(door(right), right.float())
        with pytest.raises(ArgumentError, match="int8"):
            door(wrong)
    with pytest.raises(WaveError, match="int8"):
        aot.export(Function(tkw.torch_op(kernel)), args=(wrong,))


def test_every_door_takes_bytes_whose_sign_does_not_matter(tmp_path):
    kernel = elementwise(
        lambda x: tkw.select(x != 0, tkw.bitcast(x, tkl.u8) / 2, 9), tkl.i8, tkl.u8
    )
    x = torch.tensor([255, 0, 128], dtype=torch.uint8)
    for door in doors(kernel, x, torch.uint8, tmp_path):
        for _ in range(2):
            assert door(x).tolist() == [127, 9, 64]


def carried(x):
    return tkw.iterate(K, init_args=[x])(lambda y: y ^ 1)


def stored(x):
    room = tkw.allocate([N], [4], tkl.i8)
    tkw.write(x, room)
    return tkw.read(room)


def if_set(x):
    one = tkl.Register[N, tkl.i32](1)
    return tkw.conditional(x, else_return=[one - 1])(lambda: one)


def widened(x):
    return tkw.cast(x, tkl.i32)


BYTES = [255, 0, 128, 3]
USES = {
    "nibble": (lambda x: widened(x & 15), [15, 0, 0, 3]),
    "bool": (lambda x: widened(tkw.cast(stored(x), tkl.bool)), [1, 0, 1, 1]),
    "equal": (lambda x: widened(carried(x) == 2), [0, 0, 0, 1]),
    "condition": (if_set, [1, 0, 1, 1]),
    "high_nibble": (lambda x: widened(x >> 4 & 15), [15, 0, 8, 0]),
    "shifted_left": (lambda x: widened(x << 1 & 6), [6, 0, 0, 6]),
    "shifted_right": (lambda x: widened(x >> 4 & 31), None),
    "order": (lambda x: widened(x > 0), None),
    "minus_one": (lambda x: widened(x == -1), None),
    "after_a_loop": (lambda x: widened(carried(x)), None),
    "after_memory": (lambda x: widened(stored(x)), None),
    "halved": (lambda x: widened(x // 2 & 127), None),
    "expression": (lambda x: widened(tkw.apply_expr(x, lambda y: y < 1) != 0), None),
}


@pytest.mark.parametrize("name", USES)
def test_what_makes_the_sign_matter(name):
    function, expected = USES[name]
    kernel = build(elementwise(function, tkl.i8, tkl.i32), "interpreter", {N: 4, K: 1})
    x = torch.tensor(BYTES, dtype=torch.uint8)
    if expected:
        assert run(kernel, x, shape=4, dtype=torch.int32).tolist() == expected
    else:
        with pytest.raises(ArgumentError, match=r"(?s)'a' .* uses its sign.*tkl\.u8"):
            run(kernel, x, shape=4, dtype=torch.int32)


def test_an_output_takes_bytes_but_not_signed_numbers():
    x = torch.tensor(BYTES, dtype=torch.uint8)
    same(run(elementwise(lambda a: a, tkl.i8, tkl.i8), x, shape=4, dtype=torch.uint8), x)
    rounding = elementwise(lambda a: tkw.cast(a, tkl.i8), tkl.f32, tkl.i8)
    with pytest.raises(ArgumentError, match=r"'out' .* uses its sign"):
        run(rounding, x.float(), shape=4, dtype=torch.uint8)
