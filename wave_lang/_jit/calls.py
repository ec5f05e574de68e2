"""How a kernel is called.

A call goes straight to the native launcher. It comes back to `_call_slowly` when an argument is
wrong or unusual, or needs a variant of the kernel that has not been compiled yet.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from wave_lang._codegen.cpu.machine import Machine, machine_for
from wave_lang._codegen.gpu.hardware import GPUS
from wave_lang._codegen.interpreter.grid import interpret
from wave_lang._codegen.limits import check_parameters
from wave_lang._codegen.passes.bounds import FAULTS, raise_first_fault
from wave_lang._codegen.passes.checks import lower_checks
from wave_lang._codegen.passes.signs import signed_parameters
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Buffer, Parameter, is_hidden
from wave_lang._jit import arguments as checks
from wave_lang._jit import tuning
from wave_lang._jit.benchmark import benchmark
from wave_lang._jit.binary import Binary, compile_binary
from wave_lang._jit.cache import Compiling
from wave_lang._jit.checked import Assertions, GpuChecks
from wave_lang._jit.gpu_calls import GpuCalls, Place
from wave_lang._jit.options import WaveCompileOptions, cpu_name
from wave_lang._jit.watch import NEVER_CURRENT, Watched
from wave_lang._language.definition import Definition, Outline
from wave_lang._language.ops import debug
from wave_lang._runtime import host
from wave_lang._runtime._native import Launcher
from wave_lang.errors import ArgumentError, CheckError, CompileError, OptionError

_name = attrgetter("name")


class KernelCallable(Launcher):
    _watched: Watched = ()
    _result: str | None = None
    _definition: Definition | None = None
    _subs: Mapping[str, Any]
    _follows_tuning = True
    _fixes_sizes = False
    _signed: frozenset[str]
    """The `i8` parameters that refuse `uint8` tensors."""

    def __init__(self, name: str, options: WaveCompileOptions, gpu_calls: GpuCalls) -> None:
        super().__init__()
        self._name, self._options, self._gpu_calls = name, options, gpu_calls
        self._binaries: list[Binary] = []
        self._gpu_checks = GpuChecks(gpu_calls.shortcuts)
        self._assertions: dict[tuple[object, ...], Assertions] = {}

    def __deepcopy__(self, memo: object) -> KernelCallable:
        return self

    def _signature(self) -> Kernel | Outline:
        raise NotImplementedError

    def _graph(self, sizes: Mapping[str, int], target: str = "cpu") -> Kernel:
        raise NotImplementedError

    @functools.cached_property
    def _machine(self) -> Machine:
        return machine_for(cpu_name(self._options.target_cpu))

    def _start(self, signature: Kernel | Outline, variables: Watched = ()) -> None:
        at = self._definition.location if self._definition else None
        check_parameters(self._name, signature.parameters, at)
        self._signed = signed = signed_parameters(signature.body, signature.parameters)
        written = signature.written
        parameters = [checks.native_parameter(p, written, signed) for p in signature.parameters]
        self._reset(parameters, self._result)
        self._assertions.clear()
        self._binaries.clear()
        self._gpu_calls.forget()
        hides = any(is_hidden(p.name) for p in signature.parameters)
        self._watched = NEVER_CURRENT if hides or self._options.run_bench else variables

    def _load(self, b: Binary) -> None:
        if missing := host.missing_features(self._machine.cpu):
            raise OptionError(
                f"{self._name} is compiled for {self._machine.cpu}, "
                f"and this CPU lacks {', '.join(missing)}",
                'use target_cpu="host" to run it here',
            )
        try:
            self._add_variant(*b.for_launcher)
        except RuntimeError as error:
            raise CompileError(f"the binary of {self._name} cannot be loaded: {error}") from None
        self._binaries.append(b)

    def _call_slowly(self, /, *args: Any, **kwargs: Any) -> str | None:
        signature = self._signature()
        self._gpu_checks.raise_earlier_failure()
        if not kwargs and self._watched is not NEVER_CURRENT and self._gpu_checks.take(args):
            return self._result
        visible = [p for p in signature.parameters if not is_hidden(p.name)]
        logs = kwargs.pop("debug_logs", None) if "debug_logs" not in map(_name, visible) else None
        if not isinstance(logs, dict | None):
            raise ArgumentError(f"debug_logs is {logs!r}", "pass a dict to be filled")
        arguments = checks.bind(self._name, visible, args, kwargs, self._signed)
        place = self._gpu_calls.place_for(signature, device := checks.device_of(arguments))
        written = signature.written & arguments.keys()
        checks.prepare_tensors(self._name, arguments, written, place.target, place.is_hosted)
        sizes = checks.check_shapes(self._name, visible, arguments)
        for p in signature.parameters:
            if isinstance(p, Buffer) and is_hidden(p.name):
                arguments[p.name] = checks.zeros_for(p, sizes).to(device)
        if self._options.run_bench:
            run = partial(self._run, place, sizes, ())
            benchmark(run, arguments, signature.written, self._options)
        try:
            self._run(place, sizes, args, arguments)
        except CheckError:
            debug.report(signature.logs, arguments, {} if logs is None else logs)
            raise
        debug.report(signature.logs, arguments, {} if logs is None else logs)
        if FAULTS in arguments:
            raise_first_fault(self._graph(sizes), arguments[FAULTS].tolist())
        return self._result

    def _run(
        self,
        place: Place,
        sizes: Mapping[str, int],
        args: Sequence[Any],
        arguments: Mapping[str, Any],
    ) -> None:
        if place.target in GPUS:
            graph_for = partial(self._variant_for, place, sizes)
            run = partial(self._gpu_calls.run, place, sizes, graph_for=graph_for)
            assertions = self._assertions_for(place, sizes)
            self._gpu_checks.run(assertions, args, arguments, place.is_hosted, run)
        elif place.target == "interpreter":
            with torch.no_grad():
                interpret(self._graph(sizes), arguments, sizes, in_place=True)
        else:
            self._run_on_cpu(place, sizes, arguments)

    def _assertions_for(self, place: Place, sizes: Mapping[str, int]) -> Assertions:
        """They differ between graphs, since a size that is fixed may decide a check."""
        signature = self._signature()
        fixed = signature.fixed if isinstance(signature, Outline) else ()
        key = place.target, *(n for s, n in sizes.items() if self._fixes_sizes or s in fixed)
        if key not in self._assertions:
            self._assertions[key] = lower_checks(self._graph(sizes, place.target)).assertions
        return self._assertions[key]

    def _run_on_cpu(
        self, place: Place, sizes: Mapping[str, int], arguments: Mapping[str, Any]
    ) -> None:
        launch = partial(self._launch, tuple(arguments.values()), True)
        try:
            if not launch():
                with Compiling.lock:
                    # Another thread may have compiled the variant while this one waited.
                    if not launch():
                        variant = self._variant_for(place, sizes, arguments)
                        for binary in self._compile(variant, sizes):
                            self._load(binary)
                        if not launch():
                            raise CompileError(
                                f"the launcher refuses the arguments of {self._name}"
                            )
        except OverflowError as most:
            raise ArgumentError(
                f"with sizes {sizes}, {self._name} needs more than {most} workgroups",
                "use larger tiles",
            ) from None

    def _compile(
        self, variant: Kernel, sizes: Mapping[str, int], counted: bool = False
    ) -> list[Binary]:
        """Those that are tuned for a class of sizes come first, as the launcher takes the first."""
        definition, machine, options, found = self._definition, self._machine, self._options, []
        if (
            definition
            and self._follows_tuning
            and not (options.override_mlir or options.use_bound_check)
        ):
            static = {s: n for s, n in sizes.items() if s not in variant.dynamic}
            for entry, conditions in tuning.entries_for(definition, self._subs, machine, static):
                choice, kernel = entry.choice, variant
                if choice == tuning.Choice():
                    continue
                if choice.subs:
                    kernel = definition.build(
                        {**self._subs, **static, **choice.subs}, variant.dynamic
                    )
                    kernel = replace(kernel, parameters=variant.parameters)
                found.append(
                    compile_binary(kernel, choice.on(machine), options, counted, conditions)
                )
                if not conditions:
                    return found
        return [*found, compile_binary(variant, machine, options, counted)]

    def _variant_for(
        self, place: Place, sizes: Mapping[str, int], arguments: Mapping[str, Any]
    ) -> Kernel:
        def fits(buffer: Buffer, axis: int) -> bool:
            size = arguments[buffer.name].shape[axis]
            return bool(size == checks.evaluate(buffer.declared[axis], sizes))

        kernel = with_declared_sizes(self._graph(sizes, place.target), fits)
        parameters = tuple(
            replace(p, layout=checks.layout_of(arguments[p.name])) if isinstance(p, Buffer) else p
            for p in kernel.parameters
        )
        kernel = replace(kernel, parameters=parameters)
        return lower_checks(kernel) if place.target in GPUS else kernel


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
