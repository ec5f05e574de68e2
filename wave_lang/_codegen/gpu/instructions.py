"""Chooses how each mma is done: by a matrix instruction, by scalar products, or as a reduction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.gpu import scaled
from wave_lang._codegen.gpu.addressing import contiguous_dim
from wave_lang._codegen.gpu.hardware import IS_EXACT, SCALED_FP4, Instruction
from wave_lang._codegen.gpu.kernel import GpuKernel, local_dimension
from wave_lang._codegen.gpu.ops import Multiply
from wave_lang._codegen.passes.recompute import chain_along, moved_to
from wave_lang._codegen.passes.simplify import simplify
from wave_lang._ir import dtypes, functions, index, ops
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.graph import Rewriter, op_of, operands_of, type_of, walk, without_dead_code
from wave_lang._ir.kernel import Dimension
from wave_lang._ir.types import TileType

_PART = 32


def narrow_factors(kernel: GpuKernel) -> GpuKernel:
    """Rounds the factors of an `Mma` that allows it, if that gets it a matrix instruction."""

    class Narrower(Rewriter):
        def visit(self, node: Node, operands: list[Node]) -> Node:
            op = op_of(node)
            if not (isinstance(op, ops.Mma) and (dtype := op.precision)):
                return self.copy(node, op, operands)
            for position, factor in enumerate(operands[:2]):
                if _constant(operands[2]) == 0 and (parts := _scaled(factor, dtype)):
                    operands[position], scale = parts
                    product = self.visit(node, operands)
                    return self.add(ops.Elementwise(functions.MUL), product, scale)
            found = list(map(_uncast, operands[:2]))
            are_exact = [type_of(x).dtype == dtype for x in found]
            if all(are_exact) or any(x.dtype == dtype for x in kernel.gpu.instructions):
                operands[:2] = (
                    x if is_exact else self.add(ops.Cast(dtype), wide)
                    for x, is_exact, wide in zip(found, are_exact, operands, strict=False)
                )
            return self.copy(node, op, operands)

    if not any(getattr(op_of(x), "precision", None) for x in walk(kernel.body)):
        return kernel
    return simplify(replace(kernel, body=Narrower().run(kernel.body)))


def _uncast(x: Node) -> Node:
    return operands_of(x)[0] if isinstance(op_of(x), ops.Cast) else x


def _constant(x: Node) -> float | None:
    return op.value if isinstance(op := op_of(x), ops.Constant) else None


def _scaled(factor: Node, dtype: DataType) -> Sequence[Node]:
    """A tile that the dtype holds, and the constant whose product with it would be rounded."""
    if op_of(factor) != ops.Elementwise(functions.MUL):
        return ()
    x, scale = operands_of(factor)
    rounds = 0.5 < abs(math.frexp(_constant(scale) or 1)[0]) < 1
    return (x, scale) if rounds and type_of(_uncast(x)).dtype == dtype else ()


def select_instructions(kernel: GpuKernel) -> GpuKernel:
    """Needs local coordinates. Gives a `Multiply`, or else a reduction, for each `Mma`."""
    selector = _Selector(kernel)
    body = without_dead_code(selector.run(kernel.body))
    return replace(kernel, body=body, dimensions=selector.dimensions)


class _Selector(Rewriter):
    def __init__(self, kernel: GpuKernel) -> None:
        super().__init__()
        self.kernel, self.gpu = kernel, kernel.gpu
        self.dimensions: dict[str, Dimension] = dict(kernel.dimensions)
        self.letters: dict[str, str] = {}
        """Whether a dimension has been an instruction's m or its n."""
        everything = list(map(op_of, walk(kernel.body)))
        stores = (op for op in everything if isinstance(op, ops.Store))
        self.inner = [op.dim for op in everything if isinstance(op, ops.Mma)]
        self.inner += filter(None, (contiguous_dim(kernel, op) for op in stores))
        """The dimensions that a result's registers should run along, the best first."""

    def visit(self, node: Node, operands: list[Node]) -> Node:
        op = op_of(node)
        if not isinstance(op, ops.Mma):
            return self.copy(node, op, operands)
        *ab_operands, acc = operands
        dtype = type_of(acc).dtype
        acc = self._cast(acc, dtypes.widened(dtype))
        own = [self._own_dim(op, *ab_operands), self._own_dim(op, *reversed(ab_operands))]
        if own[0] is None or own[1] is None or self.dimensions[op.dim].tile == 1:
            return self._cast(self._as_reduction(op, ab_operands, acc), dtype)
        return self._cast(self._multiply(op, ab_operands, acc, [own[0], own[1]]), dtype)

    def _cast(self, x: Node, dtype: DataType) -> Node:
        return x if type_of(x).dtype == dtype else self.add(ops.Cast(dtype), x)

    def _own_dim(self, op: ops.Mma, operand: Node, other: Node) -> str | None:
        """The longest of the dimensions along which only this operand varies."""
        own = [d for d in type_of(operand).dims if d != op.dim and d not in type_of(other).dims]
        longest = max(reversed(own), key=lambda dim: self.dimensions[dim].tile, default=None)
        return longest if longest and self.dimensions[longest].tile > 1 else None

    def _as_reduction(self, op: ops.Mma, ab_operands: list[Node], acc: Node) -> Node:
        """A gemv, which would fill one row of a matrix instruction."""
        wide = (self._cast(x, type_of(acc).dtype) for x in ab_operands)
        products = self.add(ops.Elementwise(functions.MUL), *wide)
        total = self.add(ops.Reduce(op.dim, op.limit, functions.SUM), products)
        return self.add(ops.Elementwise(functions.ADD), acc, total)

    def _multiply(self, op: ops.Mma, ab_operands: list[Node], acc: Node, own: list[str]) -> Node:
        hint, total = op.instruction or self.kernel.mma_type or "", type_of(acc).dtype
        if "GenericDot" not in hint and all(map(scaled.fits_bf16, ab_operands)):
            if SCALED_FP4 in self.gpu.instructions and total == dtypes.f32:
                changed = self.kernel.changed
                if packed := scaled.packed_operands(
                    self, self.dimensions, op, ab_operands, changed
                ):
                    ab_operands, scales, depth = packed
                    op = replace(op, dim=depth, limit=self.dimensions[depth].extent)
                    return self._oriented(op, SCALED_FP4, own, ab_operands, acc, scales)
            ab_operands = [self._cast(x, dtypes.bf16) for x in ab_operands]
            if summed := self._in_steps(op, ab_operands, acc, own):
                return summed
        instruction = self._choose(op, type_of(ab_operands[0]).dtype, total, own, hint)
        ab_operands = [self._cast(x, instruction.dtype) for x in ab_operands]
        return self._oriented(op, instruction, own, ab_operands, acc)

    def _in_steps(
        self, op: ops.Mma, ab_operands: list[Node], acc: Node, own: list[str]
    ) -> Node | None:
        """Unpacked operands need more room than their author meant, so a loop takes parts."""
        size = self.dimensions[op.dim].tile
        chain = chain_along(op.dim, ab_operands, self.kernel.changed)
        if chain is None or size % _PART or size == _PART:
            return None
        part, tile = f"{op.dim}.{_PART}", TileType(op.dims, type_of(acc).dtype)
        self.dimensions[part] = local_dimension(part, _PART)
        first = ops.step_number(part) * _PART
        with self.region() as body:
            carried, notes = self.add(ops.Carried(0, tile)), (self.location, self.notes)
            moved: dict[Node, Node] = {}
            for old in chain:
                self.follow(old)
                there = moved_to(op_of(old), op.dim, first + ops.coordinate(part))
                moved[old] = self.add(there, *(moved.get(x, x) for x in operands_of(old)))
            self.location, self.notes = notes
            limit = index.wrap(_PART) if op.limit == index.wrap(size) else op.limit - first
            step, parts = replace(op, dim=part, limit=limit), [moved.get(x, x) for x in ab_operands]
            self.add(ops.Yield(), self._multiply(step, parts, carried, own))
        steps = ops.Iterate(body, part, index.wrap(_PART), count=index.wrap(size // _PART))
        return self.add(ops.Result(0, tile), self.add(steps, acc))

    def _oriented(
        self,
        op: ops.Mma,
        instruction: Instruction,
        own: list[str],
        ab_operands: list[Node],
        acc: Node,
        scales: Sequence[Node] = (),
    ) -> Node:
        if self._letter(own, instruction) == "n":
            ab_operands, scales, own = ab_operands[::-1], scales[::-1], own[::-1]
        self.letters.update(zip(own, "mn", strict=True))
        axes, total = (own[0], own[1], op.dim), type_of(acc).dtype
        return self.add(
            Multiply(instruction, axes, op.limit, op.dims, total), *ab_operands, acc, *scales
        )

    def _letter(self, own: list[str], instruction: Instruction) -> str:
        """Whether the first operand is along m or n. Results that meet then have one layout."""
        other = {"m": "n", "n": "m"}
        if own[0] in self.letters:
            return self.letters[own[0]]
        if own[1] in self.letters:
            return other[self.letters[own[1]]]
        inner = next((dim for dim in self.inner if dim in own), own[1])
        return instruction.inner if inner == own[0] else other[instruction.inner]

    def _choose(
        self, op: ops.Mma, dtype: DataType, total: DataType, own: list[str], hint: str
    ) -> Instruction:
        """A narrow type that the target lacks is widened to one that holds all its values."""
        wider = dtypes.bf16 if dtype == dtypes.f8e8m0fnu else dtypes.f16
        if not dtypes.is_float(dtype):
            wider = dtypes.i8 if dtype == dtypes.i4 else dtype
        rows = min(self.dimensions[d].tile // self.kernel.hinted_waves.get(d, 1) for d in own)
        side = 32 if "_32x32x" in hint and rows % 32 == 0 else 16
        depth = self.dimensions[op.dim].tile
        for candidate in (dtype, wider) if dtype.bitwidth() <= 8 else (dtype,):
            found = [
                x
                for x in self.gpu.instructions
                if (x.dtype, x.accumulator) == (candidate, total)
                and x is not SCALED_FP4
                and (not x.is_tf32 or IS_EXACT in self.kernel.multiples)
            ]
            if found and "GenericDot" not in hint:
                return min(
                    found, key=lambda x: (x.size("m") != side, -depth % x.size("k"), -x.size("k"))
                )
        return self.gpu.fma(wider if dtypes.is_float(dtype) and dtype.bitwidth() <= 8 else dtype)
