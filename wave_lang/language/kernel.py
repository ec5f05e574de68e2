"""`wave` and `wave_compile`, and the callables that they return.

A call goes straight to the native launcher. It comes back to `_call_slowly` when an argument is
wrong or unusual, or needs a variant of the kernel that has not been compiled yet.
"""

from __future__ import annotations

import copy
import functools
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from wave_lang._location import LEVEL
from wave_lang.compiler import gpu_binary, iree_compile, reports, tuning
from wave_lang.compiler.binary import Binary, compile_binary, lower
from wave_lang.compiler.cache import Compiling
from wave_lang.compiler.files import write_gpu_files, write_requested_files
from wave_lang.compiler.options import (
    DefaultTarget,
    FilePath,
    WaveCompileOptions,
    check_options,
    cpu_name,
    location_level,
    named_subs,
    subs_for,
    symbol_name,
    target_of,
)
from wave_lang.compiler.pipeline import run_passes
from wave_lang.errors import (
    ArgumentError,
    CompileError,
    ConstraintError,
    KernelError,
    MissingSymbolError,
    OptionError,
    SignatureError,
)
from wave_lang.frontend.constraints import Constraint, IteratorBindings
from wave_lang.frontend.definition import Definition, Outline
from wave_lang.ir import index
from wave_lang.ir.kernel import Kernel
from wave_lang.ir.printer import print_kernel
from wave_lang.ir.types import Buffer, Parameter, is_hidden, size_source
from wave_lang.language import arguments as checks
from wave_lang.language import debug, saved
from wave_lang.language.benchmark import benchmark
from wave_lang.language.gpu_calls import GpuCalls, Place
from wave_lang.language.gpu_launch import Launch
from wave_lang.language.watch import NEVER_CURRENT, Watched, has_changed, watch
from wave_lang.launch import host
from wave_lang.launch._native import Launcher
from wave_lang.passes.bounds import FAULTS, check_bounds, raise_first_fault
from wave_lang.targets.cpu.machine import Machine, machine_for
from wave_lang.targets.dispatch import with_host_function
from wave_lang.targets.executable import without_host
from wave_lang.targets.gpu.hardware import GPUS
from wave_lang.targets.interpreter.grid import interpret

_name = attrgetter("name")


class _Callable(Launcher):
    _watched: Watched = ()
    _result: str | None = None
    _definition: Definition | None = None
    _subs: Mapping[str, Any]
    _follows_tuning = True

    def __init__(self, name: str, options: WaveCompileOptions, gpu_calls: GpuCalls) -> None:
        super().__init__()
        self._name, self._options, self._gpu_calls = name, options, gpu_calls
        self._binaries: list[Binary] = []

    def __deepcopy__(self, memo: object) -> _Callable:
        return self

    def _signature(self) -> Kernel | Outline:
        raise NotImplementedError

    def _graph(self, sizes: Mapping[str, int], target: str = "cpu") -> Kernel:
        raise NotImplementedError

    @functools.cached_property
    def _machine(self) -> Machine:
        return machine_for(cpu_name(self._options.target_cpu))

    def _start(self, signature: Kernel | Outline, variables: Watched = ()) -> None:
        parameters = [checks.native_parameter(p, signature.written) for p in signature.parameters]
        self._reset(parameters, self._result)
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
        signature, shortcuts = self._signature(), self._gpu_calls.shortcuts
        if not kwargs and shortcuts.take(args):
            return self._result
        visible = [p for p in signature.parameters if not is_hidden(p.name)]
        logs = kwargs.pop("debug_logs", None) if "debug_logs" not in map(_name, visible) else None
        if not isinstance(logs, dict | None):
            raise ArgumentError(f"debug_logs is {logs!r}", "pass a dict to be filled")
        arguments = checks.bind(self._name, visible, args, kwargs)
        place = self._gpu_calls.place_for(signature, device := checks.device_of(arguments))
        written = signature.written & arguments.keys()
        checks.prepare_tensors(self._name, arguments, written, place.target, place.is_hosted)
        sizes = checks.check_shapes(self._name, visible, arguments)
        for p in signature.parameters:
            if isinstance(p, Buffer) and is_hidden(p.name):
                arguments[p.name] = checks.zeros_for(p, sizes).to(device)
        if self._options.run_bench:
            benchmark(partial(self._run, place, sizes), arguments, signature.written, self._options)
        launch = self._run(place, sizes, arguments)
        if launch and not self._options.run_bench:
            shortcuts.remember(args, arguments, launch)
        debug.report(signature.logs, arguments, {} if logs is None else logs)
        if FAULTS in arguments:
            raise_first_fault(self._graph(sizes), arguments[FAULTS].tolist())
        return self._result

    def _run(
        self, place: Place, sizes: Mapping[str, int], arguments: Mapping[str, Any]
    ) -> Launch | None:
        """Returns the launch, if it was on a card."""
        if place.target in GPUS:
            return self._gpu_calls.run(
                place, sizes, arguments, partial(self._variant_for, place, sizes)
            )
        if place.target == "interpreter":
            with torch.no_grad():
                for name, result in interpret(self._graph(sizes), arguments, sizes).items():
                    arguments[name].copy_(result)
        else:
            self._run_on_cpu(place, sizes, arguments)
        return None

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

        kernel = _with_declared_sizes(self._graph(sizes, place.target), fits)
        parameters = tuple(
            replace(p, layout=checks.layout_of(arguments[p.name])) if isinstance(p, Buffer) else p
            for p in kernel.parameters
        )
        return replace(kernel, parameters=parameters)


