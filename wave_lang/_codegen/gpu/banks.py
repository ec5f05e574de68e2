"""How threads reach a shared tile, and the swizzle or padding that keeps them in different banks.

The model: shared memory has `Gpu.banks` banks of four bytes, and serves consecutive lanes in groups
of one word for each bank. A group takes a cycle for each word in its fullest bank.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from torch.fx import Node

from wave_lang._codegen.gpu.hardware import byte_size
from wave_lang._codegen.gpu.kernel import GpuKernel, SharedTile
from wave_lang._codegen.gpu.layout import Bit, Layout, layout_of, lowest_bit, weights
from wave_lang._codegen.gpu.ops import Copy, Fetch, Stage, TmaCopy
from wave_lang._ir import index, ops
from wave_lang._ir.graph import op_of, type_of, walk


@dataclass(frozen=True)
class Pattern:
    """One instruction. Each lane gives the address of `width` elements, placed by `lanes`."""

    lanes: Layout
    width: int
    registers: tuple[Bit, ...]
    """The bits of the registers that it moves, in the order of its vector."""
    matrices: int = 0
    """For `ldmatrix`, how many it loads."""
    transposed: bool = False


def pattern_of(kernel: GpuKernel, node: Node) -> Pattern:
    op, layout = op_of(node), layout_of(node)
    assert isinstance(op, Stage | Fetch | Copy)
    tile = kernel.shared[op.tile]
    if not tile.dims:
        return Pattern(layout, 1, ())
    inner, size, at = tile.dims[-1], tile.sizes[-1], dict(op.at) if isinstance(op, Fetch) else {}
    if isinstance(op, Fetch) and not at and (matrices := _matrices(kernel, tile, layout)):
        return matrices
    if inner in at:
        own = ops.coordinates_in(at[inner])
        size = kernel.dimensions[own[0]].tile if len(own) == 1 else 1
        if size == 1 or (at[inner] - ops.coordinate(own[0])) % lowest_bit(size) != index.ZERO:
            return Pattern(layout, 1, ())
        inner = own[0]
    if any(inner in ops.coordinates_in(expr) for dim, expr in at.items() if dim != tile.dims[-1]):
        return Pattern(layout, 1, ())
    most = op.width if isinstance(op, Copy) else kernel.gpu.widest(tile.dtype)
    width = min(layout.run(inner, size), most, lowest_bit(tile.sizes[-1]))
    return Pattern(layout, width, tuple((inner, weight) for weight in weights(1, width)))


def _matrices(kernel: GpuKernel, tile: SharedTile, layout: Layout) -> Pattern | None:
    """`ldmatrix` deals out rows of 16 bytes to four lanes each or, transposed, to eight."""
    size, inner = byte_size(tile.dtype), tile.dims[-1]
    if kernel.gpu.vendor != "nvidia" or size > 4 or tile.sizes[-1] * size % 16:
        return None
    word, row, lanes = 4 // size, 16 // size, layout.bits[:5]
    held = [
        (d, w)
        for d, n in zip(tile.dims, tile.sizes, strict=True)
        for w in weights(1, lowest_bit(n))
    ]
    held = [bit for bit in dict.fromkeys((*layout.vector, *held)) if bit not in layout.bits]
    in_word = [(inner, weight) for weight in weights(1, word)]
    transposed = size == 2 and lanes[2:] == ((inner, 1), (inner, 2), (inner, 4))
    if transposed and held:
        in_word, rows = held[:1], (held[0], *lanes[:2])
    elif lanes[:2] == ((inner, word), (inner, 2 * word)) and set(in_word) <= set(held):
        transposed, rows = False, lanes[2:]
    else:
        return None
    more = [bit for bit in held if bit not in in_word][:2]
    addresses = Layout((*rows, *more, *[None] * (2 - len(more)), *layout.bits[5:]))
    return Pattern(addresses, row, (*in_word, *more), 1 << len(more), transposed)


def _cycles(kernel: GpuKernel, tile: SharedTile, pattern: Pattern) -> tuple[int, int]:
    """Those that one instruction takes, and the least that it could."""
    gpu, size = kernel.gpu, byte_size(tile.dtype)
    lanes = np.arange(8 * pattern.matrices or gpu.lanes)
    at = {dim: np.zeros_like(lanes) for dim in tile.dims}
    for number, bit in enumerate(pattern.lanes.bits[: gpu.lane_bits]):
        if bit and bit[0] in at:
            at[bit[0]] += (lanes >> number & 1) * bit[1]
    *rows, column = at.values()
    address = tile.offset([*rows, column ^ tile.swizzle(rows[-1]) if rows else column])
    words = max(pattern.width * size // 4, 1)
    groups = (address * size // 4).reshape(-1, min(gpu.banks // words, len(lanes))).tolist()
    fullest = (
        np.bincount([w // words % (gpu.banks // words) for w in set(g)]).max() for g in groups
    )
    return int(sum(fullest)), len(groups)


def _uses(kernel: GpuKernel) -> dict[str, list[tuple[Node, Pattern, int]]]:
    """The threads' accesses to each tile, with the number of instructions in each."""
    uses = defaultdict(list)
    for node in walk(kernel.body):
        if isinstance(op := op_of(node), Stage | Fetch | Copy) and not isinstance(op, TmaCopy):
            pattern, tile = pattern_of(kernel, node), kernel.shared[op.tile]
            dims = type_of(node).dims if isinstance(op, Fetch) else tile.dims
            count = layout_of(node).count(kernel.sizes(dims)) >> len(pattern.registers)
            uses[op.tile].append((node, pattern, count))
    return uses


