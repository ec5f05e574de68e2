"""Privatises atomics: a workgroup combines into a copy of its own, and merges that in at its end.

That pays where a workgroup has more elements than the tensor has, as in a histogram.
"""

from __future__ import annotations

from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.passes.building import KernelRewriter
from wave_lang._ir import dtypes, index, ops
from wave_lang._ir import functions as f
from wave_lang._ir.graph import op_as, op_of, walk
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Buffer, Dense

_REDUCTIONS = {x.combine: x for x in (f.SUM, f.MAX, f.MIN)}


def private_memories(kernel: Kernel) -> dict[str, ops.Atomic]:
    """The tensors that only get atomics of one kind, in an order that nothing can see."""
    accesses = {x: op for x in walk(kernel.body) if isinstance(op := op_of(x), ops.Access)}
    if any(op.volatile or (op.writes and node.users) for node, op in accesses.items()):
        return {}
    found = {}
    for name, buffer in kernel.buffers.items():
        own = [op for op in accesses.values() if op.memory == name]
        functions = {op.function if isinstance(op, ops.Atomic) else None for op in own}
        is_one_kind = len(functions) == 1 and functions <= _REDUCTIONS.keys()
        is_plain = buffer.layout == Dense() and buffer.dims and buffer.dtype not in dtypes.EIGHT_BIT
        if is_one_kind and is_plain and not all(op.is_permutation for op in own):
            assert isinstance(own[0], ops.Atomic)
            found[name] = own[0]
    return found


def pays(kernel: Kernel, room: int) -> Expr:
    """Needs final tiles. Whether each copy fits in `room` elements, and is worth merging."""
    holds = index.ONE
    for name, op in private_memories(kernel).items():
        size = index.product(kernel.buffers[name].shape)
        dims = (kernel.dimensions[dim] for dim in op.dims)
        work = index.product(
            x.extent if x.axis is None else index.minimum(x.extent, x.tile) for x in dims
        )
        holds *= index.less(size, index.minimum(work, room + 1))
    return holds


def privatise(kernel: Kernel, room: int) -> Kernel:
    """Needs final tiles and lanes, and tensors of at most `room` elements."""
    privatiser = _Privatiser(kernel, room)
    privatiser.run(kernel.body)
    privatiser.merge()
    bins = (x.dims[0] for x in privatiser.copies.values())
    return replace(privatiser.built(), lanes=(*kernel.lanes, *bins))


class _Privatiser(KernelRewriter[Kernel]):
    def __init__(self, kernel: Kernel, room: int) -> None:
        super().__init__(kernel)
        self.atomics, self.copies = private_memories(kernel), dict[str, Buffer]()
        for name, op in self.atomics.items():
            size = index.product(kernel.buffers[name].shape)
            bins = self.new_dimension(name, max(size.value or room, 1))
            self.copies[name] = self.allocate(name, (bins,), dtypes.widened(op.dtype))
            self.add(self._whole(name).as_write(), self._identity(name))

    def _identity(self, name: str) -> Node:
        dtype = self.copies[name].dtype
        return self.constant(_REDUCTIONS[self.atomics[name].function].identity(dtype), dtype)

    def _whole(self, name: str) -> ops.Access:
        copy, size = self.copies[name], index.product(self.kernel.buffers[name].shape)
        bounds = ((copy.dims[0], size),)
        return ops.Access(copy.name, copy.dtype, copy.dims, self.at(copy), bounds, in_range=True)

    def visit(self, node: Node, operands: list[Node]) -> Node:
        if getattr(op_of(node), "memory", None) not in self.copies:
            return self.copy(node, op_of(node), operands)
        op = op_as(ops.Atomic, node)
        tensor, copy = self.kernel.buffers[op.memory], self.copies[op.memory]
        at, when = index.ZERO, op.when
        for position, size in zip(op.index, tensor.shape, strict=True):
            at = position + size * at
            when *= index.less(-1, position) * index.less(position, size)
        own = replace(op, memory=copy.name, dtype=copy.dtype, index=(at,), when=when)
        return self.add(
            replace(own, in_range=True), *operands[:-1], self.cast(operands[-1], own.dtype)
        )

    def merge(self) -> None:
        """The address runs on from the tensor's last axis through all of it."""
        for name, op in self.atomics.items():
            whole = self._whole(name)
            found = self.add(whole.as_read())
            at = (*[index.ZERO] * (len(op.index) - 1), *whole.index)
            merged = replace(whole, memory=name, dtype=op.dtype, index=at, when=ops.operand(0))
            has_changed = self.apply(f.NE, found, self._identity(name))
            self.add(merged.as_atomic(op.function), has_changed, self.cast(found, op.dtype))
