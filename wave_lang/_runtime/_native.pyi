from collections.abc import Callable, Sequence
from typing import Any

from wave_lang._runtime.plan import Plan

class Launcher:
    def __call__(self, *args: object, **kwargs: object) -> Any: ...
    def _reset(
        self, parameters: Sequence[tuple[int, int, int, bool]], result: str | None
    ) -> None: ...
    def _add_variant(
        self,
        image: bytes,
        dense: int,
        zeros: Sequence[Sequence[int]],
        derived: Sequence[Sequence[int]],
        words: Sequence[int],
        workgroups: Sequence[int],
        cycles: Sequence[int],
        together: bool,
        checks: int,
        report: Callable[[list[int]], None],
    ) -> None: ...
    def _take_arrays(self, threads: int) -> None: ...
    def _launch(self, arguments: tuple[object, ...], vetted: bool) -> bool: ...

def place(kind: int, holder: object, key: object) -> tuple[bytes, object, object, Any]: ...
def holds(watched: tuple[tuple[bytes, object, object, object], ...]) -> bool: ...

class Refusal(Exception): ...
class Fault(Exception): ...

class Program:
    def __init__(
        self,
        plan: Plan,
        segments: tuple[memoryview, ...],
        parameters: dict[tuple[str, str], memoryview],
        trace: Callable[[bytes, list[tuple[int, tuple[int, ...], bytes]]], None],
    ) -> None: ...
    def start(self, threads: int, cpus: int) -> None: ...

class State:
    is_torn: bool
    def __init__(self, program: Program) -> None: ...

class Entry:
    def __init__(
        self,
        program: Program,
        function: int,
        inputs: Sequence[object],
        outputs: Sequence[object],
        ranges: Sequence[tuple[int, int]],
        copies_arguments: bool,
        threads: int,
        cpus: int,
    ) -> None: ...
    def call(
        self,
        arguments: tuple[object, ...],
        state: State | None,
        seed: int | None,
        gives_tensors: bool | None,
        profile: list[tuple[str, int]] | None,
    ) -> list[Any] | None: ...

def reported_features() -> dict[str, bool]: ...
def is_forked_child() -> bool: ...
def openmp_cpus() -> int: ...
