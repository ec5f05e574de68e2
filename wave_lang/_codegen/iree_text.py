"""Reads the facts that IREE's compiler gives only as text: in its diagnostics and in its dumps."""

from __future__ import annotations

import re
from dataclasses import dataclass

from wave_lang._location import Location

_NO_MEMORY = re.compile(r"LLVM ERROR: out of memory|std::bad_alloc|failed to map segment")
_PLACE = re.compile(r"^(.+\.py):(\d+):\d+: (?:error|note): ", re.MULTILINE)
_EXECUTABLE_TARGET = re.compile(r'#hal\.executable\.target<"([\w-]+)", "([\w-]+)"(?:.*?\}>)?')


def ran_out_of_memory(said: str) -> bool:
    return bool(_NO_MEMORY.search(said))


def lost_timepoints(said: str) -> bool:
    return "failed to solve for timepoint coverage" in said


def places_in(said: str) -> list[Location]:
    return [Location(file, int(line)) for file, line in _PLACE.findall(said)]


def without_alignment(translated: str) -> str:
    """Drops the claim, to LLVM, that every pointer is aligned to 16 bytes."""
    return re.sub(r"llvm\.align = 16 : i32(, )?", "", translated)


@dataclass(frozen=True)
class ExecutableTarget:
    backend: str
    variant: str
    attribute: str


@dataclass(frozen=True)
class Devices:
    """What a module is to be compiled for."""

    kinds: list[str]
    is_several: bool
    executable_targets: list[ExecutableTarget]
    gpu_arch: str
    is_arm: bool
    cpu_features: list[str]
    """As LLVM names them."""


def devices_in(module: str) -> Devices:
    targets = _EXECUTABLE_TARGET.finditer(module)
    features = " ".join(re.findall(r'cpu_features = "([^"]*)"', module))
    return Devices(
        kinds=re.findall(r'#hal\.device\.target<"(\w+)"', module),
        is_several=module.count("util.global ") > 1,
        executable_targets=[ExecutableTarget(x[1], x[2].replace("-", "_"), x[0]) for x in targets],
        gpu_arch=next(iter(re.findall(r'arch = "([^"]*)"', module)), ""),
        is_arm='"aarch64' in module or '"arm64' in module,
        cpu_features=re.findall(r"\+([\w.-]+)", features),
    )
