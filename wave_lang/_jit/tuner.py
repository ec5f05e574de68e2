"""`tune`: searches for the blocks and tile sizes that make a kernel fastest on this machine."""

from __future__ import annotations

import itertools
import math
import numbers
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from wave_lang._ir.printer import print_kernel
from wave_lang._jit import tuning
from wave_lang._jit.arguments import device_of
from wave_lang._jit.kernel import AnyKernel, forget_variants, generic_of
from wave_lang._jit.options import named_subs, symbol_name
from wave_lang._jit.trials import BURST, Bench, GpuBench
from wave_lang._jit.tuning import Choice
from wave_lang.errors import OptionError, WaveError

Point = tuple[int, ...]
"""For each knob, which of its values."""
_FACTORS = (0.25, 0.5, 1, 2, 4)
_LEAST_GAIN = 1.02  # for which the default is given up
_FINALISTS = 4


@dataclass(frozen=True)
class Trial:
    """`seconds` is infinite for a candidate that was refused, and `problem` says why."""

    choice: Mapping[str, Any]
    seconds: float
    problem: str | None = None


@dataclass(frozen=True)
class TuningResult:
    """The `choice` has `subs`, `blocks` and `lane`. Times are for one call."""

    choice: Mapping[str, Any]
    seconds: float
    default_seconds: float
    trials: Sequence[Trial]


def _share(times: Sequence[float], of: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(times, of, strict=True))


class _Search:
    """Always tries the untried point that is nearest to the best so far."""

    def __init__(self, bench: Bench, space: Mapping[str, Sequence[int]]) -> None:
        self.bench, self.default = bench, bench.kernel_for(Choice())
        resizable, lowered = bench.resizable(self.default), bench.lowered(self.default, Choice())
        self.knobs: dict[tuple[str, str], list[Any]] = {}
        first = []
        for symbol, values in space.items():
            own = self.knobs["subs", symbol] = sorted({*values, int(bench.subs[symbol])})
            first.append(own.index(bench.subs[symbol]))
        for dim, extent in resizable.items():
            most = bench.longest_block(max(extent, 1))
            now = min(lowered.dimensions[dim].tile, most)
            sizes = sorted({max(min(int(now * factor), most), 1) for factor in _FACTORS})
            self.knobs["blocks", dim] = [None if size == now else size for size in sizes]
            first.append(sizes.index(now))
        self.knobs["lane", ""] = [None, *(dim for dim in lowered.lanes[1:] if dim in resizable)][:3]
        self.best: Point = (*first, 0)
        points = itertools.product(*(range(len(x)) for x in self.knobs.values()))
        self.untried = set(points) - {self.best}
        self.seen = {print_kernel(lowered)}
        self.shares: dict[Point, float] = {self.best: 1.0}
        """Of the default's time."""
        self.kernels = {self.best: self.default}
        self.tolerance = max(4 * bench.error(self.default), 1e-4)
        self.default_seconds = bench.seconds(self.default)

    def choice(self, point: Point) -> Choice:
        picked = {
            knob: values[i] for (knob, values), i in zip(self.knobs.items(), point, strict=True)
        }
        subs = {
            k: x for (kind, k), x in picked.items() if kind == "subs" and x != self.bench.subs[k]
        }
        blocks = {k: x for (kind, k), x in picked.items() if kind == "blocks" and x}
        return Choice(subs, blocks, picked["lane", ""])

    def step(self) -> Trial | None:
        """None for a point whose code has been tried already."""
        point = min(
            self.untried,
            key=lambda x: (sum(abs(a - b) for a, b in zip(x, self.best, strict=True)), x),
        )
        self.untried.remove(point)
        bench, choice = self.bench, self.choice(point)
        try:
            lowered = bench.lowered(kernel := bench.kernel_for(choice), choice)
            if (text := print_kernel(lowered)) in self.seen:
                return None
            self.seen.add(text)
            if obstacle := bench.obstacle(lowered):
                return Trial(vars(choice), math.inf, obstacle)
            if (error := bench.error(kernel)) > self.tolerance or math.isinf(error):
                return Trial(
                    vars(choice), math.inf, f"it differs from the interpreter by {error:.1e}"
                )
        except Exception as error:
            problem = error.problem if isinstance(error, WaveError) else repr(error)
            return Trial(vars(choice), math.inf, problem)
        self.shares[point] = _share(*bench.race([kernel, self.default], 5))
        self.kernels[point] = kernel
        self.best = min(self.shares, key=self.shares.__getitem__)
        return Trial(vars(choice), self.shares[point] * self.default_seconds)

    def finish(self, trials: Sequence[Trial]) -> tuple[Choice, TuningResult]:
        """The best few are timed afresh, since luck had a part in their coming first."""
        ranked = sorted(self.shares, key=self.shares.__getitem__)
        finalists = [x for x in ranked[:_FINALISTS] if self.shares[x] < 1]
        kernels = [self.kernels[x] for x in finalists]
        default, *times = self.bench.race([self.default, *kernels], 15)
        choice, share = Choice(), 1.0
        if finalists:
            best = min(range(len(times)), key=lambda i: _share(times[i], default))
            again = _share(*self.bench.race([kernels[best], self.default], 15))
            if max(again, _share(times[best], default)) * _LEAST_GAIN < 1:
                choice, share = self.choice(finalists[best]), again
        seconds = statistics.median(default)
        return choice, TuningResult(vars(choice), seconds * share, seconds, trials)


