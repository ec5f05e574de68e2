"""A model that the native launcher runs, by walking its plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from wave_lang._runtime import _native, arrays, failures, host
from wave_lang._runtime.caller import Caller, gives_tensors, in_library_of
from wave_lang._runtime.element_types import BY_MLIR_TYPE, ELEMENT_TYPES
from wave_lang._runtime.plan import STORED_SCOPE, Contents, Plan
from wave_lang._runtime.signature import FIRST_FORMAT_IN_PLACE, Leaf
from wave_lang._runtime.threads import Threads
from wave_lang.errors import LaunchError

if TYPE_CHECKING:
    from wave_lang._runtime.parameters.snapshot import Snapshot

_MOST = 2**63 - 1


class _Leaf(NamedTuple):
    """An argument or a result, as the launcher takes it."""

    dlpack_code: int
    bits: int
    iree_code: int
    dtype: np.dtype[Any]
    is_updated: bool
    sizes: list[tuple[int, int, int]]
    """The number of a symbol, or -1 for none, a factor and an offset."""


def _native_leaf(leaf: Leaf, symbols: Sequence[str] | None = None) -> _Leaf:
    """With the `symbols`, of an argument."""
    name = leaf.get("dtype") or BY_MLIR_TYPE.get(leaf["scalar"], "int64")
    sizes = []
    if symbols is not None:
        for size in leaf.get("shape", [leaf["size"]] if "size" in leaf else []):
            is_fixed = isinstance(size, int)
            sizes.append((-1, 0, size) if is_fixed else (symbols.index(size[0]), size[1], size[2]))
    kind, dtype = ELEMENT_TYPES[name], arrays.numpy_dtype(name)
    return _Leaf(kind.dlpack_code, kind.bits, kind.iree_code, dtype, "is_updated" in leaf, sizes)


class CpuProgram:
    def __init__(
        self,
        contents: Contents,
        plan: Plan,
        segments: Sequence[memoryview],
        stored: Mapping[str, memoryview],
        external: Snapshot | None,
        threads: Threads,
        what: str,
    ) -> None:
        """`stored` has the plan's own weights."""
        self.contents, self.plan = contents, plan
        self._has_state = any(x.has_state for x in contents.signatures.values())
        scopes = {STORED_SCOPE: stored, **(external.scopes if external else {})}
        parameters = {(scope, key): x for scope, own in scopes.items() for key, x in own.items()}
        try:
            self.native = _native.Program(plan, tuple(segments), parameters, arrays.show_trace)
            self.native.start(*threads)
        except _native.Fault as error:
            raise failures.not_started(what, error) from None
        except MemoryError as error:
            failures.check_memory(error, f"starting {what}")
        if external:
            external.release_pages()
            host.release_free_memory()

    def new_state(self, threads: Threads, what: str) -> _native.State | None:
        try:
            return _native.State(self.native) if self._has_state else None
        except MemoryError as error:
            failures.check_memory(error, f"making the state of {what}")
            raise

    def entry(self, name: str, caller: Caller, threads: Threads, what: str) -> CpuEntry:
        return CpuEntry(self, name, caller, threads, what)


class CpuEntry:
    def __init__(
        self, program: CpuProgram, name: str, caller: Caller, threads: Threads, what: str
    ) -> None:
        self._caller, self._what = caller, what
        self.profile: list[tuple[str, int]] | None = None
        """If this is a list, calls add each launch's kernel and nanoseconds."""
        ranges = caller.signature.ranges
        self._call = _native.Entry(
            program.native,
            program.plan.exports[name],
            [_native_leaf(leaf, list(ranges)) for leaf in caller.inputs],
            list(map(_native_leaf, caller.outputs)),
            [
                (
                    -_MOST if low is None else max(low, -_MOST),
                    _MOST if high is None else min(high, _MOST),
                )
                for low, high in ranges.values()
            ],
            caller.signature.format < FIRST_FORMAT_IN_PLACE,
            *threads,
        ).call

    def __call__(
        self, arguments: tuple[object, ...], state: _native.State | None, seed: int | None
    ) -> list[Any]:
        if state is not None and state.is_torn:
            raise LaunchError(
                f"a call of {self._what} was stopped midway, so its state is half changed",
                "call reset(), or go on with a new session()",
            )
        try:
            results = self._call(arguments, state, seed, None, self.profile)
            return self._call_checked(arguments, state, seed) if results is None else results
        except _native.Refusal as error:
            raise failures.refused(self._what, error) from None
        except _native.Fault as error:
            raise failures.failed(self._what, error) from None
        except MemoryError as error:
            failures.check_memory(error, self._what)
            raise

    def _call_checked(
        self, given: tuple[object, ...], state: _native.State | None, seed: int | None
    ) -> list[Any]:
        """Says what is wrong with the arguments, or else passes them as dense arrays of bits."""
        values = self._caller.checked(given)
        try:
            data = {i: arrays.bytes_of(x) for i, x in enumerate(values) if arrays.is_array(x)}
        except failures.FAILURES as error:
            raise failures.call_error(error, self._what) from None
        passed = list(values)
        for position, own in data.items():
            dtype, shape = self._caller.inputs[position]["dtype"], values[position].shape
            passed[position] = arrays.bits_of(own.view(arrays.numpy_dtype(dtype))).reshape(shape)
        results = self._call(tuple(passed), state, seed, gives_tensors(values), self.profile)
        assert results is not None
        for position in self._caller.updated:
            arrays.overwrite(values[position], data[position])
        return in_library_of(given, results)
