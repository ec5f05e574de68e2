"""`wave`, and the kernel that it returns, which takes its sizes from each call."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from wave_lang._ir import index
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Buffer, Parameter, size_source
from wave_lang._jit.arguments import symbol_arguments
from wave_lang._jit.cache import Compiling
from wave_lang._jit.callable import KernelCallable
from wave_lang._jit.dispatch import MISSES, Recompilations, Table
from wave_lang._jit.options import WaveCompileOptions, subs_for
from wave_lang._jit.watch import Watched, has_changed, unchanged, watch
from wave_lang._language.constraints import Constraint, IteratorBindings
from wave_lang._language.definition import Definition, Outline
from wave_lang._language.generic import Generic
from wave_lang._language.signature import read_signature
from wave_lang.errors import ConstraintError, MissingSymbolError, SignatureError

_TUNABLE: weakref.WeakSet[WaveKernel] = weakref.WeakSet()


def forget_variants(definition: Definition) -> None:
    """The next call of the kernel compiles it as the tuning file now says."""
    with Compiling.lock:
        for own in [x for x in _TUNABLE if x._definition is definition]:
            if own._outline is not None:
                own._start(own._outline, own._variables)


class WaveKernel(KernelCallable):
    """What `@wave` returns. Call it with tensors: sizes come from them, and outputs are written."""

    _definition: Definition

    def __init__(
        self,
        definition: Definition,
        subs: Mapping[str, object],
        options: WaveCompileOptions | None = None,
        fixes_sizes: bool = False,
    ) -> None:
        """With `fixes_sizes`, even tiled sizes compile once for each value."""
        super().__init__(definition.name, options or WaveCompileOptions())
        functools.update_wrapper(self, definition.function, updated=())
        self._definition, self._subs, self._fixes_sizes = definition, subs, fixes_sizes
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
                outline, variables = self._traced()
                if has_changed(variables):
                    # The function changes what it reads: once, as for a memo, or on every trace.
                    outline, variables = self._traced()
                    variables = unchanged(variables)
                self._start(outline, variables)
                self._outline, self._variables = outline, variables
            return self._outline

    def _traced(self) -> tuple[Outline, Watched]:
        variables = watch(self._definition.function, self._definition.constants)
        return self._definition.outline(self._subs), variables

    def _graph(self, sizes: Mapping[str, int], target: str = "cpu") -> Kernel:
        outline = self._signature()
        given = symbol_arguments(outline.parameters)
        names = sizes.keys() - given if self._fixes_sizes else outline.fixed
        fixed = {s: n for s, n in sizes.items() if s in names}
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


class GenericKernel:
    """What `@wave` returns for a function with constants, defaults, optional parameters or dtype
    variables. Each call goes to the `WaveKernel` that is specialised for it.
    """

    def __init__(self, generic: Generic, options: WaveCompileOptions | None) -> None:
        functools.update_wrapper(self, generic.function, updated=())
        self._generic, self._options = generic, options
        self._table, self._recompilations = Table(generic), Recompilations()
        self._kernels = weakref.WeakValueDictionary[Definition, WaveKernel]()

    def __reduce__(self) -> str:
        return self._generic.function.__qualname__

    def __deepcopy__(self, memo: object) -> GenericKernel:
        return self

    def __repr__(self) -> str:
        return f"<wave kernel {self._generic.name}>"

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        try:
            key, values = self._table.split(*args, **kwargs)
            kernel, pick = self._table.entries[key]
        except MISSES:
            pass
        else:
            return kernel(*pick(values))
        return self._specialise_and_call(args, kwargs)

    def _specialise_and_call(self, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        logs = taken_logs(self._generic, kwargs)
        arguments = self._generic.bind(args, kwargs)
        with Compiling.lock:
            definition = self._generic.with_arguments(arguments).definition()
            kernel = self._kernels.get(definition) or WaveKernel(definition, {}, self._options)
            self._kernels[definition] = kernel
            self._table.add(arguments, kernel, definition.annotations)
            self._recompilations.note(definition)
        return kernel(*(arguments[name] for name in definition.annotations), **logs)


def taken_logs(generic: Generic, kwargs: dict[str, object]) -> dict[str, object]:
    """Moves `debug_logs=` out of a call's keywords, unless it is for a parameter."""
    is_given = "debug_logs" in kwargs.keys() - generic.binding.declared.keys()
    return {"debug_logs": kwargs.pop("debug_logs")} if is_given else {}


AnyKernel = WaveKernel | GenericKernel


def _kernel_of(generic: Generic, options: WaveCompileOptions | None = None) -> AnyKernel:
    if generic.is_plain:
        return WaveKernel(generic.definition(), {}, options)
    return GenericKernel(generic, options)


def wave(
    constraints: Sequence[Constraint] | None = None,
) -> Callable[[Callable[..., object]], AnyKernel]:
    """Make a kernel of a function. The compiler supplies the tiling that `constraints` omit."""
    scope = dict(sys._getframe(1).f_locals)
    if callable(constraints):
        raise SignatureError("@wave is missing its parentheses", "write @tkw.wave()")
    if not isinstance(constraints, Sequence | None):
        raise ConstraintError(f"the constraints are {constraints!r}", "give a list of them")
    listed = [] if constraints is None else constraints
    return lambda function: _kernel_of(Generic(function, listed, read_signature(function, scope)))


def generic_of(kernel: object, subs: Any, where: str) -> tuple[Generic, Any]:
    """The kernel, with what `subs` says of its parameters fixed; and the rest of `subs`."""
    if isinstance(kernel, GenericKernel):
        generic = kernel._generic
        return generic.with_subs(subs) if isinstance(subs, Mapping) else (generic, subs)
    if not isinstance(kernel, WaveKernel):
        raise SignatureError(
            f"{where} needs a kernel, but got {kernel!r}",
            "pass a function decorated with @tkw.wave()",
        )
    return Generic.of(kernel._definition), subs


def wave_sim(
    constraints: Sequence[Constraint] | None = None,
) -> Callable[[Callable[..., object]], AnyKernel]:
    """Make a kernel that the interpreter runs, with no need for `subs`. The tiling is ignored."""
    scope = dict(sys._getframe(1).f_locals)
    kept = [c for c in constraints or () if isinstance(c, IteratorBindings)]
    options = WaveCompileOptions(target="interpreter")
    return lambda function: _kernel_of(
        Generic(function, kept, read_signature(function, scope), hints=False), options
    )
