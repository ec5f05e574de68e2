"""`WaveCompileOptions`."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from pathlib import Path
from typing import Any

import sympy

from wave_lang._codegen import targets
from wave_lang._codegen.launch import Simulation
from wave_lang._codegen.scheduling import COSTS, Scheduling
from wave_lang._codegen.target import CompiledTarget, Settings
from wave_lang._language.annotations import AddressSpace
from wave_lang._language.ops import schedules
from wave_lang._language.symbols import MOST_TILE
from wave_lang._location import LocationCaptureConfig, LocationCaptureLevel
from wave_lang._runtime import drivers
from wave_lang.errors import OptionError

_CPUS = ("cpu", "local-task")
FilePath = str | os.PathLike[str]
_PATHS = (
    "print_mlir_file",
    "create_vmfb_file",
    "dump_binaries",
    "dump_intermediates",
    "dump_schedule",
    "benchmark_results_file",
)


class SchedulingType(Enum):
    """How a GPU should pipeline a loop. It changes no result."""

    NONE = 0
    MODULO = 1
    PREFETCH = 2
    FOUR_STAGE = 3
    PREFETCH_ATTENTION = 4
    MANUAL = 5


@dataclass(kw_only=True)
class WaveCompileOptions:
    subs: Mapping[Any, Any] = field(default_factory=dict)
    dynamic_symbols: Sequence[sympy.Symbol | str] = field(default_factory=list)
    target: str | None = None
    target_cpu: str | None = None
    simulate: Simulation = False
    func_name: str | None = None

    compile_to_mlir: bool = False
    print_mlir: bool = False
    print_mlir_file: FilePath | None = None
    print_ir_before: Sequence[str] = field(default_factory=list)
    print_ir_after: Sequence[str] = field(default_factory=list)
    location_capture_config: LocationCaptureConfig = field(default_factory=LocationCaptureConfig)
    drop_debug_info_before_mlir: bool = False
    use_bound_check: bool = False
    override_mlir: str | None = None
    create_vmfb_file: FilePath | None = None
    dump_binaries: FilePath | None = None
    dump_intermediates: FilePath | None = None
    dump_schedule: FilePath | None = None
    run_bench: bool = False
    benchmark_batch_size: int | None = None
    benchmark_repetitions: int | None = None
    benchmark_results_file: FilePath | None = None

    # For GPUs. They change no result, and the CPU has no use for them.
    schedule: SchedulingType = SchedulingType.NONE
    override_schedule: FilePath | None = None
    use_scheduling_barriers: bool = False
    multi_buffer_count: int | None = None
    waves_per_eu: int | None = None
    denorm_fp_math_f32: str | None = None
    use_global_to_shared: bool = False
    minimize_shared_allocs: bool = True

    # Hints, which no target has a use for.
    canonicalize: bool = False
    use_buffer_ops: bool = False
    linearize_shared_access: bool = False
    scalarize_packed_math: bool = False
    use_fast_math: bool = False
    wave_runtime: bool = False
    iree_launch_async: bool = True
    optimization_level: bool = True
    reorder_allocs: bool = True
    enforce_locations: bool = True
    use_local_scope: bool = False
    postprocess: str | None = None

    # Refused unless they ask for nothing.
    backend: str = "llvm"
    device: str | None = None
    use_water_leak_check: bool | str = False


_NO_EFFECT_ON_CODE = ("subs", "dynamic_symbols", "run_bench", "benchmark_", "dump_", "create_vmfb")


def describe(options: WaveCompileOptions) -> str:
    """Every option that may change the code, but for the sizes, which are in the graph."""
    names = (f.name for f in fields(options) if not f.name.startswith(_NO_EFFECT_ON_CODE))
    return ", ".join(f"{name}={getattr(options, name)!r}" for name in names)


def location_level(options: WaveCompileOptions) -> LocationCaptureLevel:
    level = getattr(options.location_capture_config, "level", None)
    if not isinstance(level, LocationCaptureLevel):
        raise OptionError(
            f"location_capture_config is {options.location_capture_config!r}",
            "pass LocationCaptureConfig(level=LocationCaptureLevel.FILE_LINE_COL)",
        )
    return LocationCaptureLevel.NONE if options.drop_debug_info_before_mlir else level


def check_options(options: WaveCompileOptions) -> None:
    """Refuses what cannot be honoured."""
    allowed: dict[str, tuple[object, ...]] = {
        "backend": ("llvm",),
        "device": (None, *_CPUS),
        "use_water_leak_check": (False,),
    }
    target = targets.target_named(target_of(options), options.target_cpu)
    if target.pipelines_loops:
        _check_scheduling_options(options)
    if options.simulate and target.name not in targets.SIMULATED:
        raise OptionError(
            f"simulate is set, but the target is {target.name}",
            f"choose a target among {', '.join(targets.SIMULATED)}",
        )
    allowed["simulate"] = (False, True, *["ptx"] * target.name.startswith("sm_"))
    if isinstance(target, CompiledTarget):
        allowed["device"] += (target.driver,)
    else:
        needs_code = ("override_mlir", "create_vmfb_file", "dump_binaries", "dump_intermediates")
        allowed |= dict.fromkeys((*needs_code, "dump_schedule"), (None, False))
    for name, values in allowed.items():
        if getattr(options, name) not in values:
            raise OptionError(
                f"{name} is {getattr(options, name)!r}, "
                f"which the {target.name} target cannot honour",
                f"leave {name} out",
            )
    for name in ("benchmark_batch_size", "benchmark_repetitions"):
        count = getattr(options, name)
        if options.run_bench and count is not None and not (isinstance(count, int) and count > 0):
            raise OptionError(f"{name} is {count!r}", "give a whole number of at least 1")
    for name in (*_PATHS, "override_schedule") if target.pipelines_loops else _PATHS:
        if (path := getattr(options, name)) and not isinstance(path, str | os.PathLike):
            raise OptionError(f"{name} is {path!r}", "give a path")
    if not isinstance(options.dynamic_symbols, list | tuple | set | frozenset | None):
        raise OptionError(
            f"dynamic_symbols is {options.dynamic_symbols!r}", "give a list, like [M]"
        )


def _check_scheduling_options(options: WaveCompileOptions) -> None:
    if not isinstance(options.schedule, SchedulingType | None):
        raise OptionError(f"schedule is {options.schedule!r}", "use a member of SchedulingType")
    for name, most in (("multi_buffer_count", 8), ("waves_per_eu", 32)):
        count = getattr(options, name)
        if count is not None and not (isinstance(count, int) and 0 < count <= most):
            raise OptionError(f"{name} is {count!r}", f"give a whole number from 1 to {most}")
    if options.denorm_fp_math_f32 not in (None, "", "ieee", "preserve-sign", "positive-zero"):
        raise OptionError(
            f"denorm_fp_math_f32 is {options.denorm_fp_math_f32!r}",
            'choose "ieee", "preserve-sign" or "positive-zero"',
        )


def settings_of(
    options: WaveCompileOptions, scheduling: Scheduling | None, is_simulated: bool
) -> Settings:
    """The simulator needs locations, to name the line at fault."""
    with_locations = is_simulated or location_level(options) != LocationCaptureLevel.NONE
    shared = {f.name: getattr(options, f.name) for f in fields(Settings) if f.name in vars(options)}
    return Settings(**shared, with_locations=with_locations, scheduling=scheduling)


def scheduling_of(options: WaveCompileOptions, manual: object) -> Scheduling:
    costs = {}
    for symbol, value in named_subs(options.subs).items():
        if symbol.startswith("$") and (name := symbol[1:]) in COSTS:
            least = int(name.endswith("UNITS"))
            if not isinstance(value, int | sympy.Integer) or not least <= value <= 10_000:
                raise OptionError(
                    f"subs gives {name} the value {value!r}", f"give {least} to 10,000"
                )
            costs[name] = int(value)
    path = options.override_schedule
    return Scheduling(
        kind=getattr(options.schedule, "name", "NONE"),
        copies=options.multi_buffer_count,
        costs=costs,
        edited=_read_schedule(path) if path else None,
        edited_path=str(path),
        manual=schedules.loops_of(manual),
        with_hints=options.use_scheduling_barriers,
    )


def _read_schedule(path: FilePath) -> str:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise OptionError(
            f"override_schedule cannot be read: {error}", "give a file from dump_schedule"
        ) from None
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return data.decode(encoding, errors="replace")


class DefaultTarget(str):
    """One that nobody asked for. Each call then runs on the device that its tensors are on."""


def target_of(options: WaveCompileOptions, look_for_gpu: bool = True) -> str:
    """Looking for a GPU starts its driver."""
    if not isinstance(options, WaveCompileOptions):
        raise OptionError(
            f"the options are of type {type(options).__name__}",
            "call wave_compile(WaveCompileOptions(subs=...), kernel)",
        )
    target = options.target or os.environ.get("WAVE_DEFAULT_ARCH")
    if not target:
        speaks_of_cpu = options.target_cpu or options.create_vmfb_file or options.device in _CPUS
        found = drivers.visible_target() if look_for_gpu and not speaks_of_cpu else None
        target = DefaultTarget(found or "cpu")
    if target not in targets.NAMES:
        source = "target" if options.target else "WAVE_DEFAULT_ARCH"
        raise OptionError(f"{source} is {target!r}", f"choose one of {', '.join(targets.NAMES)}")
    return target


def subs_for(target: str) -> dict[str, int]:
    return {MOST_TILE.name: most} if (most := targets.most_tile(target)) else {}


def symbol_name(symbol: object, where: str) -> str:
    if isinstance(symbol, sympy.Symbol):
        return str(symbol.name)
    if not isinstance(symbol, str):
        raise OptionError(
            f"{where} has {symbol!r} where a symbol belongs", "use one like tkl.sym.M"
        )
    return symbol


def named_subs(subs: Mapping[Any, Any] | None) -> dict[str, Any]:
    if not isinstance(subs, Mapping | None):
        raise OptionError(f"subs is {subs!r}", "give a dict, such as {M: 128}")
    named = {symbol_name(symbol, "subs"): value for symbol, value in (subs or {}).items()}
    for name, value in named.items():
        if not isinstance(value, numbers.Real | sympy.Basic | AddressSpace):
            raise OptionError(
                f"subs gives {name} the value {value!r}",
                "give a number or an expression of symbols",
            )
    return named
