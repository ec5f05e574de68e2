"""Options of a module and of its globals."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from wave_lang.errors import OptionError

__all__ = ["GlobalAttributes", "ModuleBuilderOptions"]


@dataclass
class ModuleBuilderOptions:
    import_symbolic_shape_expressions: bool = False


@dataclass
class GlobalAttributes:
    mutable: bool | None = False
    external: bool | None = None
    external_scope: str | None = None
    name_mapper: Callable[[str], str | None] | None = None
    noinline: bool = False
    uninitialized: bool | None = None

    def __post_init__(self) -> None:
        if self.uninitialized and self.external:
            raise OptionError("a global has uninitialized=True and external=True", "choose one")
        if self.uninitialized and not self.mutable:
            raise OptionError("an uninitialized global could never be set", "pass mutable=True")
