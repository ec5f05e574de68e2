"""Puts our own MLIR in the place of primitives, and names those that nobody can lower."""

from __future__ import annotations

import json
from functools import partial

from wave_lang._codegen.mlir.code import Value
from wave_lang._codegen.mlir.host import TensorValue
from wave_lang._export.decompose.legalise import REFUSED, UNKNOWN
from wave_lang._export.emit.operators import seeds
from wave_lang._export.emit.operators.bridge import bridged_function
from wave_lang._export.emit.operators.rules import IN_PLACE, Given, Rule, rule_for
from wave_lang._export.emit.operators.tensors import TensorCode
from wave_lang._export.mlir.building import ir
from wave_lang._export.mlir.module import REDUCTION, Module, Operand, Use, mark_overwrites
from wave_lang.errors import CompileError

_REDUCTIONS = "torch.wave_lang.reduce", "torch.wave_lang.sum_in_double"


def lower_operations(module: Module, only_ours: bool = False) -> None:
    """With `only_ours`, those that stock IREE would not know or would drop."""
    wanted = ("torch.wave_lang.", "torch.aten._assert_scalar" if only_ours else "torch.aten.")
    functions: dict[str, str] = {}
    names, texts, calls = module.unused_names("lowered"), [], []
    for use in module.uses(lambda name: name.startswith(wanted)):
        operands, results = use.operand_types, use.result_types
        rule = None if REFUSED in use.op.attributes else rule_for(use.operator, operands, results)
        if rule is None:
            continue
        key = repr((use.operator, use.arguments, operands, results))
        if key not in functions:
            functions[key] = next(names)
            texts.append(
                bridged_function(functions[key], operands, results, partial(_body, rule, use))
            )
        if rule in IN_PLACE:
            mark_overwrites(use.op, [0])
        if use.operator in _REDUCTIONS:
            text = json.dumps(use.arguments[1:])
            use.op.attributes[REDUCTION] = ir.StringAttr.get(text, use.op.context)
        calls.append((use, functions[key]))
    is_random = any(use.operator == "torch.wave_lang.next_seed" for use, _ in calls)
    module.merge("\n".join([seeds.DECLARATIONS] * is_random + texts))
    for use, function in calls:
        module.redirect(use, function)


def _body(
    rule: Rule, use: Use, code: TensorCode, operands: list[TensorValue | Value]
) -> list[TensorValue | Value]:
    types = use.operand_types

    def given(argument: object) -> object:
        if isinstance(argument, Operand):
            return Given.of(operands[argument.position], types[argument.position])
        return tuple(map(given, argument)) if isinstance(argument, tuple) else argument

    result = rule(code, next(iter(use.result_types), None), *map(given, use.arguments))
    return [] if result is None else [result]


def refusal(module: Module, is_certain: bool) -> CompileError | None:
    """The error for the first operator that IREE does not know or, unless `is_certain`, may not."""
    for use in module.uses(lambda name: name.startswith("torch.")):
        own = use.op.attributes
        if use.op.name == "torch.operator" or REFUSED in own or (UNKNOWN in own and not is_certain):
            at, when = use.location, own[REFUSED].value if REFUSED in own else ""
            problem = f"{use.operator.removeprefix('torch.')} cannot be compiled {when}".rstrip()
            return CompileError(
                f"{at}: {problem}\n    {at.source}" if at else problem, _cure(use.operator)
            )
    return None


def _cure(operator: str) -> str:
    """A custom operator is often called by a library, whose lines the user cannot rewrite."""
    path = f"{operator}.default".split(".")[1:4]
    cure = "rewrite that line with the operators in docs/operators.md, or as a kernel"
    if path[0] in ("aten", "prims", "wave_lang"):
        return cure
    key = ".".join(["torch.ops", *path])
    return (
        f"{cure}. Or, as this is a custom operator, say what it computes: export within "
        f"`with aot.extend_aot_decompositions() as table:`, after `table[{key}] = function`"
    )
