from collections.abc import Callable, Sequence
from typing import Any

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
    def _launch(self, arguments: tuple[object, ...], vetted: bool) -> bool: ...

def place(kind: int, holder: object, key: object) -> tuple[bytes, object, object, Any]: ...
def holds(watched: tuple[tuple[bytes, object, object, object], ...]) -> bool: ...
