"""Reads and writes: mappings, bounds, strides and aliasing."""

import ctypes
import mmap

import pytest
import torch
from helpers import TORCH, B, K, M, N, adder, build, close, gemm, run, same, strays

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.errors import ArgumentError
from wave_lang.kernel.lang.global_symbols import GLOBAL_ADDRESS_SPACE, WORKGROUP_0

i, j = tkw.IndexMapping.iterator(0), tkw.IndexMapping.iterator(1)
HARDWARE = tkw.HardwareConstraint(threads_per_wave=64)
MATRIX = tkl.Memory[M, N, tkl.f32]


@pytest.mark.parametrize("dtype", [tkl.f32, tkl.f16, tkl.i8, tkl.i64, tkl.bool])
def test_transpose(dtype, any_target):
    @tkw.wave()
    def kernel(x: tkl.Memory[M, N, dtype], out: tkl.Memory[N, M, dtype]):
        tkw.write(tkw.read(x), out)

    x = torch.randint(0, 2 if dtype == tkl.bool else 100, (75, 41)).to(TORCH[dtype])
    same(run(build(kernel, any_target, dynamic=[M, N]), x, shape=(41, 75), dtype=x.dtype), x.T)


@strays
def test_a_mapped_address_outside_the_tensor_reads_zero(any_target):
    shifted = tkw.IndexMapping(2, inputs={M: i - 1, N: j + 3}, outputs={M: i, N: j})
    stepped = tkw.IndexMapping(2, inputs={M: i // 2, N: N - 2 * j}, outputs={M: i, N: j})

    @tkw.wave()
    def kernel(x: MATRIX, out: MATRIX):
        tkw.write(tkw.read(x, mapping=shifted) + tkw.read(x, mapping=stepped), out)

    x = torch.randn(6, 21)

    def at(m, n):
        return x[m, n].item() if 0 <= m < 6 and 0 <= n < 21 else 0.0

    rows = [[at(m - 1, n + 3) + at(m // 2, 21 - 2 * n) for n in range(21)] for m in range(6)]
    close(run(build(kernel, any_target, dynamic=[M, N]), x, shape=(6, 21)), torch.tensor(rows))


@strays
def test_gather_and_scatter_by_dynamic_values(any_target):
    row = tkw.IndexMapping.dynamic_val(0)
    gather = tkw.IndexMapping(2, {K: row, N: j}, {M: i, N: j}, dynamic_val_mappings={M: i})
    scatter = tkw.IndexMapping(2, {M: i, N: j}, {M: i, B: row}, dynamic_val_mappings={N: j})

    @tkw.wave()
    def kernel(
        table: tkl.Memory[K, N, tkl.f32],
        rows: tkl.Memory[M, tkl.i32],
        columns: tkl.Memory[N, tkl.i64],
        out: tkl.Memory[M, B, tkl.f32],
    ):
        picked = tkw.read(table, mapping=gather, mapping_dynamic_vals=(tkw.read(rows),))
        tkw.write(picked, out, mapping=scatter, mapping_dynamic_vals=(tkw.read(columns),))

    table, rows = torch.randn(5, 20), torch.tensor([4, 0, -1, 5, 2**31 - 1, 2], dtype=torch.int32)
    columns = torch.randperm(30)[:20]
    columns[:2] = torch.tensor([-1, 2**40])
    picked = table[rows.clamp(0, 4)] * ((rows >= 0) & (rows < 5))[:, None]
    expected = torch.full((6, 30), 77.0)
    expected[:, columns[2:]] = picked[:, 2:]
    compiled = build(kernel, any_target, dynamic=[K, M, N, B])
    same(run(compiled, table, rows, columns, shape=(6, 30)), expected)


def test_a_mapped_argument_keeps_its_own_size(target):
    following = tkw.IndexMapping(1, inputs={M: i + 1}, outputs={M: i})

    @tkw.wave()
    def lengths(offsets: tkl.Memory[M, tkl.i32], out: tkl.Memory[M, tkl.i32]):
        tkw.write(tkw.read(offsets, mapping=following) - tkw.read(offsets), out)

    offsets = torch.tensor([0, 3, 4, 9], dtype=torch.int32)
    assert run(
        build(lengths, target, dynamic=[M]), offsets, shape=3, dtype=torch.int32
    ).tolist() == [3, 1, 5]


@strays
def test_bounds_replace_the_mask_of_their_own_access(target):
    @tkw.wave([tkw.WorkgroupConstraint(N, 16, 0), HARDWARE])
    def kernel(x: tkl.Memory[N, tkl.f32], out: tkl.Memory[N, tkl.f32]):
        tkw.write(tkw.read(x, bounds={N: 5}) + tkw.read(x, bounds={}), out, bounds={N: 18})

    x = torch.arange(21.0)
    expected = torch.cat([2 * x[:5], x[5:18], torch.full((3,), 77.0)])
    same(run(build(kernel, target, dynamic=[N]), x, shape=21), expected)


def test_padding_can_be_written_on_purpose(target):
    renamed = tkw.IndexMapping(1, inputs={N: i}, outputs={M: i})

    @tkw.wave([tkw.WorkgroupConstraint(N, 8, 0), HARDWARE])
    def kernel(x: tkl.Memory[N, tkl.f32], out: tkl.Memory[M, tkl.f32]):
        tkw.write(tkw.read(x) + 1, out, mapping=renamed, bounds={})

    out = run(build(kernel, target, dynamic=[M, N]), torch.ones(11), shape=18)
    assert out.tolist() == [2] * 11 + [1] * 5 + [77] * 2


@strays
def test_workgroup_ids_apply_fn_and_secondary_dimensions(target):
    constraints = [
        tkw.WorkgroupConstraint(M, 4, 0, iters=3),
        tkw.WorkgroupConstraint(B, 1, 0, apply_fn=lambda wg: 2 - wg, primary=False),
        tkw.HardwareConstraint(threads_per_wave=64, vector_shapes={B: 0}),
    ]

    @tkw.wave(constraints)
    def kernel(x: tkl.Memory[B, tkl.f32], out: tkl.Memory[M, GLOBAL_ADDRESS_SPACE, tkl.f32]):
        tkw.write(tkw.read(x) + tkw.scalar(WORKGROUP_0, tkl.f32), out)

    out = run(build(kernel, target, dynamic=[M, B]), torch.tensor([10.0, 20.0]), shape=14)
    assert out.tolist() == [0] * 4 + [21] * 4 + [12] * 4 + [77] * 2


def test_a_vector_shape_of_zero_leaves_each_wave_one_element(target):
    hardware = tkw.HardwareConstraint(threads_per_wave=64, vector_shapes={M: 0})

    @tkw.wave([tkw.WorkgroupConstraint(M, 4, 0), tkw.WaveConstraint(M, 2), hardware])
    def kernel(out: tkl.Memory[M, tkl.f32]):
        tkw.write(1.0, out)

    assert run(build(kernel, target, dynamic=[M]), shape=5).tolist() == [1, 77, 1, 77, 1]


def test_parameters_in_any_order_with_the_only_write_in_a_loop(target):
    @tkw.wave()
    def kernel(out: MATRIX, unused: tkl.Memory[B, tkl.i8], state: MATRIX, x: MATRIX):
        @tkw.iterate(N, init_args=[])
        def _():
            before = tkw.read(state)
            tkw.write(before + tkw.read(x), state)
            tkw.write(before * tkw.read(state), out)

    out, state, x = torch.randn(3, 5, 150)
    before = state.clone()
    build(kernel, target, dynamic=[B, M, N])(out, torch.zeros(2, dtype=torch.int8), state, x)
    close(state, before + x)
    close(out, before * (before + x))


VIEWS = {
    "transposed": lambda base, m, n: base[:n, :m].T,
    "stepped": lambda base, m, n: base[1 : 1 + 2 * m : 2, 3 : 3 + 3 * n : 3],
    "sliced": lambda base, m, n: base[2 : 2 + m, 1 : 1 + n],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_as_inputs_and_outputs(view, target):
    a, b = view(torch.randn(120, 120), 21, 35), view(torch.randn(120, 120), 19, 35)
    base, expected = torch.full((2, 120, 120), 77.0)
    view(expected, 21, 19).copy_(a @ b.T)
    build(gemm(), target, dynamic=[M, N, K])(a, b, view(base, 21, 19))
    close(base, expected)


def test_one_kernel_takes_each_layout_in_turn():
    kernel, x = adder(), torch.randn(40, 40)
    views = [x[::2, ::2], x[:20, :20].T, x[:20, :20], x[0, :20].expand(20, 20), x[:20, :20].clone()]
    for a in views + views:
        same(run(kernel, a, a, shape=(20, 20)), a + a)


def test_short_rows_and_long_ones():
    kernel = adder((B, M, N))
    for shape in [(2, 1000, 3), (3, 70, 100), (2, 3, 5000), (2, 5, 0)]:
        a, b = torch.randn(2, *shape)
        same(run(kernel, a, b, shape=shape), a + b)


def test_a_negated_view_is_read_as_it_appears():
    kernel, z = adder([N]), torch.randn(9, dtype=torch.complex64)
    same(run(kernel, z.imag, z.imag, shape=9), 2 * z.imag)
    same(run(kernel, z.conj().imag, z.imag, shape=9), torch.zeros(9))


def test_an_output_may_overlap_an_input(target):
    kernel, a = build(gemm(), target, dynamic=[M, N, K]), torch.randn(300, 300)
    expected = a @ a.T
    kernel(a, a, a)
    close(a, expected, 1e-3)


def test_outputs_may_interleave_but_not_overlap(target):
    @tkw.wave()
    def kernel(first: MATRIX, second: MATRIX):
        tkw.write(1.0, first)
        tkw.write(2.0, second)

    compiled, x = build(kernel, target, dynamic=[M, N]), torch.zeros(2, 4)
    with pytest.raises(ArgumentError, match="'first' and 'second' of kernel share memory"):
        compiled(x[:, :3], x[:, 1:])
    for repeating in (torch.zeros(4).expand(2, 4), torch.zeros(9).as_strided((2, 4), (2, 1))):
        with pytest.raises(ArgumentError, match=r"'second' .* elements share memory"):
            compiled(x, repeating)
    assert not x.any()
    compiled(x[:, ::2], x[:, 1::2])
    assert x.tolist() == [[1, 2, 1, 2]] * 2


def against_unmapped_page(values):
    size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address + size), mmap.PAGESIZE, 0) == 0
    tensor = torch.frombuffer(
        memory, dtype=values.dtype, count=values.numel(), offset=size - values.nbytes
    )
    return tensor.view(values.shape).copy_(values)


@pytest.mark.parametrize("dtype", [tkl.f32, tkl.f16])
def test_nothing_past_the_end_is_touched(dtype, any_target):
    a, b = (against_unmapped_page(torch.randn(n, 17).to(TORCH[dtype])) for n in (7, 19))
    c = against_unmapped_page(torch.zeros(7, 19))
    build(gemm(dtype), any_target, dynamic=[M, N, K])(a, b, c)
    close(c, a.float() @ b.float().T)


@pytest.mark.parametrize("place", [i, 2 * i, i // 2, i + i // 7 * 3, 2 * i + i // 5 * 2, i % 9])
def test_loads_of_runs_and_strides_stay_inside_the_tensor(place, any_target):
    @tkw.wave()
    def kernel(x: tkl.Memory[K, tkl.f16], out: tkl.Memory[N, tkl.f16]):
        tkw.write(tkw.read(x, mapping=tkw.IndexMapping(1, {K: place}, {N: i})), out)

    kernel = build(kernel, any_target, dynamic=[K, N])
    for length in (1, 15, 16, 35):
        places = torch.tensor([int(place.subs(i, n)) for n in range(length)])
        x = against_unmapped_page(torch.randn(places.max() + 1).half())
        kernel(x, out := against_unmapped_page(torch.zeros(length).half()))
        same(out, x[places])


def test_offsets_past_two_to_the_31():
    @tkw.wave()
    def kernel(x: tkl.Memory[M, N, tkl.i8], out: tkl.Memory[M, N, tkl.i8]):
        tkw.write(tkw.read(x) + 1, out)

    huge = torch.empty(2**32 + 200, dtype=torch.int8)  # only the touched pages are ever mapped
    x, out = (huge.as_strided((3, 40), (2**31 + 5, 1), offset) for offset in (0, 100))
    x.copy_(torch.arange(120).view(3, 40))
    kernel(x, out)
    same(out, x + 1)