def _checked_space(space: object, subs: Mapping[str, object]) -> dict[str, list[int]]:
    if not isinstance(space, Mapping | None):
        raise OptionError(f"space is {space!r}", "give a dict, such as {BLOCK_K: [32, 64, 128]}")
    found: dict[str, list[int]] = {}
    for symbol, values in (space or {}).items():
        name = symbol_name(symbol, "space")
        found[name] = list(values) if isinstance(values, Iterable) else [0]
        if not all(type(n) is int and 0 < n <= 1 << 20 for n in found[name]):
            raise OptionError(f"space gives {name} {values!r}", "list whole numbers above 0")
        if not isinstance(subs.get(name), numbers.Integral):
            raise OptionError(f"space has {name}, which has no default", "give it a number in subs")
    return found


def _show(trial: Trial) -> None:
    result = (
        f"refused: {trial.problem.splitlines()[0]}"
        if trial.problem
        else f"{trial.seconds * 1e3:.3f} ms"
    )
    chosen = {**trial.choice["subs"], **trial.choice["blocks"], "lane": trial.choice["lane"]}
    print(
        *(f"{name}={x}" for name, x in chosen.items() if x),
        "...",
        result,
        file=sys.stderr,
        flush=True,
    )


def tune(
    kernel: AnyKernel,
    *args: object,
    subs: Mapping[Any, Any] | None = None,
    space: Mapping[Any, Iterable[int]] | None = None,
    seconds: float = 60,
    progress: Callable[[Trial], None] | None = _show,
    **kwargs: object,
) -> TuningResult:
    """Search for about `seconds`, and keep the result for later calls and exports.

    The arguments are those of a call, and are not changed. `space` lists values to try for some of
    the `subs` and the integer constants. `progress` is told of each candidate.
    """
    if not isinstance(seconds, numbers.Real) or not seconds > 0:
        raise OptionError(f"seconds is {seconds!r}", "give a number above 0")
    end = time.monotonic() + seconds
    generic, subs = generic_of(kernel, subs, "tune")
    arguments, named = generic.bind(args, kwargs), named_subs(subs)
    definition = generic.with_arguments(arguments).definition()
    defaults = {**definition.sizes, **named}
    values = _checked_space(space, defaults)
    given = [arguments[name] for name in definition.annotations]
    device = device_of(dict(zip(definition.annotations, given, strict=True)))
    with nullcontext() if device.type == "cpu" else torch.cuda.device(device):
        bench = (Bench if device.type == "cpu" else GpuBench)(definition, defaults, given)
        return _tune(bench, named, values, seconds, end, progress)


def _tune(
    bench: Bench,
    named: Mapping[str, Any],
    values: Mapping[str, Sequence[int]],
    seconds: float,
    end: float,
    progress: Callable[[Trial], None] | None,
) -> TuningResult:
    definition = bench.definition
    identity, symbols = definition.identity(named)
    for symbol in sorted(symbols & values.keys()):
        raise OptionError(f"space has {symbol}, which is a tensor's size", "list only tile sizes")
    search, trials, longest = _Search(bench, values), [], 0.0
    last_race = (_FINALISTS + 3) * 15 * max(search.default_seconds, BURST) * 1.5
    while (
        search.untried and (start := time.monotonic()) + longest + min(last_race, seconds / 3) < end
    ):
        if trial := search.step():
            trials.append(trial)
            longest = max(longest, time.monotonic() - start)
            if progress:
                progress(trial)
    choice, result = search.finish(trials)
    known = {s: n for s, n in {**named, **bench.sizes}.items() if s in symbols}
    classes = {
        s: tuning.size_class(int(n))
        for s, n in sorted(known.items())
        if isinstance(n, numbers.Integral)
    }
    tuning.save(
        tuning.Entry(definition.name, identity, str(bench.target.machine_name()), classes, choice)
    )
    forget_variants(definition)
    return replace(result, trials=tuple(trials))
