"""A model that IREE's runtime runs: one for a GPU, or one that can be given no plan."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING, Any

from wave_lang._runtime import failures, host, vm, vmfb
from wave_lang._runtime.backend import Entry
from wave_lang._runtime.caller import Caller, gives_tensors, in_library_of
from wave_lang._runtime.plan import Contents
from wave_lang._runtime.threads import Threads
from wave_lang.errors import LaunchError, LoadError

if TYPE_CHECKING:
    from wave_lang._runtime.parameters.snapshot import Snapshot


class _State:
    """The device has a copy of the weights for each."""

    def __init__(self, context: vm.Context) -> None:
        self.context, self.has_changed = context, False


class IreeProgram:
    def __init__(
        self, image: vmfb.Image, contents: Contents, external: Snapshot | None, what: str
    ) -> None:
        self.contents, self._external = contents, external
        self._module = vm.module_in(image, what)
        self._signature = next(iter(contents.signatures.values()))

    def _context(self, threads: Threads, what: str) -> vm.Context:
        signature, external = self._signature, self._external
        device = vm.device_for(signature.driver, signature.scratch_bytes, threads=threads.each)
        scopes = external.scopes if external else {}
        providers = [vm.provider_of(scope, own) for scope, own in scopes.items()]
        try:
            context = vm.Context(self._module, device, providers, what)
        except (LaunchError, LoadError):
            raise
        except failures.FAULTS as error:
            raise failures.not_started(what, failures.reason(error)) from None
        if external:
            external.release_pages()
            host.release_free_memory()
        return context

    def new_state(self, threads: Threads, what: str) -> _State:
        return _State(self._context(threads, what))

    def entry(self, name: str, caller: Caller, threads: Threads, what: str) -> Entry:
        return partial(self._call, name, caller, threads, what)

    def _call(
        self,
        name: str,
        caller: Caller,
        threads: Threads,
        what: str,
        arguments: tuple[object, ...],
        state: _State,
        seed: int | None,
    ) -> list[Any]:
        values = caller.checked(arguments)
        if state.context.process != os.getpid():
            if state.has_changed:
                raise LaunchError(
                    f"the state of {what} is on a device, and did not survive a fork",
                    "call reset(), or load it in this process",
                )
            state.context = self._context(threads, what)
        state.has_changed = self._signature.has_state
        dtypes = [leaf.get("dtype") for leaf in caller.outputs]
        updated = {position: values[position] for position in caller.updated}
        try:
            results = state.context.call(
                name, values, dtypes, updated, seed=seed, as_tensors=gives_tensors(values)
            )
        except failures.FAILURES as error:
            raise failures.call_error(error, what) from None
        pairs = zip(caller.outputs, results, strict=True)
        return in_library_of(
            arguments, [bool(x) if y.get("scalar") == "i1" else x for y, x in pairs]
        )
