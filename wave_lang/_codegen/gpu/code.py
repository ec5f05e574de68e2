"""Writes the MLIR of one thread. The syntax of `gpu`, `amdgpu`, `nvgpu` and `rocdl` is here."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from wave_lang._codegen.gpu.hardware import Gpu, Instruction
from wave_lang._codegen.mlir.code import Code, MemRef, Operand, Value, listed, vector_type
from wave_lang._ir import index
from wave_lang._ir.index import Expr

_WORKGROUP = "#gpu.address_space<workgroup>"
_NAME = re.compile(r"%v\d+")
_CONSTRAINTS = {"i1": "b", "i32": "r", "i64": "l"}
_ELEMENTS = {
    "f8e4m3fn": "f8E4M3FN",
    "f8e4m3fnuz": "f8E4M3FNUZ",
    "f8e5m2": "f8E5M2",
    "f8e5m2fnuz": "f8E5M2FNUZ",
    "f4e2m1fn": "f4E2M1FN",
}
_MMA_TYPES = {
    "f16": "f32.f32",
    "bf16": "bf16",
    "f32": "tf32",
    "i8": "s8",
    "f8e4m3fn": "f32.e4m3.e4m3.f32",
    "f8e5m2": "f32.e5m2.e5m2.f32",
}
"""How the name of LLVM's intrinsic ends, by the operands' dtype."""


def bits_of(element: str) -> int:
    return int(re.findall(r"\d+", element)[0])


class GpuCode(Code):
    def __init__(self, gpu: Gpu, threads: int, with_locations: bool) -> None:
        super().__init__(with_locations)
        self.gpu = gpu
        self._pure: set[str] = set()
        self.thread = self.pure(f"gpu.thread_id x upper_bound {threads}", "index", 0)
        self._sources: dict[Value, tuple[Value, int]] = {}
        self.consumers = 0
        """The threads that a barrier is for, once a producer has left them."""

    def pure(self, text: str, element: str, lanes: int, *operands: Value, floor: int = 0) -> Value:
        value = super().pure(text, element, lanes, *operands, floor=floor)
        self._pure.add(value.name)
        return value

    def convert(self, name: str, x: Value, element: str) -> Value:
        if name == "index_castui" and self.gpu.vendor == "vulkan":  # which has none from i1
            return self.select(x, self.index(1), 0)
        return super().convert(name, x, element)

    def op(self, name: str, *operands: Operand) -> Value:
        if name == "arith.remsi" and self.gpu.vendor == "vulkan":  # wrong for the lowest integer
            whole = self.op("arith.muli", self.op("arith.divsi", *operands), operands[1])
            return self.op("arith.subi", operands[0], whole)
        return super().op(name, *operands)

    def live_lines(self) -> list[str]:
        """Without the pure operations that nothing uses."""
        used: set[str] = set()
        kept = []
        for line in reversed(self.lines):
            names = _NAME.findall(line)
            is_dead = names and names[0] in self._pure and names[0] not in used
            if not (is_dead and line.lstrip().startswith(f"{names[0]} =")):
                used.update(names)
                kept.append(line)
        return kept[::-1]

    def assembly(
        self,
        lines: Sequence[str],
        inputs: Sequence[Value] = (),
        results: int = 0,
        first: Sequence[Value] = (),
    ) -> list[Value]:
        """PTX that may touch memory. It numbers its f32 results, which begin as `first`, first."""
        kinds = ["=&f"] * results + [_CONSTRAINTS[x.element] for x in inputs]
        kinds += [*map(str, range(len(first))), "~{memory}"]
        text, given = "".join(f"{line};\\n" for line in lines), [*inputs, *first]
        head = f'llvm.inline_asm has_side_effects "{{\\n{text}}}", "{",".join(kinds)}"'
        head += f" {listed(given)} : ({', '.join(x.type for x in given)})"
        if not results:
            self.statement(f"{head} -> ()")
            return []
        kind = f"!llvm.struct<({', '.join(['f32'] * results)})>"
        return self._members(self.fixed(f"{head} -> {kind}", kind), "f32", results)

    def _members(self, whole: Value, element: str, count: int) -> list[Value]:
        texts = (f"llvm.extractvalue {whole}[{i}] : {whole.element}" for i in range(count))
        return [self.pure(text, element, 0, whole) for text in texts]

    # Vectors, which only memory and matrix instructions take

    def unpack(self, x: Value) -> list[Value]:
        if not x.lanes:
            return [x]
        texts = (f"vector.extract {x}[{i}] : {x.element} from {x.type}" for i in range(x.lanes))
        elements = [self.pure(text, x.element, 0, x) for text in texts]
        self._sources.update({element: (x, i) for i, element in enumerate(elements)})
        return elements

    def pack(self, elements: Sequence[Value]) -> Value:
        if len(elements) == 1:
            return elements[0]
        first, count = elements[0], len(elements)
        sources = [self._sources[x] for x in elements if x in self._sources]
        vectors = list(dict.fromkeys(vector for vector, _ in sources))
        if len(sources) == count and len(vectors) <= 2:
            a, b = vectors[0], vectors[-1]
            picks = [i if vector == a else a.lanes + i for vector, i in sources]
            return a if picks == list(range(a.lanes)) else self.shuffle(a, b, picks)
        if len(set(elements)) == 1:
            return self.splat(first, count)
        text = f"vector.from_elements {listed(elements)} : {vector_type(first.element, count)}"
        return self.pure(text, first.element, count, *elements)

    def reinterpret(self, x: Value, element: str) -> Value:
        lanes = x.lanes * bits_of(x.element) // bits_of(element)
        if x.element == element or not x.lanes:
            return self.convert("bitcast", x, element)
        text = f"vector.bitcast {x} : {x.type} to {vector_type(element, lanes)}"
        return self.pure(text, element, lanes, x)

    # Memory

    def shared_block(self, element: str, count: int) -> MemRef:
        kind = f"memref<{count}x{element}, {_WORKGROUP}>"
        name = self.fixed(f"memref.alloc() alignment = 16 : {kind}", element).name
        return MemRef(name, element, kind)

    def address_of(self, block: MemRef) -> Value:
        text = f"memref.extract_aligned_pointer_as_index {block.name} : {block.type} -> index"
        return self.fixed(text, "index")

    def view(self, block: MemRef, offset: Expr, element: str, count: int) -> MemRef:
        kind = f"memref<{count}x{element}, {_WORKGROUP}>"
        text = f"memref.view {block.name}[{self.index(offset)}][] : {block.type} to {kind}"
        return MemRef(self.fixed(text, element).name, element, kind)

    def _place(self, memory: MemRef, at: Value, lanes: int) -> str:
        size = lanes * bits_of(memory.element) // 8
        aligned = f" alignment = {size}" * (self.gpu.vendor != "vulkan")
        return f"{memory.name}[{at}]{aligned} : {memory.type}, {vector_type(memory.element, lanes)}"

    def load_vector(self, memory: MemRef, at: Value, width: int) -> Value:
        if width == 1:
            return self.load(memory, at, 0)
        return self.fixed(f"vector.load {self._place(memory, at, width)}", memory.element, width)

    def store_vector(self, memory: MemRef, at: Value, x: Value) -> None:
        if x.lanes:
            self.statement(f"vector.store {x}, {self._place(memory, at, x.lanes)}")
        else:
            self.store(memory, at, x)

    def load_matrices(self, memory: MemRef, at: Value, count: int, transposed: bool) -> Value:
        """The words of each matrix in turn. One is loaded twice, as IREE cannot lower it alone."""
        each, loaded = 32 // bits_of(memory.element), max(count, 2)
        kind = f"vector<{loaded}x{each}x{memory.element}>"
        how = f"numTiles = {loaded} transpose = {str(transposed).lower()}"
        text = f"nvgpu.ldmatrix {memory.name}[{at}] {how} : {memory.type} -> {kind}"
        rows, word = (
            self.fixed(text, memory.element, loaded * each),
            vector_type(memory.element, each),
        )
        texts = (f"vector.extract {rows}[{i}] : {word} from {kind}" for i in range(count))
        return self.join([self.pure(x, memory.element, each, rows) for x in texts])

    def copy_async(
        self, source: MemRef, at: Value, target: MemRef, to: Value, width: int, mask: Value | None
    ) -> None:
        """On NVIDIA, zeros where the mask does not hold. On AMD, `to` is where lane 0's go."""
        places = f"{source.name}[{at}], {target.name}[{to}]"
        if self.gpu.vendor == "amd":
            kind = vector_type(source.element, width) if width > 1 else source.element
            self.statement(f"amdgpu.gather_to_lds {places} : {kind}, {source.type}, {target.type}")
            return
        count = f", {self.select(mask, self.index(width), 0)}" if mask else ""
        bypass = " bypassL1" * (width * bits_of(source.element) == 128)
        types = f"{source.type} to {target.type}"
        self.fixed(f"nvgpu.device_async_copy {places}, {width}{count}{bypass} : {types}", "token")

    def commit_copies(self) -> None:
        if self.gpu.vendor == "nvidia":
            self.statement("nvvm.cp.async.commit.group")

    def wait_for_copies(self, pending: int) -> None:
        if self.gpu.vendor == "amd":
            self.statement(f"amdgpu.memory_counter_wait load({pending})")
        else:
            self.statement(f"nvvm.cp.async.wait.group {pending}")

    # Threads

    def barrier(self, tensors: bool) -> None:
        if self.consumers:
            self.assembly([f"bar.sync 1, {self.consumers}"])
        elif not tensors:
            self.statement(f"gpu.barrier memfence [{_WORKGROUP}]")
        elif self.gpu.vendor == "vulkan":
            memory = "AcquireRelease|UniformMemory|WorkgroupMemory"
            self.statement(f"spirv.ControlBarrier <Workgroup>, <Workgroup>, <{memory}>")
        else:
            self.statement("gpu.barrier")

    def turn(self) -> None:
        """A barrier that LLVM moves nothing across."""
        self.hint(None)
        self.barrier(tensors=False)
        self.hint(None)

    def half_barrier(self, is_upper: bool, threads: int) -> None:
        """The branch is scalar, as a wave whose lanes are all off would still signal a barrier."""
        own = self.convert("index_cast", self.thread, "i32")
        first = self.fixed(f"rocdl.readfirstlane {own} : i32", "i32")
        self.branch(self.compare("sge" if is_upper else "slt", first, threads // 2), self.turn)

    def hint(self, priority: int | None) -> None:
        if self.gpu.vendor == "amd" and priority is None:
            self.statement("amdgpu.sched_barrier allow = none")
        elif self.gpu.vendor == "amd":
            self.statement(f"rocdl.s.setprio {priority}")

    def exchange(self, mode: str, x: Value, lane: Value) -> Value:
        """The value of another lane: that one, for "idx", or this one "xor" that."""
        size = bits_of(x.element)
        if size == 64:
            whole = self.convert("bitcast", x, "i64")
            halves = (
                self.convert("trunci", h, "i32") for h in (whole, self.op("arith.shrui", whole, 32))
            )
            low, high = (self.convert("extui", self.exchange(mode, h, lane), "i64") for h in halves)
            joined = self.op("arith.ori", low, self.op("arith.shli", high, 32))
            return self.convert("bitcast", joined, x.element)
        if size < 32:
            word = self.convert("extui", self.convert("bitcast", x, f"i{size}"), "i32")
            found = self.convert("trunci", self.exchange(mode, word, lane), f"i{size}")
            return self.convert("bitcast", found, x.element)
        result, width = (
            Value(self._fresh(), x.element, 0, self.depth),
            self.constant(self.gpu.lanes, "i32"),
        )
        self.statement(
            f"{result}, {self._fresh()} = gpu.shuffle {mode} {x}, {lane}, {width} : {x.type}"
        )
        return result

    def repeat(
        self, first: Sequence[Value], body: Callable[[Sequence[Value]], Sequence[Value]]
    ) -> list[Value]:
        """A loop that goes on while its first carried value is true."""
        tested, carried = (
            [Value(self._fresh(), x.element, x.lanes, self.depth + 1) for x in first] for _ in "ab"
        )
        types = ", ".join(x.type for x in first)
        pairs = ", ".join(f"{a} = {b}" for a, b in zip(tested, first, strict=True))
        lines, _ = self._region(lambda: body(carried))
        return self._compound(
            f"scf.while ({pairs}) : ({types}) -> ({types})",
            [
                f"  scf.condition({tested[0]}) {listed(tested)} : {types}",
                "} do {",
                f"^bb0({', '.join(f'{x}: {x.type}' for x in carried)}):",
                *lines,
            ],
            first,
        )

    def thread_part(self, positions: Sequence[tuple[int, int]]) -> Expr:
        """The sum of the thread id's bits at these positions, each times its weight."""
        if not positions:
            return index.ZERO
        least, masks = min(weight for _, weight in positions), dict[int, int]()
        for position, weight in positions:
            shift = position - (weight // least).bit_length() + 1
            masks[shift] = masks.get(shift, 0) | 1 << position
        total = None
        for shift, mask in masks.items():
            part = self.op("arith.andi", self.thread, mask)
            if shift:
                part = self.op("arith.shrui" if shift > 0 else "arith.shli", part, abs(shift))
            total = part if total is None else self.op("arith.ori", total, part)
        assert total is not None
        return self.variable(total) * least

    # Arithmetic

    def exp2(self, x: Value) -> Value:
        """One instruction, which gives 0 below the normal numbers."""
        if self.gpu.vendor == "amd":
            return self.pure(f"rocdl.exp2 {x} f32 -> f32", "f32", 0, x)
        assembly = f'"ex2.approx.ftz.f32 $0, $1;", "=f,f" {x} : (f32) -> f32'
        return self.pure(f"llvm.inline_asm {assembly}", "f32", 0, x)

    def to_bf16(self, x: Value) -> Value | None:
        """Its bits, if one instruction rounds an f32."""
        if self.gpu.rounds_to_bf16:
            assembly = f'"cvt.rn.bf16.f32 $0, $1;", "=h,f" {x} : (f32) -> i16'
            return self.pure(f"llvm.inline_asm {assembly}", "i16", 0, x)
        return None

    def fma(self, a: Value, b: Value | float, c: Value) -> Value:
        b = b if isinstance(b, Value) else self.constant(b, a.element)
        is_vulkan = self.gpu.vendor == "vulkan"
        return self.op("math.fma", a, b, c) if is_vulkan else self.intrinsic("fma", a, b, c)

    def _words(self, x: Value, instruction: Instruction) -> list[Value]:
        """An operand's registers, as LLVM's `mma` takes them."""
        if instruction.is_tf32:
            rounding = 'llvm.inline_asm "cvt.rna.tf32.f32 $0, $1;", "=r,f" {} : (f32) -> i32'
            return [self.pure(rounding.format(y), "i32", 0, y) for y in self.unpack(x)]
        if x.element == "f16":
            return [self.shuffle(x, x, [i, i + 1]) for i in range(0, x.lanes, 2)]
        return self.unpack(self.reinterpret(x, "i32"))

    def _mma_sync(self, instruction: Instruction, a: Value, b: Value, c: Value) -> Value:
        given = [*self._words(a, instruction), *self._words(b, instruction), *self.unpack(c)]
        shape = "".join(f"{letter}{instruction.size(letter)}" for letter in "mnk")
        name = f"llvm.nvvm.mma.{shape}.row.col.{_MMA_TYPES[instruction.dtype.name]}"
        kind = f"!llvm.struct<({', '.join([c.element] * c.lanes)})>"
        types = f"({', '.join(x.type for x in given)}) -> {kind}"
        whole = self.fixed(f'llvm.call_intrinsic "{name}"({listed(given)}) : {types}', kind)
        return self.pack(self._members(whole, c.element, c.lanes))

    def multiply(
        self, instruction: Instruction, a: Value, b: Value, c: Value, *scales: Value
    ) -> Value:
        if instruction.kind == "mma.sync":
            return self._mma_sync(instruction, a, b, c)
        element = _ELEMENTS.get(instruction.dtype.name, instruction.dtype.name)
        a, b = (self.reinterpret(x, element) for x in (a, b))
        if scales:
            x, y = (self.convert("bitcast", scale, "f8E8M0FNU") for scale in scales)
            types = ", ".join(value.type for value in (x, a, y, b, c))
            text = f"amdgpu.scaled_mfma 16x16x128 ({x}[0] * {a}) * ({y}[0] * {b}) + {c} : {types}"
        else:
            types = ", ".join(value.type for value in (a, b, c))
            text = f"amdgpu.{instruction.kind} {instruction.shape} {a} * {b} + {c} : {types}"
        return self.fixed(text, c.element, c.lanes)
