"""Where a model's time goes, by the launcher's own clock."""

from __future__ import annotations

import re
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from wave_lang._cli.loading import FlatFunction
from wave_lang._runtime.cpu_program import CpuEntry, CpuProgram
from wave_lang.errors import OptionError

_WAITING = "(the runtime)", "between launches"


def _by_layer(
    launches: Sequence[tuple[str, int]], layers: Mapping[str, Sequence[str]]
) -> Counter[tuple[str, str]]:
    seen: Counter[str] = Counter()
    found: Counter[tuple[str, str]] = Counter()
    layer = ""
    for symbol, nanoseconds in launches:
        kind = re.sub(r"^wave_|^.*dispatch_\d+_?|(_[\dD][\dDx]*\w*)+$", "", symbol) or "other"
        if names := layers.get(symbol):
            label = layer = names[seen[symbol] % len(names)] or "(the model)"
            seen[symbol] += 1
        else:
            label = f"(after {layer})" if layer else "(the start)"
        found[label, kind] += nanoseconds
    return found


def milliseconds(
    function: FlatFunction, arguments: tuple[object, ...], runs: int, what: str
) -> dict[tuple[str, str], float]:
    """In a median call, by layer and kind of work."""
    program, entry = function.program, function.entry
    if not (isinstance(program, CpuProgram) and isinstance(entry, CpuEntry)):
        raise OptionError(
            f"IREE's runtime runs {what}, so it has no profile", "leave --profile out"
        )
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _ in range(runs):
        entry.profile, start = [], time.perf_counter_ns()
        function(arguments)
        whole = time.perf_counter_ns() - start
        own = _by_layer(entry.profile, program.plan.layers.get(function.name, {}))
        own[_WAITING] = whole - own.total()
        for key, nanoseconds in own.items():
            samples[key].append(nanoseconds / 1e6)
    return {key: statistics.median(times) for key, times in samples.items()}


def show(times: Mapping[tuple[str, str], float]) -> None:
    kinds: dict[tuple[str, str], float] = defaultdict(float)
    for (_, kind), own in times.items():
        kinds["", kind] += own
    total = sum(times.values()) or 1
    width = max(len(kind) for _, kind in [*times, ("", "Work")])
    for heading, rows in (("Layer", times), ("", kinds)):
        print(f"\n{'ms':>9} {'%':>5}  {'Work':{width}}  {heading}".rstrip())
        for (layer, kind), own in sorted(rows.items(), key=lambda row: -row[1]):
            print(f"{own:9.3f} {100 * own / total:5.1f}  {kind:{width}}  {layer}".rstrip())
