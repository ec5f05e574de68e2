"""From a fused and planned kernel to an executable for the CPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch.fx import Node

from wave_lang._codegen.cpu.access import Point
from wave_lang._codegen.cpu.fusion import Loop, Stage, Step, stages_in
from wave_lang._codegen.cpu.loop_nests import Nest, TransposingNest
from wave_lang._codegen.cpu.machine import Machine
from wave_lang._codegen.cpu.microkernel import MatmulNest
from wave_lang._codegen.cpu.pack import WORKERS
from wave_lang._codegen.cpu.program import Program
from wave_lang._codegen.cpu.reductions import HorizontalReduction, ScanNest, VerticalReduction
from wave_lang._codegen.cpu.scans import CombiningNest
from wave_lang._codegen.cpu.scratch import PlannedKernel
from wave_lang._codegen.cpu.sorting import SortNest
from wave_lang._codegen.cpu.values import Values
from wave_lang._codegen.cpu.versions import Version
from wave_lang._codegen.cpu.word_packing import WordNest
from wave_lang._codegen.mlir import arithmetic, executable
from wave_lang._codegen.mlir.code import Code, MemRef
from wave_lang._codegen.mlir.executable import Executable
from wave_lang._ir import index, ops
from wave_lang._ir.graph import (
    carried_of,
    domain_of,
    lets_in,
    location_of,
    op_as,
    op_of,
    operands_of,
    walk,
)
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Buffer
from wave_lang.errors import ConstraintError

MOST_SCRATCH_BYTES = 128 << 20


def emit(
    versions: Sequence[Version], machine: Machine, name: str, with_locations: bool = False
) -> Executable:
    """Needs the kernels as `cpu_passes` leaves them. They share their scratch memory."""
    kernels = [_planned(version.kernel) for version in versions]
    kernel = replace(kernels[-1], derived=kernels[0].derived)
    exprs = (e for x in kernels for dim in x.dimensions.values() for e in (dim.span, dim.start))
    wanted = {*index.variables_in(exprs), str(WORKERS)}
    words = executable.words_of(kernel, wanted & kernel.derived.keys())
    code, layout = Code(with_locations), executable.pipeline_layout(kernel, words)
    scalars = executable.load_words(code, kernel, words, layout)
    claim = code.variable(code.pure("hal.interface.workgroup.id[0] : index", "index", 0))
    tensors = {name: executable.bind(code, kernel, layout, name) for name in kernel.buffers}
    own = [{b.name: _allocate(code, b) for b in x.allocations} for x in kernels]
    sizes = {t: max(x.arenas.get(t, 0) for x in kernels) for x in kernels for t in x.arenas}
    arenas = {t: code.scratch(arithmetic.register_type(t), n) for t, n in sizes.items()}

    def run(number: int) -> None:
        x = kernels[number]
        executable.split_workgroup_id(code, x, code.index(claim // machine.ids_per_claim))
        for buffer in (b for b in x.allocations if not b.is_initialised):
            _clear(code, own[number][buffer.name], buffer)
        _emit_steps(Program(code, x, machine, tensors | own[number], scalars, arenas), x.steps)

    def choose(number: int = 0) -> None:
        if number + 1 == len(versions):
            return run(number)
        holds = code.holds(versions[number].condition)
        code.branch(holds, partial(run, number), partial(choose, number + 1))

    if machine.ids_per_claim == 1:
        choose()
    else:
        code.branch(code.holds(index.equal(claim % machine.ids_per_claim, 0)), choose)
    symbol, workgroups = executable.symbol_for(name), executable.workgroups_of(kernel)
    text = executable.source(symbol, layout, code.lines, executable.translation())
    cycles = _cycles(kernel, workgroups)
    for version in reversed(versions[:-1]):
        count = executable.workgroups_of(version.kernel)
        workgroups = index.select(version.condition, count, workgroups)
    stages = "".join(f"{kernel.describe(x)}\n" for x in stages_in(kernel.steps) if x.has_work)
    return Executable(
        symbol,
        text,
        kernel,
        words,
        workgroups * machine.ids_per_claim,
        cycles,
        max(x.scratch_bytes for x in kernels),
        code.requirements,
        stages,
    )


def _planned(kernel: Kernel) -> PlannedKernel:
    assert isinstance(kernel, PlannedKernel)
    if kernel.scratch_bytes > MOST_SCRATCH_BYTES:
        widest = max(kernel.dimensions.values(), key=lambda dim: dim.tile)
        raise ConstraintError(
            f"the tiles of {kernel.name} need {kernel.scratch_bytes >> 20} MiB for each thread, "
            f"and the limit is {MOST_SCRATCH_BYTES >> 20} MiB",
            f"make the tile of {widest.name} smaller than {widest.tile}, with a loop if need be",
            kernel.location,
        )
    return kernel


def _allocate(code: Code, buffer: Buffer) -> MemRef:
    return code.scratch(arithmetic.memory_type(buffer.dtype), index.product(buffer.shape).offset)


def _clear(code: Code, memory: MemRef, buffer: Buffer) -> None:
    """So that no result depends on what ran before."""
    zero = code.constant(0, memory.element)
    code.loop(index.product(buffer.shape), lambda i, _: code.store(memory, code.index(i), zero))


def _emit_steps(program: Program, steps: Sequence[Step]) -> None:
    for step in steps:
        if isinstance(step, Loop):
            with program.code.at(location_of(step.node)):
                _emit_loop(program, step)
        elif step.let:
            _emit_let(program, step.let)
        elif step.has_work:
            _emit_stage(program, step)


def _nest_for(stage: Stage) -> type[Nest]:
    if stage.mma:
        return MatmulNest
    if isinstance(stage.alone, ops.Scan):
        return ScanNest
    if isinstance(stage.alone, ops.Combining):
        return CombiningNest
    if isinstance(stage.alone, ops.Sort):
        return SortNest
    if isinstance(stage.alone, ops.PackWords):
        return WordNest
    if stage.reduction:
        return HorizontalReduction if stage.reduction.dim == stage.lane else VerticalReduction
    return TransposingNest if stage.across else Nest


def _emit_stage(program: Program, stage: Stage) -> None:
    code, first = program.code, (stage.nodes or stage.updates[0])[0]
    with code.section(program.kernel.describe(stage)), code.at(location_of(first)):
        if is_volatile := isinstance(stage.alone, ops.Access):
            code.fence()
        _nest_for(stage)(program, stage).emit()
        if is_volatile:
            code.fence()


def _emit_let(program: Program, let: Node) -> None:
    value = Values(program, {}, None).get(operands_of(let)[0], Point())
    program.code.variables[op_as(ops.Let, let).variable] = program.code.to_index(value)


def _emit_loop(program: Program, loop: Loop) -> None:
    op = op_of(loop.node)
    if isinstance(op, ops.Conditional):
        holds = program.code.holds(op.condition)
        program.code.branch(holds, lambda: _emit_steps(program, loop.steps))
        return
    if isinstance(op, ops.While):
        program.code.repeat_while(
            lambda: Values(program, {}, None).get(carried_of(loop.node)[0], Point()),
            lambda: _emit_steps(program, loop.steps),
        )
        return
    assert isinstance(op, ops.Iterate)

    def body(step: Expr, _: object) -> None:
        with program.step(loop.node, op, step):
            _emit_steps(program, loop.steps)

    program.code.loop(op.count, body)


def _cycles(kernel: Kernel, workgroups: Expr) -> Expr:
    """Where data sets the sizes, a dimension is taken to be one tile in each workgroup."""
    eighths = in_tiles = index.ZERO
    for node in walk(kernel.body):
        extents = (kernel.dimensions[dim].extent for dim in domain_of(node))
        if not op_of(node).is_structural:
            eighths += index.product(e for e in extents if e.variables.issubset(kernel.dynamic))
            in_tiles += math.prod(kernel.dimensions[dim].tile for dim in domain_of(node))
    if lets_in(kernel.body) and workgroups.variables.issubset(kernel.dynamic):
        eighths = index.maximum(eighths, in_tiles * workgroups)
    return eighths // 8
