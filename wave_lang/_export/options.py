"""Options of a module and of its globals."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass

import torch

from wave_lang.errors import OptionError

WEIGHT_FORMATS = ("int8", "int4", "bf16")
INT8_ROWS = "int8 by rows"


class ImportPhase(enum.IntEnum):
    TORCH_IR = 0
    CUSTOM_OP_EXPANSION = 1
    IMPORT = 1
    IREE_INTERNAL = 2
    FULL = 2

    @staticmethod
    def parse(spec: ImportPhase | str | None) -> ImportPhase:
        if spec is None or isinstance(spec, ImportPhase):
            return ImportPhase.IMPORT if spec is None else spec
        name, known = str(spec).upper().replace("-", "_"), ImportPhase.__members__
        if name not in known:
            raise OptionError(f"import_to is {spec!r}", f"choose one of {', '.join(known).lower()}")
        return known[name]


@dataclass
class ModuleBuilderOptions:
    import_symbolic_shape_expressions: bool = False
    weight_dtype: torch.dtype | None = None
    weight_format: str | None = None

    @property
    def rounding(self) -> str | None:
        """One of `WEIGHT_FORMATS`, or `INT8_ROWS`."""
        return INT8_ROWS if self.weight_dtype else self.weight_format

    def __post_init__(self) -> None:
        if self.weight_format not in (None, *WEIGHT_FORMATS):
            raise OptionError(
                f"weight_format is {self.weight_format!r}",
                f"choose one of {', '.join(WEIGHT_FORMATS)}, or leave it out for exact weights",
            )
        if self.weight_dtype and self.weight_format:
            raise OptionError("weight_dtype and weight_format are both given", "choose one")
        if self.weight_dtype not in (None, torch.int8):
            raise OptionError(
                f"weight_dtype is {self.weight_dtype!r}",
                "give torch.int8, or leave it out; for narrow floats, convert the model",
            )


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
