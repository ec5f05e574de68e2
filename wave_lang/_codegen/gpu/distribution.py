"""Chooses the number of waves, pads the tiles to suit them, and lays the largest tiles out."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.gpu import guards
from wave_lang._codegen.gpu.addressing import contiguous_dim
from wave_lang._codegen.gpu.hardware import Fragment
from wave_lang._codegen.gpu.kernel import GpuKernel, local_dimension
from wave_lang._codegen.gpu.layout import Bit, Layout, lowest_bit, power_of_two_above, weights
from wave_lang._codegen.gpu.ops import Multiply
from wave_lang._codegen.passes.recompute import is_pointwise
from wave_lang._codegen.pipeline import Misfit
from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.graph import Rewriter, domain_of, op_of, operands_of, result_dims, type_of, walk
from wave_lang._ir.index import Expr
from wave_lang._ir.types import Dims

_MOST_ELEMENTS = 1024
"""Of one tile, in one thread. Long before that they spill, but the kernel still runs."""


def distribute(kernel: GpuKernel) -> GpuKernel | Misfit:
    """Needs instructions. Gives `waves`, padded tiles and `layouts`, if the registers suffice."""
    everything = list(map(op_of, walk(kernel.body)))
    matmuls = [op for op in everything if isinstance(op, Multiply)]
    grains: dict[str, int] = {}
    for op in matmuls:
        for letter, axis in zip("mnk", op.axes, strict=True):
            grains[axis] = max(grains.get(axis, 1), op.instruction.size(letter))
    choose = _waves_of_warpgroups if kernel.warpgroup_rows else _waves_of_matmuls
    waves = choose(kernel, matmuls, grains) if matmuls else []
    scanned = {op.dim for op in everything if isinstance(op, ops.Scan)}
    sizes = {}
    for name, dim in kernel.dimensions.items():
        whole = power_of_two_above(dim.tile)
        grain = grains.get(name, 1) << waves.count(name)
        if name not in grains or name in scanned:
            grain = max(grain, whole if name in scanned else min(whole, 2048))
        sizes[name] = -(-dim.tile // grain) * grain
    kernel = _padded(kernel, sizes)
    largest = max(map(result_dims, walk(kernel.body)), key=kernel.elements)
    elements, gpu = kernel.elements(largest), kernel.gpu
    while (threads := gpu.lanes << len(waves)) < gpu.threads and (
        elements > 128 * threads if matmuls else elements > threads * (32 if threads >= 256 else 8)
    ):
        waves.append(None)
    kernel = replace(kernel, waves=tuple(waves))
    if elements > _MOST_ELEMENTS * kernel.threads:
        amount = elements // kernel.threads
        return Misfit(kernel.too_large("registers in a thread", amount, _MOST_ELEMENTS, largest))
    return replace(kernel, layouts=_layouts(kernel))


def _waves_of_matmuls(
    kernel: GpuKernel, matmuls: Sequence[Multiply], grains: Mapping[str, int]
) -> list[str | None]:
    """As the author hinted, and then more while a thread has too many accumulators."""
    waves: list[str | None] = []

    def share(dim: str) -> int:
        return -(-kernel.dimensions[dim].tile // (1 << waves.count(dim)))

    def has_room(dim: str) -> bool:
        fits = kernel.gpu.lanes << len(waves) < kernel.gpu.threads
        return fits and share(dim) > grains.get(dim, 1) and any(dim in op.dims for op in matmuls)

    for dim, count in kernel.hinted_waves.items():
        while 2 << waves.count(dim) <= count and has_room(dim):
            waves.append(dim)
    is_scalar = all(op.instruction.kind == "fma" for op in matmuls)
    most = 32 if is_scalar else 160 if waves else 64
    least_waves = 1 if waves else 4
    common = [dim for dim in matmuls[0].dims if all(dim in op.dims for op in matmuls)]
    results = {frozenset(op.dims) for op in matmuls}
    while True:
        held = sum(math.prod(map(share, dims)) for dims in results) // kernel.gpu.lanes
        choices = list(filter(has_room, common))
        if not choices and held > 4 * most:
            choices = [dim for op in matmuls for dim in op.dims if has_room(dim)]
        if not choices or (held <= most and 1 << len(waves) >= least_waves):
            return waves
        waves.append(max(choices, key=share))


def _waves_of_warpgroups(
    kernel: GpuKernel, matmuls: Sequence[Multiply], grains: Mapping[str, int]
) -> list[str | None]:
    """One warpgroup, or more if the author asked for them or a thread has too many accumulators."""
    waves = [kernel.warpgroup_rows] * 2
    common = [dim for dim in matmuls[0].dims if all(dim in op.dims for op in matmuls)]
    common.sort(key=lambda dim: dim != kernel.warpgroup_rows)
    total = sum(map(kernel.elements, {frozenset(op.dims) for op in matmuls}))
    while (threads := kernel.gpu.lanes << len(waves)) < kernel.gpu.threads:
        even = (
            dim
            for dim in common
            if kernel.dimensions[dim].tile % (grains.get(dim, 1) * 2 << waves.count(dim)) == 0
        )
        is_wished = 2 << len(waves) <= math.prod(kernel.hinted_waves.values())
        dim = next(even, None)
        most = 64 if waves == [dim] * 2 else 160  # a split of the columns narrows each wgmma
        if dim is None or not (is_wished or total > threads * most):
            break
        waves.append(dim)
    return waves


def _padded(kernel: GpuKernel, sizes: Mapping[str, int]) -> GpuKernel:
    """Tiles get these sizes. What they gain is masked, as is what lies past a reduction's limit."""
    grown = {name: dim.tile for name, dim in kernel.dimensions.items() if sizes[name] > dim.tile}

    def within_tile(dim: str, at: Expr) -> Expr:
        may_leave = grown.keys() & set(ops.coordinates_in(at))
        return index.minimum(index.maximum(at, 0), sizes[dim] - 1) if may_leave else at

    class Padder(Rewriter):
        def masked(self, x: Node, dim: str, limit: Expr, nothing: float) -> Node:
            tile = kernel.dimensions[dim].tile
            inside = [guards.below(dim, limit), guards.below(dim, tile)]
            known = {str(ops.coordinate(dim)): (0, sizes[dim] - 1)}
            left = set(guards.needed(inside, known)) - (_zero_unless(x) if nothing == 0 else set())
            if left:
                holds = ops.Index(guards.predicate(sorted(left, key=str)), dtypes.i1)
                filler = ops.Constant(repr(nothing), type_of(x).dtype)
                x = self.add(ops.Select(), self.add(holds), x, self.add(filler))
            dims = type_of(x).dims
            return x if dim in dims else self.add(ops.Broadcast((*dims, dim)), x)

        def visit(self, node: Node, operands: list[Node]) -> Node:
            op = op_of(node)
            if isinstance(op, ops.Access):
                more = (guards.below(dim, grown[dim]) for dim in op.dims if dim in grown)
                op = replace(op, when=guards.both(op.when, *more))
            elif isinstance(op, Multiply):
                operands[:2] = (self.masked(x, op.axis("k"), op.limit, 0) for x in operands[:2])
                op = replace(op, limit=index.wrap(sizes[op.axis("k")]))
            elif isinstance(op, ops.ReductionLike):
                dtype = type_of(node).dtype
                nothing = op.reduction.identity(dtype) if isinstance(op, ops.Reduce) else 0
                operands = [self.masked(operands[0], op.dim, op.limit, nothing)]
                op = replace(op, limit=index.wrap(sizes[op.dim]))
            elif isinstance(op, ops.Take):
                op = ops.Take(tuple((dim, within_tile(dim, at)) for dim, at in op.at))
            return self.copy(node, op, operands)

    dimensions = {name: local_dimension(name, size) for name, size in sizes.items()}
    return replace(kernel, body=Padder().run(kernel.body), dimensions=dimensions)


