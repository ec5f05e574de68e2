"""A kernel at a limit works, and one past it is refused at its line."""

import inspect
import itertools

import pytest
import sympy
import torch
from helpers import M, N, build, elementwise, run, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang._codegen import limits
from wave_lang.errors import KernelError

X = torch.arange(120, dtype=torch.int32)


def result(function, target="cpu", subs=()):
    kernel = build(elementwise(function, tkl.i32, tkl.i32), target, {N: len(X), **dict(subs)})
    return run(kernel, X, shape=len(X), dtype=torch.int32)


def refused(problem, function, *args):
    with pytest.raises(KernelError, match=problem) as raised:
        function(*args)
    assert raised.value.location.file == __file__ and raised.value.cure


def test_a_python_loop_without_an_end(monkeypatch):
    def endless(x):
        while True:
            x = x + x

    monkeypatch.setattr(limits, "OPERATIONS", 2000)
    refused("unrolls to more than 2,000 operations", result, endless)


def nested(depth, condition):
    def inner(x, level=0):
        if level == depth:
            return x + 1
        return tkw.conditional(condition(x, level), [x])(lambda: inner(x, level + 1))

    return inner


def test_nesting():
    same(result(nested(100, lambda x, level: level < N), "interpreter"), X + 1)
    same(result(nested(100, lambda x, level: x > level), "interpreter"), X + (X >= 100))
    for condition in (lambda x, level: level < N), (lambda x, level: x > level):
        refused("nested more than 100 deep", result, nested(5000, condition))
    refused("20 deep, which is the limit on a GPU", result, nested(21, lambda *_: N > 0), "gfx942")


@pytest.mark.parametrize("target", ["cpu", "sm_80"])
def test_many_conditions_on_one_access_are_not_multiplied_out(target):
    @tkw.wave()
    def kernel(x: tkl.Memory[N, tkl.i32], out: tkl.Memory[N, tkl.i32]):
        def inner(level):
            if level < 16:
                return tkw.conditional(tile != 2 * level)(lambda: inner(level + 1))
            is_kept = tkw.apply_expr(tile, lambda n: sympy.And(*(sympy.Ne(n, k) for k in odd)))
            tkw.write(tkw.select(is_kept, tile, 0), out)

        tile, odd = tkw.read(x), range(1, 32, 2)
        inner(0)

    out = run(build(kernel, target, {N: len(X)}), X, shape=len(X), dtype=torch.int32)
    same(out, torch.where(X >= 32, X, 77 * (1 - X % 2)))


def table(length):
    def pieces(n):
        return sympy.Piecewise(*((k * k, n < k + 1) for k in range(length)), evaluate=False)

    return lambda x: tkw.apply_expr(x, pieces)


def test_the_deepest_expression(target):
    same(result(table(99), target), torch.where(X < 99, X * X, 0))


def test_the_deepest_expression_in_a_grid():
    count = sympy.Piecewise(*((k, k + 1 > N) for k in range(1, 99)), evaluate=False)

    @tkw.wave([tkw.WorkgroupConstraint(N, 1, 0, iters=count)])
    def kernel(out: tkl.Memory[N, tkl.f32]):
        tkw.write(1.0, out)

    same(run(build(kernel, dynamic=[N]), shape=5), torch.ones(5))


def test_expressions_past_the_limits(monkeypatch):
    def applied(function, subs=()):
        result(lambda x: tkw.apply_expr(x, function), subs=subs)

    def binomials(n):
        return sympy.Mul(*(sympy.Mod(n, k, evaluate=False) + 1 for k in range(2, 60)))

    monkeypatch.setattr(limits, "EXPRESSION_FACTORS", 2000)
    refused("nested more than 100 deep", result, table(300))
    for function in (binomials, lambda n: (n + 1) ** 1000, lambda n: n**10**12):
        refused("multiplied out, an expression has more than", applied, function)
    refused("more than 64 bits", applied, lambda n: n * 2**M, {M: 70})


def tiled(size):
    @tkw.wave([tkw.WorkgroupConstraint(N, size, 0)])
    def kernel(x: tkl.Memory[N, tkl.i32], out: tkl.Memory[N, tkl.i32]):
        tkw.write(tkw.read(x) + 1, out)

    return kernel


def test_tile_sizes():
    def call(size, target):
        return run(build(tiled(size), target, dynamic=[N]), X, shape=len(X), dtype=torch.int32)

    same(call(2**62, "cpu"), X + 1)
    refused(r"the limit is 2\*\*62", call, 2**63 - 1, "cpu")
    refused("the limit in the interpreter is 268,435,456", call, 2**28 + 1, "interpreter")
    refused("the limit on gfx942", call, 2**40, "gfx942")


def test_an_allocation_that_is_too_large():
    refused(
        "allocation has 1,099,511,627,776 elements",
        result,
        lambda x: tkw.read(tkw.allocate([N], [2**40], tkl.i32)),
    )


def with_64_tensors(rank):
    def kernel(*tensors):
        tkw.write(1.0, tensors[0])

    dims = [getattr(tkl.sym, f"D{n}") for n in range(rank)]
    kernel.__annotations__ = {f"x{n}": tkl.Memory[(*dims, tkl.f32)] for n in range(64)}
    kinds = itertools.repeat(inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = list(map(inspect.Parameter, kernel.__annotations__, kinds))
    kernel.__signature__ = inspect.Signature(
        [p.replace(annotation=kernel.__annotations__[p.name]) for p in parameters]
    )
    return tkw.wave()(kernel), dict.fromkeys(dims, 1)


def test_too_many_axes_or_hidden_parameters():
    refused("512 axes in all", with_64_tensors(8)[0], *torch.zeros(64, *[1] * 8))
    kernel, sizes = with_64_tensors(1)
    refused("65 parameters", lambda: build(kernel, "cpu", sizes, use_bound_check=True))