def conflicts(kernel: GpuKernel) -> dict[str, float]:
    """For each tile, the cycles of its accesses over the least possible. 1 means no conflict."""
    found = {}
    for name, uses in _uses(kernel).items():
        tile = kernel.shared[name]
        pairs = [np.array(_cycles(kernel, tile, p)) * n for _, p, n in uses if tile.dims]
        found[name] = float(np.divide(*sum(pairs))) if pairs else 1.0  # type: ignore[misc]
    return found


def _candidates(tile: SharedTile, unit: int, line: int, may_pad: bool) -> Iterator[SharedTile]:
    """`line` is the number of elements that spans all the banks."""
    yield tile
    period = min(lowest_bit(tile.sizes[-1]), line) // unit
    if period > 1:
        shifts = range(min(tile.sizes[-2].bit_length(), 5))
        for chosen in (*zip(shifts), *itertools.combinations(shifts, 2)):
            yield replace(tile, shifts=chosen, unit=unit, period=period)
    if may_pad:
        yield replace(tile, padding=unit)


def avoid_conflicts(kernel: GpuKernel) -> GpuKernel:
    """Needs every access to the `shared` tiles. Gives each a swizzle or padding, if one helps.

    A swizzle costs no memory, so padding is for rows whose length leaves a swizzle no room.
    """
    tiles = {name: tile for name, tile in kernel.shared.items() if tile.panel}
    for name, uses in _uses(kernel).items():
        tile = tiles[name] = kernel.shared[name]
        if len(tile.dims) < 2 or tile.panel:
            continue
        unit = max(pattern.width for _, pattern, _ in uses)
        is_direct = kernel.gpu.vendor == "amd" and any(
            isinstance(op_of(n), Copy) for n, _, _ in uses
        )
        may_pad = tile.sizes[-1].bit_count() > 1 and not is_direct
        best = None
        for candidate in _candidates(
            tile, unit, kernel.gpu.banks * 4 // byte_size(tile.dtype), may_pad
        ):
            cycles = [(_cycles(kernel, candidate, p), n) for _, p, n in uses]
            extra = sum((taken - least) * n for (taken, least), n in cycles)
            if best is None or extra < best:
                best, tiles[name] = extra, candidate
            if not extra:
                break
    return replace(kernel, shared=tiles)
