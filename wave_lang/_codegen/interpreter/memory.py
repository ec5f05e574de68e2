"""Tensors and allocations as the interpreter sees them, and the mistakes that it reports."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from wave_lang._ir import dtypes, encodings, ops
from wave_lang._ir.graph import location_of, op_as
from wave_lang._ir.kernel import Kernel
from wave_lang.errors import KernelWarning


@dataclass(frozen=True)
class Elements:
    """Those that an access touches, as flat lists."""

    address: Tensor
    workgroup: Tensor


class Memory:
    """A store replaces its tensor, so the arguments stay as they are until the kernel ends."""

    def __init__(self, kernel: Kernel, tensors: Mapping[str, Tensor]) -> None:
        self.kernel, self.tensors = kernel, dict(tensors)
        self._writer: dict[str, Tensor] = {}
        """For each element, the last workgroup to write it, or -1."""
        self._reported: set[tuple[Node, str]] = set()

    def allocate(self, workgroups: int) -> None:
        """New allocations, each with a leading axis for this many workgroups."""
        for buffer in self.kernel.allocations:
            shape = [workgroups, *(size.offset for size in buffer.shape)]
            self.tensors[buffer.name] = encodings.nearest(torch.zeros(shape), buffer.dtype)
            self._writer[buffer.name] = torch.full(shape, -1).view(-1)

    def report(self, node: Node, kind: str, problem: str, cure: str) -> None:
        """Warns at the user's line, once in a call for each operation and kind."""
        if (node, kind) not in self._reported:
            self._reported.add((node, kind))
            at = location_of(node)
            file, line = (at.file, at.line) if at else (self.kernel.name, 0)
            warnings.warn_explicit(f"{problem}\n  Fix: {cure}", KernelWarning, file, line)

    def _place(self, op: ops.Access, address: Tensor) -> str:
        position = torch.unravel_index(address, self.tensors[op.memory].shape)
        is_allocation = op.memory not in self.kernel.buffers
        return f"{op.memory}{[int(i) for i in position[is_allocation:]]}"

    def load(self, node: Node, at: Elements) -> Tensor:
        op = op_as(ops.Access, node)
        if op.memory not in self.kernel.buffers:
            unwritten = at.address[self._writer[op.memory][at.address] < 0]
            if unwritten.numel():
                problem = f"{op.name} of {self._place(op, unwritten[0])}, which nothing has written"
                self.report(node, "unwritten", problem, "write the allocation first")
        return self.tensors[op.memory].reshape(-1)[at.address]

    def _replace(self, name: str, address: Tensor, values: Tensor) -> None:
        old = self.tensors[name]
        self.tensors[name] = old.reshape(-1).index_put((address,), values).view(old.shape)

    def store(self, node: Node, at: Elements, values: Tensor) -> None:
        op = op_as(ops.Write, node)
        before = self.tensors[op.memory].reshape(-1)
        self._replace(op.memory, at.address, values)
        if op.memory not in self._writer:
            self._writer[op.memory] = torch.full(before.shape, -1)
        writer = self._writer[op.memory]
        earlier = writer[at.address]
        writer.scatter_reduce_(0, at.address, at.workgroup, "amin", include_self=False)
        if self.kernel.waits:
            return  # such workgroups take turns on purpose
        # The lowest workgroup stands for those that write an element together.
        first = writer[at.address]
        is_first = at.workgroup == first
        rivals = _differ(before[at.address], values) & (earlier >= 0) & (earlier != first)
        if not is_first.all():
            firsts = before.index_put((at.address[is_first],), values[is_first])
            together = _differ(firsts[at.address], values) & ~is_first
            earlier, rivals = torch.where(together, first, earlier), rivals | together
        for i in rivals.nonzero()[:1, 0]:
            self.report(
                node,
                "race",
                f"workgroups {int(earlier[i])} and {int(at.workgroup[i])} write different values "
                f"to {self._place(op, at.address[i])}",
                "give each workgroup its own elements, or combine them with tkw.atomic_add",
            )

    def combine(self, node: Node, at: Elements, values: Tensor) -> Tensor:
        """The elements take their turns in order. Returns what each one found."""
        op = op_as(ops.Atomic, node)

        def combined(a: Tensor, b: Tensor) -> Tensor:
            return encodings.nearest(op.function.on(op.dtype)(a, b), op.dtype)

        address, order = at.address.sort(stable=True)
        start, totals = self.load(node, at)[order], values[order]
        distance = 1
        while (same := address[distance:] == address[:-distance]).any():
            joined = combined(totals[:-distance], totals[distance:])
            totals = torch.cat([totals[:distance], torch.where(same, joined, totals[distance:])])
            distance *= 2
        after = combined(start, totals)
        is_first = address.diff(prepend=address[:1] - 1) != 0
        is_last = is_first.roll(-1)
        self._replace(op.memory, address[is_last], after[is_last])
        return torch.where(is_first, start, after.roll(1))[order.argsort()]

    def swap(self, node: Node, at: Elements, values: Tensor, expected: Tensor) -> Tensor:
        """In rounds, each up to the first element at every address that finds what it expects."""
        op = op_as(ops.Atomic, node)
        bits = dtypes.integer_like(op.dtype)
        assert bits is not None
        found, turns = torch.empty_like(values), torch.arange(len(values))
        _, cell = at.address.unique(return_inverse=True)
        while len(turns):
            now = self.load(node, Elements(at.address[turns], at.workgroup[turns]))
            winners = turns[encodings.bitcast(now, op.dtype, bits) == expected[turns]]
            first = torch.full_like(cell, len(cell)).scatter_reduce(
                0, cell[winners], winners, "amin"
            )
            found[turns], winners = now, winners[first[cell[winners]] == winners]
            self._replace(op.memory, at.address[winners], values[winners])
            turns = turns[turns > first[cell[turns]]]
        return found


def _differ(a: Tensor, b: Tensor) -> Tensor:
    return (a != b) & ((a == a) | (b == b))
