"""Reads the facts that IREE's compiler gives only as text: in its diagnostics and in its IR."""

from __future__ import annotations

import re
from dataclasses import dataclass

from wave_lang._location import Location

_NO_MEMORY = re.compile(r"LLVM ERROR: out of memory|std::bad_alloc|failed to map segment")
_PLACE = re.compile(r"^(.+\.py):(\d+):\d+: (?:error|note): ", re.MULTILINE)
_EXECUTABLE_TARGET = re.compile(r'#hal\.executable\.target<"([\w-]+)", "([\w-]+)"(?:.*?\}>)?')
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_PARAMETER = re.compile(rf"#(?:flow|stream)\.parameter\.named<(?:({_QUOTED})::)?({_QUOTED})")
_FEATURE = re.compile(r'\$0 # needs (\w+)"')
_ALLOCATION = re.compile(
    r"memref\.alloc\(\).*memref<(\d+)x[a-z]+(\d+), #iree_codegen\.workgroup_local>"
)


def ran_out_of_memory(said: str) -> bool:
    return bool(_NO_MEMORY.search(said))


def lost_timepoints(said: str) -> bool:
    return "failed to solve for timepoint coverage" in said


def places_in(said: str) -> list[Location]:
    return [Location(file, int(line)) for file, line in _PLACE.findall(said)]


def named_parameter(attribute: str) -> tuple[str, str] | None:
    """Its scope and its key, as MLIR's quoted strings, if the attribute names a parameter."""
    found = _PARAMETER.match(attribute)
    return (found[1] or '""', found[2]) if found else None


def features_needed_by(executable: str) -> list[str]:
    """Those that its inline assembly notes."""
    return _FEATURE.findall(executable)


def local_allocations_in(executable: str) -> list[tuple[int, int]]:
    """The number of elements in each, and their bits."""
    return [(int(count), int(bits)) for count, bits in _ALLOCATION.findall(executable)]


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
