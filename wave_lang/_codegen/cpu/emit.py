"""From a scheduled kernel to an executable for the CPU."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch.fx import Node

from wave_lang._codegen.cpu.access import Point
from wave_lang._codegen.cpu.fusion import Loop, Stage, Step, schedule, stages_in
from wave_lang._codegen.cpu.loop_nests import Nest, TransposingNest
from wave_lang._codegen.cpu.machine import Machine
from wave_lang._codegen.cpu.microkernel import MultiplyingNest
from wave_lang._codegen.cpu.pack import WORKERS
from wave_lang._codegen.cpu.program import Program
from wave_lang._codegen.cpu.reductions import ReducingNest, ScanningNest
from wave_lang._codegen.cpu.scratch import Scratch
from wave_lang._codegen.cpu.values import Values
from wave_lang._codegen.cpu.word_packing import WordNest
from wave_lang._codegen.mlir import arithmetic, executable
from wave_lang._codegen.mlir.code import Code, MemRef
from wave_lang._codegen.mlir.executable import Executable
from wave_lang._ir import index, ops
from wave_lang._ir.graph import carried_of, domain_of, location_of, op_of, operands_of, walk
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.printer import value_names
from wave_lang._ir.types import Buffer, show
from wave_lang.errors import ConstraintError

MOST_SCRATCH_BYTES = 128 << 20


def emit(kernel: Kernel, machine: Machine, name: str, with_locations: bool = False) -> Executable:
    plan = schedule(kernel)
    scratch = Scratch(plan, machine)
    if scratch.bytes > MOST_SCRATCH_BYTES:
        widest = max(kernel.dimensions.values(), key=lambda dim: dim.tile)
        raise ConstraintError(
            f"the tiles of {kernel.name} need {scratch.bytes >> 20} MiB for each thread, "
            f"and the limit is {MOST_SCRATCH_BYTES >> 20} MiB",
            f"make the tile of {widest.name} smaller than {widest.tile}, with a loop if need be",
            kernel.location,
        )
    exprs = (e for dim in kernel.dimensions.values() for e in (dim.span, dim.start))
    wanted = {*index.variables_in(exprs), str(WORKERS)}
    words = executable.words_of(kernel, wanted & kernel.derived.keys())
    code, layout = Code(with_locations), executable.pipeline_layout(kernel, words)
    scalars = executable.load_words(code, kernel, words, layout)
    flat = code.pure("hal.interface.workgroup.id[0] : index", "index", 0)
    claim = code.variable(flat)
    executable.split_workgroup_id(code, kernel, code.index(claim // machine.ids_per_claim))
    memories = {name: executable.bind(code, kernel, layout, name) for name in kernel.buffers}
    memories |= {b.name: _allocate(code, b) for b in kernel.allocations}
    program = Program(code, plan, scratch, machine, memories, scalars)
    if machine.ids_per_claim == 1:
        _emit_steps(program, plan.steps)
    else:
        is_first = code.holds(index.equal(claim % machine.ids_per_claim, 0))
        code.branch(is_first, lambda: _emit_steps(program, plan.steps))
    symbol, workgroups = executable.symbol_for(name), executable.workgroups_of(kernel)
    text = executable.source(symbol, layout, code.lines, executable.translation())
    cycles = _cycles(kernel, workgroups)
    workgroups *= machine.ids_per_claim
    described = (_describe(kernel, x) for x in stages_in(plan.steps) if x.nodes or x.updates)
    stages = "".join(f"{line}\n" for line in described)
    return Executable(
        symbol, text, kernel, words, workgroups, cycles, scratch.bytes, code.requirements, stages
    )


def _allocate(code: Code, buffer: Buffer) -> MemRef:
    """It begins as zeros, so that no result depends on what ran before."""
    size, element = index.product(buffer.shape), arithmetic.memory_type(buffer.dtype)
    memory = code.scratch(element, size.offset)
    code.loop(size, lambda i, _: code.store(memory, code.index(i), code.constant(0, element)))
    return memory


def _emit_steps(program: Program, steps: Sequence[Step]) -> None:
    for step in steps:
        if isinstance(step, Loop):
            with program.code.at(location_of(step.node)):
                _emit_loop(program, step)
            continue
        if step.let:
            _emit_let(program, step.let)
            continue
        kind: type[Nest] = Nest
        if step.mma:
            kind = MultiplyingNest
        elif isinstance(step.alone, ops.Scan):
            kind = ScanningNest
        elif isinstance(step.alone, ops.PackWords):
            kind = WordNest
        elif step.fold:
            kind = ReducingNest
        elif step.across:
            kind = TransposingNest
        if not step.nodes and not step.updates:
            continue
        code, first = program.code, (step.nodes or step.updates[0])[0]
        with code.section(_describe(program.kernel, step)), code.at(location_of(first)):
            if is_volatile := isinstance(step.alone, ops.Access):
                code.fence()
            kind(program, step).emit()
            if is_volatile:
                code.fence()


def _emit_let(program: Program, let: Node) -> None:
    op = op_of(let)
    assert isinstance(op, ops.Let)
    value = Values(program, {}, None).get(operands_of(let)[0], Point())
    program.code.variables[op.variable] = program.code.to_index(value)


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


def _describe(kernel: Kernel, stage: Stage) -> str:
    names = value_names(kernel)
    work = [f"{op_of(n).name} {names.get(n) or ''.join(op_of(n).writes)}" for n in stage.nodes]
    work += (f"update {names[slot]}" for slot, _ in stage.updates)
    across = f" across {stage.across}" if stage.across else ""
    return f"stage {show(stage.dims)} lane {stage.lane}{across}: {', '.join(work)}"


def _cycles(kernel: Kernel, workgroups: Expr) -> Expr:
    """Where data sets the sizes, a dimension is taken to be one tile in each workgroup."""
    eighths = in_tiles = index.ZERO
    for node in walk(kernel.body):
        extents = (kernel.dimensions[dim].extent for dim in domain_of(node))
        if not op_of(node).is_structural:
            eighths += index.product(e for e in extents if e.variables.issubset(kernel.dynamic))
            in_tiles += math.prod(kernel.dimensions[dim].tile for dim in domain_of(node))
    has_lets = any(isinstance(op_of(node), ops.Let) for node in walk(kernel.body))
    if has_lets and workgroups.variables.issubset(kernel.dynamic):
        eighths = index.maximum(eighths, in_tiles * workgroups)
    return eighths // 8
