"""Where a model's time goes, from the events that IREE's own tools record."""

from __future__ import annotations

import json
import re
import statistics
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypedDict

import torch
from torch import Tensor

from wave_lang._files import scratch_folder
from wave_lang._runtime import vm
from wave_lang._runtime.element_types import SIGNED
from wave_lang._runtime.parameters.binding import snapshot_of
from wave_lang._runtime.signature import Signature
from wave_lang.aot import ParameterArchiveBuilder
from wave_lang.errors import LaunchError, OptionError

_WAITING = "(the runtime)", "between dispatches"


class Event(TypedDict):
    key: str
    start_host_time_ns: int
    end_host_time_ns: int


def _run(tool: str, *arguments: str) -> str:
    done = subprocess.run([vm.tool(tool), *arguments], capture_output=True, text=True)
    if done.returncode:
        raise LaunchError(f"{tool} failed: {done.stderr[:600]}", "leave --profile out")
    return done.stdout


def _input(x: object, path: Path) -> str:
    if not isinstance(x, Tensor):
        return f"--input={int(x) if isinstance(x, bool) else x}"
    path.write_bytes(vm.bytes_of(x).tobytes())
    return f"--input={'x'.join([*map(str, x.shape), SIGNED[x.dtype]])}=@{path}"


def _parameters(
    signature: Signature, given: Sequence[str], file: str, folder: Path
) -> Iterator[str]:
    """As archives, since IREE's tools read fewer kinds of file than `aot.load` does."""
    snapshot = snapshot_of(signature.weights, given, file)
    for number, (scope, weights) in enumerate(snapshot.scopes.items() if snapshot else ()):
        archive = ParameterArchiveBuilder()
        for key, data in weights.items():
            archive.add_blob(key, data)
        archive.save(path := folder / f"{number}.irpa")
        yield f"--parameters={scope}={path}"


def record(
    file: str,
    name: str,
    signature: Signature,
    inputs: Sequence[object],
    parameters: Sequence[str],
    runs: int,
) -> list[Event]:
    """The dispatches of that many calls, in the order in which they began."""
    if signature.driver != vm.CPU:
        raise OptionError(f"{file} is not for a CPU, so it has no profile", "leave --profile out")
    flags = vm.worker_flags(torch.get_num_threads(), signature.scratch_bytes)
    with scratch_folder() as folder:
        output = str(Path(folder, "profile"))
        _run(
            "iree-benchmark-module",
            f"--module={file}",
            f"--function={name}",
            f"--device={vm.CPU}",
            f"--benchmark_min_time={runs}x",
            "--device_profiling_mode=host-execution,executable-metadata",
            f"--device_profiling_output={output}",
            *(f"--{flag}={value}" for flag, value in flags.items()),
            *_parameters(signature, parameters, file, folder),
            *(_input(x, Path(folder, f"{i}.bin")) for i, x in enumerate(inputs)),
        )
        lines = _run("iree-profile", "dispatch", "--dispatch_events", "--format=jsonl", output)
    events = (x for x in map(json.loads, lines.splitlines()) if x["type"] == "host_dispatch_event")
    return sorted(events, key=lambda x: x["start_host_time_ns"])


def _calls(events: Sequence[Event], runs: int) -> Iterator[Sequence[Event]]:
    """Calls that take different ways through the model cannot be told apart, and are one."""
    size = len(events) // runs if len(events) % runs == 0 else len(events)
    return (events[first : first + size] for first in range(0, len(events), size or 1))


def milliseconds(
    events: Sequence[Event], layers: Mapping[str, Sequence[str]], runs: int
) -> dict[tuple[str, str], float]:
    """In a median call, by layer and kind of work. Time that two share goes to the earlier."""
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    calls = list(_calls(events, runs))
    for call in calls:
        seen: Counter[str] = Counter()
        own: Counter[tuple[str, str]] = Counter()
        now, layer = call[0]["start_host_time_ns"], ""
        for event in call:
            symbol, start = event["key"], max(event["start_host_time_ns"], now)
            kind = re.sub(r"^wave_|^.*dispatch_\d+_?|(_[\dD][\dDx]*\w*)+$", "", symbol) or "other"
            if names := layers.get(symbol):
                label = layer = names[seen[symbol] % len(names)] or "(the model)"
                seen[symbol] += 1
            else:
                label = f"(after {layer})" if layer else "(the start)"
            own[_WAITING] += start - now
            now = max(event["end_host_time_ns"], now)
            own[label, kind] += now - start
        for key, nanoseconds in own.items():
            samples[key].append(nanoseconds / 1e6 * len(calls) / runs)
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
