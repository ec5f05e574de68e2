"""Runs a batch of workgroups in lockstep, with a mask for the threads that a branch leaves out.

Lockstep would hide a race, so it is the history of each cell that finds those, and not the results.
"""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wave_lang._codegen.gpu.simulator import instructions, waves
from wave_lang._codegen.gpu.simulator.arithmetic import Array, dtype_of, rule_for, where
from wave_lang._codegen.gpu.simulator.copies import Copies
from wave_lang._codegen.gpu.simulator.formats import TensorMap
from wave_lang._codegen.gpu.simulator.hopper import SHARED_BASE, Hopper, registers_of
from wave_lang._codegen.gpu.simulator.memory import OURS, PHASES, THREADS, Access, Memory, fault
from wave_lang._codegen.gpu.simulator.producer import Producer
from wave_lang._codegen.gpu.simulator.program import Block, Operation, Program
from wave_lang.errors import CompileError

_NO_EFFECT = {"amdgpu.sched_barrier", "rocdl.s.setprio", "llvm.fence"}
# By MLIR's numbers for addf, addi and mins.
_ATOMICS: dict[int, Callable[[Array, Array], Array]] = {
    0: np.add,
    1: np.add,
    3: lambda a, b: np.broadcast_to(b, a.shape),
    6: np.maximum,
    7: lambda a, b: np.where((a < b) == ((a < 0) == (b < 0)), b, a),  # unsigned
    10: np.minimum,
    11: lambda a, b: np.where((a < b) == ((a < 0) == (b < 0)), a, b),
}
_ENDS = {"scf.yield", "scf.condition", "memref.atomic_yield"}


@dataclass(frozen=True)
class Launch:
    program: Program
    tensors: Sequence[Memory]
    constants: Sequence[int]
    columns: int
    """The size of the grid's first axis."""
    rules: dict[Operation, Any]
    maps: Sequence[TensorMap]


@dataclass(frozen=True)
class _View:
    memory: Memory
    dtype: np.dtype[np.generic]
    size: int
    offset: int = 0
    """In bytes."""


