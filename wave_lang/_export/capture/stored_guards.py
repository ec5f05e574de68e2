"""Reads the guards of a `.pt2` file, which holds them as Python's text, without running them."""

from __future__ import annotations

import ast
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from wave_lang import _pytorch
from wave_lang._pytorch import sympy_functions
from wave_lang.errors import ExportError


@functools.cache
def _functions() -> dict[type | str, Callable[..., sympy.Basic]]:
    """By the class of an operator's node, or by a function's name."""
    return {
        ast.Add: operator.add,
        ast.Sub: operator.sub,
        ast.Mult: operator.mul,
        ast.Pow: operator.pow,
        ast.USub: operator.neg,
        ast.Div: sympy_functions.FloatTrueDiv,
        ast.FloorDiv: sympy_functions.FloorDiv,
        ast.Mod: sympy_functions.PythonMod,
        ast.And: sympy.And,
        ast.Or: sympy.Or,
        ast.Not: sympy.Not,
        ast.Eq: sympy.Eq,
        ast.NotEq: sympy.Ne,
        ast.Lt: sympy.Lt,
        ast.LtE: sympy.Le,
        ast.Gt: sympy.Gt,
        ast.GtE: sympy.Ge,
        "abs": sympy.Abs,
        "max": sympy_functions.Max,
        "min": sympy_functions.Min,
        "float": sympy_functions.ToFloat,
        "round": sympy_functions.RoundToInt,
        "math.ceil": sympy_functions.CeilToInt,
        "math.floor": sympy_functions.FloorToInt,
        "math.trunc": sympy_functions.TruncToInt,
        "math.sqrt": sympy_functions.OpaqueUnaryFn_sqrt,
        "torch.sym_float": sympy_functions.ToFloat,
        "torch.sym_max": sympy_functions.Max,
        "torch.sym_min": sympy_functions.Min,
        _pytorch.SYM_SQRT: sympy_functions.OpaqueUnaryFn_sqrt,
    }


def stored_guards(program: ExportedProgram) -> list[sympy.Basic]:
    """As sympy's conditions on the sizes of the program's arguments."""
    arguments, found = _arguments(program), []
    for text in _pytorch.guards_code(program):
        try:
            found.append(_evaluated(ast.parse(text, mode="eval").body, arguments))
        except (SyntaxError, LookupError, AttributeError, TypeError, ValueError):
            raise ExportError(
                f"the program assumes {text}, which cannot be checked",
                "pass the nn.Module to aot.export, or capture it with static shapes",
            ) from None
    return found


def _arguments(program: ExportedProgram) -> dict[str, object]:
    """By the names that guards know them by."""
    nodes = zip(
        program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    )
    flat = [node.meta.get("val") for node, spec in nodes if spec.kind == InputKind.USER_INPUT]
    args, kwargs = program.call_spec.in_spec.unflatten(flat)
    signature = program.module_call_graph[0].signature
    names = (signature and signature.forward_arg_names) or []
    named = dict(zip(names, args, strict=False)) | kwargs
    # The items of `*args` are named `args_0` and so on.
    starred: dict[str, dict[int, object]] = {}
    for name, value in named.items():
        stem, _, number = name.rpartition("_")
        if number.isdecimal():
            starred.setdefault(stem, {})[int(number)] = value
    return {"flat_args": flat, "kwargs": kwargs, **starred, **named}


def _evaluated(node: ast.expr, arguments: dict[str, object]) -> Any:
    def each(*parts: ast.expr) -> list[sympy.Basic]:
        values = (_evaluated(part, arguments) for part in parts)
        return [
            x.node.expr if isinstance(x, torch.SymInt) else sympy.sympify(x, strict=True)
            for x in values
        ]

    match node:
        case ast.Constant(value):
            return value
        case ast.Name("L"):
            return arguments
        case ast.Subscript(owner, key):
            return _evaluated(owner, arguments)[_evaluated(key, arguments)]
        case ast.Attribute(owner, name):
            return inspect.getattr_static(_evaluated(owner, arguments), name)
        case ast.Call(ast.Attribute(owner, "size" | "stride" | "storage_offset" as name), []):
            return getattr(_evaluated(owner, arguments), name)()
        case ast.Call(function, operands):
            return _functions()[ast.unparse(function)](*each(*operands))
        case ast.UnaryOp(how, operand):
            return _functions()[type(how)](*each(operand))
        case ast.BinOp(left, how, right) | ast.Compare(left, [how], [right]):
            return _functions()[type(how)](*each(left, right))
        case ast.BoolOp(how, operands):
            return _functions()[type(how)](*each(*operands))
    raise ValueError(node)
