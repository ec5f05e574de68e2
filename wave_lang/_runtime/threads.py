"""How many threads a model may have: by the process's affinity, its cgroup, and PyTorch."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from wave_lang._runtime.arrays import imported_torch
from wave_lang.errors import OptionError

_MOST = 1024


class Threads(NamedTuple):
    each: int
    """Of one call, the caller's own included."""
    cpus: int
    """What all calls share."""


def _cgroup_folders(process: Path) -> Iterator[Path]:
    """Those that may limit its time, from its own up to the one that is mounted."""
    groups = (line.split(":", 2) for line in (process / "cgroup").read_text().splitlines())
    paths = {kind: path for _, kinds, path in groups for kind in kinds.split(",")}
    for line in (process / "mountinfo").read_text().splitlines():
        _, _, _, root, place, *_, system, _, options = line.split(" ")
        kind = {"cgroup2": "", "cgroup": "cpu"}.get(system)
        if kind in paths and (not kind or kind in options.split(",")):
            own = Path(paths[kind])
            inner = own.relative_to(root) if own.is_relative_to(root) else Path()
            yield from (Path(place, x) for x in (inner, *inner.parents))


def quota(process: Path = Path("/proc/self")) -> float:
    """The CPUs' worth of time that its cgroups allow, in either version of them."""
    least = math.inf
    with suppress(OSError, ValueError):
        for folder in _cgroup_folders(process):
            for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
                with suppress(OSError, ValueError):  # "max" is no number
                    time, period = map(
                        int, " ".join((folder / x).read_text() for x in names).split()
                    )
                    least = min(least, time / period) if time > 0 else least
    return least


def _cores(cpus: set[int]) -> int:
    """Two threads of one core share its arithmetic units, and count as one."""
    places = (Path(f"/sys/devices/system/cpu/cpu{x}/topology/thread_siblings_list") for x in cpus)
    try:
        return len({place.read_text() for place in places})
    except OSError:
        return len(cpus)


def _openmp_cpus() -> int:
    try:
        from wave_lang._runtime._native import openmp_cpus
    except ImportError:  # the GPUs' bundle lacks it
        return 0
    return openmp_cpus()


def threads_for(wanted: int | None) -> Threads:
    """By default PyTorch's number if it is imported, and else one for each core."""
    is_count = isinstance(wanted, numbers.Integral) and not isinstance(wanted, bool)
    if wanted is not None and not (is_count and 1 <= wanted <= _MOST):
        raise OptionError(f"threads is {wanted!r}", f"give an int from 1 to {_MOST}, or None")
    allowed = os.sched_getaffinity(os.getpid())
    cpus = max(int(min(max(len(allowed), _openmp_cpus()), quota())), 1)
    if wanted is None:
        torch = imported_torch()
        wanted = min(torch.get_num_threads() if torch else _cores(allowed), cpus)
    return Threads(int(wanted), cpus)
