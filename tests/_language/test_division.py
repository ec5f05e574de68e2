"""Integer division by zero raises where its result is used, and nowhere else."""

import operator

import pytest
import sympy
import torch
from conftest import sometimes
from helpers import Function, K, M, N, build, compiled, elementwise, run, same, strays

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.errors import CheckError, WaveError
from wave_lang.kernel.wave.compile import load_kernel

Ints, Rows = tkl.Memory[M, N, tkl.i32], tkl.Memory[M, tkl.i32]
S = tkl.sym.S
on_each = pytest.mark.parametrize("target", ["interpreter", "cpu", sometimes("sm_80", 3)])


def binary(function):
    return elementwise(function, tkl.i32, tkl.i32, tkl.i32, dims=(M, N))


def operands(*zeros):
    a, b = torch.randint(-50, 50, (5, 11)).int(), torch.randint(1, 9, (5, 11)).int()
    for place in zeros:
        b[place] = 0
    return a, b


def call(kernel, *args, shape=(5, 11)):
    return run(kernel, *args, shape=shape, dtype=torch.int32)


def raises():
    return pytest.raises(CheckError, match="integer division by zero")


def quotient(a, b):
    return torch.where(b == 0, 0, a // b.clamp(min=1))


FORMS = {
    "floor": (operator.floordiv, operator.floordiv),
    "truncating": (operator.truediv, lambda a, b: a.div(b, rounding_mode="trunc")),
    "remainder": (operator.mod, operator.mod),
    "fmod": (tkw.fmod, torch.fmod),
    "expression": (lambda *xs: tkw.apply_expr(xs, lambda p, q: p % q + 1), lambda a, b: a % b + 1),
}


@on_each
@pytest.mark.parametrize("name", FORMS)
def test_every_form_raises_but_not_for_padding(name, target):
    ours, reference = FORMS[name]
    kernel = build(binary(ours), target, dynamic=[M, N])
    with raises():
        call(kernel, *operands((4, 10)))
    a, b = operands()
    same(call(kernel, a, b), reference(a, b))


@pytest.mark.parametrize("target", ["interpreter", "cpu", "gfx942", sometimes("vulkan", 2)])
def test_the_error_names_the_line_that_divides(target):
    def two(a, b):
        first = a // b
        return first + a % (b - 9)

    kernel, (a, b) = build(binary(two), target, dynamic=[M, N]), operands()
    for value, line in ((0, "first = a // b"), (9, "return first + a % (b - 9)")):
        b[2, 3] = value
        with raises() as caught:
            call(kernel, a, b)
        assert caught.value.location.source == line


@on_each
def test_the_side_that_is_not_chosen_does_not_count(target):
    def guarded(a, b):
        piecewise = tkw.apply_expr(
            [a, b], lambda p, q: sympy.Piecewise((0, sympy.Eq(q, 0)), (p // q, True))
        )
        return tkw.select(a == 99, a / b, tkw.select(b == 0, 0, (a // b) * 2) - piecewise)

    kernel, (a, b) = build(binary(guarded), target, dynamic=[M, N]), operands((0, 0), (3, 7))
    same(call(kernel, a, b), quotient(a, b))
    a[3, 7] = 99
    with raises():
        call(kernel, a, b)


@on_each
def test_a_result_may_be_passed_over_after_loops_and_folds(target):
    @tkw.wave([tkw.TilingConstraint(N, 4)])
    def totals(a: Ints, b: Ints, wanted: Rows, out: Rows):
        @tkw.iterate(N, init_args=[tkl.Register[M, tkl.i32](0)])
        def total(acc):
            return tkw.sum(tkw.read(a) // tkw.read(b), acc, dim=N)

        tkw.write(tkw.select(tkw.read(wanted) != 0, total, -1), out)

    kernel, (a, b) = build(totals, target, dynamic=[M, N]), operands((2, 1))
    wanted = torch.tensor([1, 1, 0, 1, 1]).int()
    same(call(kernel, a, b, wanted, shape=5), quotient(a, b).sum(1).int().where(wanted != 0, -1))
    with raises():
        call(kernel, a, b, wanted + 1, shape=5)


@on_each
def test_prefix_sums_and_products_spread_it(target):
    @tkw.wave()
    def spread(a: Ints, b: Ints, n: tkl.i32, m: tkl.i32, out: Ints):
        q, zeros = tkw.read(a) // tkw.read(b), tkl.Register[M, K, tkl.i32](0)
        product = tkw.mma(q, tkl.Register[K, N, tkl.i32](1), zeros)
        first = tkw.select(tkw.self_index(N, tkl.i32) < n, tkw.cumsum(q, dim=N), 0)
        second = tkw.select(tkw.self_index(M, tkl.i32) < m, tkw.max(product, dim=K), 0)
        tkw.write(first + second, out)

    kernel, (a, b) = build(spread, target, {N: 11, K: 8}, [M]), operands((3, 6))
    q = quotient(a, b)
    expected = q.cumsum(1) * (torch.arange(11) < 6) + (q.sum(1) * (torch.arange(5) < 3))[:, None]
    same(call(kernel, a, b, 6, 3), expected.int())
    for n, m in ((7, 0), (0, 4)):
        with raises():
            call(kernel, a, b, n, m)


@strays
@on_each
def test_masked_elements_do_not_count(target):
    i, j = tkw.IndexMapping.iterator(0), tkw.IndexMapping.iterator(1)
    shifted = tkw.IndexMapping(2, inputs={M: i + 1, N: j}, outputs={M: i, N: j})

    @tkw.wave()
    def masked(a: Ints, b: Ints, other: Ints, out: Ints):
        x = tkw.read(a)
        tkw.write(x % tkw.read(b, bounds={M: M, N: 3}) + x // tkw.read(b, mapping=shifted), other)
        tkw.write(x // tkw.read(b), out, bounds={M: M, N: 9})

    kernel, (a, b) = build(masked, target, dynamic=[M, N]), operands((0, 9))
    same(call(kernel, a, b, a.clone())[:, :9], a[:, :9] // b[:, :9])
    for place in ((0, 8), (1, 9)):
        with raises():
            call(kernel, *operands(place), a.clone())


@on_each
def test_conditionals_guard_it_and_may_depend_on_it(target):
    @tkw.wave()
    def nested(a: Ints, b: Ints, n: tkl.i32, out: Ints):
        x, y = tkw.read(a), tkw.read(b)

        @tkw.conditional(n >= 0)
        def _():
            @tkw.conditional(100 // n > 1)
            def _():
                @tkw.conditional((y != 0) | (x == 99))
                def _():
                    tkw.conditional(x // y < 0)(lambda: tkw.write(x % y, out))

    kernel, (a, b) = build(nested, target, dynamic=[M, N]), operands((1, 1))
    same(call(kernel, a, b, 5), torch.where(quotient(a, b) < 0, a % b.clamp(min=1), 77))
    assert call(kernel, a, b, -1).eq(77).all()
    with raises():
        call(kernel, a, b, 0)
    a[1, 1] = 99
    with raises():
        call(kernel, a, b, 5)


@on_each
def test_padding_passes_through_an_allocation(target):
    @tkw.wave([tkw.WorkgroupConstraint(M, 8, 0)])
    def means(a: Ints, b: Ints, out: Rows):
        room = tkw.allocate([M], [8], tkl.i32)
        tkw.write(tkw.sum(tkw.read(a), dim=N) // tkw.sum(tkw.read(b), dim=N), room)
        tkw.write(tkw.read(room), out)

    kernel, (a, b) = build(means, target, {N: 11}, [M]), operands()
    same(call(kernel, a, b, shape=5), (a.sum(1) // b.sum(1)).int())
    with raises():
        call(kernel, *operands(2), shape=5)


@on_each
def test_symbols_addresses_and_while_loops(target):
    i = tkw.IndexMapping.iterator(0)
    wrapped = tkw.IndexMapping(1, inputs={M: i % S}, outputs={M: i})

    @tkw.wave()
    def kernel(x: Rows, S: tkl.SymbolBind[tkl.i32], step: tkl.i32, out: Rows):
        counter = tkl.sym.I

        @tkw.iterate(counter, [tkw.read(x, mapping=wrapped)], start=0, condition=counter < 6)
        def total(acc):
            tkw.set_symbol(counter, tkw.scalar(counter, tkl.i32) + 6 // step)
            return acc + 1

        tkw.write(total, out)

    compiled_kernel, x = build(kernel, target, dynamic=[M]), torch.arange(5).int()
    assert call(compiled_kernel, x, 2, 3, shape=5).tolist() == [3, 4, 3, 4, 3]
    for scalars in ((0, 3), (2, 0)):
        with raises():
            call(compiled_kernel, x, *scalars, shape=5)


@on_each
def test_a_symbol_that_is_zero(target):
    kernel, (a, b) = binary(lambda x, _: tkw.apply_expr(x, lambda p: p // S)), operands()
    by_size = binary(lambda x, _: tkw.apply_expr(x, lambda p: p % (M - 5)))
    for own in (kernel, by_size):
        with raises():
            call(build(own, target, {S: 0}, [M, N]), a, b)


def test_a_divisor_that_cannot_be_zero_needs_no_flags():
    def formula(a, b):
        return (
            a // 3
            + a % -5
            + tkw.fmod(a, S)
            + a / tkw.maximum(b, 1)
            + tkw.apply_expr(a, lambda p: p % N)
        )

    def bindings(function):
        kernel = build(binary(function), subs={S: 7}, dynamic=[M, N], compile_to_mlir=True)
        return kernel.asm.count("hal.interface.binding.subspan")

    assert (bindings(formula), bindings(operator.mod), bindings(lambda a, b: a % 0)) == (3, 4, 4)


def test_every_door_raises(tmp_path):
    kernel, (a, b) = binary(operator.floordiv), operands()
    build(kernel, dynamic=[M, N]).save(tmp_path / "divide")
    as_operator = tkw.torch_op(kernel)
    for door in (
        lambda *xs: call(kernel, *xs),
        lambda *xs: call(load_kernel(tmp_path / "divide"), *xs),
        as_operator,
        compiled(Function(as_operator), a, b),
    ):
        with pytest.raises(WaveError, match=r"\.py:\d+: integer division by zero"):
            door(*operands((1, 2)))
        same(door(a, b), a // b)
