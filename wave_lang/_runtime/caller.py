"""Checks a call's arguments against a model's signature, and says which one is at fault."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wave_lang._runtime import arrays
from wave_lang._runtime.overlap import repeats_elements, share_elements
from wave_lang._runtime.signature import Leaf, Signature
from wave_lang._runtime.structure import Structure, UnknownType
from wave_lang.errors import ArgumentError, LoadError

_INTEGER_BITS = {"index": 63, "i64": 63, "i32": 31}
_Sizes = dict[str, tuple[int, str]]
"""Each symbol's value, and the argument that gave it."""


class Caller:
    """`inputs` and `outputs` are the leaves that the compiled function takes and gives."""

    def __init__(self, signature: Signature, what: str) -> None:
        self.signature = signature
        try:
            positional, keywords = Structure.parse(signature.input_tree).children
            self.results = Structure.parse(signature.output_tree)
        except UnknownType as error:
            raise LoadError(
                f"{what} takes or returns a type that is not known here: {error}",
                "import the module that defines and registers it before loading",
            ) from None
        self._names = [*signature.parameters, *map(str, keywords.keys)]
        self._structures = [*positional.children, *keywords.children]
        self.inputs = [leaf for leaf in signature.inputs if "value" not in leaf]
        self.outputs = [leaf for leaf in signature.outputs if "value" not in leaf]
        is_nested = any(x.kind for x in self._structures)
        self._is_flat = not is_nested and len(self.inputs) == len(signature.inputs)
        self._gives_one = self.results.kind is None and len(self.outputs) == 1

    def flatten(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> tuple[object, ...]:
        """A value for each of `inputs`, which is yet to be checked."""
        if self._is_flat and not kwargs and len(args) == len(self.inputs):
            return args
        values = self._bound(args, kwargs)
        if self._is_flat:
            return tuple(values)
        leaves = []
        for name, structure, value in zip(self._names, self._structures, values, strict=True):
            try:
                leaves += structure.leaves(value)
            except ValueError as error:
                raise ArgumentError(
                    f"argument '{name}' is not structured as it was at export: {error}",
                    "nest it like the example argument",
                ) from None
        pairs = list(zip(self.signature.inputs, leaves, strict=True))
        for leaf, value in pairs:
            if "value" in leaf and (arrays.is_array(value) or value != leaf["value"]):
                raise ArgumentError(
                    f"argument '{leaf['name']}' was fixed at {leaf['value']!r} by the export",
                    "pass that value, or export again with the new one",
                )
        return tuple(value for leaf, value in pairs if "value" not in leaf)

    def _bound(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        names = self._names
        if len(args) > len(names):
            raise self._misuse(f"the model takes {len(names)} arguments, but got {len(args)}")
        rest = names[len(args) :]
        for name in kwargs:
            if name not in rest:
                raise self._misuse(f"argument '{name}' is repeated, or was not exported")
        for name in rest:
            if name not in kwargs:
                raise self._misuse(f"argument '{name}' is missing")
        return [*args, *(kwargs[name] for name in rest)]

    def _misuse(self, problem: str) -> ArgumentError:
        return ArgumentError(problem, f"call it with ({', '.join(self._names)})")

    def checked(self, values: Sequence[object], gpu: object = None) -> list[Any]:
        """Each is then a tensor, NumPy's array, or a number of Python's own."""
        sizes: _Sizes = {}
        found: list[Any] = [
            self._scalar(leaf, value, sizes)
            if "scalar" in leaf
            else self._array(leaf, value, sizes, gpu)
            for leaf, value in zip(self.inputs, values, strict=True)
        ]
        for position in self.updated:
            own, what = found[position], f"argument '{self.inputs[position]['name']}' is changed"
            others = (x for i, x in enumerate(found) if i != position and arrays.is_array(x))
            if isinstance(own, np.ndarray) and not own.flags.writeable:
                raise ArgumentError(f"{what}, but is read-only", "pass a copy of it")
            if repeats_elements(own) or any(share_elements(own, x) for x in others):
                raise ArgumentError(f"{what}, but shares memory", "pass a tensor of its own")
        return found

    @property
    def updated(self) -> list[int]:
        return [i for i, leaf in enumerate(self.inputs) if leaf.get("is_updated")]

    def _scalar(self, leaf: Leaf, value: Any, sizes: _Sizes) -> object:
        kind, shown = leaf["scalar"], "a tensor" if arrays.is_array(value) else repr(value)
        what = f"argument '{leaf['name']}' is {shown}"
        if kind in _INTEGER_BITS:
            most = 2 ** _INTEGER_BITS[kind]
            if not isinstance(value, numbers.Integral) or not -most <= int(value) < most:
                raise ArgumentError(f"{what}, but was exported as {kind}", "pass an int that fits")
        elif not isinstance(value, bool | np.bool_ if kind == "i1" else numbers.Real):
            raise ArgumentError(
                f"{what}, but was exported as {kind}",
                f"pass a {'bool' if kind == 'i1' else 'float'}",
            )
        if "size" in leaf and (
            wanted := self._mismatch(leaf["size"], int(value), leaf["name"], sizes)
        ):
            raise ArgumentError(f"{what}, but must be {wanted}", "pass such a value")
        return (
            int(value) if kind in _INTEGER_BITS else bool(value) if kind == "i1" else float(value)
        )

    def _array(self, leaf: Leaf, value: Any, sizes: _Sizes, gpu: object) -> object:
        what, dtype = f"argument '{leaf['name']}'", leaf["dtype"]
        array = arrays.as_array(value, what, gpu)
        shown = f"torch.{dtype}" if arrays.is_tensor(array) else dtype
        arrays.require_dtype(array, [dtype], what, f"was exported as {shown}")
        what += f" has shape {tuple(array.shape)}"
        if array.ndim != len(leaf["shape"]):
            raise ArgumentError(what, f"pass a tensor with {len(leaf['shape'])} dimensions")
        for axis, (declared, size) in enumerate(zip(leaf["shape"], array.shape, strict=True)):
            if wanted := self._mismatch(declared, size, leaf["name"], sizes):
                raise ArgumentError(
                    f"{what}, but axis {axis} must be {wanted}",
                    "pass such a size, or export with dynamic_shapes that allow this one",
                )
        return array

    def _mismatch(
        self, declared: int | tuple[str, int, int], size: int, name: str, sizes: _Sizes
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
        """The model's results, from a value for each of `outputs`."""
        if self._gives_one:
            return values[0]
        found = iter(values)
        leaves = (x["value"] if "value" in x else next(found) for x in self.signature.outputs)
        return self.results.build(leaves)


def gives_tensors(arguments: Sequence[object]) -> bool:
    """Results are tensors if an argument is, or if none is an array and PyTorch is imported."""
    if any(map(arrays.is_array, arguments)):
        return any(map(arrays.is_tensor, arguments))
    return arrays.imported_torch() is not None


def in_library_of(arguments: Sequence[Any], results: list[Any]) -> list[Any]:
    """NumPy's arrays become another library's, if the arguments are its own."""
    owners = (x for x in arguments if not isinstance(x, np.ndarray | np.generic))
    owner = next((x for x in owners if hasattr(x, "__array_namespace__")), None)
    if owner is None:
        return results
    convert = owner.__array_namespace__().from_dlpack
    return [convert(x) if isinstance(x, np.ndarray) else x for x in results]
