"""Chooses what a module is compiled for, from the arguments of `compile` and IREE's flags."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from wave_lang._codegen.cpu.machine import Machine, machine_for
from wave_lang._codegen.gpu.hardware import GPUS, Gpu, gpu_named
from wave_lang._jit.devices import COMMON_FLAGS
from wave_lang._jit.iree_compile import vmfb_of
from wave_lang._jit.options import cpu_name
from wave_lang._runtime import host
from wave_lang.errors import OptionError

_SCRATCH_BYTES = 128 << 10  # the least that IREE's runtime gives a worker
_IDS_PER_CLAIM = 8
_BACKENDS = {"amd": "rocm", "nvidia": "cuda", "vulkan": "vulkan-spirv"}
_DEVICE_FLAGS = ("--iree-hal-target-device", "--iree-hal-target-backends")
# LLVM's names for features, where Linux has others.
_LINUX_NAMES = {
    "sse3": "pni",
    "bmi": "bmi1",
    "lzcnt": "abm",
    "sahf": "lahf_lm",
    "avxvnni": "avx_vnni",
    **{
        f"avx512{x}": f"avx512_{x}"
        for x in ("vnni", "bf16", "fp16", "vbmi2", "bitalg", "vpopcntdq", "vp2intersect")
    },
    "neon": "asimd",
    "dotprod": "asimddp",
    "fullfp16": "asimdhp",
}
# Of those that generated code can use, the ones that Linux reports.
_CODE_FEATURES = re.compile(
    r"s?sse.*|avx2?|avx512\w+|avxvnni|amx-(tile|int8|bf16)|fma4?|f16c|bmi2?|lzcnt|movbe|popcnt|gfni"
    r"|xop|neon|dotprod|fullfp16|i8mm|sve2?"
)


@dataclass(frozen=True)
class Target:
    machine: Machine | Gpu | None
    """None for one that only IREE knows, which gets no kernels."""
    flags: list[str]
    facts: dict[str, Any] = field(default_factory=dict)
    """For the signature."""
    has_own_devices: bool = False


def _cpu(name: str) -> Machine:
    machine = machine_for(name, _SCRATCH_BYTES)
    # IREE's runtime cannot tell whether a CPU has this feature.
    dots = tuple(dot for dot in machine.dots if dot.feature != "avx_vnni")
    return replace(machine, ids_per_claim=_IDS_PER_CLAIM, dots=dots)


def _named_target(target: str | None, backends: Any, target_cpu: str | None) -> str:
    """A backend of IREE's stands for its first target."""
    known = {"cpu": "llvm-cpu"} | {name: _BACKENDS[gpu.vendor] for name, gpu in GPUS.items()}
    if not isinstance(target, str | None) or target not in (None, *known):
        raise OptionError(f"target is {target!r}", f"choose one of {', '.join(known)}")
    backend = backends[0] if isinstance(backends, list | tuple) and len(backends) == 1 else backends
    fitting = [
        name for name, own in known.items() if backend in (own, None) and target in (name, None)
    ]
    if not fitting and not (target and backend == "llvm-cpu"):
        raise OptionError(
            f"target_backends is {backends!r}" + (f", but target is {target!r}" if target else ""),
            f"leave it out, and choose a target among {', '.join(known)}",
        )
    target = target or fitting[0]
    if target_cpu and target != "cpu":
        raise OptionError(f"target_cpu is set, but the target is {target}", "leave target_cpu out")
    return target


def _merged(ours: Sequence[str], theirs: Sequence[str]) -> list[str]:
    """Where both have a flag, theirs counts."""
    given = {flag.partition("=")[0] for flag in theirs}
    if given.intersection(_DEVICE_FLAGS):
        given.update(_DEVICE_FLAGS)
    return [*(flag for flag in ours if flag.partition("=")[0] not in given), *theirs]


def choose(
    target: str | None = None,
    backends: Any = None,
    target_cpu: str | None = None,
    session_flags: Sequence[str] = (),
) -> Target:
    listed = backends.split(",") if isinstance(backends, str) else backends
    several = isinstance(listed, list | tuple) and len(listed) > 1
    if target is None and (
        several or listed in (["vmvx"], ("vmvx",), ["metal-spirv"], ("metal-spirv",))
    ):
        session_flags = [*session_flags, *(f"--iree-hal-target-backends={x}" for x in listed)]
        backends = None
    name = _named_target(target, backends, target_cpu)
    if name == "cpu":
        machine: Machine | Gpu = _cpu(cpu_name(target_cpu))
    else:
        machine = gpu_named(name)
    flags = _merged([*machine.iree_flags, *COMMON_FLAGS], session_flags)
    if any(re.match(r"--iree-(hal-(local-)?target|\w+-target)", flag) for flag in session_flags):
        return _from_flags(flags)
    if isinstance(machine, Gpu):
        return Target(machine, flags, {"gpu": machine.name, "driver": machine.driver})
    return Target(
        machine, flags, {"cpu": machine.cpu, "features": sorted(host.FEATURES[machine.cpu])}
    )


@functools.cache
def _meaning(*flags: str) -> str:
    """An empty module, with the devices that IREE takes the flags to mean."""
    return vmfb_of("module {}", [*flags, "--compile-to=preprocessing"], "with these flags").decode()


def executable_target(flags: Sequence[str]) -> str | None:
    """IREE's attribute, if there is just one."""
    found = re.findall(r"#hal\.executable\.target<.*?\}>", _meaning(*flags))
    return found[0] if len(found) == 1 else None


def _from_flags(flags: list[str]) -> Target:
    text = _meaning(*flags)
    backends = set(re.findall(r'#hal\.executable\.target<"([\w-]+)"', text))
    is_several = len(re.findall(r"util\.global ", text)) > 1
    if backends == {"llvm-cpu"}:
        stated = re.findall(r"\+([\w.-]+)", " ".join(re.findall(r'cpu_features = "([^"]*)"', text)))
        used = filter(_CODE_FEATURES.fullmatch, stated)
        features = {_LINUX_NAMES.get(x, x.replace(".", "_").replace("-", "_")) for x in used}
        is_arm = '"aarch64' in text or '"arm64' in text
        marks = {"x86-64-v4": "avx512bw", "x86-64-v3": "avx2"}
        cpu = next((name for name, mark in marks.items() if mark in features), "x86-64-v2")
        cpu, features = ("aarch64", features | {"asimd"}) if is_arm else (cpu, features | {"sse2"})
        facts = {"cpu": cpu, "features": sorted(features)}
        return Target(_cpu(cpu), flags, facts, is_several)
    devices = re.findall(r'#hal\.device\.target<"(\w+)"', text)
    arch = next(iter(re.findall(r'arch = "([^"]*)"', text)), "")
    driver = "local-task" if devices[:1] == ["local"] else devices[0]
    facts = {"gpu": arch or ",".join(sorted(backends)), "driver": driver}
    return Target(GPUS.get(arch) if len(backends) == 1 else None, flags, facts, is_several)
