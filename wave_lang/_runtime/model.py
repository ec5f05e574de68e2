"""`load`, and what it returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wave_lang._runtime import host
from wave_lang._runtime import signature as _signature
from wave_lang._runtime.signature import Caller, Signature
from wave_lang.errors import ArgumentError, LaunchError, LoadError

if TYPE_CHECKING:
    import iree.runtime as rt

    from wave_lang._runtime.parameters.snapshot import Snapshot


def open_vmfb(
    data: bytes | memoryview | Path, what: str
) -> tuple[rt.VmModule, dict[str, Signature]]:
    """IREE's module, and the signature of each function. None of its code runs."""
    from wave_lang._runtime import vm

    module = vm.open_module(data, what)
    found = vm.reflections(module, _signature.ATTRIBUTE)
    if not found:
        raise LoadError(f"{what} was not made by aot.export", "run it with iree.runtime")
    return module, {name: _signature.parse(text, what) for name, text in found.items()}


class _Instance:
    """A module with its weights and its state."""

    def __init__(
        self, module: rt.VmModule, signature: Signature, weights: Snapshot | None, what: str
    ) -> None:
        self._module, self._signature, self._weights, self._what = module, signature, weights, what
        self._has_changed = False
        self._start()

    def _start(self) -> None:
        from wave_lang._runtime import vm

        device = vm.device_for(self._signature.driver, self._signature.scratch_bytes)
        scopes = self._weights.scopes if self._weights else {}
        providers = [vm.provider_of(scope, own) for scope, own in scopes.items()]
        try:
            self._context = vm.Context(self._module, device, providers)
        except LaunchError:
            raise
        except vm.FAULTS as error:
            raise LoadError(
                f"{self._what} cannot be started: {vm.reason(error)}",
                "compile it again, on this machine",
            ) from None
        if self._weights:
            self._weights.release_pages()
            host.release_free_memory()

    def call(self, name: str, caller: Caller, /, *args: object, **kwargs: object) -> object:
        from wave_lang._runtime import vm

        inputs, updated = caller.flatten(args, kwargs)
        if self._context.process != os.getpid():
            if self._has_changed:
                raise LaunchError(
                    f"the state of {self._what} did not survive a fork", "load it in this process"
                )
            self._start()
        self._has_changed = self._signature.has_state
        try:
            results = self._context.call(
                name, inputs, caller.dtypes, updated, not self._signature.has_state
            )
        except vm.FAILURES as error:
            raise vm.call_error(error, self._what) from None
        return caller.unflatten(results)


class LoadedModel:
    """Called like the model that was exported. Only `load` makes one.

    `functions` has each entry point by its name, and so has an attribute. They share their state.
    """

    def __init__(
        self, data: bytes | memoryview | Path, what: str, parameters: object = None
    ) -> None:
        from wave_lang._runtime import vm
        from wave_lang._runtime.parameters.binding import snapshot_of

        module, signatures = open_vmfb(data, what)
        signature = next(iter(signatures.values()))
        if missing := sorted(set(signature.features) - host.features()):
            raise LoadError(
                f"{what} is built for {signature.cpu}, and this CPU lacks {', '.join(missing)}",
                f'compile it again with target_cpu="{host.best_cpu()}"',
            )
        callers = {name: Caller(signature, what) for name, signature in signatures.items()}
        try:
            weights = snapshot_of(signature.weights, parameters, what)
        except vm.FAILURES as error:
            vm.check_memory(error, f"loading the weights of {what}")
            raise
        instance = _Instance(module, signature, weights, what)
        self.functions: Mapping[str, Callable[..., Any]] = {
            name: partial(instance.call, name, caller) for name, caller in callers.items()
        }

    def __getattr__(self, name: str) -> Callable[..., Any]:
        functions = vars(self).get("functions", {})
        if name not in functions:
            raise AttributeError(f"the model has no function '{name}', only {', '.join(functions)}")
        return functions[name]  # type: ignore[no-any-return]

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        first, *others = self.functions
        if others and "main" not in self.functions:
            raise ArgumentError(
                f"the model has the functions {', '.join(self.functions)}, and none is main",
                f"call one by its name, as in model.{first}(...)",
            )
        return self.functions["main" if others else first](*args, **kwargs)


def load(
    source: str | os.PathLike[str] | bytes | memoryview, *, parameters: object = None
) -> LoadedModel:
    """Load a VMFB that `export(...).compile(...)` wrote, from a path or from memory.

    External weights come from `parameters`: a path, an archive, a module, a state dict, a list of
    those, or a dict of those by scope. The model keeps a copy, so they may change afterwards.

    The file holds machine code, so load only what you would run as a program.
    """
    if isinstance(source, str | os.PathLike):
        return LoadedModel(Path(source), os.fspath(source), parameters)
    try:
        data = memoryview(source)
        data = data.cast("B") if data.contiguous and data.nbytes else memoryview(data.tobytes())
    except TypeError:
        raise LoadError(
            f"load cannot read a {type(source).__name__}",
            "give a path, bytes, or compile(None).map_memory()",
        ) from None
    return LoadedModel(data, "the VMFB", parameters)