def _zero_unless(node: Node) -> set[Expr]:
    """Guards outside which the value is 0."""
    op = op_of(node)
    if isinstance(op, ops.Cast | ops.Read) and dtypes.f8e8m0fnu == op.dtype:
        return set()
    if isinstance(op, ops.Cast):
        return _zero_unless(operands_of(node)[0])
    return set(guards.split(op.when)) if isinstance(op, ops.Read) else set()


def _layouts(kernel: GpuKernel) -> dict[frozenset[str], Layout]:
    nodes = list(walk(kernel.body))
    layouts: dict[frozenset[str], Layout] = {}
    for op in map(op_of, nodes):
        if isinstance(op, Multiply):
            layouts.setdefault(frozenset(op.dims), result_layout(kernel, op))
    accesses = [op for op in map(op_of, nodes) if isinstance(op, ops.Access)]
    folded = {dim for op in map(op_of, nodes) for dim in op.reduced_dims}
    domains = [*map(result_dims, nodes), *(type_of(n).dims for n in nodes if n.meta["type"])]
    for dims in sorted(dict.fromkeys(domains), key=len, reverse=True):
        if not any(known.issuperset(dims) for known in layouts):
            within = (op for op in accesses if set(op.dims) <= set(dims))
            ranked = sorted(within, key=lambda op: (-kernel.elements(op.dims), not op.writes))
            along = (contiguous_dim(kernel, op) for op in ranked)
            fast = next(filter(None, along), dims[-1] if dims else None)
            dtype = min((op.dtype for op in ranked[:3]), key=DataType.bitwidth, default=dtypes.f32)
            layouts[frozenset(dims)] = blocked(kernel, dims, fast, dtype, folded)
    return layouts


