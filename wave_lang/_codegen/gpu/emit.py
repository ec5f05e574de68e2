"""From a kernel that has been through the GPU passes to an executable."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch import fx
from torch.fx import Node

from wave_lang._codegen.gpu import access, exchange, pointwise, shared
from wave_lang._codegen.gpu import ops as gpu_ops
from wave_lang._codegen.gpu.code import GpuCode, bits_of
from wave_lang._codegen.gpu.hardware import byte_size
from wave_lang._codegen.gpu.hopper import Hopper
from wave_lang._codegen.gpu.kernel import MBARRIERS, GpuKernel
from wave_lang._codegen.gpu.layout import Point, group, layout_of
from wave_lang._codegen.gpu.producer import producers_work
from wave_lang._codegen.gpu.thread import Registers, Thread
from wave_lang._codegen.mlir import arithmetic, executable
from wave_lang._codegen.mlir.code import Value
from wave_lang._codegen.mlir.executable import Executable
from wave_lang._codegen.scheduling import Hint
from wave_lang._ir import index, ops
from wave_lang._ir.graph import (
    carried_of,
    location_of,
    op_of,
    operands_of,
    type_of,
    walk,
    yielded_of,
)
from wave_lang._ir.index import Expr
from wave_lang._ir.types import Scalar
from wave_lang.errors import UnsupportedError


def emit(
    kernel: GpuKernel, name: str, with_locations: bool, attributes: Mapping[str, str] | None = None
) -> Executable:
    """`attributes` are LLVM's, for the function."""
    gpu, code = kernel.gpu, GpuCode(kernel.gpu, kernel.launched_threads, with_locations)
    words = _words(kernel)
    if len(words) > gpu.words:
        raise UnsupportedError(
            f"{kernel.name} needs {len(words)} sizes, strides and scalars at run time, "
            f"and the limit on {gpu.name} is {gpu.words}",
            "give some of the sizes in subs, or pass contiguous tensors",
            kernel.location,
        )
    layout, workgroups = executable.pipeline_layout(kernel, words), executable.workgroups_of(kernel)
    scalars = executable.load_words(code, kernel, words, layout)
    for variable, expr in kernel.quotients.items():
        if expr.variables.issubset(words):
            code.variables[variable] = code.index(expr)
    thread = Thread(code, kernel)
    for tensor in kernel.buffers:
        aligned = kernel.multiples.get(f"{tensor}.address", 1)
        thread.memories[tensor] = executable.bind(code, kernel, layout, tensor, aligned), 0
    hopper = Hopper(thread, _allocate(thread))
    if hopper.maps:
        first = next(x for x in walk(kernel.body) if isinstance(op_of(x), gpu_ops.TmaCopy))
        with code.at(location_of(first)):
            hopper.begin()

    # A bound lets LLVM divide coordinates in 32 bits.
    most = max(int(min(workgroups.interval()[1], gpu.most_workgroups)), 1)
    flat = code.pure(f"gpu.block_id x upper_bound {most}", "index", 0)
    is_folded = gpu.vendor == "vulkan" and workgroups.interval()[1] > gpu.most_workgroups
    if is_folded:
        row = code.variable(code.pure("gpu.block_id y", "index", 0))
        flat = code.index(row * gpu.most_workgroups + code.variable(flat))
    if kernel.rings:
        hopper.part(
            partial(_Emitter(thread, hopper, scalars, producers_work(kernel)).tiles, flat),
            partial(_Emitter(thread, hopper, scalars).tiles, flat),
        )
    else:
        executable.split_workgroup_id(code, kernel, flat)
        is_real = code.compare("slt", flat, code.index(workgroups)) if is_folded else None
        access.when(thread, is_real, partial(_Emitter(thread, hopper, scalars).region, kernel.body))

    shape = f" workgroup_size = [{kernel.launched_threads}, 1, 1] subgroup_size = {gpu.lanes}"
    stated = executable.translation(shape)
    if attributes:
        pairs = ", ".join(f'"{key}" = "{value}"' for key, value in attributes.items())
        stated = f"llvm_func_attrs = {{{pairs}}}, {stated}"
    symbol, widest = executable.symbol_for(name), gpu.most_workgroups if is_folded else None
    text = executable.source(symbol, layout, code.live_lines(), stated, widest)
    return Executable(symbol, text, kernel, words, workgroups)


def _words(kernel: GpuKernel) -> tuple[str, ...]:
    """Only those that the code uses, since Vulkan promises room for no more than 16."""
    strides = (stride for own in kernel.strides.values() for stride in own)
    used = index.variables_in([*kernel.expressions(), *kernel.grid, *strides])
    used |= index.variables_in(expr for name, expr in kernel.quotients.items() if name in used)
    used |= {p.word for p in kernel.parameters if isinstance(p, Scalar)}
    return tuple(x for x in executable.words_of(kernel) if x in used and x not in kernel.quotients)


