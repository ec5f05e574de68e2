"""A tensor that is written at one place and read or written at another."""

import itertools
import random

import pytest
import torch
from helpers import Function, K, M, N, build, compiled, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import errors
from wave_lang._codegen.passes.dependence import dependent_dims
from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.graph import Builder

H = tkl.sym.H
MATRIX = tkl.Memory[M, N, tkl.f32]
i, j = tkw.IndexMapping.iterator(0), tkw.IndexMapping.iterator(1)
given = tkw.IndexMapping.dynamic_val(0)


def read(x, row, column, *values, dims=(M, N)):
    own = dict(zip(dims, (i, j), strict=True))
    mapping = tkw.IndexMapping(2, inputs={M: row, N: column}, outputs=own)
    return tkw.read(x, mapping=mapping, mapping_dynamic_vals=values)


def write(tile, x, row, column, *values, dims=(M, N)):
    own = dict(zip(dims, (i, j), strict=True))
    mapping = tkw.IndexMapping(2, inputs=own, outputs={M: row, N: column})
    tkw.write(tile, x, mapping=mapping, mapping_dynamic_vals=values)


def kernel_of(body, constraints=()):
    @tkw.wave(list(constraints))
    def in_place(x: MATRIX):
        body(x)

    return in_place


def rotate(x):
    tkw.write(read(x, i, (j + N // 2) % N), x)


def looped(body):
    return lambda x: tkw.iterate(N, init_args=[])(lambda: body(x))


def overwrite(x):
    tkw.write(tkw.cast(tkw.self_index(N, tkl.i32), tkl.f32), x)
    write(-tkw.cast(tkw.self_index(N, tkl.i32), tkl.f32), x, i, N - 1 - j)


def gather(x):
    order = tkw.apply_expr(tkw.self_index(N, tkl.i32), lambda n: n * 7 % N)
    tkw.write(read(x, i, given, order), x)


def multiply(x):
    @tkw.iterate(K, init_args=[tkl.Register[M, N, tkl.f32](0.0)])
    def total(acc):
        is_mirror = tkw.self_index(N, tkl.i32) + tkw.self_index(K, tkl.i32) == N - 1
        return tkw.mma(read(x, i, j, dims=(M, K)), tkw.select(is_mirror, 1.0, 0.0), acc)

    tkw.write(total, x)


def shifted(x, by):
    return torch.nn.functional.pad(x, (by, -by))


WIDE, TALL = (3, 4500), (300, 20)
CASES = {
    "rotate": (rotate, lambda x: x.roll(x.shape[1] // 2, 1), WIDE),
    "flip rows": (lambda x: tkw.write(read(x, M - 1 - i, j), x), lambda x: x.flip(0), TALL),
    "scatter": (lambda x: write(tkw.read(x), x, i, N - 1 - j), lambda x: x.flip(1), WIDE),
    "transpose": (lambda x: tkw.write(read(x, j, i), x), lambda x: x.T, (80, 80)),
    "stencil": (
        lambda x: tkw.write(read(x, i, j - 1) + read(x, i, j + 1), x),
        lambda x: shifted(x, 1) + shifted(x, -1),
        WIDE,
    ),
    "less the first": (
        lambda x: tkw.write(tkw.read(x) - read(x, i, 0), x),
        lambda x: x - x[:, :1],
        WIDE,
    ),
    "gather": (gather, lambda x: x[:, torch.arange(4500) * 7 % 4500], WIDE),
    "two writes": (overwrite, lambda x: -torch.arange(4500.0).flip(0).expand_as(x), WIDE),
    "product": (multiply, lambda x: x.flip(1), (16, 160)),
    "rotate in a loop": (looped(rotate), lambda x: x.roll(100, 1), (3, 200)),
    "delay in a loop": (
        looped(lambda x: tkw.write(read(x, i, j - 1), x)),
        lambda x: shifted(x, 1),
        (3, 200),
    ),
    "advance in a loop": (
        looped(lambda x: tkw.write(read(x, i, j + 1), x)),
        lambda x: shifted(x, -1),
        (3, 200),
    ),
}


@pytest.mark.filterwarnings("ignore:.*outside its shape")
@pytest.mark.parametrize("name", CASES)
def test_each_access_is_whole_before_the_next(name, target):
    body, reference, shape = CASES[name]
    x = torch.randint(100, shape).float()
    expected = reference(x).clone()
    build(kernel_of(body), target, {M: shape[0], N: shape[1], K: shape[1]})(x)
    same(x, expected)


def test_a_call_an_operator_and_an_export_rotate_alike():
    kernel = kernel_of(rotate)
    operator = tkw.torch_op(kernel)
    for call, columns in itertools.product((kernel, operator), (128, 4096)):
        x = torch.randn(70, columns)
        expected = x.roll(columns // 2, 1)
        call(x)
        same(x, expected)

    def model(x):
        operator(y := x * 2)
        return y

    same(compiled(Function(model), x)(x), x.roll(2048, 1) * 2)


def test_a_users_tile_that_holds_both_places_is_not_made_smaller():
    x = torch.zeros(WIDE)
    whole = [tkw.WorkgroupConstraint(N, 8192, 0)]
    kernel_of(overwrite, whole)(x)
    same(x, CASES["two writes"][1](x))


def test_a_later_step_overwrites_an_earlier_one(target):
    @tkw.wave([tkw.TilingConstraint(K, 1)])
    def smear(x: MATRIX):
        @tkw.iterate(K, init_args=[])
        def steps():
            step = tkw.self_index(K, tkl.i32)
            write(tkw.cast(step, tkl.f32), x, i, j + given * 100, step, dims=(M, H))

    build(smear, target, {M: 2, N: 4700, H: 4500, K: 3})(x := torch.zeros(2, 4700))
    same(x, (torch.arange(4700) // 100).clamp(max=2).float().expand_as(x))


def test_an_axis_that_cannot_be_cut_cannot_be_dynamic():
    with pytest.raises(errors.ConstraintError, match="since x is written at one place along N"):
        build(kernel_of(rotate), dynamic=[M, N])


@pytest.mark.parametrize(("target", "size"), [("cpu", 6000), ("sm_80", 2000)])
def test_a_tile_that_is_too_large_to_hold_is_refused_with_a_cure_that_works(target, size):
    with pytest.raises(errors.ConstraintError, match=r"(?s)along M and N .* to another tensor"):
        build(kernel_of(CASES["transpose"][0]), target, {M: size, N: size})


def test_a_long_row_is_flipped():
    x = torch.arange(3e6)[None]
    build(kernel_of(CASES["scatter"][0]), subs={M: 1, N: x.numel()})(x)
    same(x, torch.arange(3e6).flip(0)[None])


def swap(first, second):
    def body(x):
        a, b = (read(x, i, column, dims=(M, H)) for column in (first, second))
        write(b, x, i, first, dims=(M, H))
        write(a, x, i, second, dims=(M, H))

    return body


def add_to_rows(x):
    rows = tkw.self_index(M, tkl.i32) // 2
    write(read(x, given, j, rows) + 1.0, x, given, j, rows)


@pytest.mark.parametrize(
    ("body", "dynamic", "cut"),
    [
        (lambda x: tkw.write(tkw.read(x) + 1.0, x), [M, N], {"M", "N"}),
        (rotate, [M], {"M"}),
        (swap(j, j + H), [M, N], {"M", "H"}),
        (swap(2 * j, 2 * j + 1), [M, N], {"M", "H"}),
        (lambda x: write(read(x, 0, i * N + j), x, 0, i * N + j), [M, N], {"M", "N"}),
        (add_to_rows, [N], {"N"}),
        (CASES["advance in a loop"][0], [M, N], {"M"}),
    ],
)
def test_independent_axes_are_still_shared_out(body, dynamic, cut):
    sizes = {"M": 100, "N": 200, "H": 100}
    kernel = kernel_of(body)._definition.build(sizes, set(map(str, dynamic)))
    assert set(kernel.supplied) == cut


def test_the_analysis_misses_no_dependence_that_enumeration_finds():
    draw, a, b = random.Random(0), ops.coordinate("A"), ops.coordinate("B")

    def axis():
        factors = [0, 0, 1, 1, -1, 2, 3, 4]
        at = a * draw.choice(factors) + b * draw.choice(factors) + draw.choice([0, 0, 1, 4])
        return draw.choice([at, at, at, at // 2, at % 3])

    proofs = 0
    for _ in range(300):
        sizes = {"A": draw.randint(1, 4), "B": draw.randint(1, 4)}
        bounds = tuple((dim, index.wrap(size)) for dim, size in sizes.items())
        first = axis(), axis()
        second = tuple(draw.choice([at, at, at + draw.randint(1, 4), axis()]) for at in first)
        builder = Builder()
        tile = builder.add(ops.Read("x", dtypes.f32, ("A", "B"), first, bounds))
        builder.add(ops.Write("x", dtypes.f32, ("A", "B"), second, bounds), tile)
        points = [{"@A": p, "@B": q} for p in range(sizes["A"]) for q in range(sizes["B"])]
        reads, writes = (
            [(point, [at.substitute(point) for at in own]) for point in points]
            for own in (first, second)
        )
        met = [(p, q) for p, here in reads for q, there in writes if here == there]
        actual = {dim for dim in sizes for p, q in met if p[f"@{dim}"] != q[f"@{dim}"]}
        found = dependent_dims(builder.regions[0], sizes)
        assert actual <= found.keys(), (first, second, sizes)
        proofs += not found
    assert proofs > 100


@pytest.mark.parametrize("columns", [128, 16384], ids=["one batch", "several"])
def test_the_simulator_reports_a_race_between_workgroups(columns):
    kernel = kernel_of(rotate, [tkw.WorkgroupConstraint(N, 64, 0)])
    with pytest.raises(errors.SimulationError, match=r"a race: .* x that another workgroup") as e:
        build(kernel, "gfx942", {M: 2, N: columns})(torch.randn(2, columns))
    assert "tkw." in e.value.location.source


def test_the_simulator_reports_a_read_of_what_an_earlier_workgroup_changed():
    def body(x):
        write(1.0, x, i, j + N // 2, dims=(M, N))
        tkw.write(tkw.read(x) + 1.0, x)

    kernel = kernel_of(body, [tkw.WorkgroupConstraint(N, 64, 0)])
    with pytest.raises(errors.SimulationError, match="reads an element of x that another"):
        build(kernel, "sm_80", {M: 2, N: 128})(torch.zeros(2, 128))


def test_workgroups_may_each_write_and_read_back_the_same_values():
    @tkw.wave([tkw.WorkgroupConstraint(N, 64, 0), tkw.HardwareConstraint(64)])
    def kernel(ones: tkl.Memory[M, tkl.f32], out: MATRIX):
        tkw.write(1.0, ones)
        tkw.write(tkw.read(ones), out)

    build(kernel, "gfx942", {M: 2, N: 16384})(torch.zeros(2), out := torch.zeros(2, 16384))
    same(out, torch.ones(2, 16384))