def usual_layout(kernel: GpuKernel, dims: Dims) -> Layout:
    exact = kernel.layouts.get(frozenset(dims))
    larger = (layout for known, layout in kernel.layouts.items() if known.issuperset(dims))
    return (exact or next(larger, None) or blocked(kernel, dims, dims[-1], dtypes.f32)).onto(dims)


def blocked(
    kernel: GpuKernel,
    dims: Dims,
    fast: str | None,
    dtype: DataType,
    folded: Collection[str] = (),
    across: Sequence[Bit] = (),
) -> Layout:
    """Each thread has a vector along `fast`, and neighbouring lanes have neighbouring vectors.

    Waves split the dimensions that are not `folded`, if they can. `across` are more register bits.
    """
    sizes = {dim: lowest_bit(size) for dim, size in kernel.sizes(dims).items()}
    vector: list[Bit] = []
    if fast is not None:
        each = max(kernel.elements(dims) // kernel.threads >> len(across), 1)
        width = min(kernel.gpu.widest(dtype), sizes[fast], 1 << each.bit_length() - 1)
        vector = [(fast, weight) for weight in weights(1, width)]
    order = sorted(dims, key=lambda dim: dim == fast)[::-1]
    free = [(dim, weight) for dim in order for weight in weights(1, sizes[dim])]
    free = [bit for bit in free if bit not in (*vector, *across)]
    count = kernel.gpu.lane_bits
    lanes, rest = free[:count], sorted(free[count:], key=lambda bit: bit[0] not in folded)[::-1]
    waves = rest[: len(kernel.waves)][::-1]
    bits: list[Bit | None] = [*lanes, *[None] * (count - len(lanes)), *waves]
    return Layout((*bits, *[None] * (len(kernel.waves) - len(waves))), tuple(vector))


def fragment_layout(
    kernel: GpuKernel, op: Multiply, fragment: Fragment, depths: Sequence[int] = ()
) -> Layout:
    """`depths` gives each bit of the instruction's k its weight."""

    def bit(digit: tuple[str, int]) -> Bit:
        letter, number = digit
        return op.axis(letter), depths[number] if letter == "k" else 1 << number

    waves: list[Bit | None] = []
    for position, dim in enumerate(kernel.waves):
        if dim is None or dim not in op.dims:
            waves.append(None)
        elif kernel.warpgroup_rows and position < 2:
            waves.append((dim, 16 << position))
        else:
            later = kernel.waves[position:].count(dim)
            waves.append((dim, lowest_bit(kernel.dimensions[dim].tile) >> later))
    lanes = (digit and bit(digit) for digit in fragment.lanes)
    return Layout((*lanes, *waves), tuple(map(bit, fragment.registers)))


def result_layout(kernel: GpuKernel, op: Multiply) -> Layout:
    return fragment_layout(kernel, op, op.instruction.c)


def warpgroup_width(kernel: GpuKernel, op: Multiply) -> int:
    """The columns of one `wgmma`: neighbours, whose sums fill at most half a thread's registers."""
    dim = op.axis("n")
    waves = Layout(result_layout(kernel, op).bits[kernel.gpu.lane_bits :])
    run = lowest_bit(waves.mask(dim)) or kernel.dimensions[dim].tile
    most = min((64 << 10) // kernel.threads, 256)
    return max(width for width in range(16, most + 1, 16) if run % width == 0)


def anchored_nodes(kernel: GpuKernel) -> set[Node]:
    """Those with a layout of their own. Any other is computed in each layout that is needed."""
    anchored: set[Node] = set()
    for node in walk(kernel.body):
        op = op_of(node)
        if isinstance(op, Multiply | ops.ReductionLike | ops.Atomic | ops.Carried | ops.Result) or (
            isinstance(op, ops.Read) and op.volatile
        ):
            anchored.add(node)
        elif is_pointwise(node) or isinstance(op, ops.Read):
            size = len(domain_of(node))
            if size and any(
                x in anchored and len(type_of(x).dims) == size for x in operands_of(node)
            ):
                anchored.add(node)
    return anchored
