"""Chooses what a module is compiled for, from the arguments of `compile` and IREE's flags."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from wave_lang._codegen import targets
from wave_lang._codegen.iree_compile import COMMON_FLAGS, devices_meant_by
from wave_lang._codegen.target import CompiledTarget
from wave_lang._runtime import host
from wave_lang.errors import OptionError

_DEVICE_FLAGS = ("--iree-hal-target-device", "--iree-hal-target-backends")
_NAMES_A_TARGET = re.compile(r"--iree-(hal-(local-)?target|\w+-target)")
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
class ModuleTarget:
    kernels: CompiledTarget | None
    """None for one that only IREE knows, which gets no kernels."""
    flags: list[str]
    arch: str
    driver: str
    features: frozenset[str] = frozenset()
    """Those that it needs of the CPU, as Linux names them."""
    has_own_devices: bool = False
    several: tuple[ModuleTarget, ...] = ()
    """Those of a file for a list of CPUs, each of which also gets its `extensions`."""

    @property
    def cpu(self) -> str:
        """Empty, unless the code is for one."""
        return self.arch if self.arch in host.FEATURES else ""

    @property
    def signature_fields(self) -> dict[str, object]:
        if self.cpu:
            return {"cpu": self.cpu, "features": sorted(self.features)}
        return {"gpu": self.arch, "driver": self.driver}

    @property
    def has_our_flags(self) -> bool:
        return bool(self.kernels and self.flags == [*self.kernels.iree_flags, *COMMON_FLAGS])

    def portable(self) -> ModuleTarget:
        """Its kernels have no instruction that only some machines of its kind have."""
        return replace(self, kernels=self.kernels and self.kernels.portable())

    def extensions(self) -> list[ModuleTarget]:
        return [replace(self, kernels=x) for x in self.kernels.extensions()] if self.kernels else []

    def with_features(self, more: Iterable[str]) -> ModuleTarget:
        return replace(self, features=self.features.union(more))


def _named_target(target: str | None, backends: object, target_cpu: str | None) -> str:
    """A backend of IREE's stands for its first target."""
    known = targets.IREE_BACKENDS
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
    backends: str | Sequence[str] | None = None,
    target_cpu: str | Sequence[str] | None = None,
    session_flags: Sequence[str] = (),
) -> ModuleTarget:
    if isinstance(target_cpu, str | None):
        return _choose_one(target, backends, target_cpu, session_flags)
    is_list = isinstance(target_cpu, list | tuple) and all(
        isinstance(x, str) and x for x in target_cpu
    )
    if not (is_list and target_cpu):
        raise OptionError(f"target_cpu is {target_cpu!r}", "give a CPU's name, or a list of them")
    chosen = (_choose_one(target, backends, x, session_flags).portable() for x in target_cpu)
    several = tuple({x.arch: x for x in chosen}.values())
    if any(map(_NAMES_A_TARGET.match, session_flags)) or not several[0].cpu:
        raise OptionError(
            "target_cpu is a list, but IREE's flags or backends name a target", "leave those out"
        )
    return replace(several[0], several=several)


def _choose_one(
    target: str | None,
    backends: str | Sequence[str] | None,
    target_cpu: str | None,
    session_flags: Sequence[str],
) -> ModuleTarget:
    listed = backends.split(",") if isinstance(backends, str) else backends
    listed = list(listed) if isinstance(listed, list | tuple) else []
    if target is None and (len(listed) > 1 or listed in (["vmvx"], ["metal-spirv"])):
        session_flags = [*session_flags, *(f"--iree-hal-target-backends={x}" for x in listed)]
        backends = None
    own = targets.module_target(_named_target(target, backends, target_cpu), target_cpu)
    flags = _merged([*own.iree_flags, *COMMON_FLAGS], session_flags)
    if any(map(_NAMES_A_TARGET.match, session_flags)):
        return _from_flags(flags)
    return ModuleTarget(own, flags, own.arch, own.driver, host.FEATURES.get(own.arch, frozenset()))


def _from_flags(flags: list[str]) -> ModuleTarget:
    devices = devices_meant_by(*flags)
    backends = {x.backend for x in devices.executable_targets}
    if backends != {"llvm-cpu"}:
        driver = "local-task" if devices.kinds[0] == "local" else devices.kinds[0]
        arch = devices.gpu_arch or ",".join(sorted(backends))
        is_ours = len(backends) == 1 and devices.gpu_arch in targets.IREE_BACKENDS
        own = targets.module_target(arch) if is_ours else None
        return ModuleTarget(own, flags, arch, driver, has_own_devices=devices.is_several)
    used = filter(_CODE_FEATURES.fullmatch, devices.cpu_features)
    features = frozenset(_LINUX_NAMES.get(x, x.replace(".", "_").replace("-", "_")) for x in used)
    marks = {"x86-64-v4": "avx512bw", "x86-64-v3": "avx2"}
    level = next((name for name, mark in marks.items() if mark in features), "x86-64-v2")
    cpu, least = ("aarch64", "asimd") if devices.is_arm else (level, "sse2")
    own = targets.module_target("cpu", cpu)
    return ModuleTarget(own, flags, cpu, own.driver, features | {least}, devices.is_several)
