"""What a VMFB says about itself: its format, its target, and how its model is called.

This is stored as JSON, in the reflection attribute `ATTRIBUTE` of the entry function.
`docs/export.md` describes the fields. A change to them needs a new `FORMAT_VERSION`, and a
migration in `parse`.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from wave_lang.errors import ArgumentError, LoadError

ATTRIBUTE = "wave_lang.signature"
FORMAT_VERSION = 2
_SINCE_2 = ("gpu", "driver")

Leaf = dict[str, Any]


@dataclass
class Signature:
    inputs: list[Leaf]
    outputs: list[Leaf]
    input_tree: str
    output_tree: str
    parameters: list[str]
    """The names of the positional arguments."""
    ranges: dict[str, list[int | None]]
    cpu: str = ""
    features: list[str] = field(default_factory=list)
    scratch_bytes: int = 0
    gpu: str = ""
    driver: str = "local-task"

    def dumps(self) -> str:
        """A file for a CPU keeps format 1, which earlier releases read."""
        if self.gpu:
            return json.dumps({"format": FORMAT_VERSION, **asdict(self)})
        return json.dumps(
            {"format": 1, **{k: v for k, v in asdict(self).items() if k not in _SINCE_2}}
        )


def parse(text: str, what: str) -> Signature:
    try:
        fields = json.loads(text)
        version = fields.pop("format")
        if version in (1, FORMAT_VERSION):
            return Signature(**fields)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise LoadError(f"{what} has a damaged signature", "export the model again") from None
    raise LoadError(
        f"{what} has format {version}, and this release reads up to {FORMAT_VERSION}",
        "upgrade wave-lang-portable",
    )


class Caller:
    """Turns a call's arguments into checked flat tensors, and flat results into the model's."""

    def __init__(self, signature: Signature, what: str) -> None:
        self.signature = signature
        try:
            self._inputs = pytree.treespec_loads(signature.input_tree)
            self._outputs = pytree.treespec_loads(signature.output_tree)
        except (NotImplementedError, KeyError, ImportError) as error:
            raise LoadError(
                f"{what} takes or returns a type that is not known here: {error}",
                "import the module that defines and registers it before loading",
            ) from None
        positional, keywords = self._inputs.children()
        self._names = [*signature.parameters, *keywords.context]
        self._trees = [*positional.children(), *keywords.children()]

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        usage = f"call it with ({', '.join(self._names)})"
        given = dict(zip(self._names, args, strict=False))
        if len(args) > len(self._names):
            raise ArgumentError(
                f"the model takes {len(self._names)} arguments, but got {len(args)}", usage
            )
        for name in kwargs:
            if name in given or name not in self._names:
                raise ArgumentError(f"argument '{name}' is repeated, or was not exported", usage)
        given.update(kwargs)
        leaves = []
        for name, tree in zip(self._names, self._trees, strict=True):
            if name not in given:
                raise ArgumentError(f"argument '{name}' is missing", usage)
            try:
                leaves += tree.flatten_up_to(given[name])
            except ValueError as error:
                raise ArgumentError(
                    f"argument '{name}' is not structured as it was at export: {error}",
                    "nest it like the example argument",
                ) from None
        sizes: dict[str, tuple[int, str]] = {}
        for leaf, value in zip(self.signature.inputs, leaves, strict=True):
            self._check(leaf, value, sizes)
        return [x for leaf, x in zip(self.signature.inputs, leaves, strict=True) if "dtype" in leaf]

    def _check(self, leaf: Leaf, value: Any, sizes: dict[str, tuple[int, str]]) -> None:
        what = f"argument '{leaf['name']}'"
        if "dtype" not in leaf:
            if isinstance(value, Tensor) or value != leaf["value"]:
                raise ArgumentError(
                    f"{what} was fixed at {leaf['value']!r} by the export",
                    "pass that value, or export again with the new one",
                )
            return
        if not isinstance(value, Tensor):
            raise ArgumentError(f"{what} is of type {type(value).__name__}", "pass a torch.Tensor")
        if value.device.type != "cpu" or value.layout != torch.strided:
            raise ArgumentError(f"{what} is not a dense tensor on the CPU", "move it with .cpu()")
        if value.dtype != dtype_of(leaf):
            raise ArgumentError(
                f"{what} has dtype {value.dtype}, but was exported as {dtype_of(leaf)}",
                f"convert it with .to({dtype_of(leaf)})",
            )
        what += f" has shape {tuple(value.shape)}"
        if value.ndim != len(leaf["shape"]):
            raise ArgumentError(what, f"pass a tensor with {len(leaf['shape'])} dimensions")
        for axis, (declared, size) in enumerate(zip(leaf["shape"], value.shape, strict=True)):
            if wanted := self._mismatch(declared, size, leaf["name"], sizes):
                raise ArgumentError(
                    f"{what}, but axis {axis} must be {wanted}",
                    "pass such a size, or export with dynamic_shapes that allow this one",
                )

    def _mismatch(
        self, declared: Any, size: int, name: str, sizes: dict[str, tuple[int, str]]
    ) -> str | None:
        """What the size should have been, if it is wrong."""
        if isinstance(declared, int):
            return None if size == declared else str(declared)
        symbol, factor, offset = declared
        low, high = self.signature.ranges[symbol]
        if symbol in sizes:
            value, other = sizes[symbol]
            expected = factor * value + offset
            return None if size == expected else f"{expected}, to agree with argument '{other}'"
        value, remainder = divmod(size - offset, factor)
        sizes[symbol] = value, name
        if remainder:
            return f"a multiple of {factor}" + (f" plus {offset}" if offset else "")
        if low is not None and value < low:
            return f"at least {factor * low + offset}"
        return f"at most {factor * high + offset}" if high is not None and value > high else None

    def unflatten(self, tensors: Sequence[Tensor]) -> Any:
        results = iter(tensors)
        leaves = [
            next(results) if "dtype" in leaf else leaf["value"] for leaf in self.signature.outputs
        ]
        return self._outputs.unflatten(leaves)


def dtype_of(leaf: Leaf) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, leaf["dtype"])
    return dtype
