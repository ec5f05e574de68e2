"""What passes between a call and its target's launch code."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import torch

from wave_lang._ir import dtypes, index
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Assertion, Buffer, Parameter, Scalar, Strided

Simulation = bool | Literal["ptx"]
"""Whether a GPU is simulated: from its MLIR or, with "ptx", from what a card would get."""
Arguments = Mapping[str, Any]
"""By name, in order: a tensor for each `Buffer`, and a number for each `Scalar`."""


@dataclass(frozen=True)
class Signature:
    name: str
    parameters: Sequence[Parameter]
    written: frozenset[str]
    signed: frozenset[str]
    """The `i8` parameters that refuse `uint8` tensors."""
    result: str | None = None
    """What a call returns."""


class Call(NamedTuple):
    """One whose arguments have been checked."""

    given: Sequence[object]
    """The positional arguments, as the caller passed them."""
    arguments: Arguments
    sizes: Mapping[str, int]
    device: torch.device
    graph: Callable[[Mapping[str, int]], Kernel] | None = None
    """Gives the tile graph for some sizes. A saved kernel has none."""


@dataclass(frozen=True, kw_only=True)
class Binary:
    """One variant of a kernel. A target's subclass adds the recipe for its launch."""

    saved_fields: ClassVar[tuple[str, ...]]
    """Those that a saved kernel holds, and so part of its format."""

    mlir: str = field(default="", repr=False)
    image: bytes = field(default=b"", repr=False)
    """The machine code. Empty, if only the MLIR was needed."""
    schedule: str = field(default="", repr=False)
    features: list[str] = field(default_factory=list)
    """What it needs of the CPU, beyond what its target promises."""
    assertions: tuple[Assertion, ...] = ()
    """They name source lines, which do not affect the code, so the cache does not keep them."""


class Runner(ABC):
    """Holds one kernel's variants for one target, and launches the first that fits a call."""

    def __init__(self, signature: Signature) -> None:
        self.reset(signature)

    def reset(self, signature: Signature) -> None:
        """Forgets every variant."""
        self.signature = signature
        self.binaries: list[Binary] = []

    def add(self, binary: Binary) -> None:
        self.binaries.append(binary)

    @abstractmethod
    def launch(self, call: Call) -> bool:
        """False if no variant fits."""

    def raise_earlier_failure(self) -> None:  # noqa: B027
        """Where a call returns before its checks have run, a later call reports them."""

    def repeat(self, given: Sequence[object]) -> bool:
        """Launches on unchecked arguments, if they are just like some that passed the checks."""
        return False


_SIZE_FUNCTIONS: dict[str, Callable[..., object]] = {
    "floordiv": lambda a, b: a // (b or 1),
    "mod": lambda a, b: a % (b or 1),
    "min": torch.sym_min,
    "max": torch.sym_max,
    "lt": lambda a, b: 1 if a < b else 0,
    "eq": lambda a, b: 1 if a == b else 0,
    "select": lambda condition, a, b: a if condition else b,
}


def evaluate(expr: Expr, sizes: Mapping[str, object]) -> Any:
    """The expression's value. Sizes may be `torch.SymInt`s."""
    return expr.fold(lambda v: sizes[v.name], lambda name, *args: _SIZE_FUNCTIONS[name](*args))


def takes_either_sign(parameter: Parameter, signed: Collection[str]) -> bool:
    """Packed data and masks often come as `uint8`."""
    is_bytes = isinstance(parameter, Buffer) and parameter.dtype == dtypes.i8
    return is_bytes and parameter.name not in signed


def mismatches(kernel: Kernel) -> list[Expr]:
    """Expressions that are all 0 if the arguments have the shapes and the layouts compiled for."""
    found = []
    for p in kernel.parameters:
        if isinstance(p, Scalar):
            found += [index.less(index.var(p.word, signed=True), 0)] if p.is_symbol else []
            continue
        found += (p.actual_size(axis) - size for axis, size in enumerate(p.shape))
        if isinstance(p.layout, Strided):
            for axis in range(len(p.dims)):
                is_unit = index.equal(p.actual_stride(axis), 1) * index.less(1, p.actual_size(axis))
                if p.layout.unit_axis is None:
                    found.append(is_unit)
                elif p.layout.unit_axis == axis:
                    found.append(is_unit - 1)
    return [expr for expr in found if expr.terms]
