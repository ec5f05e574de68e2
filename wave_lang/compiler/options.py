"""`WaveCompileOptions`."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any

import sympy

from wave_lang.errors import OptionError
from wave_lang.frontend.annotations import AddressSpace

TARGETS = ("cpu", "interpreter")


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
    dynamic_symbols: Sequence[Any] = field(default_factory=list)
    target: str | None = None
    target_cpu: str | None = None
    func_name: str | None = None

    compile_to_mlir: bool = False
    print_mlir: bool = False
    print_mlir_file: str | os.PathLike[str] | None = None
    print_ir_before: Sequence[str] = field(default_factory=list)
    print_ir_after: Sequence[str] = field(default_factory=list)

    # Hints, which change no result and which the CPU has no use for.
    canonicalize: bool = False
    schedule: SchedulingType = SchedulingType.NONE
    use_scheduling_barriers: bool = False
    multi_buffer_count: int | None = None
    waves_per_eu: int | None = None
    denorm_fp_math_f32: str | None = None
    use_buffer_ops: bool = False
    use_global_to_shared: bool = False
    minimize_shared_allocs: bool = True
    linearize_shared_access: bool = False
    scalarize_packed_math: bool = False
    use_fast_math: bool = False
    wave_runtime: bool = False
    iree_launch_async: bool = True

    # Refused unless they ask for nothing.
    run_bench: bool = False
    benchmark_batch_size: int | None = None
    benchmark_repetitions: int | None = None
    benchmark_results_file: str | os.PathLike[str] | None = None


def describe(options: WaveCompileOptions) -> str:
    """Every option but the sizes, which are in the graph."""
    names = (f.name for f in fields(options) if f.name not in ("subs", "dynamic_symbols"))
    return ", ".join(f"{name}={getattr(options, name)!r}" for name in names)


def target_of(options: WaveCompileOptions) -> str:
    if not isinstance(options, WaveCompileOptions):
        raise OptionError(
            f"the options are of type {type(options).__name__}",
            "call wave_compile(WaveCompileOptions(subs=...), kernel)",
        )
    if options.run_bench:
        raise OptionError("run_bench is not supported", "time the call yourself; it is synchronous")
    target = options.target or os.environ.get("WAVE_DEFAULT_ARCH") or "cpu"
    if target not in TARGETS:
        source = "target" if options.target else "WAVE_DEFAULT_ARCH"
        raise OptionError(f"{source} is {target!r}", f"choose {' or '.join(map(repr, TARGETS))}")
    return target


def cpu_name(target_cpu: str | None) -> str:
    return target_cpu or os.environ.get("WAVE_TARGET_CPU") or "host"


def symbol_name(symbol: Any, where: str) -> str:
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
