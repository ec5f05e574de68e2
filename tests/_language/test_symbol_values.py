"""Python's own tests of symbols, in a kernel's code."""

import threading

import pytest
import sympy
import torch
from helpers import M, N, build, run, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import errors

FLAG = tkl.sym.FLAG
VECTOR = tkl.Memory[N, tkl.f32]
SIZES, NAMES = {4, 8}, {4: "four"}


def helper(size):
    return size == 4


def matches(size):
    match size:
        case 4:
            return True
    return False


def kernel_of(test):
    @tkw.wave()
    def choose(x: VECTOR, out: VECTOR):
        tkw.write(tkw.read(x) * (2 if test(N, FLAG) else 3), out)

    return choose


def chosen(kernel, size=4):
    return run(kernel, torch.ones(size), shape=size)[0].item()


TESTS = [
    lambda n, flag: flag,
    lambda n, flag: not flag,
    lambda n, flag: flag and n,
    lambda n, flag: flag == True,  # noqa: E712
    lambda n, flag: any([flag, n - 5]),
    lambda n, flag: n == 4,
    lambda n, flag: n != 4,
    lambda n, flag: 4.0 == n,  # noqa: SIM300
    lambda n, flag: sympy.Integer(4) == n,
    lambda n, flag: n / 2 == 2.5,
    lambda n, flag: n % 2,
    lambda n, flag: n % 2 == 0,
    lambda n, flag: n - flag == 3,
    lambda n, flag: n < 5,
    lambda n, flag: 3 < n <= 4,
    lambda n, flag: n > 4 * flag,
    lambda n, flag: (n > 3) & (flag > 0),
    lambda n, flag: (n > 4) | (flag > 1),
    lambda n, flag: sympy.Eq(n, 4),
    lambda n, flag: max(n, 4.5) == 4.5,
    lambda n, flag: min(n, 9) == 4,
    lambda n, flag: (n, flag) == (4, 1),
    lambda n, flag: n in (1, 4),
    lambda n, flag: n in range(5),
    lambda n, flag: n in {1, 4},
    lambda n, flag: n not in SIZES,
    lambda n, flag: (n, flag) in {(4, 1)},
    lambda n, flag: NAMES.get(n),
    lambda n, flag: {4: True, 5: False}[n],
    lambda n, flag: helper(n),
    lambda n, flag: matches(n),
]


@pytest.mark.parametrize("test", TESTS, ids=range(len(TESTS)))
def test_a_test_takes_the_value_in_subs_and_is_otherwise_refused_at_its_line(test):
    kernel = kernel_of(test)
    for size, flag in ((4, 1), (5, 0), (4, True), (5, False)):
        compiled = build(kernel, "interpreter", {N: size, FLAG: flag})
        assert chosen(compiled, size) == (2 if test(size, flag) else 3)
    with pytest.raises(errors.MissingSymbolError, match="Python needs the value") as error:
        chosen(kernel)
    lines = {
        x.__code__.co_firstlineno + n
        for x, n in ((test, 0), (helper, 1), (matches, 2), (kernel_of, 3))
    }
    assert error.value.location.file == __file__ and error.value.location.line in lines


def test_each_value_gets_code_of_its_own():
    kernel = kernel_of(lambda n, flag: flag)
    for flag in (0, 1, 0):
        assert chosen(build(kernel, subs={N: 4, FLAG: M - 2, M: flag + 2})) == 3 - flag
        assert tkw.torch_op(kernel, {FLAG: flag})(torch.ones(1)) == 3 - flag


def test_a_dynamic_size_and_a_set_symbol_have_no_value():
    with pytest.raises(errors.MissingSymbolError, match="not in dynamic_symbols"):
        build(kernel_of(lambda n, flag: n == 4), subs={N: 4}, dynamic=[N])

    def after_setting(n, flag):
        tkw.set_symbol(flag, tkw.scalar(0, tkl.i32))
        return flag

    with pytest.raises(errors.MissingSymbolError, match=r"tkw\.conditional"):
        build(kernel_of(after_setting), subs={N: 4, FLAG: 1})

    def in_expression(n, flag):
        tkw.apply_expr(tkw.self_index(n, tkl.i32), lambda i: i == 0)

    with pytest.raises(errors.KernelError, match=r"in apply_expr, use sympy\.Eq"):
        build(kernel_of(in_expression), subs={N: 4})


def test_symbols_stay_symbols_to_each_other_to_dicts_and_to_sympy():
    @tkw.wave()
    def kernel(x: VECTOR, out: VECTOR):
        assert M != N and N == tkl.sym.N and N not in [M, None, "N"]
        assert {M: 1, N: 2}[N] == 2 and {N: 1, 4: 2}[N] == 1 and N in {M, N}
        assert sympy.simplify(sympy.Max(N, 1) + (N + 1) ** 2 - N**2).subs(N, 1) == 4
        assert not sympy.Tuple()
        tkw.conditional(N > 3)(lambda: tkw.write(tkw.read(x), out))

    assert [chosen(kernel, size) for size in (3, 4)] == [77, 1]
    same(run(build(kernel, "interpreter", {M: 4, N: 4}), torch.ones(4), shape=4), torch.ones(4))


def test_other_threads_and_later_code_see_sympy_as_it_is():
    answers, before = [], dict(vars(sympy.Basic))

    def ask_elsewhere(n, flag):
        thread = threading.Thread(target=lambda: answers.append((n == 4, bool(flag))))
        thread.start()
        thread.join()

    build(kernel_of(ask_elsewhere), "interpreter", {N: 4, FLAG: 0})
    assert answers == [(False, True)] and dict(vars(sympy.Basic)) == before


def test_a_kernel_that_tests_its_size_can_be_tuned(tmp_path, monkeypatch):
    monkeypatch.setenv("WAVE_TUNING_FILE", str(tmp_path / "tuning.json"))
    kernel = kernel_of(lambda n, flag: n == 4)
    tkw.tune(kernel, torch.ones(4), torch.ones(4), subs={N: 4}, seconds=0.1)
    assert [chosen(build(kernel, subs={N: size}), size) for size in (4, 5)] == [2, 3]
