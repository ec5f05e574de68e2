"""Symbols that are set at run time, conditionals, and ragged batches built from them."""

import pytest
import sympy
import torch
import torch.nn.functional as F
from helpers import K1, K2, B, Function, K, M, N, build, close, compiled, run, same, strays

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.errors import ArgumentError, MissingSymbolError
from wave_lang.kernel.lang.global_symbols import WORKGROUP_0

OFFSET, H, H_KV, LONGEST = tkl.sym.OFFSET, tkl.sym.H, tkl.sym.H_KV, tkl.sym.LONGEST
ROWS = [tkw.WorkgroupConstraint(B, 1, 0)]
PER_ROW, MATRIX = tkl.Memory[B, tkl.i32], tkl.Memory[B, N, tkl.f32]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("accumulate_tiles", [False, True])
@strays
def test_a_set_extent_changes_counts_and_masks(accumulate_tiles, any_target):
    @tkw.wave([*ROWS, tkw.TilingConstraint(N, 8)])
    def kernel(x: MATRIX, lengths: PER_ROW, out: tkl.Memory[B, tkl.f32]):
        tkw.set_symbol(N, tkw.read(lengths))

        @tkw.iterate(N, [tkl.Register[(B, N) if accumulate_tiles else (B,), tkl.f32](0.0)])
        def total(acc):
            term = tkw.read(x) + 1
            return acc + term if accumulate_tiles else tkw.sum(term, acc, dim=N)

        tkw.write((tkw.sum(total, dim=N) if accumulate_tiles else total) + N, out)

    x, lengths = torch.randn(6, 20), ints(0, 1, 11, 20, 30, -3)
    sums = [x[b, : max(n, 0)].sum() + max(n, 0) + n for b, n in enumerate(lengths.tolist())]
    close(run(build(kernel, any_target, dynamic=[B, N]), x, lengths, shape=6), torch.stack(sums))


@strays
def test_a_symbol_holds_until_it_is_set_again_or_its_body_ends(target):
    i, j = map(tkw.IndexMapping.iterator, range(2))
    shifted = tkw.IndexMapping(2, {B: i, N: j + OFFSET}, {B: i, N: j})

    @tkw.wave([*ROWS, tkw.TilingConstraint(M)])
    def kernel(x: MATRIX, offsets: PER_ROW, out: MATRIX):
        first = tkw.read(x, mapping=shifted)
        tkw.set_symbol(OFFSET, tkw.read(offsets))

        @tkw.iterate(M, [first + 10 * tkw.read(x, mapping=shifted)])
        def total(acc):
            tkw.set_symbol(OFFSET, tkw.self_index(M, tkl.i32))
            return acc + 100 * tkw.read(x, mapping=shifted)

        tkw.write(total + 1000 * tkw.read(x, mapping=shifted), out)

    x, offsets = torch.randint(0, 5, (2, 12)).float(), ints(3, -2)

    def moved(*by):
        return torch.stack([F.pad(row, (4, 4))[4 + n :][:12] for row, n in zip(x, by, strict=True)])

    expected = moved(1, 1) + 1010 * moved(3, -2) + 100 * (x + moved(1, 1))
    out = run(build(kernel, target, {OFFSET: 1, M: 2}, [B, N]), x, offsets, shape=(2, 12))
    same(out, expected)


def test_a_symbol_that_is_used_before_it_is_set_needs_a_value():
    @tkw.wave(ROWS)
    def kernel(x: PER_ROW):
        before = tkw.read(x) + OFFSET
        tkw.set_symbol(OFFSET, before)
        tkw.write(OFFSET, x)

    with pytest.raises(MissingSymbolError, match="OFFSET has no value"):
        build(kernel, dynamic=[B])


def test_conditionals_nest_and_keep_the_order_of_writes(target):
    @tkw.wave(ROWS)
    def kernel(flags: PER_ROW, x: MATRIX):
        before = tkw.read(x)

        @tkw.conditional(tkw.read(flags))
        def _():
            tkw.write(tkw.exp2(before), x)

            @tkw.conditional(sympy.Eq(WORKGROUP_0 % 2, 0))
            def _():
                tkw.write(-tkw.read(x), x)

        tkw.write(tkw.read(x) + before, x)

    x = torch.full((4, 70), 3.0)
    build(kernel, target, dynamic=[B, N])(ints(2, 1, 0, 0), x)
    same(x, torch.tensor([-5.0, 11, 6, 6])[:, None].expand(4, 70))


def test_a_conditional_write_leaves_an_operators_result_zero():
    @tkw.wave(ROWS)
    def kernel(flags: PER_ROW, out: PER_ROW):
        tkw.conditional(tkw.read(flags) > 0)(lambda: tkw.write(7, out))

    op, flags = tkw.torch_op(kernel), ints(1, 0, -1, 5)
    same(op(flags), ints(7, 0, 0, 7))
    same(compiled(Function(op), flags)(flags), ints(7, 0, 0, 7))


def test_a_bound_symbol_sizes_a_result():
    @tkw.wave()
    def count(N: tkl.SymbolBind[tkl.i32], like: PER_ROW, out: tkl.Memory[N, tkl.i32]):
        tkw.write(N - tkw.self_index(tkl.sym.N, tkl.i32), out)

    op, like = tkw.torch_op(count), ints(0, 0, 0)
    for size in (2, 0, 100):
        same(op(size, like), torch.arange(size, 0, -1).int())
    with pytest.raises(ArgumentError, match="'N' of count is -1"):
        op(-1, like)
    with pytest.raises(ArgumentError, match="N = 3, but argument 'N' has N = 4"):
        count(4, like, ints(0, 0, 0))
    model = Function(lambda x: op(x.shape[0] + 1, x))
    loaded = compiled(model, like, shapes=({0: torch.export.Dim.DYNAMIC},))
    same(loaded(ints(0, 0)), ints(3, 2, 1))


