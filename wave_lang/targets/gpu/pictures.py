"""Draws a kernel's schedules and its plan for shared memory, as text."""

from __future__ import annotations

from collections.abc import Iterator

from wave_lang.targets.gpu.kernel import GpuKernel

_WIDTH = 32


def draw(kernel: GpuKernel) -> str:
    return "\n".join([*_schedules(kernel), *_memory(kernel)]).strip()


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
