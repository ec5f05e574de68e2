"""The recipe by which the native launcher (`csrc/`) runs a CPU binary."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from wave_lang._codegen.launch import Binary, Call, Runner, Signature, mismatches, takes_either_sign
from wave_lang._codegen.mlir.executable import Executable
from wave_lang._codegen.passes.checks import raise_first_failure
from wave_lang._ir import dtypes
from wave_lang._ir.index import Expr, Var
from wave_lang._ir.kernel import THREADS, Kernel
from wave_lang._ir.types import Buffer, Dense, Parameter, size_source
from wave_lang._runtime.element_types import EITHER_SIGN, ELEMENT_TYPES, name_of
from wave_lang._runtime.saved import CPU_RECIPE
from wave_lang.errors import ArgumentError, CompileError

if TYPE_CHECKING:
    from wave_lang._runtime._native import Launcher

Formula = list[int]
"""An index expression in postfix form (`csrc/python/formula.h`)."""
# Saved kernels hold formulas, so an opcode keeps its number.
_OPERATIONS = "number", "slot", "add", "mul", "floordiv", "mod", "min", "max", "lt", "eq", "select"
_OPCODES = {name: code for code, name in enumerate(_OPERATIONS)}


@dataclass(frozen=True, kw_only=True)
class CpuBinary(Binary):
    saved_fields = CPU_RECIPE

    dense: int = 0
    """A bit for each tensor that must be contiguous."""
    zeros: list[Formula] = field(default_factory=list)
    """It fits the arguments for which all of these are 0."""
    derived: list[Formula] = field(default_factory=list)
    words: list[int] = field(default_factory=list)
    workgroups: Formula = field(default_factory=list)
    cycles: Formula = field(default_factory=list)
    together: bool = False


def with_recipe(
    binary: CpuBinary, kernel: Kernel, executable: Executable, conditions: Sequence[Expr]
) -> CpuBinary:
    slots = _slots(executable.kernel)
    return replace(
        binary,
        dense=sum(1 << i for i, b in enumerate(kernel.buffers.values()) if b.layout == Dense()),
        zeros=[_formula(e, slots) for e in (*mismatches(kernel), *conditions) if e.terms],
        derived=[_formula(expr, slots) for expr in executable.kernel.derived.values()],
        words=[slots[word] for word in executable.words],
        workgroups=_formula(executable.workgroups, slots),
        cycles=_formula(executable.cycles, slots),
        together=kernel.waits,
    )


def _slots(kernel: Kernel) -> dict[str, int]:
    """Each variable's position among the values that the launcher gathers for a call."""
    names: list[str] = []
    for p in kernel.parameters:
        if isinstance(p, Buffer):
            axes = range(len(p.dims))
            names += map(str, (*map(p.actual_size, axes), *map(p.actual_stride, axes)))
        else:
            names.append(p.word)
    slots = {name: slot for slot, name in enumerate([*names, str(THREADS), *kernel.derived])}
    for symbol in kernel.dynamic:
        if symbol not in slots and (source := size_source(kernel.parameters, symbol)):
            slots[symbol] = slots[str(source[0].actual_size(source[1]))]
    return slots


def _formula(expr: Expr, slots: Mapping[str, int]) -> Formula:
    code = [_OPCODES["number"], expr.offset]
    for monomial, factor in expr.terms:
        code += _OPCODES["number"], factor
        for atom in monomial:
            if isinstance(atom, Var):
                code += _OPCODES["slot"], slots[atom.name]
            else:
                for arg in atom.args:
                    code += _formula(arg, slots)
                code += _OPCODES[atom.function], 0
            code += _OPCODES["mul"], 0
        code += _OPCODES["add"], 0
    return code


def _native_parameter(parameter: Parameter, signature: Signature) -> tuple[int, int, int, bool]:
    """What the launcher checks an argument against."""
    kind = ELEMENT_TYPES[name_of(dtypes.to_torch(parameter.dtype))]
    code = EITHER_SIGN if takes_either_sign(parameter, signature.signed) else kind.dlpack_code
    rank = len(parameter.dims) if isinstance(parameter, Buffer) else -1
    return rank, code, kind.bits, parameter.name in signature.written


class CpuRunner(Runner):
    def __init__(self, signature: Signature, launcher: Launcher | None) -> None:
        from wave_lang._runtime._native import Launcher  # which the GPUs' bundle lacks

        self._launcher = Launcher() if launcher is None else launcher
        super().__init__(signature)

    def reset(self, signature: Signature) -> None:
        super().reset(signature)
        parameters = [_native_parameter(p, signature) for p in signature.parameters]
        self._launcher._reset(parameters, signature.result)

    def add(self, binary: Binary) -> None:
        recipe = [getattr(binary, name) for name in CpuBinary.saved_fields]
        recipe += len(binary.assertions), partial(raise_first_failure, binary.assertions)
        try:
            self._launcher._add_variant(binary.image, *recipe)
        except RuntimeError as error:
            problem = f"the binary of {self.signature.name} cannot be loaded: {error}"
            raise CompileError(problem) from None
        super().add(binary)

    def launch(self, call: Call) -> bool:
        try:
            return self._launcher._launch(tuple(call.arguments.values()), True)
        except OverflowError as most:
            raise ArgumentError(
                f"with sizes {call.sizes}, {self.signature.name} needs more than {most} workgroups",
                "use larger tiles",
            ) from None