def ragged_attention():
    """Sequences lie end to end, and two heads of queries share each head of keys."""
    b, h, g, m, n, d, k = map(tkl.sym.__getattr__, "bhgmndk")
    constraints = [
        tkw.WorkgroupConstraint(M, 16, 0, iters=sympy.ceiling(LONGEST / 16)),
        tkw.WorkgroupConstraint(H, 1, 1),
        tkw.WorkgroupConstraint(H_KV, 1, 1, primary=False),
        tkw.WorkgroupConstraint(B, 1, 2),
        tkw.TilingConstraint(K2, 16),
        tkw.HardwareConstraint(64, mma_type=tkw.GenericDot(), vector_shapes={B: 0, H: 0, H_KV: 0}),
        tkw.IteratorBindings({b: B, h: H, g: H_KV, m: M, n: N, d: K1, k: K2}),
    ]
    any_length = tkl.MemoryLayout([None, None, 8])

    @tkw.wave(constraints)
    def kernel(
        q: tkl.InputBuffer[M, H, K1, tkl.f32, any_length],
        keys: tkl.InputBuffer[K2, H_KV, K1, tkl.f32],
        values: tkl.InputBuffer[K2, H_KV, N, tkl.f32],
        starts: tkl.KernelBuffer[B, tkl.i32],
        LONGEST: tkl.SymbolBind[tkl.i64],
        out: tkl.OutputBuffer[M, H, N, tkl.f32],
    ):
        start = tkw.read(starts)
        length = tkw.read(starts, source=(b + 1,), target=(b,)) - start
        for symbol, value in ((OFFSET, start), (M, length), (K2, length)):
            tkw.set_symbol(symbol, value)
        queries = tkw.read(q, source=(m + OFFSET, h, d), target=(h, m, d))

        @tkw.iterate(K2, [tkl.Register[H, M, tkl.f32](0.0), tkl.Register[H, M, N, tkl.f32](0.0)])
        def sums(total, acc):
            row = tkw.self_index(K2, tkl.i32) + start
            key = tkw.read(keys, source=(row, g // 2, d), target=(b, g, k, d))
            value = tkw.read(values, source=(k + OFFSET, g // 2, n), target=(g, n, k))
            weights = tkw.exp(tkw.mma(queries, key, tkl.Register[H, M, K2, tkl.f32](0.0)))
            return tkw.sum(weights, total, dim=K2), tkw.mma(weights, value, acc)

        tkw.write(sums[1] / sums[0], out, source=(h, m, n), target=(m + OFFSET, h, n))

    return kernel


def test_attention_over_a_ragged_batch(any_target):
    q, k, v = torch.randn(60, 4, 8), torch.randn(60, 2, 8) / 3, torch.randn(60, 2, 11)
    kernel = build(ragged_attention(), any_target, {B: 4, H: 4, H_KV: 2, K1: 8, N: 11})
    starts = ints(0, 1, 38, 38, 60)
    expected = []
    for parts in zip(*(x.split([1, 37, 22]) for x in (q, k, v)), strict=True):
        heads = (x.transpose(0, 1) for x in parts)
        expected.append(F.scaled_dot_product_attention(*heads, scale=1, enable_gqa=True))
    close(
        run(kernel, q, k, v, starts, 37, shape=(60, 4, 11)), torch.cat(expected, 1).transpose(0, 1)
    )
    with pytest.raises(ArgumentError, match=r"'q' .* K1 = 7, but it is compiled for K1 = 8"):
        run(kernel, q[..., :7], k, v, starts, 37, shape=(60, 4, 11))
    with pytest.raises(ArgumentError, match="'LONGEST' of kernel is -1"):
        run(kernel, q, k, v, starts, -1, shape=(60, 4, 11))


def test_reordered_workgroups(target):
    constraints = [tkw.WorkgroupConstraint(N, 2, 0), tkw.DeviceConstraint(N, 3)]

    @tkw.wave([*constraints, tkw.ReorderingConstraint((WORKGROUP_0 + 1) % 3, 0)])
    def kernel(out: tkl.Memory[N, tkl.f32]):
        tkw.write(tkw.reshape(tkw.scalar(WORKGROUP_0, tkl.f32), {N: 2}), out)

    assert run(build(kernel, target, {N: 6}), shape=6).tolist() == [2, 2, 0, 0, 1, 1]


def test_a_symbol_from_a_read_that_repeats_one_element(target):
    i, row = tkw.IndexMapping.iterator(0), tkl.sym.ROW

    @tkw.wave()
    def kernel(
        rows: tkl.Memory[K, tkl.i32], x: tkl.Memory[M, N, tkl.f32], out: tkl.Memory[N, tkl.f32]
    ):
        tkw.set_symbol(row, tkw.read(rows, mapping=tkw.IndexMapping(1, {K: 1}, {K: i})))
        tkw.write(tkw.read(x, mapping=tkw.IndexMapping(1, {M: row, N: i}, {N: i})), out)

    x, rows = torch.randn(4, 5), torch.tensor([3, 2, 0], dtype=torch.int32)
    same(run(build(kernel, target, {K: 3, M: 4, N: 5}), rows, x, shape=5), x[2])
