"""What a VMFB says about itself: its format, its target, and how its model is called.

This is stored as JSON, in the reflection attribute `ATTRIBUTE` of the entry function.
`docs/export.md` describes the fields. A change to them needs a new `FORMAT_VERSION`, and a
migration in `parse`.
"""

from __future__ import annotations

import json
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor

from wave_lang._runtime.overlap import repeats_elements, share_elements
from wave_lang._runtime.trees import NAMED_TUPLE, by_fields, loaded_tree
from wave_lang.errors import ArgumentError, LoadError

LAYERS = "wave_lang.layers"
"""An optional reflection attribute: by each kernel's symbol, the layer of each of its uses."""
ATTRIBUTE = "wave_lang.signature"
FORMAT_VERSION = 4
_INTEGER_BITS = {"index": 63, "i64": 63, "i32": 31}

Leaf = dict[str, Any]


class ExternalWeight(TypedDict):
    scope: str
    names: list[str]
    shape: list[int]
    element: str
    dtype: NotRequired[str]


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
    weights: list[ExternalWeight] = field(default_factory=list)
    has_state: bool = False
    format: int = FORMAT_VERSION

    @property
    def result_dtypes(self) -> list[torch.dtype | None]:
        """None for a scalar."""
        returned = (leaf for leaf in self.outputs if "value" not in leaf)
        return [dtype_of(leaf) if "dtype" in leaf else None for leaf in returned]

    def dumps(self) -> str:
        """In the newest format, whose number comes first."""
        fields = asdict(self) | {"format": FORMAT_VERSION}
        return json.dumps({"format": fields.pop("format"), **fields})


def parse(text: str, what: str) -> Signature:
    """An earlier format lacks some fields, whose defaults are right for it."""
    try:
        fields = json.loads(text)
        version = fields["format"]
        if version in range(1, FORMAT_VERSION + 1):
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
            self._inputs = loaded_tree(signature.input_tree)
            self._outputs = loaded_tree(signature.output_tree)
        except (NotImplementedError, KeyError, ImportError) as error:
            raise LoadError(
                f"{what} takes or returns a type that is not known here: {error}",
                "import the module that defines and registers it before loading",
            ) from None
        positional, keywords = self._inputs.children()
        self._names = [*signature.parameters, *keywords.context]
        self._trees = [*positional.children(), *keywords.children()]
        self._takes_named_tuples = NAMED_TUPLE in signature.input_tree
        self.dtypes = signature.result_dtypes

    def flatten(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[list[Tensor | int | float], dict[int, Tensor]]:
        """The function's arguments, and by position those that it changes."""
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
        given = by_fields(given) if self._takes_named_tuples else given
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
        passed = [
            pair
            for pair in zip(self.signature.inputs, leaves, strict=True)
            if "value" not in pair[0]
        ]
        updated = {i: x for i, (leaf, x) in enumerate(passed) if leaf.get("is_updated")}
        for position, x in updated.items():
            others = (
                y for i, (_, y) in enumerate(passed) if i != position and isinstance(y, Tensor)
            )
            if repeats_elements(x) or any(share_elements(x, y) for y in others):
                raise ArgumentError(
                    f"argument '{passed[position][0]['name']}' is changed, but shares memory",
                    "pass a tensor of its own",
                )
        return [
            float(x) if leaf.get("scalar") in ("f32", "f64") else x for leaf, x in passed
        ], updated

    def _check_scalar(self, leaf: Leaf, value: Any, sizes: dict[str, tuple[int, str]]) -> None:
        kind, shown = leaf["scalar"], "a tensor" if isinstance(value, Tensor) else repr(value)
        what = f"argument '{leaf['name']}' is {shown}"
        if kind in _INTEGER_BITS:
            most = 2 ** _INTEGER_BITS[kind]
            if not isinstance(value, numbers.Integral) or not -most <= int(value) < most:
                raise ArgumentError(f"{what}, but was exported as {kind}", "pass an int that fits")
        elif not isinstance(value, bool if kind == "i1" else numbers.Real):
            raise ArgumentError(
                f"{what}, but was exported as {kind}",
                f"pass a {'bool' if kind == 'i1' else 'float'}",
            )
        if "size" in leaf and (
            wanted := self._mismatch(leaf["size"], int(value), leaf["name"], sizes)
        ):
            raise ArgumentError(f"{what}, but must be {wanted}", "pass such a value")

    def _check(self, leaf: Leaf, value: object, sizes: dict[str, tuple[int, str]]) -> None:
        what = f"argument '{leaf['name']}'"
        if "scalar" in leaf:
            self._check_scalar(leaf, value, sizes)
            return
        if "value" in leaf:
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
        self,
        declared: int | tuple[str, int, int],
        size: int,
        name: str,
        sizes: dict[str, tuple[int, str]],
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

    def unflatten(self, values: Sequence[object]) -> object:
        results = iter(values)

        def restored(leaf: Leaf) -> object:
            if "value" in leaf:
                return leaf["value"]
            return bool(next(results)) if leaf.get("scalar") == "i1" else next(results)

        return self._outputs.unflatten(list(map(restored, self.signature.outputs)))


def dtype_of(leaf: Leaf) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, leaf["dtype"])
    return dtype
