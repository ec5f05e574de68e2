"""Index expressions, against Python's integers and against sympy."""

import operator

import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

from wave_lang.frontend.symbols import Resolver
from wave_lang.ir import index

RULES = {
    "add": (operator.add, operator.add),
    "sub": (operator.sub, operator.sub),
    "mul": (operator.mul, operator.mul),
    "floordiv": (operator.floordiv, lambda a, b: a // (b or 1)),
    "mod": (operator.mod, lambda a, b: a % (b or 1)),
    "min": (index.minimum, min),
    "max": (index.maximum, max),
    "lt": (index.less, lambda a, b: int(a < b)),
    "eq": (index.equal, lambda a, b: int(a == b)),
}
TREES = st.recursive(
    st.integers(-9, 9) | st.sampled_from(["size", "signed"]),
    lambda trees: st.tuples(st.sampled_from(list(RULES)), trees, trees),
    max_leaves=10,
)


def fold(tree, leaf, side):
    if not isinstance(tree, tuple):
        return leaf(tree)
    return RULES[tree[0]][side](fold(tree[1], leaf, side), fold(tree[2], leaf, side))


@settings(max_examples=1000, derandomize=True, deadline=None, database=None)
@given(TREES, st.integers(0, 40), st.integers(-40, 40))
def test_simplifying_keeps_the_value_and_the_interval_holds_it(tree, size, signed):
    values = {"size": size, "signed": signed}
    expr = fold(tree, lambda x: index.var(x, x == "signed") if x in values else index.wrap(x), 0)
    expected = fold(tree, lambda x: values.get(x, x), 1)
    assert expr.substitute(values).value == expected
    low, high = expr.interval()
    assert low <= expected <= high


def test_sympy_is_converted_exactly():
    a, b = sympy.symbols("a b", integer=True, nonnegative=True)
    formulas = [
        sympy.ceiling(a / 4) * 4 - b // 3,
        (a - 7) % 3 + sympy.floor((a - b) / (b + 1)) + sympy.ceiling((a + 1) / (b - 20)),
        a / 2 + b / 2,
        sympy.Min(a / 3, b) * 3 + sympy.Abs(a - b) ** 2,
        sympy.Piecewise((1, (a / 2 < b) & sympy.Ne(a, 3)), (2, (a >= 8) | ~(b > 0)), (3, True)),
    ]
    for formula in formulas:
        expr = Resolver({}).index(formula)
        for x in range(10):
            for y in range(5):
                expected = sympy.floor(formula.subs({a: x, b: y}))
                assert expr.substitute({"a": x, "b": y}).value == expected
