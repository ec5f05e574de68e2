"""Index expressions in the postfix form that the launcher evaluates (`csrc/formula.h`).

Saved kernels hold these, so an opcode keeps its number.
"""

from __future__ import annotations

from collections.abc import Mapping

from wave_lang._ir.index import Expr, Var

_OPCODES = {
    name: code
    for code, name in enumerate(
        ["number", "fact", "add", "mul", "floordiv", "mod", "min", "max", "lt", "eq", "select"]
    )
}


def formula(expr: Expr, facts: Mapping[str, int]) -> list[int]:
    """`facts` gives each variable's position among the launcher's facts."""
    code = [_OPCODES["number"], expr.offset]
    for monomial, factor in expr.terms:
        code += _OPCODES["number"], factor
        for atom in monomial:
            if isinstance(atom, Var):
                code += _OPCODES["fact"], facts[atom.name]
            else:
                for arg in atom.args:
                    code += formula(arg, facts)
                code += _OPCODES[atom.function], 0
            code += _OPCODES["mul"], 0
        code += _OPCODES["add"], 0
    return code
