"""Passes tiles through shared memory: operands that several waves need, and reads across the grain.

Such a tile is read with wide loads by neighbouring lanes, whatever layout its users need.
"""

from __future__ import annotations

from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.gpu.addressing import contiguous_dim, run_of
from wave_lang._codegen.gpu.distribution import (
    anchored_nodes,
    blocked,
    usual_layout,
    warpgroup_width,
)
from wave_lang._codegen.gpu.hardware import byte_size
from wave_lang._codegen.gpu.kernel import GpuKernel, SharedTile, local_dimension, placed
from wave_lang._codegen.gpu.layout import Layout, lowest_bit, weights
from wave_lang._codegen.gpu.operands import operand_layouts
from wave_lang._codegen.gpu.ops import (
    Copy,
    Fetch,
    Multiply,
    Stage,
    TmaCopy,
    TmaWait,
    Wait,
    WarpgroupMultiply,
)
from wave_lang._codegen.gpu.tma import MOST_MAPS, tma_copy
from wave_lang._codegen.passes.recompute import is_pointwise
from wave_lang._ir import index, ops
from wave_lang._ir.graph import Rewriter, op_of, operands_of, type_of, walk, without_dead_code
from wave_lang._ir.types import Dims, TileType

_SCALAR_DEPTH = 4
"""How much of k one step of a scalar mma takes."""


def promote(kernel: GpuKernel, asynchronous: bool) -> GpuKernel:
    """Needs `layouts`. Gives `shared` tiles, with the operations that fill and fetch them."""
    promoter = _Promoter(kernel, asynchronous)
    body = without_dead_code(promoter.run(kernel.body))
    return replace(kernel, body=body, shared=promoter.tiles, dimensions=promoter.dimensions)


def new_tile(
    kernel: GpuKernel,
    tiles: dict[str, SharedTile],
    stem: str,
    value: Node,
    inner: str | None,
    matrix: Dims = (),
) -> str:
    """Its last dimension is `inner`, and the others of `matrix` come just before."""
    dims = tuple(sorted(type_of(value).dims, key=lambda dim: (dim == inner, dim in matrix)))
    name = f"{stem}.{len(tiles)}"
    tiles[name] = SharedTile(dims, tuple(kernel.sizes(dims).values()), type_of(value).dtype)
    return name


def source_read(value: Node) -> ops.Read | None:
    """The first of the largest reads from which the value is computed element by element."""
    pending, seen = [value], {value}
    for node in pending:
        if isinstance(op := op_of(node), ops.Read):
            return op
        if is_pointwise(node):
            size = len(type_of(node).dims)
            fresh = [x for x in operands_of(node) if len(type_of(x).dims) == size and x not in seen]
            pending += fresh
            seen.update(fresh)
    return None


