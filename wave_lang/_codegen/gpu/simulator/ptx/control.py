"""Runs a batch of workgroups, in which each thread has its own place in the program.

The threads at the earliest block that can go on run together, so those that a branch has parted
meet again. A block begins at a label, after a branch, or where threads wait for each other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from wave_lang._codegen.gpu.simulator.arithmetic import Array
from wave_lang._codegen.gpu.simulator.memory import OURS, fault
from wave_lang._codegen.gpu.simulator.ptx.syntax import Entry, Instruction, parse, unknown
from wave_lang._codegen.gpu.simulator.ptx.threads import Threads
from wave_lang._codegen.gpu.simulator.ptx.warps import LANES

_JUMPS = ("bra", "ret", "exit")
_BARRIERS = ("bar", "barrier")
_OF_WARPS = ("shfl", "mma", "ldmatrix")
_WARPGROUP = 4 * LANES
_ENDED = 1 << 30


class Block(NamedTuple):
    instructions: Sequence[Instruction]
    following: int
    target: int
    """Of the jump that it may end with."""


class Program(NamedTuple):
    entry: Entry
    blocks: list[Block]
    """In reverse postorder."""


def _company(x: Instruction, threads: int) -> int:
    """How many threads must be at the instruction together."""
    if x.words[0] in _BARRIERS:
        return int(x.operands[1]) if x.operands[1:] else threads
    if "wgmma" in x.text or "setmaxnreg" in x.text:
        return _WARPGROUP
    return LANES if x.words[0] in _OF_WARPS or "bar.warp" in x.text else 1


@functools.lru_cache(maxsize=64)
def prepared(text: str, symbol: str) -> Program:
    entry = parse(text, symbol)
    code = entry.instructions
    starts = {
        0,
        *entry.labels.values(),
        *(i + 1 for i, x in enumerate(code) if x.words[0] in _JUMPS or "mbarrier.arrive" in x.text),
        *(i for i, x in enumerate(code) if "try_wait" in x.text),
    }
    firsts = sorted(
        {*starts, *(i for i, x in enumerate(code) if _company(x, LANES) > 1)} - {len(code)}
    )
    blocks = {}
    for first, end in zip(firsts, [*firsts[1:], len(code)], strict=True):
        last = code[end - 1]
        target = entry.labels[last.operands[0]] if last.words[0] == "bra" else len(code)
        is_final = last.words[0] in _JUMPS and not last.guard
        blocks[first] = Block(code[first:end], target if is_final else end, target)
    order, seen, path = [], {0}, [0]
    while path:
        own = blocks[path[-1]]
        onward = [x for x in (own.following, own.target) if x in blocks and x not in seen]
        if onward:
            seen.add(max(onward))  # which puts a loop's exit after its body
            path.append(max(onward))
        else:
            order.append(path.pop())
    numbers = {first: number for number, first in enumerate(reversed(order))}
    return Program(
        entry,
        [
            Block(own.instructions, *(numbers.get(x, _ENDED) for x in own[1:]))
            for own in map(blocks.__getitem__, numbers)
        ],
    )


def run(program: Program, threads: Threads, pause: Callable[[], None] = lambda: None) -> None:
    places = np.zeros(threads.count, int)
    while places.min() < _ENDED:
        number, mask = _runnable(program, places, threads)
        block = program.blocks[number]
        jumps = _run_block(block, threads, None if mask.all() else mask)
        places = np.where(mask, np.where(jumps, block.target, block.following), places)
        if places.min() <= number and any("volatile" in x.words for x in block.instructions):
            pause()


def _runnable(program: Program, places: Array, threads: Threads) -> tuple[int, Array]:
    """A producer goes first. A barrier does not wait for a thread that has ended."""
    waiting, count = np.unique(places[places < _ENDED]).tolist(), threads.shape[1]
    if threads.hopper and threads.hopper.has_producer:
        producers = places.reshape(-1, count)[:, threads.hopper.consumers :]
        waiting.sort(key=lambda x: x not in producers)
    stuck = None
    for number in waiting:
        first, here = program.blocks[number].instructions[0], places == number
        ready = here | (places == _ENDED) if first.words[0] in _BARRIERS else here
        size = _company(first, count)
        groups = np.pad(ready.reshape(-1, count), ((0, 0), (0, -count % size)))
        are_all = groups.reshape(len(groups), -1, size).all(2).repeat(size, 1)[:, :count]
        mask = here & are_all.ravel()
        if "try_wait" in first.text:
            stuck, mask = (number, mask), mask & threads.ready(first, mask)
        if mask.any():
            return number, mask
    if stuck:
        return stuck
    first = program.blocks[waiting[0]].instructions[0]
    kind = "a divergent barrier" if first.words[0] in _BARRIERS else "a divergent warp"
    raise fault(first.op, f"{kind}: only some threads reach {first.op.name}", OURS)


def _run_block(block: Block, threads: Threads, mask: Array | None) -> Array | bool:
    """Gives the threads that jump."""
    for x in block.instructions:
        name, threads.mask = x.words[0], mask
        if x.guard:
            holds = np.broadcast_to(threads.read(x.guard, "pred"), threads.count)
            if name in _JUMPS:
                return holds
            if _company(x, LANES) > 1:
                raise unknown(f"a guard on {x.text}")
            threads.mask = holds if mask is None else holds & mask
            if not threads.mask.any():
                continue
        if name == "trap":
            raise fault(x.op, "the kernel traps", OURS)
        if name in _BARRIERS:
            if "sync" not in x.words or "warp" in x.words:
                raise unknown(x.text)
            threads.spaces.phases += threads.active.reshape(threads.shape).any(1)
        elif name not in _JUMPS:
            threads.execute(x)
    return False
