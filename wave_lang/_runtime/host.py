"""What the CPU of this machine can run."""

from __future__ import annotations

import ctypes
import functools
import platform
from collections.abc import Iterable
from pathlib import Path

_V2 = frozenset(["cx16", "lahf_lm", "popcnt", "pni", "ssse3", "sse4_1", "sse4_2"])
_V3 = _V2 | {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe"}
_V4 = _V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}

FEATURES = {"x86-64-v4": _V4, "x86-64-v3": _V3, "x86-64-v2": _V2, "aarch64": frozenset(["asimd"])}
"""Each CPU that can be targeted, best first, and what it needs, as Linux names it."""

_USUAL_L2_BYTES = 512 << 10


@functools.cache
def features() -> frozenset[str]:
    if platform.system() != "Linux":
        return frozenset()
    with open("/proc/cpuinfo") as lines:
        listing = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return frozenset(listing.split()) - _disowned()


def _disowned() -> set[str]:
    """An emulator shows the real CPU's listing, so the CPU itself is asked too."""
    try:
        from wave_lang._runtime._native import reported_features
    except ImportError:  # the GPUs' bundle lacks it
        return set()
    return {name for name, is_present in reported_features().items() if not is_present}


def missing_features(cpu: str, more: Iterable[str] = ()) -> list[str]:
    return sorted(FEATURES[cpu].union(more) - features())


def best_cpu() -> str | None:
    return next((cpu for cpu in FEATURES if not missing_features(cpu)), None)


@functools.cache
def l2_bytes() -> int:
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip()
        return int(size.removesuffix("K")) << 10 or _USUAL_L2_BYTES
    except (OSError, ValueError):
        return _USUAL_L2_BYTES


@functools.cache
def model_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    fields = {line.partition(":")[0].strip(): line.partition(":")[2].strip() for line in lines}
    keys = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
    return " ".join(fields[key] for key in keys if key in fields)


def release_free_memory() -> None:
    """The C library would keep what has been freed, if it is glibc."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