_TUNABLE: weakref.WeakSet[WaveKernel] = weakref.WeakSet()


def forget_variants(definition: Definition) -> None:
    """The next call of the kernel compiles it as the tuning file now says."""
    with Compiling.lock:
        for own in [x for x in _TUNABLE if x._definition is definition]:
            if own._outline is not None:
                own._start(own._outline, own._variables)


def _with_declared_sizes(kernel: Kernel, fits: Callable[[Buffer, int], bool]) -> Kernel:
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


class WaveKernel(_Callable):
    """What `@wave` returns. Call it with tensors: sizes come from them, and outputs are written."""

    _definition: Definition

    def __init__(
        self,
        definition: Definition,
        subs: Mapping[str, Any],
        options: WaveCompileOptions | None = None,
    ) -> None:
        options = options or WaveCompileOptions()
        super().__init__(
            definition.name, options, GpuCalls(definition.name, options, is_direct=True)
        )
        functools.update_wrapper(self, definition.function, updated=())
        self._definition, self._subs = definition, subs
        self._outline: Outline | None = None
        self._variables: Watched = ()
        with Compiling.lock:
            _TUNABLE.add(self)

    def __reduce__(self) -> str:
        return self._definition.function.__qualname__

    def __repr__(self) -> str:
        return f"<wave kernel {self._name}>"

    def _signature(self) -> Outline:
        with Compiling.lock:
            if self._outline is None or has_changed(self._variables):
                self._outline = self._definition.outline(self._subs)
                variables = watch(self._definition.function)
                self._start(self._outline, variables)
                self._variables = variables
            return self._outline

    def _graph(self, sizes: Mapping[str, int], target: str = "cpu") -> Kernel:
        outline = self._signature()
        fixed = {s: n for s, n in sizes.items() if s in outline.fixed}
        try:
            subs = {**self._subs, **fixed, **subs_for(target)}
            kernel = self._definition.build(subs, sizes.keys() - fixed.keys())
        except MissingSymbolError as error:
            raise MissingSymbolError(
                error.problem,
                "a call takes only sizes from its tensors: write a number in place of the symbol, "
                "or give it in the subs of wave_compile or tkw.torch_op",
                error.location,
            ) from None
        parameters = tuple(_pinned(p, fixed, outline) for p in kernel.parameters)
        return replace(kernel, parameters=parameters)


def _pinned(parameter: Parameter, fixed: Mapping[str, int], outline: Outline) -> Parameter:
    """A buffer that keeps its own size must still give a variant the sizes it is compiled for."""
    if not isinstance(parameter, Buffer) or not parameter.own_size:
        return parameter
    physical = list(parameter.physical or [None] * len(parameter.dims))
    for symbol, size in fixed.items():
        source = size_source(outline.parameters, symbol)
        if source and source[0].name == parameter.name:
            physical[source[1]] = index.wrap(size)
    return replace(parameter, physical=tuple(physical))


