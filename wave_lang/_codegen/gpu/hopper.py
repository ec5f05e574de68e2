"""The code of `wgmma`, TMA and mbarriers, which is inline PTX.

A matmul is one block of assembly from its fence to its wait, so that LLVM cannot touch its
registers meanwhile, unless it is left in flight. Without a producer, thread 0 starts each copy
under a predicate, so no wave diverges.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from torch.fx import Node

from wave_lang._codegen.gpu import guards
from wave_lang._codegen.gpu.hardware import WARPGROUP_ROWS, WARPGROUP_THREADS, byte_size
from wave_lang._codegen.gpu.kernel import MBARRIERS
from wave_lang._codegen.gpu.layout import Layout, Point, group, layout_of
from wave_lang._codegen.gpu.ops import Release, TmaCopy, TmaWait, WarpgroupMultiply
from wave_lang._codegen.gpu.thread import Registers, Thread
from wave_lang._codegen.gpu.tma import MOST_EXTENT, maps_of
from wave_lang._codegen.mlir.code import Value
from wave_lang._ir import index
from wave_lang._ir.graph import op_of, operands_of
from wave_lang._ir.index import Expr

_SWIZZLES = {128: 1, 64: 2, 32: 3}
"""As a descriptor numbers them, by the bytes in a panel's row."""
_EVEN_REGISTERS, _PRODUCERS_REGISTERS, _CONSUMERS_REGISTERS = 168, 40, 232
"""Of each thread of three warpgroups: at first, and once the producer's has given some up."""


def completed(ptx: str, maps: int) -> str:
    """With what IREE cannot declare: tensor maps, and the registers that `setmaxnreg` shares."""
    more = "".join(f",\n\t.param .align 64 .b8 tensor_map_{i}[128]" for i in range(maps))
    limit = f"\n.maxnreg {_EVEN_REGISTERS}" * ("setmaxnreg" in ptx)
    return re.sub(r"(\.entry \w+\([^)]*?)(\s*\))", rf"\1{more}\2{limit}", ptx, count=1)


