"""Fits a module's launches to what IREE's CUDA and HIP drivers take, between the compiler's phases.

They pass an empty grid or allocation on to the GPU's driver, which refuses it, and they do not load
an executable that has more than 16 bindings or 64 constants.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from wave_lang._codegen.iree_compile import compile_file
from wave_lang._export.compile.spilling import MOST_BINDINGS, MOST_CONSTANTS, spill_arguments
from wave_lang._export.mlir.building import create, index, inside, ir, nested

DRIVERS = ("cuda", "hip")
_TRANSLATED, _LOWERED = "executable-targets", "hal"


@dataclass(frozen=True)
class _Compiler:
    """Modules pass as text, since bytecode loses the weights that IREE has pooled."""

    flags: Sequence[str]
    what: str
    scratch: Path

    def run(self, source: Path, start: str, end: str) -> ir.Operation:
        phases = [f"--compile-from={start}", f"--compile-to={end}"]
        compile_file(output := self.scratch / end, source, [*self.flags, *phases], self.what)
        return ir.Module.parseFile(str(output), ir.Context()).operation

    def saved(self, module: ir.Operation) -> Path:
        with (path := self.scratch / "edited").open("wb") as file:
            module.print(file=file, binary=True)
        return path


def compile_for_driver(output: Path, source: Path, flags: Sequence[str], what: str) -> None:
    """Like `compile_file`, for one of `DRIVERS`. It writes beside `source`."""
    compiler = _Compiler(flags, what, source.parent)
    module = compiler.run(source, "start", _LOWERED)
    if not all(map(_fits, _launches(module))):
        spill_arguments(module := compiler.run(source, "start", _TRANSLATED))
        module = compiler.run(compiler.saved(module), _TRANSLATED, _LOWERED)
    for launch in _launches(module):
        _skip_if_empty(launch)
    for op in nested(module):
        if op.name == "hal.device.queue.alloca":
            _allocate_something(op)
    compile_file(output, compiler.saved(module), [*flags, f"--compile-from={_LOWERED}"], what)


def _launches(module: ir.Operation) -> list[ir.Operation]:
    return [op for op in nested(module) if op.name == "hal.command_buffer.dispatch"]


def _fits(launch: ir.Operation) -> bool:
    *_, constants, bindings, _, _ = launch.attributes["operandSegmentSizes"]
    return bool(bindings <= MOST_BINDINGS and constants <= MOST_CONSTANTS)


def _skip_if_empty(launch: ir.Operation) -> None:
    with inside(launch):
        x, y, z = launch.operands[3:6]
        least = create(
            "arith.minui", [create("arith.minui", [x, y], ["index"]).result, z], ["index"]
        )
        has_work = create("arith.cmpi", [least.result, index(0)], ["i1"], predicate="1 : i64")  # ne
        branch = ir.Operation.create("scf.if", [], [has_work.result], regions=2)
    with inside(ir.Block.create_at_start(branch.regions[0])):
        launch.move_before(create("scf.yield"))


def _allocate_something(op: ir.Operation) -> None:
    with inside(op):
        last = len(op.operands) - 1
        op.operands[last] = create("arith.maxui", [op.operands[last], index(1)], ["index"]).result