class Machine:
    last_barrier: Operation

    def __init__(self, launch: Launch, workgroups: range, pause: Callable[[], None]) -> None:
        self.launch, self.pause, self.lanes = launch, pause, launch.program.lanes
        self.ids = np.array(workgroups)[:, None]
        self.shape = len(workgroups), launch.program.threads
        self.values: dict[int, Any] = {}
        self.active = np.ones(self.shape, bool)
        self.phases = dict.fromkeys((False, True), self.ids[:, 0] * PHASES)
        self.copies = Copies(self.shape)
        self.lag = np.zeros(self.shape, int)
        """The barriers that a thread has passed, beyond those that all of its workgroup have."""
        self.hopper: Hopper | None = None
        self.producer: Producer | None = None

    def run(
        self, block: Block, arguments: Sequence[Array] = (), mask: Array | None = None
    ) -> list[Any]:
        values, rules, outer = self.values, self.launch.rules, self.active
        values.update(zip(block.arguments, arguments, strict=True))
        self.active, ending = outer if mask is None else mask, []
        for op in block.operations:
            operands = [values[number] for number in op.operands]
            if op not in rules:
                rules[op] = rule_for(op)
            if rule := rules[op]:
                values[op.results[0]] = rule(*operands)
            elif op.name in _ENDS:
                ending = operands
            elif op.name not in _NO_EFFECT:
                method = getattr(self, "_" + op.name.replace(".", "_"), None)
                if method is None:
                    raise CompileError(f"the simulator has no rule for {op.name}")
                values.update(zip(op.results, method(op, *operands) or (), strict=False))
        self.active = outer
        return ending

    def _full(self, x: Array) -> Array:
        return np.broadcast_to(x, (*self.shape, *x.shape[2:]))

    # Ids and arguments

    def _gpu_thread_id(self, op: Operation) -> list[Array]:
        return [np.arange(self.shape[1])[None]]

    def _gpu_block_id(self, op: Operation) -> list[Array]:
        row, column = np.divmod(self.ids, self.launch.columns)
        return [column if op.attributes["dimension"].rstrip(">").endswith("x") else row]

    def _gpu_grid_dim(self, op: Operation) -> list[Array]:
        return [np.array([[self.launch.columns]])]

    def _hal_interface_constant_load(self, op: Operation) -> list[Array]:
        return [np.array([[self.launch.constants[op.attributes["ordinal"]]]], "u4").view("i4")]

    def _hal_interface_binding_subspan(self, op: Operation, *_: Array) -> list[_View]:
        memory = self.launch.tensors[op.attributes["binding"]]
        return [_View(memory, dtype_of(op.types[0].element), len(memory.cells))]

    # Control flow

    def _scf_if(self, op: Operation, condition: Array) -> list[Array]:
        masks = self.active & condition, self.active & ~condition
        if (
            self.hopper
            and self.hopper.has_producer
            and not self.producer
            and op.regions[1].operations
        ):
            self._run_side_by_side(op.regions, masks)
            return []
        taken = [
            self.run(x, (), mask) for x, mask in zip(op.regions, masks, strict=True) if mask.any()
        ]
        return (
            taken[0]
            if len(taken) == 1
            else [where(condition, *x) for x in zip(*taken, strict=True)]
        )

    def _run_side_by_side(self, blocks: Sequence[Block], masks: Sequence[Array]) -> None:
        """The first is the producer's, which has a machine of its own."""
        other = copy.copy(self)
        with Producer(lambda: other.run(blocks[0], (), masks[0])) as producer:
            self.producer = other.producer = producer
            producer.resume()
            self.run(blocks[1], (), masks[1])

    def _step(self, block: Block, mask: Array, given: list[Array], old: list[Array]) -> list[Array]:
        new = self.run(block, given, mask)
        return new if mask.all() else [where(mask, *x) for x in zip(new, old, strict=True)]

    def _scf_for(
        self, op: Operation, at: Array, end: Array, step: Array, *first: Array
    ) -> list[Array]:
        state = list(first)
        while (mask := self.active & (at < end)).any():
            state, at = self._step(op.regions[0], mask, [at, *state], state), at + step
        return state

    def _scf_while(self, op: Operation, *first: Array) -> list[Array]:
        state, mask = list(first), self.active
        while True:
            goes_on, *passed = self.run(op.regions[0], state, mask)
            if not (mask := mask & goes_on).any():
                return passed
            state = self._step(op.regions[1], mask, passed, state)
            self.pause()

    def _barrier(self, op: Operation, shared: bool, tensors: bool, threads: int = 0) -> None:
        """A wave of CDNA's may be one barrier behind the others: its hardware only counts them."""
        threads, by_wave = threads or self.shape[1], self.active.reshape(-1, self.lanes)
        may_lag = self.lanes == 64 and (by_wave.any(1) == by_wave.all(1)).all()
        counts = self.lag + self.active
        passed = counts[:, :threads].min(1)
        self.lag = (counts - passed[:, None]).clip(0)
        for count in self.active.sum(1)[self.lag.max(1) > may_lag]:
            problem = f"a divergent barrier: only {count} of {threads} threads reach it"
            raise fault(op, problem, OURS)
        self.last_barrier = op
        for is_shared, is_covered in ((True, shared), (False, tensors)):
            self.phases[is_shared] = self.phases[is_shared] + passed * is_covered

    def _gpu_barrier(self, op: Operation) -> None:
        spaces = op.attributes.get("address_spaces", "workgroup global")
        self._barrier(op, "workgroup" in spaces, "global" in spaces)

    def _rocdl_readfirstlane(self, op: Operation, x: Array) -> list[Array]:
        return [self._by_wave(op, [x])[0][:, :1].repeat(self.lanes, 1).reshape(self.shape)]

    def _spirv_ControlBarrier(self, op: Operation) -> None:
        fenced = op.attributes["memory_semantics"]
        self._barrier(op, "WorkgroupMemory" in fenced, "UniformMemory" in fenced)

    # Waves

    def _by_wave(self, op: Operation, operands: Sequence[Array]) -> list[Array]:
        active = self.active.reshape(-1, self.lanes)
        if (active.any(1) != active.all(1)).any():
            raise fault(op, f"only some lanes of a wave reach this {op.name}", OURS)
        return [self._full(x).reshape(-1, self.lanes, *x.shape[2:]) for x in operands]

    def _amdgpu_mfma(self, op: Operation, *operands: Array) -> Sequence[object]:
        return [waves.multiply(op, self._by_wave(op, operands)).reshape(*self.shape, -1)]

    _amdgpu_wmma = _amdgpu_scaled_mfma = _amdgpu_mfma

    def _llvm_call_intrinsic(self, op: Operation, *operands: Array) -> Sequence[object]:
        found = instructions.of_words(op, self._by_wave(op, operands))
        return [[x.reshape(self.shape) for x in found]]

    def _gpu_shuffle(self, op: Operation, x: Array, offset: Array, width: Array) -> list[Array]:
        return [waves.shuffle(op, *self._by_wave(op, [x, offset])).reshape(self.shape)]

    def _nvgpu_ldmatrix(self, op: Operation, view: _View, at: Array) -> list[Array]:
        count, width = op.attributes["numTiles"], 16 // view.dtype.itemsize
        mask = self.active & (np.arange(self.shape[1]) % self.lanes < 8 * count)
        (rows,) = self._by_wave(op, [self._load(op, view, at, width, 16, mask)])
        return [
            waves.deal_matrices(rows, count, op.attributes["transpose"]).reshape(*self.shape, -1)
        ]

    # Memory

    def _memref_alloc(self, op: Operation) -> list[_View]:
        (size,), dtype = op.types[0].shape, dtype_of(op.types[0].element)
        views = (x for x in self.launch.program.body.operations if x.operands[:1] == op.results)
        cell = min(
            (dtype_of(x.types[0].element).itemsize for x in views if x.name == "memref.view"),
            default=dtype.itemsize,
        )
        cells = np.zeros(self.shape[0] * -(-size * dtype.itemsize // 16) * 16 // cell, f"u{cell}")
        return [_View(Memory("shared memory", cells, is_shared=True), dtype, size)]

    def _memref_view(self, op: Operation, block: _View, offset: Array) -> list[_View]:
        (size,), dtype = op.types[0].shape, dtype_of(op.types[0].element)
        if offset.item() + size * dtype.itemsize > block.size:
            raise fault(op, "an address out of range: this view overhangs shared memory", OURS)
        return [_View(block.memory, dtype, size, offset.item())]

    def _access(
        self, op: Operation, view: _View, at: Array, width: int, alignment: int, mask: Array
    ) -> Access:
        memory, size = view.memory, view.dtype.itemsize
        workgroups, threads = np.nonzero(mask)
        first = self._full(at)[mask]
        for stray in first[(first < 0) | (first > view.size - width)][:1]:
            problem = f"an address out of range: element {stray} of {view.size} in {memory.name}"
            raise fault(op, problem, OURS)
        start = first * size + view.offset
        if ((start + (0 if memory.is_shared else memory.cells.ctypes.data)) % alignment).any():
            raise fault(op, f"an address in {memory.name} is no multiple of {alignment}", OURS)
        start //= memory.cells.itemsize
        if memory.is_shared:
            start += workgroups * (len(memory.cells) // self.shape[0])
        cells = start[:, None] + np.arange(width * size // memory.cells.itemsize)
        phases = self.phases[memory.is_shared][workgroups] + self.lag[mask] * memory.is_shared
        stamps = phases * THREADS + threads
        return Access(op, cells, stamps[:, None])

    def _load(
        self, op: Operation, view: _View, at: Array, width: int, alignment: int, mask: Array
    ) -> Array:
        found = np.zeros((*self.shape, width), view.dtype)
        access = self._access(op, view, at, width, alignment, mask)
        found[mask] = view.memory.load(access, "atomic" in op.name).view(view.dtype)
        return found

    def _cells(self, view: _View, x: Array, mask: Array) -> Array:
        values = self._full(x if x.ndim == 3 else x[..., None])[mask]
        return np.ascontiguousarray(values).view(view.memory.cells.dtype)

    def _vector_load(self, op: Operation, view: _View, at: Array) -> list[Array]:
        shape, alignment = op.types[0].shape, op.attributes.get("alignment", 1)
        found = self._load(op, view, at, math.prod(shape), alignment, self.active)
        return [found if shape else found[..., 0]]

    def _vector_store(self, op: Operation, x: Array, view: _View, at: Array) -> None:
        width, alignment = math.prod(x.shape[2:]), op.attributes.get("alignment", 1)
        access = self._access(op, view, at, width, alignment, self.active)
        view.memory.store(access, self._cells(view, x, self.active))

    _memref_load, _memref_store = _vector_load, _vector_store

    def _atomic(
        self, op: Operation, view: _View, at: Array, change: Callable[[Array], Array]
    ) -> list[Array]:
        """In rounds, in each of which a cell has one thread."""
        waiting, found = self.active.copy(), np.zeros(self.shape, view.dtype)
        while waiting.any():
            cells = self._access(op, view, at, 1, 1, waiting).cells[:, 0]
            now = np.zeros_like(waiting)
            now.flat[np.flatnonzero(waiting)[np.unique(cells, return_index=True)[1]]] = True
            found = np.where(now, self._load(op, view, at, 1, 1, now)[..., 0], found)
            access = self._access(op, view, at, 1, 1, now)
            view.memory.store(access, self._cells(view, change(found), now), is_atomic=True)
            waiting &= ~now
        return [found]

    def _memref_atomic_rmw(self, op: Operation, x: Array, view: _View, at: Array) -> list[Array]:
        combine = _ATOMICS[op.attributes["kind"]]
        return self._atomic(op, view, at, lambda old: combine(old, x))

    def _memref_generic_atomic_rmw(self, op: Operation, view: _View, at: Array) -> list[Array]:
        return self._atomic(op, view, at, lambda old: self.run(op.regions[0], [old])[0])

    # Hopper

    def _memref_extract_aligned_pointer_as_index(self, op: Operation, block: _View) -> list[Array]:
        self.hopper = Hopper(block.memory, self.shape, self.launch.tensors, self.launch.maps)
        return [np.array([[SHARED_BASE]])]

    def _llvm_inline_asm(self, op: Operation, *operands: Array) -> Sequence[object]:
        if len(operands) == len(op.results) == 1 and "has_side_effects" not in op.attributes:
            return [instructions.of_one_value(op, *operands)]
        if self.hopper is None:
            raise CompileError(f"the simulator has no rule for {op.attributes['asm_string'][:80]}")
        hopper, producer, text = self.hopper, self.producer, op.attributes["asm_string"]
        if named := re.search(r"bar\.sync 1, (\d+)", text):
            self._barrier(op, True, True, int(named[1]))
            return []
        registers, written = registers_of(op, operands)
        if producer and producer.is_running:
            producer.wait_until(lambda: hopper.ready(text, registers, self.active).all())
        hopper.execute(op, text, registers, self.active, self.phases[True])
        if producer and not producer.is_running and "mbarrier.arrive" in text:
            producer.resume()
        results = [registers[name] for name in written]
        return [results] if len(results) > 1 else results

    def _func_return(self, op: Operation) -> None:
        if self.lag.any():
            raise fault(self.last_barrier, "a divergent barrier: only some waves reach it", OURS)
        if self.hopper:
            self.hopper.finish()

    # Asynchronous copies

    def _begin_copy(self, op: Operation, view: _View, at: Array, values: Array) -> None:
        width = values.shape[2]
        access = self._access(op, view, at, width, width * view.dtype.itemsize, self.active)
        self.copies.begin(view.memory, access, self._cells(view, values, self.active), self.active)

    def _nvgpu_device_async_copy(
        self, op: Operation, target: _View, to: Array, source: _View, at: Array, *count: Array
    ) -> None:
        width = op.attributes["dstElements"]
        mask = self.active & (count[0] != 0) if count else self.active
        self._begin_copy(
            op, target, to, self._load(op, source, at, width, width * source.dtype.itemsize, mask)
        )

    def _nvvm_cp_async_commit_group(self, op: Operation) -> None:
        self.copies.commit(self.active)

    def _amdgpu_gather_to_lds(
        self, op: Operation, source: _View, at: Array, target: _View, to: Array
    ) -> None:
        kind = op.attributes["transferType"]
        width = int(kind[len("vector<") :].partition("x")[0]) if kind.startswith("vector") else 1
        starts = self._full(to).reshape(-1, self.lanes)
        if (starts != starts[:, :1]).any():
            raise fault(op, "the lanes of a wave give gather_to_lds different targets", OURS)
        values = self._load(op, source, at, width, 4, self.active)
        self._begin_copy(op, target, to + np.arange(self.shape[1]) % self.lanes * width, values)
        waves = self.active.reshape(-1, self.lanes).any(1)
        self.copies.commit(waves.repeat(self.lanes).reshape(self.shape))

    def _nvvm_cp_async_wait_group(self, op: Operation) -> None:
        self.copies.wait(op.attributes["n"], self.active, self.phases[True])

    def _amdgpu_memory_counter_wait(self, op: Operation) -> None:
        self.copies.wait(op.attributes["load"], self.active, self.phases[True][:, None] + self.lag)