class _Promoter(Rewriter):
    def __init__(self, kernel: GpuKernel, asynchronous: bool) -> None:
        super().__init__()
        self.kernel, self.asynchronous = kernel, asynchronous
        self.dimensions = dict(kernel.dimensions)
        self.multiplies = any(isinstance(op_of(node), Multiply) for node in walk(kernel.body))
        self.anchored = anchored_nodes(kernel)
        self.tiles: dict[str, SharedTile] = {}
        self.staged: dict[Node, str] = {}
        self.copies: dict[str, Node] = {}
        self.layouts: dict[str, Layout] = {}
        """In which each tile is stored, unless its value has a layout of its own."""
        self.wanted: dict[Node, Multiply] = {}
        """The operands to stage, each with its first user."""
        self.under_way: dict[str, Node | None] = {}
        """What is yet to be stored in each tile. None, if it is a copy that is to be waited for."""
        for node in walk(kernel.body):
            if isinstance(op := op_of(node), Multiply):
                layouts = operand_layouts(kernel, node, self.anchored)
                for operand, layout in zip(operands_of(node)[:2], layouts, strict=False):
                    if self._is_worth_staging(op, operand, layout):
                        self.wanted.setdefault(operand, op)

    def _is_worth_staging(self, op: Multiply, operand: Node, layout: Layout) -> bool:
        if op.instruction.kind == "fma":
            return True
        is_wgmma = op.instruction.kind == "wgmma"
        if is_wgmma and op.axis("n") in type_of(operand).dims:
            return True
        read = None if operand in self.anchored else source_read(operand)
        if read is None or read.memory not in self.kernel.buffers:
            return False
        if is_wgmma and read is op_of(operand):
            return True
        waves = zip(layout.bits[self.kernel.gpu.lane_bits :], self.kernel.waves, strict=True)
        is_repeated = any(bit is None and dim for bit, dim in waves)
        is_across = contiguous_dim(self.kernel, read) not in (op.axis("k"), None)
        return self.kernel.buffers[read.memory].shared or is_repeated or is_across

    def visit(self, node: Node, operands: list[Node]) -> Node:
        op = op_of(node)
        if isinstance(op, Multiply):
            return self._kept(node, self._multiply(node, op, operands))
        if isinstance(op, ops.Take):
            name = self._stage(operands_of(node)[0], operands[0], op.reduced_dims[-1])
            self._finish(name)
            return self._kept(node, self.add(Fetch(name, type_of(node), op.at)))
        new = self.copy(node, op, operands)
        if node not in self.wanted and isinstance(op, ops.Read) and self._is_transposed(node, op):
            name = self._stage(node, new, contiguous_dim(self.kernel, op))
            self._finish(name)
            return self.add(Fetch(name, type_of(node)))
        return self._kept(node, new)

    def _kept(self, node: Node, new: Node) -> Node:
        """Stages an operand. That can wait for its mma, unless the mma is in a loop."""
        if op := self.wanted.get(node):
            name = self.staged[node] = self._stage_operand(node, new, op)
            if any(user.graph is not node.graph for user in node.users):
                self._finish(name)
                if op.instruction.kind not in ("fma", "wgmma"):
                    del self.staged[node]
                    return self.add(Fetch(name, type_of(node)))
        return new

    def _is_transposed(self, node: Node, op: ops.Read) -> bool:
        along, layout = contiguous_dim(self.kernel, op), usual_layout(self.kernel, op.dims)
        if (
            along is None
            or self.multiplies
            or node in self.anchored
            or op.memory not in self.kernel.buffers
        ):
            return False
        first = [bit[0] for bit in layout.bits[:2] if bit]
        is_small = self.kernel.elements(op.dims) * byte_size(op.dtype) <= 16 << 10
        is_long = self.kernel.dimensions[along].tile >= 8
        return is_small and is_long and len(first) == 2 and along not in first

    def _inner(self, operand: Node, op: Multiply) -> str:
        """Rows run along k, unless the target can read them across as well."""
        read, dtype = source_read(operand), type_of(operand).dtype
        along = read and contiguous_dim(self.kernel, read)
        transposes = op.instruction.kind in ("mma.sync", "wgmma") and dtype.bitwidth() == 16
        if along in op.axes and (transposes or op.instruction.kind == "fma"):
            return str(along)
        return op.axis("k")

    def _stage_operand(self, old: Node, value: Node, op: Multiply) -> str:
        matrix = op.axes if op.instruction.kind == "wgmma" else ()
        return self._stage(old, value, self._inner(old, op), matrix)

    def _stage(self, old: Node, value: Node, inner: str | None, matrix: Dims = ()) -> str:
        kernel, (dims, dtype) = self.kernel, (type_of(value).dims, type_of(value).dtype)
        read = None if old in self.anchored else source_read(old)
        name = new_tile(kernel, self.tiles, read.memory if read else "tile", value, inner, matrix)
        if old in self.anchored:
            self.under_way[name] = value
            return name
        rows = self.tiles[name].dims
        along = (read and contiguous_dim(kernel, read)) or inner
        along = along if along in dims else inner
        across = []
        if along != inner and inner:
            # A thread takes a few rows, and stores each column of them as one vector.
            each = kernel.elements(dims) // kernel.threads
            count = min(8 // byte_size(dtype), lowest_bit(kernel.dimensions[inner].tile), each // 2)
            across = [(inner, weight) for weight in weights(1, 1 << max(count, 1).bit_length() - 1)]
        layout = blocked(kernel, rows, along, dtype, across=across)
        if along == inner and (copy := self._copy(value, name, layout)):
            self.follow(value)
            self.copies[name] = placed(self, layout, copy, *operands_of(value))
            self.under_way[name] = None
        else:
            self.under_way[name] = value
        self.layouts[name] = layout
        return name

    def _copy(self, value: Node, name: str, layout: Layout) -> Copy | None:
        op, gpu, tile = op_of(value), self.kernel.gpu, self.tiles[name]
        if (
            not self.asynchronous
            or not isinstance(op, ops.Read)
            or value.graph is not self.regions[-1]
        ):
            return None
        dynamic: list[Dims] = [type_of(x).dims for x in operands_of(value)]
        tma_copies = sum(isinstance(op_of(x), TmaCopy) for x in self.copies.values())
        may_use_tma = (
            gpu.has_tma and tma_copies < MOST_MAPS and op.memory not in self.kernel.changed
        )
        panels = tile.in_panels() if may_use_tma else None
        if panels and (copy := tma_copy(self.kernel, op, dynamic, name, panels)):
            self.tiles[name] = panels
            return copy
        most = layout.run(tile.dims[-1], tile.sizes[-1])
        width = run_of(self.kernel, op, most, dynamic, exact=True).width
        if width * byte_size(op.dtype) not in gpu.copy_widths or op.memory in self.kernel.changed:
            return None
        if gpu.vendor == "amd":
            # Each lane's bytes land after those of the lane before, so it is the source that is
            # swizzled, and the registers of a dynamic value along the row would be the wrong ones.
            strides = dict(zip(tile.dims, tile.strides, strict=True))
            steps = [bit and strides[bit[0]] * bit[1] for bit in layout.bits[: gpu.lane_bits]]
            if steps != weights(width, width * gpu.lanes):
                return None
        return Copy(op.memory, op.dtype, op.dims, op.index, (), name, width, when=op.when)

    def _finish(self, name: str) -> None:
        if name in self.under_way:
            value, before = self.under_way.pop(name), (self.location, self.notes)
            if value is None:
                self.follow(self.copies[name])
                self.add((TmaWait if isinstance(op_of(self.copies[name]), TmaCopy) else Wait)(name))
            else:
                self.follow(value)
                self.notes = {**self.notes, "layout": self.layouts.get(name)}
                self.add(Stage(name), value)
            self.location, self.notes = before

    def _warpgroup_multiply(self, node: Node, op: Multiply, operands: list[Node]) -> Node:
        """Only a can be in registers. A tile that was staged for another matmul may not suit."""
        width, names = warpgroup_width(self.kernel, op), []
        for operand, value, own in zip(operands_of(node), operands, op.axes[:2], strict=False):
            name = self.staged.get(operand, "")
            if not name or {*self.tiles[name].dims[-2:]} != {own, op.axis("k")}:
                name = self._stage_operand(operand, value, op) if own == op.axis("n") else ""
            if name:
                self._finish(name)
                tile = self.tiles[name]
                panels = tile.in_panels(width if tile.dims[-1] == op.axis("n") else 0)
                assert panels is not None
                self.tiles[name] = panels
            names.append(name)
        self.follow(node)
        matmul = WarpgroupMultiply(**vars(op), tiles=tuple(names), width=width)
        return self.add(matmul, *operands[: not names[0]], operands[2])

    def _multiply(self, node: Node, op: Multiply, operands: list[Node]) -> Node:
        ab_operands = operands_of(node)[:2]
        names = [self.staged.get(operand) for operand in ab_operands]
        for name in filter(None, names):
            self._finish(name)

        def fetch(position: int, tile: TileType, at: tuple[tuple[str, index.Expr], ...]) -> Node:
            if (name := names[position]) is None:
                return operands[position]
            self.follow(ab_operands[position])
            fetched = self.add(Fetch(name, tile, at))
            self.follow(node)
            return fetched

        if op.instruction.kind == "wgmma":
            return self._warpgroup_multiply(node, op, operands)
        if op.instruction.kind != "fma":
            fetched = [fetch(i, type_of(operand), ()) for i, operand in enumerate(ab_operands)]
            return self.add(op, *fetched, *operands[2:])

        # A loop over k keeps the code of a scalar mma short.
        depth, size = op.axis("k"), self.dimensions[op.axis("k")].tile
        count = min(_SCALAR_DEPTH, lowest_bit(size))
        part = f"{depth}.{count}"
        self.dimensions[part] = local_dimension(part, count)
        at = ((depth, ops.step_number(part) * count + ops.coordinate(part)),)
        with self.region() as body:
            acc = self.add(ops.Carried(0, type_of(node)))
            types = (
                replace(t, dims=tuple(part if dim == depth else dim for dim in t.dims))
                for t in map(type_of, ab_operands)
            )
            fetched = [fetch(i, tile, at) for i, tile in enumerate(types)]
            step = replace(op, axes=(*op.axes[:2], part), limit=index.wrap(count))
            self.add(ops.Yield(), self.add(step, *fetched, acc))
        steps = ops.Iterate(body, part, index.wrap(count), count=index.wrap(size // count))
        return self.add(ops.Result(0, type_of(node)), self.add(steps, operands[2]))
