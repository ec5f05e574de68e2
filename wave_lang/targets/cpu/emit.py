"""From a scheduled kernel to an IREE executable with a fixed calling convention.

Each tensor is one binding, in parameter order. Each 64-bit word in `Executable.words` is two
32-bit constants, low half first. The grid is flattened onto its first axis.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from wave_lang.errors import ConstraintError
from wave_lang.ir import dtypes, index, ops
from wave_lang.ir.graph import carried_of, domain_of, location_of, op_of, operands_of, walk
from wave_lang.ir.index import Expr
from wave_lang.ir.kernel import Kernel, workgroup_id
from wave_lang.ir.printer import value_names
from wave_lang.ir.types import Buffer, Scalar, show
from wave_lang.targets.cpu import arithmetic
from wave_lang.targets.cpu.access import Point
from wave_lang.targets.cpu.machine import Machine
from wave_lang.targets.cpu.multiply import MultiplyingNest
from wave_lang.targets.cpu.nests import Nest, ReducingNest, ScanningNest, TransposingNest
from wave_lang.targets.cpu.program import Program
from wave_lang.targets.cpu.schedule import Loop, Stage, Step, schedule
from wave_lang.targets.cpu.scratch import Scratch
from wave_lang.targets.cpu.values import Values
from wave_lang.targets.mlir import Code, MemRef, Value

MOST_SCRATCH_BYTES = 128 << 20


@dataclass(frozen=True)
class Executable:
    symbol: str
    text: str
    kernel: Kernel
    """As it was after the last pass."""
    words: tuple[str, ...]
    """Variables of index expressions, and the words of scalar parameters."""
    workgroups: Expr
    cycles: Expr
    """A rough cost, to tell whether threads are worth waking."""
    scratch_bytes: int


def emit(kernel: Kernel, machine: Machine, name: str, with_locations: bool = False) -> Executable:
    # The prefix keeps a kernel called `exp` or `memset` apart from the C library.
    symbol = "wave_" + re.sub(r"\W", "_", name, flags=re.ASCII)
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
    code, words = Code(with_locations), _words(kernel)
    kinds = ", ".join(
        f"#hal.pipeline.binding<storage_buffer{'' if name in kernel.written else ', ReadOnly'}>"
        for name in kernel.buffers
    )
    layout = f"layout(#hal.pipeline.layout<constants = {2 * len(words)}, bindings = [{kinds}]>)"
    scalars = _load_words(code, kernel, words, layout)
    _split_workgroup_id(code, kernel)
    memories = _bind(code, kernel, layout) | {
        b.name: _allocate(code, b) for b in kernel.allocations
    }
    program = Program(code, plan, scratch, machine, memories, scalars)
    _emit_steps(program, plan.steps)
    body = "\n      ".join(code.lines)
    text = f"""hal.executable.source public @{symbol} {{
  hal.executable.export public @{symbol} ordinal(0) {layout}
      count(%device: !hal.device, %workgroups: index) -> (index, index, index) {{
    %one = arith.constant 1 : index
    hal.return %workgroups, %one, %one : index, index, index
  }}
  builtin.module {{
    func.func @{symbol}() attributes {{
        translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>}} {{
      {body}
      return
    }}
  }}
}}
"""
    workgroups = index.product(index.maximum(count, 0) for count in kernel.grid)
    cycles = _cycles(kernel, workgroups)
    return Executable(symbol, text, kernel, words, workgroups, cycles, scratch.bytes)


def _words(kernel: Kernel) -> tuple[str, ...]:
    exprs = (e for dim in kernel.dimensions.values() for e in (dim.span, dim.start))
    names = {*kernel.dynamic, *(index.variables_in(exprs) & kernel.derived.keys())}
    names |= index.variables_in(kernel.expressions()) & kernel.actual_sizes.keys()
    for buffer in kernel.buffers.values():
        names |= index.variables_in([*buffer.shape, *buffer.strides])
    scalars = (p.word for p in kernel.parameters if isinstance(p, Scalar))
    return tuple(sorted(names.union(scalars)))


def _load_words(code: Code, kernel: Kernel, words: Sequence[str], layout: str) -> dict[str, Value]:
    """Defines the index variables, and returns the scalar parameters."""
    loaded = {}
    for position, name in enumerate(words):
        low, high = (
            code.convert(
                "extui",
                code.pure(f"hal.interface.constant.load {layout} ordinal({i}) : i32", "i32", 0),
                "i64",
            )
            for i in (2 * position, 2 * position + 1)
        )
        loaded[name] = code.op("arith.ori", low, code.op("arith.shli", high, 32))
        code.variables[name] = code.convert("index_cast", loaded[name], "index")
    scalars = {}
    for parameter in kernel.parameters:
        if isinstance(parameter, Scalar):
            source = dtypes.f64 if dtypes.is_float(parameter.dtype) else dtypes.i64
            word = code.convert("bitcast", loaded[parameter.word], source.name)
            scalars[parameter.name] = arithmetic.cast(code, word, source, parameter.dtype)
    return scalars


def _split_workgroup_id(code: Code, kernel: Kernel) -> None:
    rest = code.variable(code.pure("hal.interface.workgroup.id[0] : index", "index", 0))
    for axis, count in enumerate(kernel.grid):
        count = code.abbreviate(index.maximum(count, 1))
        own = rest if axis == len(kernel.grid) - 1 else rest % count
        code.variables[str(workgroup_id(axis))] = code.index(own)
        rest = rest // count


def _bind(code: Code, kernel: Kernel, layout: str) -> dict[str, MemRef]:
    """A torch view can start anywhere, so only an element's alignment is promised."""
    bindings = {}
    for position, buffer in enumerate(kernel.buffers.values()):
        element = arithmetic.memory_type(buffer.dtype)
        kind = f"memref<?x{element}>"
        text = (
            f"hal.interface.binding.subspan {layout} binding({position}) "
            f"alignment({int(element[1:]) // 8}) offset({code.index(0)}) "
            f": {kind}{{{code.index(1 << 60)}}}"
        )
        bindings[buffer.name] = MemRef(code.pure(text, element, 0).name, element, kind)
    return bindings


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