def _allocate(thread: Thread) -> Expr:
    """Returns the address from which places count, if any tile is in panels."""
    code, kernel = thread.code, thread.kernel
    blocks = {
        element: code.shared_block(element, size * 8 // bits_of(element))
        for element, size in kernel.blocks.items()
    }
    base = skipped = index.ZERO
    if kernel.alignment > 16:
        address = code.address_of(blocks["i8"])
        gap = code.op("arith.andi", code.op("arith.subi", 0, address), kernel.alignment - 1)
        base, skipped = code.variable(code.op("arith.addi", address, gap)), code.variable(gap)
    for name, place in kernel.places.items():
        if name == MBARRIERS:
            continue
        dtype = (kernel.shared.get(name) or kernel.memories[name]).dtype
        block, size = blocks[place.block], byte_size(dtype)
        if kernel.gpu.vendor == "vulkan":
            thread.memories[name] = block, place.offset // size
        else:
            element, offset = arithmetic.memory_type(dtype), skipped + place.offset
            thread.memories[name] = code.view(block, offset, element, place.size // size), 0
    return base


class _Emitter:
    def __init__(
        self,
        thread: Thread,
        hopper: Hopper,
        scalars: Mapping[str, Value],
        only: set[Node] | None = None,
    ) -> None:
        """A producer has `only` some of the nodes, and carries no tile."""
        self.only = only
        self.thread, self.code, self.hopper, self.scalars = thread, thread.code, hopper, scalars
        self.results: dict[Node, list[Registers]] = {}
        self.fetches: list[Node] = []
        """Those whose loads may not all be written yet."""

    def tiles(self, first: Value) -> None:
        """All that this workgroup takes, in a kernel with a producer."""
        code, kernel, phases = self.code, self.thread.kernel, self.hopper.phases
        stride, count = index.ZERO, index.ONE
        if kernel.is_persistent:
            stride = code.variable(code.pure("gpu.grid_dim x", "index", 0))
            left = executable.workgroups_of(kernel) - code.variable(first)
            count = index.ceildiv(left, index.maximum(stride, 1))

        def tile(number: Expr, carried: Sequence[Value]) -> list[Value]:
            phases.update(zip(phases, carried, strict=True))
            flat = code.index(code.variable(first) + number * stride)
            executable.split_workgroup_id(code, kernel, flat)
            self.region(kernel.body)
            if (
                kernel.is_persistent
                and not self.only
                and kernel.places.keys() - kernel.rings - {MBARRIERS}
            ):
                code.barrier(tensors=False)
            return list(phases.values())

        code.loop(count, tile, [code.constant(0, "i32")] * len(phases))

    def _is_own(self, node: Node) -> bool:
        is_copy = isinstance(op_of(node), gpu_ops.TmaCopy) and self.thread.kernel.rings
        return node in self.only if self.only else not is_copy

    def region(self, graph: fx.Graph) -> None:
        for node in filter(self._is_own, graph.nodes):
            op = op_of(node)
            if op.writes or op.regions or op.is_volatile or isinstance(op, ops.Yield):
                self._finish_fetches()
            if not isinstance(op, ops.Carried | ops.Yield):
                with self.code.at(location_of(node)):
                    if registers := self._emit(node, op):
                        self.thread.registers[node] = registers

    def _finish_fetches(self) -> None:
        for node in self.fetches:
            with self.code.at(location_of(node)):
                for point in self.thread.points(node):
                    self.thread.registers[node][point]
        self.fetches.clear()

    def _emit(self, node: Node, op: ops.Op) -> Registers | None:
        rule = next(_RULES[kind] for kind in type(op).__mro__ if kind in _RULES)
        return rule(self, node, op)

    def _pointwise(self, node: Node, op: ops.Op) -> Registers:
        found, points = Registers(type_of(node).dims), list(self.thread.points(node))
        found.fill(points, (pointwise.element(self.thread, node, point) for point in points))
        return found

    def _argument(self, node: Node, op: ops.Argument) -> Registers:
        found = Registers(())
        found[{}] = self.thread.narrow(self.scalars[op.parameter], op.dtype, is_rounded=True)
        return found

    def _let(self, node: Node, op: ops.Let) -> None:
        value = self.thread.registers[operands_of(node)[0]][{}]
        self.code.variables[op.variable] = self.code.to_index(value)

    def _fetch(self, node: Node, op: gpu_ops.Fetch) -> Registers:
        self.fetches.append(node)
        slot = self.hopper.slots.get(op.tile, op.slot)
        return shared.fetched(self.thread, node, replace(op, slot=slot))

    def _conditional(self, node: Node, op: ops.Conditional) -> None:
        phases = self.hopper.phases
        before = {name: bits for name, bits in phases.items() if name in op.writes}

        def then() -> list[Value]:
            self.region(op.body)
            return [phases[name] for name in before]

        after = self.code.branch(self.code.holds(op.condition), then, lambda: [*before.values()])
        phases.update(zip(before, after, strict=True))

    def _vectors(self, slot: Node) -> list[list[Point]]:
        """A carried value stays in the vectors that it is loaded or multiplied in."""
        is_apart = self.thread.gpu.vendor == "vulkan" or type_of(slot).dtype.bitwidth() == 1
        bits = () if is_apart else layout_of(slot).vector
        return [group(point, bits) for point in self.thread.points(slot, bits)]

    def _loop(self, loop: Node, op: ops.Loop) -> None:
        thread, code, slots = self.thread, self.code, [] if self.only else carried_of(loop)
        vectors, phases = list(map(self._vectors, slots)), self.hopper.phases
        tiles = [name for name in phases if name in op.writes]

        def packed(values: Iterable[Node]) -> list[Value]:
            return [
                code.pack([thread.registers[value][point] for point in points])
                for value, own in zip(values, vectors, strict=False)
                for points in own
            ] + [phases[name] for name in tiles]

        def unpacked(values: Iterable[Value]) -> list[Registers]:
            rest, found = iter(values), [Registers(type_of(slot).dims) for slot in slots]
            for registers, own in zip(found, vectors, strict=True):
                for points in own:
                    registers.fill(points, code.unpack(next(rest)))
            phases.update(zip(tiles, rest, strict=True))
            return found

        def step(carried: Sequence[Value]) -> list[Value]:
            thread.registers.update(zip(slots, unpacked(carried), strict=True))
            self.region(op.body)
            return packed(yielded_of(loop))

        def counted(counter: Expr, carried: Sequence[Value]) -> list[Value]:
            assert isinstance(op, ops.Iterate)
            code.variables[op.counter] = code.index(counter)
            return step(carried)

        first = packed(operands_of(loop))
        if not isinstance(op, ops.Iterate):
            last: Sequence[Value] = code.repeat(first, step)
        elif self.only or all(getattr(op_of(x), "is_awaited", True) for x in op.body.nodes):
            last = code.loop(op.count, counted, first)
        else:
            # `ptxas` would serialise a `wgmma` whose sums meet the first ones before their wait.
            def settled() -> list[Value]:
                found = code.loop(op.count, counted, first)
                return self.hopper.settled(found, [len(own) for own in vectors], yielded_of(loop))

            last = code.branch(code.holds(index.less(0, op.count)), settled, lambda: first)
        self.results[loop] = unpacked(last)


_RULES: dict[type[ops.Op], Callable[..., Registers | None]] = {
    ops.Op: _Emitter._pointwise,
    ops.Argument: _Emitter._argument,
    ops.Let: _Emitter._let,
    ops.Conditional: _Emitter._conditional,
    ops.Loop: _Emitter._loop,
    ops.Result: lambda e, node, op: e.results[operands_of(node)[0]][op.position],
    ops.Access: lambda e, node, op: access.emit_access(e.thread, node, op),
    # Between lanes
    ops.Reduce: lambda e, node, op: exchange.reduced(e.thread, node, op),
    ops.Scan: lambda e, node, op: exchange.scanned(e.thread, node, op),
    gpu_ops.Convert: lambda e, node, op: exchange.converted(e.thread, node),
    gpu_ops.Multiply: lambda e, node, op: exchange.multiplied(e.thread, node, op),
    # Shared memory
    gpu_ops.Stage: lambda e, node, op: shared.emit_stage(e.thread, node, op),
    gpu_ops.Fetch: _Emitter._fetch,
    gpu_ops.Copy: lambda e, node, op: shared.emit_copy(e.thread, node, op),
    gpu_ops.Wait: lambda e, node, op: e.code.wait_for_copies(op.pending),
    gpu_ops.Drain: lambda e, node, op: e.code.wait_for_copies(0),
    gpu_ops.Barrier: lambda e, node, op: e.code.barrier(op.tensors),
    gpu_ops.Turn: lambda e, node, op: e.code.turn(),
    gpu_ops.HalfBarrier: lambda e, node, op: e.code.half_barrier(
        op.is_late, e.thread.kernel.threads
    ),
    Hint: lambda e, node, op: e.code.hint(op.priority),
    # Hopper
    gpu_ops.TmaCopy: lambda e, node, op: e.hopper.copy(node, op),
    gpu_ops.TmaWait: lambda e, node, op: e.hopper.wait(op),
    gpu_ops.Release: lambda e, node, op: e.hopper.release(op),
    gpu_ops.Fence: lambda e, node, op: e.hopper.fence(),
    gpu_ops.WarpgroupMultiply: lambda e, node, op: e.hopper.multiplied(node, op),
}
"""An operation takes the rule of its nearest class, which gives its result if it has one."""
