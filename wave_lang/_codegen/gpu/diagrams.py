"""Draws a kernel's schedules, its plan for shared memory and its instructions, as text."""

from __future__ import annotations

from collections.abc import Iterator

from wave_lang._codegen.gpu.hardware import GPUS
from wave_lang._codegen.gpu.kernel import GpuKernel
from wave_lang._codegen.gpu.ops import Copy, Multiply, Stage, TmaCopy, WarpgroupMultiply
from wave_lang._ir.graph import op_of, walk
from wave_lang._ir.types import show

_WIDTH = 32


def draw(kernel: GpuKernel) -> str:
    return "\n".join([*_instructions(kernel), *_schedules(kernel), *_memory(kernel)]).strip()


def _instructions(kernel: GpuKernel) -> Iterator[str]:
    """Only where the target has a choice of them."""
    rows: dict[tuple[str, str], None] = {}
    for op in map(op_of, walk(kernel.body)):
        if isinstance(op, Multiply):
            how = str(op.instruction)
            if isinstance(op, WarpgroupMultiply):
                a, b = op.tiles
                how = f"wgmma.64x{op.width}x16.{op.instruction.dtype} of {a or 'registers'} and {b}"
                how += ", left in flight" * (not op.is_awaited)
            rows[f"mma {show(op.axes)}", how] = None
        elif isinstance(op, Stage | Copy):
            by = " by a producer" * (op.tile in kernel.rings)
            rows[op.tile, {TmaCopy: "TMA", Copy: "cp.async", Stage: "stores"}[type(op)] + by] = None
    if kernel.is_persistent:
        rows["grid", "persistent"] = None
    if rows and GPUS[kernel.gpu.name].warpgroup_instructions:
        width = max(len(what) for what, _ in rows)
        yield from ("Instructions", *(f"  {what:<{width}}  {how}" for what, how in rows), "")


def _schedules(kernel: GpuKernel) -> Iterator[str]:
    for name, slots in kernel.schedules:
        last = max(slot.stage for slot in slots)
        yield f"Loop {name}: the step that each operation works on, in the order in which they run"
        steps = (f"i+{last - stage}" if stage < last else "i" for stage in range(last + 1))
        yield "  " + "".join(f"{step:<5}" for step in steps).rstrip()
        for slot in slots:
            cells = ("###  " if stage == slot.stage else " .   " for stage in range(last + 1))
            yield f"  {''.join(cells)}{slot.label}"
        yield ""


def _bar(begin: int, end: int, whole: int) -> str:
    first = min(begin * _WIDTH // whole, _WIDTH - 1)
    return ("." * first + "#" * max(end * _WIDTH // whole - first, 1)).ljust(_WIDTH, ".")


def _memory(kernel: GpuKernel) -> Iterator[str]:
    if not kernel.places:
        return
    start = min(place.first for place in kernel.places.values())
    duration = max(place.last for place in kernel.places.values()) + 1 - start
    width, blocks = max(map(len, kernel.places)), kernel.blocks
    yield "Shared memory"
    yield f"  {'':<{width}}  {'bytes':<{_WIDTH}}  time"
    for name, place in kernel.places.items():
        before = sum(size for block, size in blocks.items() if block < place.block)
        space = _bar(before + place.offset, before + place.end, sum(blocks.values()))
        time = _bar(place.first - start, place.last + 1 - start, duration)
        yield f"  {name:<{width}}  {space}  {time}  {kernel.shared.get(name, '')}".rstrip()