class Hopper:
    def __init__(self, thread: Thread, base: Expr) -> None:
        """`base` is the address in shared memory from which the kernel's places count."""
        self.thread, self.code, self.kernel, self.base = thread, thread.code, thread.kernel, base
        self.maps = maps_of(self.kernel)
        self.phases = {name: self.code.constant(0, "i32") for name in self.maps}
        """For each tile, a bit for each copy of it: the parity of the phase that ends next.

        For a ring, its uses so far, which count twice round its copies.
        """
        self.slots: dict[str, Expr] = {}
        """For each ring, the copy that its wait was for."""

    def _word(self, x: Expr | int) -> Value:
        return self.code.convert("index_cast", self.code.index(x), "i32")

    @cached_property
    def _is_first(self) -> Value:
        """Whether it is the thread that starts copies."""
        return self.code.compare(
            "eq", self.code.thread, self.kernel.threads * bool(self.kernel.rings)
        )

    def _address(self, name: str, slot: Expr) -> Expr:
        tile = self.kernel.shared[name]
        start = self.base + self.kernel.places[name].offset
        return start + slot % tile.copies * (tile.bytes // tile.copies)

    def _mbarrier(self, name: str, slot: Expr, is_empty: bool = False) -> Value:
        """That which says that the copy is full, or else that it is empty."""
        tiles = self.kernel.shared
        before = sum(tiles[x].copies for x in itertools.takewhile(name.__ne__, self.maps))
        place = self.kernel.places[MBARRIERS]
        start = self.base + place.offset + place.size // 2 * is_empty
        return self._word(start + (slot % tiles[name].copies + before) * 8)

    def fence(self) -> None:
        self.code.assembly(["fence.proxy.async.shared::cta"])

    def begin(self) -> None:
        """A copy is full once the announced bytes have come, and empty once each wave says so."""
        counts = [1, *[self.kernel.threads // self.kernel.gpu.lanes] * bool(self.kernel.rings)]
        for name, (is_empty, count) in itertools.product(self.maps, enumerate(counts)):
            for slot in range(self.kernel.shared[name].copies):
                inputs = self._is_first, self._mbarrier(name, index.wrap(slot), bool(is_empty))
                self.code.assembly([f"@$0 mbarrier.init.shared::cta.b64 [$1], {count}"], inputs)
        self.fence()
        self.code.barrier(tensors=False)

    def part(self, produce: Callable[[], None], consume: Callable[[], None]) -> None:
        code, threads = self.code, self.kernel.threads

        def keep(way: str, registers: int) -> None:
            if threads > WARPGROUP_THREADS:
                code.assembly([f"setmaxnreg.{way}.sync.aligned.u32 {registers}"])

        def producer() -> None:
            keep("dec", _PRODUCERS_REGISTERS)
            code.branch(self._is_first, produce)

        def consumers() -> None:
            keep("inc", _CONSUMERS_REGISTERS)
            code.consumers = threads
            consume()

        code.branch(code.compare("sge", code.thread, threads), producer, consumers)

    def _uses(self, name: str) -> Expr:
        return self.code.variable(self.code.to_index(self.phases[name]))

    def _take_next(self, name: str, is_empty: bool) -> Expr:
        """Waits for a ring's next copy. A new mbarrier acts as if a phase of parity 1 had ended."""
        code, uses, copies = self.code, self._uses(name), self.kernel.shared[name].copies
        parity = self._word((uses // copies + is_empty) % 2)
        self._await(self._mbarrier(name, uses, is_empty), parity)
        following = code.op("arith.addi", self.phases[name], 1)
        self.phases[name] = code.select(
            code.compare("eq", following, 2 * copies), code.constant(0, "i32"), following
        )
        return uses

    def release(self, op: Release) -> None:
        code, copies = self.code, self.kernel.shared[op.tile].copies
        slot = self._uses(op.tile) + 2 * copies - 1 - op.age
        is_chosen = code.compare(
            "eq", code.op("arith.andi", code.thread, self.kernel.gpu.lanes - 1), 0
        )
        if op.when != index.ONE:
            is_chosen = code.op("arith.andi", is_chosen, code.holds(op.when))
        lines = ["bar.warp.sync -1", "@$0 mbarrier.arrive.shared::cta.b64 _, [$1]"]
        code.assembly(lines, [is_chosen, self._mbarrier(op.tile, slot, is_empty=True)])

    def copy(self, node: Node, op: TmaCopy) -> None:
        thread, code, tile = self.thread, self.code, self.kernel.shared[op.tile]
        if self.kernel.rings:
            op = replace(op, slot=self._take_next(op.tile, is_empty=True))
        own, mbarrier = self.maps[op.tile], self._mbarrier(op.tile, op.slot)
        expect = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], {tile.bytes // tile.copies}"
        code.assembly([f"@$0 {expect}"], [self._is_first, mbarrier])
        number = list(self.maps).index(op.tile)
        text = f'"cvta.param.u64 $0, tensor_map_{number};", "=l" : () -> i64'
        pointer = code.pure(f"llvm.inline_asm {text}", "i64", 0)
        corner = ", ".join(f"${4 + i}" for i in range(len(own.axes)))
        line = (
            f"@$0 cp.async.bulk.tensor.{len(own.axes)}d.shared::cluster.global"
            f".mbarrier::complete_tx::bytes [$1], [$2, {{{corner}}}], [$3]"
        )
        steps = [*[1] * (len(tile.dims) - 2), max(own.box[1:]), tile.panel]
        for offsets in itertools.product(*map(range, itertools.repeat(0), tile.sizes, steps)):
            point = dict(zip(tile.dims, offsets, strict=True))
            values = thread.variables(Layout(()), point, operands_of(node))
            at = [self._coordinate(op.index[axis].substitute(values)) for axis in own.axes]
            if mask := thread.mask(guards.split(op.when), values):
                at[-1] = code.select(mask, at[-1], MOST_EXTENT)  # where all is zeros
            to = self._address(op.tile, op.slot) + tile.offset(offsets) * byte_size(tile.dtype)
            code.assembly([line], [self._is_first, self._word(to), pointer, mbarrier, *at])

    def _coordinate(self, at: Expr) -> Value:
        return self._word(index.minimum(index.maximum(at, -MOST_EXTENT), MOST_EXTENT))

    def _await(self, mbarrier: Value, parity: Value) -> None:
        test = "again: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1"
        self.code.assembly([".reg .pred done", test, "@!done bra again"], [mbarrier, parity])

    def wait(self, op: TmaWait) -> None:
        code, bits = self.code, self.phases[op.tile]
        if self.kernel.rings:
            self.slots[op.tile] = self._take_next(op.tile, is_empty=False)
            return
        slot = self._word(op.slot % self.kernel.shared[op.tile].copies)
        parity = code.op("arith.andi", code.op("arith.shrui", bits, slot), 1)
        self._await(self._mbarrier(op.tile, op.slot), parity)
        self.phases[op.tile] = code.op("arith.xori", bits, code.op("arith.shli", 1, slot))

    def settled(
        self, carried: Sequence[Value], counts: Sequence[int], yielded: Sequence[Node]
    ) -> list[Value]:
        """A loop's results once its `wgmma` has ended. Each of its tiles has so many vectors."""
        code, found = self.code, list(carried)
        own = next(i for i, x in enumerate(yielded) if isinstance(op_of(x), WarpgroupMultiply))
        place = slice(sum(counts[:own]), sum(counts[: own + 1]))
        totals = [x for vector in found[place] for x in code.unpack(vector)]
        names = ", ".join(f"${i}" for i in range(len(totals)))  # for the simulator
        line = f"wgmma.wait_group.sync.aligned 0 /* {names} */"
        done = iter(code.assembly([line], (), len(totals), totals))
        found[place] = (code.pack([next(done) for _ in range(x.lanes or 1)]) for x in found[place])
        return found

    def _descriptor(self, name: str, slot: Expr, warpgroups: Layout, point: Point, k: str) -> Value:
        """Of the matrix that begins at this point, plus the warpgroup's part of each coordinate."""
        code, tile, size = self.code, self.kernel.shared[name], 2
        parts = [self.thread.part(warpgroups, dim) for dim in tile.dims]
        address = code.index(self._address(name, slot) + tile.offset(parts) * size)
        start = code.op("arith.andi", code.op("arith.shrui", address, 4), 0x3FFF)
        # From one panel to the next, which 16 along k never need, and from 8 rows to the next 8.
        leading = 1 if tile.dims[-1] == k else tile.panel_elements * size // 16
        stride = 8 * tile.panel * size // 16
        fields = _SWIZZLES[tile.panel * size] << 62 | stride << 32 | leading << 16
        fields += tile.offset([point[dim] for dim in tile.dims]) * size // 16
        signed = fields - (fields >> 63 << 64)
        return code.op("arith.addi", code.convert("index_cast", start, "i64"), signed)

    def multiplied(self, node: Node, op: WarpgroupMultiply) -> Registers:
        (m, n, _), layout, found = op.axes, layout_of(node), Registers(op.dims)
        corners = [
            x for x in self.thread.points(node) if x[m] % WARPGROUP_ROWS == 0 == x[n] % op.width
        ]
        for corner in corners:
            starts = ({**corner, n: corner[n] + i} for i in range(0, op.width, 8))
            points = [x for start in starts for x in group(start, [(n, 1), (m, 8)])]
            warpgroups = Layout((*[None] * 7, *layout.bits[7:]))
            pending = 0 if op.is_awaited else len(corners)
            found.fill(points, self._block(node, op, warpgroups, points, pending))
        return found

    def _block(
        self,
        node: Node,
        op: WarpgroupMultiply,
        warpgroups: Layout,
        points: Sequence[Point],
        pending: int,
    ) -> list[Value]:
        """The instructions along k for one block of the result. So many blocks may be `pending`."""
        code, registers, (m, _, k) = self.code, self.thread.registers, op.axes
        *held, acc = operands_of(node)
        first, inputs = [registers[acc][point] for point in points], list[Value]()
        is_zero = set(first) == {code.constant(0, "f32")}

        def operand(x: Value) -> str:
            inputs.append(x)
            return f"${len(first) + len(inputs) - 1}"

        def matrix(name: str, slot: Expr, point: Point) -> str:
            if name:
                return operand(
                    self._descriptor(name, self.slots.get(name, slot), warpgroups, point, k)
                )
            own = code.pack([registers[held[0]][x] for x in group(point, [(k, 1), (m, 8), (k, 8)])])
            return f"{{{', '.join(map(operand, code.unpack(code.reinterpret(own, 'i32'))))}}}"

        dtype, totals = op.instruction.dtype, ", ".join(f"${i}" for i in range(len(first)))
        name = f"wgmma.mma_async.sync.aligned.m64n{op.width}k16.f32.{dtype}.{dtype} {{{totals}}}"
        transposed = [str(int(self.kernel.shared[x].dims[-1] != k)) for x in op.tiles if x]
        lines = ["wgmma.fence.sync.aligned"]
        for depth in range(0, self.kernel.dimensions[k].tile, 16):
            matrices = map(matrix, op.tiles, op.slots, [{**points[0], k: depth}] * 2)
            adds = str(int(depth > 0 or not is_zero))
            lines.append(", ".join([name, *matrices, adds, "1", "1", *transposed]))
        lines += "wgmma.commit_group.sync.aligned", f"wgmma.wait_group.sync.aligned {pending}"
        return code.assembly(lines, inputs, len(first), () if is_zero else first)