class CompiledKernel(_Callable):
    """What `wave_compile` returns. A call writes the outputs and returns `asm`."""

    def __init__(
        self,
        kernel: Kernel,
        options: WaveCompileOptions,
        schedule: object = None,
        definition: Definition | None = None,
    ) -> None:
        super().__init__(kernel.name, options, GpuCalls(kernel.name, options, schedule=schedule))
        self._definition, self._subs = definition, named_subs(options.subs)
        self._kernel, self._place = kernel, self._gpu_calls.place_for(kernel, None)
        self._likely = likely = _with_declared_sizes(kernel, lambda buffer, axis: True)
        binaries: list[Binary] = []
        if options.create_vmfb_file:
            self._require_own_code("create_vmfb_file")
        if self._place.target in GPUS:
            try:
                self._first = self._gpu_calls.compile_likely(self._place, likely)
            except KernelError:
                if not isinstance(options.target, DefaultTarget) or kernel.names_threads:
                    raise
                self._place = Place("cpu")  # a call with a GPU's tensors will raise it again
        if self._place.target in GPUS:
            self._result = self._first.mlir
        elif self._place.target == "interpreter":
            run_passes(kernel, [], options.print_ir_before, options.print_ir_after)
            self._result = print_kernel(kernel)
        elif options.compile_to_mlir:
            self._result = with_host_function(
                lower(likely, self._machine, options), options.func_name
            )
        else:
            binaries = self._compile(likely, {}, counted=True)
            self._result = binaries[-1].mlir
        self._start(kernel)
        if self._place.target in GPUS:
            self._gpu_calls.adopt(self._place, self._first)
            write_gpu_files(kernel, self._first, self._gpu_calls.settings(self._place))
            return
        for binary in binaries:
            if host.missing_features(self._machine.cpu):
                self._binaries.append(binary)
            else:
                self._load(binary)
        write_requested_files(kernel, self._result, lambda: self._machine, options)

    @property
    def asm(self) -> str:
        """The MLIR text or, for the interpreter, the tile graph."""
        assert self._result is not None
        return self._result

    def _require_code(self, what: str) -> None:
        if self._place.target == "interpreter":
            raise OptionError(f"an interpreted kernel has no {what}", 'use target="cpu"')

    def _require_own_code(self, what: str) -> None:
        if self._options.target == "cpu" and self._place.is_simulated:
            raise OptionError(
                f"{self._name} names threads, so {what} has no code for the CPU",
                "choose a GPU target",
            )

    @functools.cached_property
    def isa(self) -> str:
        """The machine's assembly: PTX for NVIDIA, and MLIR's form of SPIR-V for Vulkan."""
        self._require_code("assembly")
        if self._place.target in GPUS:
            return self._first.isa or gpu_binary.assembled(self._first).isa
        return iree_compile.assembly_of(
            without_host(self.asm), self._machine.iree_flags, self._name
        )

    def report(self) -> reports.Report:
        """What the code uses of the machine. Print it for a picture of its schedule and memory."""
        self._require_code("report")
        if self._place.target in GPUS:
            return reports.of_gpu(self._name, self._first, self.isa)
        quiet = replace(self._options, print_ir_before=(), print_ir_after=())
        return reports.of_cpu(lower(self._likely, self._machine, quiet), self._machine, self.isa)

    def save(self, path: FilePath) -> None:
        """Write a file for `load_kernel`, which needs neither the source nor IREE's compiler."""
        self._require_code("code to save")
        self._require_own_code("save")
        kernel, place = self._signature(), self._place
        if place.target in GPUS:
            saved.save(
                path, kernel, place.target, self._gpu_calls.variants_to_save(place, self._likely)
            )
        else:
            saved.save(path, kernel, self._machine.cpu, self._binaries)

    def _signature(self) -> Kernel:
        if self._options.compile_to_mlir:
            raise OptionError(
                f"{self._name} was compiled only as far as MLIR", "leave compile_to_mlir out"
            )
        return self._kernel

    def _graph(self, sizes: Mapping[str, int], target: str = "cpu") -> Kernel:
        return self._kernel


def wave(
    constraints: Sequence[Constraint] | None = None,
) -> Callable[[Callable[..., Any]], WaveKernel]:
    """Make a kernel of a function. The compiler supplies the tiling that `constraints` omit."""
    scope = dict(sys._getframe(1).f_locals)
    if callable(constraints):
        raise SignatureError("@wave is missing its parentheses", "write @tkw.wave()")
    if not isinstance(constraints, Sequence | None):
        raise ConstraintError(f"the constraints are {constraints!r}", "give a list of them")
    listed = [] if constraints is None else constraints
    return lambda function: WaveKernel(Definition(function, listed, scope), {})


def definition_of(kernel: Any, where: str) -> Definition:
    if not isinstance(kernel, WaveKernel):
        raise SignatureError(
            f"{where} needs a kernel, but got {kernel!r}",
            "pass a function decorated with @tkw.wave()",
        )
    return kernel._definition


def wave_compile(
    options: WaveCompileOptions, kernel: WaveKernel, schedule: object = None
) -> CompiledKernel:
    """Compile for the sizes in `options.subs`; `options.dynamic_symbols` come from each call.

    A manual `schedule` orders the work on a GPU. The other targets do not run it.
    """
    target = target_of(options)
    options = copy.copy(options)
    options.target = target
    check_options(options)
    dynamic = {symbol_name(s, "dynamic_symbols") for s in options.dynamic_symbols or ()}
    subs = named_subs(options.subs) | subs_for(target)
    token = LEVEL.set(location_level(options))
    try:
        graph = definition_of(kernel, "wave_compile").build(subs, dynamic)
    finally:
        LEVEL.reset(token)
    return CompiledKernel(
        check_bounds(graph) if options.use_bound_check else graph,
        options,
        schedule,
        kernel._definition,
    )


def wave_sim(
    constraints: Sequence[Constraint] | None = None,
) -> Callable[[Callable[..., Any]], WaveKernel]:
    """Make a kernel that the interpreter runs, with no need for `subs`. The tiling is ignored."""
    scope = dict(sys._getframe(1).f_locals)
    kept = [c for c in constraints or () if isinstance(c, IteratorBindings)]
    options = WaveCompileOptions(target="interpreter")
    return lambda function: WaveKernel(Definition(function, kept, scope, hints=False), {}, options)
