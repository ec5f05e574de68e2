"""Finds or builds the node that has the value of a symbolic size."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import Argument, Target

from wave_lang._export.decompose import primitives

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_State = tuple[dict[sympy.Basic, Callable[[], Node]], dict[sympy.Basic, Node]]

_SYMPY = {
    "add": "Add",
    "mul": "Mul",
    "pow": "Pow PowByNatural FloatPow",
    "floor_divide": "FloorDiv CleanDiv",
    "remainder": "Mod PythonMod",
    "div": "IntTrueDiv FloatTrueDiv",
    "maximum": "Max",
    "minimum": "Min",
    "abs": "Abs",
    "floor": "FloorToInt floor",
    "ceil": "CeilToInt ceiling",
    "round": "RoundToInt",
    "trunc": "TruncToInt TruncToFloat",
    "copy": "ToFloat Identity",
    **{x: f"OpaqueUnaryFn_{x}" for x in ("sqrt", "log", "log2", "exp")},
    **{x: f"OpaqueUnaryFn_{x}" for x in ("sin", "cos", "tanh", "atan")},
    "where": "Where",
    "eq": "Equality",
    "ne": "Unequality",
    "lt": "StrictLessThan",
    "le": "LessThan",
    "gt": "StrictGreaterThan",
    "ge": "GreaterThan",
    "bitwise_and": "And BitwiseFn_bitwise_and",
    "bitwise_or": "Or BitwiseFn_bitwise_or",
    "bitwise_xor": "BitwiseFn_bitwise_xor",
}
_FROM_SYMPY = {kind: function for function, kinds in _SYMPY.items() for kind in kinds.split()}
FROM_PYTHON: dict[Target, str] = {
    **{
        getattr(operator, name): name
        for name in ["add", "sub", "mul", "neg", "abs", "pow", "eq", "ne", "lt", "le", "gt", "ge"]
    },
    operator.truediv: "div",
    operator.floordiv: "floor_divide",
    operator.mod: "remainder",
    operator.and_: "bitwise_and",
    operator.or_: "bitwise_or",
    operator.xor: "bitwise_xor",
    operator.lshift: "bitwise_left_shift",
    operator.rshift: "bitwise_right_shift",
    math.floor: "floor",
    math.ceil: "ceil",
    math.trunc: "trunc",
    round: "round",
    torch.sym_float: "copy",
    torch.sym_int: "trunc",
    torch.sym_max: "maximum",
    torch.sym_min: "minimum",
    torch.sym_ite: "where",
    torch.sym_sqrt: "sqrt",
}


IN_PYTHON = {name: f for f, name in FROM_PYTHON.items() if name != "where"} | {"trunc": math.trunc}


class Unsupported(Exception):
    """An operator cannot be lowered. The message, if there is one, says when."""


def constant_of(expr: sympy.Basic) -> float | None:
    """As a Python number, or None."""
    if expr in (sympy.true, sympy.false):
        return bool(expr)
    if not expr.is_number:
        return None
    return int(expr) if expr.is_Integer else float(expr)


def size_node(before: Node, size: object, call: Callable[..., Node]) -> Any:
    """A number, or a node that PyTorch can run and that needs as little as it can, or None.

    `call` adds a node of a target and its arguments.
    """
    expr = size.node.expr if isinstance(size, SYMBOLIC) else sympy.sympify(size, strict=True)
    if (number := constant_of(expr)) is not None:
        return number

    def among(nodes: Iterable[Node]) -> Node | None:
        for node in itertools.takewhile(before.__gt__, nodes):
            value = node.meta.get("val")
            if isinstance(value, SYMBOLIC) and value.node.expr == expr and expr.is_Symbol:
                return node
            for axis, own in enumerate(getattr(value, "shape", ())):
                if isinstance(own, torch.SymInt) and own.node.expr == expr:
                    return call(torch.ops.aten.sym_size.int, node, axis)
        return None

    if found := among(before.graph.find_nodes(op="placeholder")):
        return found
    function = IN_PYTHON.get(_FROM_SYMPY.get(type(expr).__name__, ""))
    parts = [size_node(before, x, call) for x in expr.args] if function else [None]
    if None in parts:
        return among(before.graph.nodes)
    if len(parts) == 1:
        return parts[0] if type(expr).__name__ == "Identity" else call(function, *parts)
    return functools.reduce(functools.partial(call, function), parts)


class Sizes:
    """`add` makes a node of a target, its arguments and a value of the right type."""

    def __init__(self, add: Callable[[Target, tuple[Argument, ...], object], Node]) -> None:
        self._add = add
        self._sources: dict[sympy.Basic, Callable[[], Node]] = {}
        self._found: dict[sympy.Basic, Node] = {}

    def note(self, node: Node) -> None:
        """Nodes are noted in order, so whatever is found is defined by then."""
        value = node.meta.get("val")
        if isinstance(value, SYMBOLIC):
            self._note(value.node.expr, lambda: node)
        for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
            if isinstance(size, torch.SymInt):
                read = functools.partial(self._add, torch.ops.aten.sym_size.int, (node, axis), size)
                self._note(size.node.expr, read)

    def _note(self, expr: sympy.Basic, read: Callable[[], Node]) -> None:
        self._sources.setdefault(expr, read)
        if isinstance(expr, sympy.Add | sympy.Mul):
            offset, rest = expr.as_coeff_Add()
            factor, symbol = rest.as_coeff_Mul()
            if symbol.is_Symbol and symbol.is_integer and factor.is_Integer:

                def solve() -> Node:
                    multiple = self._compute("sub", 0, self.of(expr), int(offset))
                    return self._compute("floor_divide", 0, multiple, int(factor))

                self._sources.setdefault(symbol, solve)

    def state(self) -> _State:
        return dict(self._sources), dict(self._found)

    def restore(self, state: _State) -> None:
        self._sources, self._found = state

    def has(self, expr: sympy.Basic) -> bool:
        return all(symbol in self._sources for symbol in expr.free_symbols)

    def _compute(self, function: str, like: float, *operands: Argument) -> Node:
        return self._add(primitives.compute, (function, *operands), like)

    def of(self, expr: sympy.Basic) -> Node | float:
        if (number := constant_of(expr)) is not None:
            return number
        if expr not in self._found:
            read = self._sources.get(expr)
            self._found[expr] = read() if read else self._build(expr)
        return self._found[expr]

    def _build(self, expr: sympy.Basic) -> Node:
        kind = type(expr).__name__
        if kind == "Not":
            return self._compute("eq", False, self.of(expr.args[0]), 0)
        if kind not in _FROM_SYMPY:
            raise Unsupported(f"with a size of {expr}")
        like = False if not isinstance(expr, sympy.Expr) else 0 if expr.is_integer else 0.0
        operands = list(map(self.of, expr.args))
        while len(operands) > 2 and kind != "Where":
            operands[:2] = [self._compute(_FROM_SYMPY[kind], like, *operands[:2])]
        return self._compute(_FROM_SYMPY[kind], like, *operands)
