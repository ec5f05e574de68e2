"""A kernel that compiles each variant of itself when a call first needs it.

A call goes straight to the native launcher. It comes back to `_call_slowly` when an argument is
wrong or unusual, when the target is not the CPU, or when no variant fits yet.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, cast

import torch

from wave_lang._codegen import targets
from wave_lang._codegen.launch import Binary, Call, Runner, Signature, Simulation, evaluate
from wave_lang._codegen.limits import check_parameters
from wave_lang._codegen.passes.bounds import FAULTS, raise_first_fault
from wave_lang._codegen.passes.checks import lower_checks
from wave_lang._codegen.passes.signs import signed_parameters
from wave_lang._codegen.scheduling import Scheduling
from wave_lang._codegen.target import CompiledTarget, Settings, Specialisation, Target
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Buffer, Parameter, is_hidden
from wave_lang._jit import tuning
from wave_lang._jit.arguments import device_of
from wave_lang._jit.benchmark import benchmark
from wave_lang._jit.binary import compile_binary
from wave_lang._jit.cache import Compiling
from wave_lang._jit.calls import bind, checked_call, took_shortcut
from wave_lang._jit.options import (
    DefaultTarget,
    WaveCompileOptions,
    settings_of,
    subs_for,
    target_of,
)
from wave_lang._jit.watch import NEVER_CURRENT, Watched
from wave_lang._language.definition import Definition, Outline
from wave_lang._language.ops import debug
from wave_lang._runtime._native import Launcher
from wave_lang.errors import ArgumentError, CheckError, CompileError, KernelWarning, OptionError


class Place(NamedTuple):
    """Where a call runs."""

    target: str
    is_simulated: Simulation = False


class KernelCallable(Launcher):
    _watched: Watched = ()
    _result: str | None = None
    _definition: Definition | None = None
    _subs: Mapping[str, object]
    _choice: tuning.Choice | None = None
    """The tuner's candidate, which counts in place of the tuning file."""
    _has_warned = False
    _interface: Signature

    def __init__(self, name: str, options: WaveCompileOptions) -> None:
        super().__init__()
        self._name, self._options = name, options
        self._targets: dict[Place, Target] = {}
        self._settings: dict[Place, Settings] = {}
        self._runners: dict[Place, Runner] = {}
        """Replaced and never changed, as calls read it without the lock."""

    def __deepcopy__(self, memo: object) -> KernelCallable:
        return self

    def _signature(self) -> Kernel | Outline:
        raise NotImplementedError

    def _graph(self, sizes: Mapping[str, int], target: str = "cpu") -> Kernel:
        raise NotImplementedError

    def _scheduling(self) -> Scheduling | None:
        return None

    @property
    def _signed(self) -> frozenset[str]:
        return self._interface.signed

    def _start(self, outline: Kernel | Outline, variables: Watched = ()) -> None:
        parameters, at = outline.parameters, self._definition.location if self._definition else None
        check_parameters(self._name, parameters, at)
        signed = signed_parameters(outline.body, parameters)
        self._interface = Signature(self._name, parameters, outline.written, signed, self._result)
        for runner in self._runners.values():
            runner.reset(self._interface)
        hides = any(is_hidden(p.name) for p in parameters)
        self._watched = NEVER_CURRENT if hides or self._options.run_bench else variables

    def _place_for(self, outline: Kernel | Outline, device: torch.device | None) -> Place:
        """For tensors on this device or, without one, for what is compiled ahead of any call."""
        name: str | None = target_of(self._options, look_for_gpu=device is None)
        if isinstance(name, DefaultTarget) and device is not None and not self._options.simulate:
            name = targets.name_for_device(device.index) if device.type == "cuda" else "cpu"
        if name is None:
            raise ArgumentError(
                f"the tensors of {self._name} are on {torch.cuda.get_device_name(device)}, "
                "which no target is for",
                "move them with .cpu()",
            )
        if name != "cpu" or not outline.names_threads:
            return Place(str(name), self._options.simulate)
        like = targets.stand_in_for(outline.threads_per_wave)
        if device is not None and not self._has_warned:
            self._has_warned = True
            problem = f"{self._name} names threads, so on CPU tensors it is simulated"
            warnings.warn(f"{problem}, as for {like}. That is slow.", KernelWarning, stacklevel=3)
        return Place(like, is_simulated=True)

    def _target(self, place: Place) -> Target:
        if place not in self._targets:
            found = targets.target_named(place.target, self._options.target_cpu, place.is_simulated)
            if self._choice and isinstance(found, CompiledTarget):
                found = self._choice.applied_to(found)
            self._targets[place] = found
        return self._targets[place]

    def _settings_for(self, place: Place) -> Settings:
        if place not in self._settings:
            scheduling = self._scheduling() if self._target(place).pipelines_loops else None
            self._settings[place] = settings_of(self._options, scheduling, bool(place.is_simulated))
        return self._settings[place]

    def _runner(self, place: Place) -> Runner:
        if place not in self._runners:
            with Compiling.lock:
                if place not in self._runners:
                    # Through a proxy, the kernel's code is freed as soon as the kernel is.
                    launcher = cast(Launcher, weakref.proxy(self))
                    runner = self._target(place).runner(self._interface, launcher)
                    self._runners = {**self._runners, place: runner}
        return self._runners[place]

    def _call_slowly(self, /, *args: object, **kwargs: object) -> str | None:
        outline = self._signature()
        is_plain = not kwargs and self._watched is not NEVER_CURRENT
        if took_shortcut(self._runners.values(), args, is_plain):
            return self._result
        is_parameter = any(p.name == "debug_logs" for p in outline.parameters)
        logs = None if is_parameter else kwargs.pop("debug_logs", None)
        if not isinstance(logs, dict | None):
            raise ArgumentError(f"debug_logs is {logs!r}", "pass a dict to be filled")
        arguments = bind(self._interface, args, kwargs)
        place = self._place_for(outline, device_of(arguments))
        call = checked_call(self._interface, self._target(place), args, arguments, self._graph)
        if self._options.run_bench:

            def run(copies: Mapping[str, object]) -> None:
                self._launch_or_compile(place, call._replace(given=(), arguments=copies))

            benchmark(run, arguments, outline.written, self._options)
        try:
            self._launch_or_compile(place, call)
        except CheckError:
            debug.report(outline.logs, call.arguments, {} if logs is None else logs)
            raise
        debug.report(outline.logs, call.arguments, {} if logs is None else logs)
        if FAULTS in arguments:
            raise_first_fault(self._graph(call.sizes), call.arguments[FAULTS].tolist())
        return self._result

    def _launch_or_compile(self, place: Place, call: Call) -> None:
        if (runner := self._runner(place)).launch(call):
            return
        target = self._target(place)
        assert isinstance(target, CompiledTarget)
        with Compiling.lock:
            # Another thread may have compiled the variant while this one waited.
            if runner.launch(call):
                return
            variant, settings = self._variant_for(target, call), self._settings_for(place)
            for assumed in target.specialisations(lower_checks(variant), settings, call):
                binaries = self._compile(place, variant, call.sizes, assumed)
                if missing := target.missing_features():
                    raise OptionError(
                        f"{self._name} is compiled for {target.arch}, "
                        f"and this CPU lacks {', '.join(missing)}",
                        'use target_cpu="host" to run it here',
                    )
                for binary in binaries:
                    runner.add(binary)
                if runner.launch(call):
                    return
        raise CompileError(f"the launcher refuses the arguments of {self._name}")

    def _compile(
        self,
        place: Place,
        variant: Kernel,
        sizes: Mapping[str, int],
        assumed: Specialisation,
        counted: bool = False,
    ) -> list[Binary]:
        """Those that are tuned for a class of sizes come first, as a launch takes the first."""
        target, settings = self._target(place), self._settings_for(place)
        assert isinstance(target, CompiledTarget)
        definition, options, found = self._definition, self._options, []
        is_as_asked = options.override_mlir or options.use_bound_check or options.compile_to_mlir
        if definition and not self._choice and not is_as_asked:
            static = {s: n for s, n in sizes.items() if s not in variant.dynamic}
            for choice, conditions in tuning.choices_for(definition, self._subs, target, static):
                if choice == tuning.Choice():
                    continue
                kernel, subs = variant, {**self._subs, **static, **choice.subs}
                if choice.subs:
                    rebuilt = definition.build({**subs_for(target.name), **subs}, variant.dynamic)
                    kernel = replace(rebuilt, parameters=variant.parameters)
                tuned, own = choice.applied_to(target), replace(assumed, conditions=conditions)
                found.append(compile_binary(kernel, tuned, options, settings, own, counted))
                if not conditions:
                    return found
        return [*found, compile_binary(variant, target, options, settings, assumed, counted)]

    def _variant_for(self, target: CompiledTarget, call: Call) -> Kernel:
        def fits(buffer: Buffer, axis: int) -> bool:
            size = call.arguments[buffer.name].shape[axis]
            return bool(size == evaluate(buffer.declared[axis], call.sizes))

        kernel = with_declared_sizes(self._graph(call.sizes, target.name), fits)
        layouts = {name: target.layout_of(call.arguments[name]) for name in kernel.buffers}
        parameters = tuple(
            replace(p, layout=layouts[p.name]) if isinstance(p, Buffer) else p
            for p in kernel.parameters
        )
        return replace(kernel, parameters=parameters)


def with_declared_sizes(kernel: Kernel, fits: Callable[[Buffer, int], bool]) -> Kernel:
    """A mapped argument's inner sizes are usually as declared, which spares strides and checks."""

    def specialised(p: Parameter) -> Parameter:
        if not isinstance(p, Buffer) or not p.own_size:
            return p
        physical = list(p.physical or [None] * len(p.dims))
        for axis, size in enumerate(p.declared):
            if axis and size.variables.issubset(kernel.dynamic) and fits(p, axis):
                physical[axis] = physical[axis] or size
        return replace(p, physical=tuple(physical))

    return replace(kernel, parameters=tuple(map(specialised, kernel.parameters)))
