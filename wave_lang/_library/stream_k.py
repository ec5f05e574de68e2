"""A GEMM whose workgroups have equal shares of all the steps along K, across the tiles of `c`.

Each part of a split tile is stored and counted. The workgroup that counts the last one adds them in
order. So none waits for another, and the result does not depend on which comes first.
"""

from dataclasses import replace

import sympy

from wave_lang._ir import index, ops
from wave_lang._ir.dtypes import f32, i64
from wave_lang._ir.graph import op_as
from wave_lang._jit.kernel import WaveKernel
from wave_lang._language.annotations import Memory
from wave_lang._language.constraints import GridConstraint
from wave_lang._language.ops.atomics import atomic_add
from wave_lang._language.ops.control import check, conditional, require, set_symbol
from wave_lang._language.ops.elementwise import cast
from wave_lang._language.ops.loops import iterate
from wave_lang._language.ops.memory import buffer_of, write
from wave_lang._language.ops.tiles import register, scalar
from wave_lang._language.symbols import IndexExpr, IndexLike, get_workgroup_symbol, sym
from wave_lang._language.tracer import Tile, current
from wave_lang._library.factory import any_length, block
from wave_lang._library.gemms import TILES, Gemm, K, M, N, take_tiles, tile_product
from wave_lang._library.indexing import load, store

SLOT = sym.NUM_CTAS_SK_TILES
_STEPS = sympy.Max(sympy.ceiling(K / block(K)), 1)


def _let(name: str, value: IndexLike) -> IndexExpr:
    set_symbol(symbol := getattr(sym, name), scalar(value, i64))
    return symbol


def _require_room(memory: Memory, sizes: list[IndexLike]) -> None:
    buffer, trace = buffer_of(memory, is_write=True), current()
    fits = (
        1 - index.less(size, trace.resolver.index(least))
        for size, least in zip(buffer.shape, sizes, strict=True)
    )
    cure = "give the buffers num_ctas times the split tiles as their first size"
    require(trace, index.product(fits), f"{buffer.name} is too small", cure)


def _count_arrival(locks: Memory, tile: IndexExpr) -> Tile:
    earlier = atomic_add(1.0, locks, at={SLOT: tile, sym.LOCK: 0})
    earlier._node.target = replace(op_as(ops.Atomic, earlier._node), volatile=True)
    return earlier


def stream_k_gemm(form: Gemm, workgroups: int, most_split: int | None) -> WaveKernel:
    """The first `most_split` tiles, or all, are shared out by steps, and the others whole."""
    split = TILES if most_split is None else sympy.Min(TILES, most_split)

    def streamk_gemm(
        a: Memory, b: Memory, partial_buffer: Memory, lock_buffer: Memory, c: Memory
    ) -> None:
        own, at = get_workgroup_symbol(0), sym.POSITION
        steps, total = _let("STEPS", _STEPS), _let("TOTAL", split * _STEPS)
        busy = _let("BUSY", sympy.Max(sympy.Min(total, workgroups), 1))
        end = _let("END", sympy.Min((own + 1) * total // busy, total))
        slots = sympy.Min(split * _STEPS, workgroups) + split - 1
        _require_room(partial_buffer, [slots, block(M), block(N)])
        _require_room(lock_buffer, [split, 1])

        def owner(step: IndexExpr) -> IndexExpr:
            return ((step + 1) * busy - 1) // sympy.Max(total, 1)

        @iterate(at, [], start=own * total // busy, condition=at < end)
        def parts() -> None:
            tile = _let("SPLIT_TILE", at // sympy.Max(steps, 1))
            stop = _let("STOP", sympy.Min(end, (tile + 1) * steps))
            first, last = (
                _let("FIRST", owner(tile * steps)),
                _let("LAST", owner(tile * steps + steps - 1)),
            )
            begin = _let("BEGIN", (at - tile * steps) * block(K))
            _let("K", sympy.Min(K - begin, (stop - at) * block(K)))
            acc, place = tile_product(a, b, tile, 1, begin)
            conditional(sympy.Eq(first, last))(lambda: store(acc, c, [M, N], place))

            @conditional(first < last)
            def share() -> None:
                store(acc, partial_buffer, [M, N], {SLOT: own + tile})
                earlier = _count_arrival(lock_buffer, tile)
                set_symbol(sym.EARLIER, cast(earlier, i64))
                is_count = (earlier >= 0.0) & (earlier <= scalar(last - first, f32))
                check(is_count, "lock_buffer must hold zeros before the first call")

                @conditional(sympy.Eq(first + sym.EARLIER, last))
                def finish() -> None:
                    zeros, peer = register([M, N], f32, 0.0), sym.PEER

                    @iterate(peer, [zeros], start=first, condition=peer <= last)
                    def whole(so_far: Tile) -> Tile:
                        part = load(partial_buffer, [M, N], {SLOT: peer + tile})
                        _let("PEER", peer + 1)
                        return so_far + part

                    store(whole, c, [M, N], place)
                    write(0.0, lock_buffer, at={SLOT: tile, sym.LOCK: 0})

            _let("POSITION", stop)

        if most_split is not None:
            take_tiles(a, b, c, split + own, workgroups)

    inputs = form.operands() | {
        "partial_buffer": any_length([SLOT, M, N], f32, [None] * 3),
        "lock_buffer": any_length([SLOT, sym.LOCK], f32, [None] * 2),
    }
    # With waves of its own, each would count an arrival.
    return replace(form, waves=(1, 1)).made(streamk_gemm, inputs, GridConstraint(workgroups))
