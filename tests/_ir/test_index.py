"""Index expressions, against Python's integers and against sympy."""

import operator

import sympy
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from sampling import SEED

from wave_lang._ir import index
from wave_lang._language.symbols import Resolver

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

# Unevaluated, so that the simplifying is left to us.
DIVISIONS = [
    lambda a, b: sympy.floor(a / b, evaluate=a.is_number),
    lambda a, b: sympy.ceiling(a / b, evaluate=a.is_number),
    lambda a, b: sympy.Mod(a, b, evaluate=a.is_number),
]
DIVISORS = st.sampled_from([2, 3, 4, 6, 8, 12, 32, -2, -3])
SYMPY_TREES = st.recursive(
    st.integers(-9, 9) | st.sampled_from(["size", "signed"]),
    lambda trees: (
        st.tuples(st.sampled_from([operator.add, operator.sub, operator.mul]), trees, trees)
        | st.tuples(st.sampled_from([*DIVISIONS, operator.mul]), trees, DIVISORS)
    ),
    max_leaves=12,
)


def fold(tree, leaf, side):
    if not isinstance(tree, tuple):
        return leaf(tree)
    return RULES[tree[0]][side](fold(tree[1], leaf, side), fold(tree[2], leaf, side))


@seed(SEED)
@settings(max_examples=1000, deadline=None, database=None)
@given(TREES, st.integers(0, 40), st.integers(-40, 40))
def test_simplifying_keeps_the_value_and_the_interval_holds_it(tree, size, signed):
    values = {"size": size, "signed": signed}
    expr = fold(tree, lambda x: index.var(x, x == "signed") if x in values else index.wrap(x), 0)
    expected = fold(tree, lambda x: values.get(x, x), 1)
    assert expr.substitute(values).value == expected
    low, high = expr.interval()
    assert low <= expected <= high


@seed(SEED)
@settings(max_examples=300, deadline=None, database=None)
@given(SYMPY_TREES, st.integers(0, 200), st.integers(-200, 200))
def test_the_simplifier_agrees_with_sympy(tree, size, signed):
    def build(tree, leaves):
        if not isinstance(tree, tuple):
            return leaves.get(tree, tree)
        return tree[0](*(sympy.sympify(build(x, leaves)) for x in tree[1:]))

    symbols = {name: sympy.Symbol(name, integer=True) for name in ("size", "signed")}
    bound = {name: index.var(name, name == "signed") for name in symbols}
    expr = Resolver({}).index(build(tree, symbols), bound=bound)
    values = {"size": size, "signed": signed}
    for form in (expr, index.without_remainders(expr)):
        assert form.substitute(values).value == build(tree, values)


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
