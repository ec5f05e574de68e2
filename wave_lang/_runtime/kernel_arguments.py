"""Checks the arguments of a saved kernel for a CPU, by what its file says of its parameters."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from wave_lang._runtime import arrays
from wave_lang._runtime.element_types import EITHER_SIGN, ELEMENT_TYPES, name_of
from wave_lang._runtime.overlap import repeats_elements, share_elements
from wave_lang.errors import ArgumentError

_DTYPES = {"index": "int64"} | {
    x.mlir.lower().replace("si", "i").replace("ui", "u"): name for name, x in ELEMENT_TYPES.items()
}
"""By the language's names."""
_FUNCTIONS: dict[str, Callable[..., int]] = {
    "floordiv": lambda a, b: a // (b or 1),
    "mod": lambda a, b: a % (b or 1),
    "min": min,
    "max": max,
    "lt": lambda a, b: a < b,
    "eq": lambda a, b: a == b,
    "select": lambda condition, a, b: a if condition else b,
}
_Parameter = Mapping[str, Any]


def _evaluate(expression: Any, sizes: Mapping[str, int]) -> int:
    """Of the form that `_ir.index.to_data` gives: a number, and then terms to add to it."""

    def atom(name: str, rest: Any) -> int:
        if isinstance(rest, bool):
            return sizes[name]
        return _FUNCTIONS[name](*(_evaluate(x, sizes) for x in rest))

    offset, *terms = expression
    return int(
        offset + sum(factor * math.prod(atom(*x) for x in atoms) for factor, *atoms in terms)
    )


def _lone_symbol(expression: Any) -> str | None:
    match expression:
        case [0, [1, [str(name), bool()]]]:
            return name
    return None


class Interface:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.name: str = fields["name"]
        self._parameters: dict[str, _Parameter] = {p["name"]: p for p in fields["parameters"]}
        self._tensors = [name for name, p in self._parameters.items() if "dims" in p]
        self._written, self._signed = set(fields["written"]), set(fields.get("signed", ()))

    def _takes_either_sign(self, name: str) -> bool:
        is_bytes = name in self._tensors and self._parameters[name]["dtype"] == "i8"
        return is_bytes and name not in self._signed

    def for_launcher(self) -> list[tuple[int, int, int, bool]]:
        found = []
        for name, p in self._parameters.items():
            kind = ELEMENT_TYPES[_DTYPES[p["dtype"]]]
            code = EITHER_SIGN if self._takes_either_sign(name) else kind.dlpack_code
            rank = len(p["dims"]) if "dims" in p else -1
            found.append((rank, code, kind.bits, name in self._written))
        return found

    def checked(self, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[object, ...]:
        """As the launcher takes them. An input that an output overlaps is copied."""
        given = {
            name: (self._array if name in self._tensors else self._scalar)(name, value)
            for name, value in self._bound(args, kwargs).items()
        }
        self._check_shapes(given)
        for name in self._tensors:
            own, others = given[name], sorted(self._written - {name})
            shared = [x for x in others if share_elements(own, given[x])]
            if shared and name in self._written:
                raise ArgumentError(
                    f"arguments '{name}' and '{shared[0]}' of {self.name} share memory",
                    "pass separate tensors, since both are written",
                )
            if isinstance(own, np.ndarray):
                is_copied = shared or not _is_addressable(own)
                given[name] = arrays.bits_of(own.copy() if is_copied else own)
            elif shared or own.is_neg():
                given[name] = own.detach().resolve_neg().clone()
        return tuple(given.values())

    def _what(self, name: str) -> str:
        return f"argument '{name}' of {self.name}"

    def _bound(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
        names = list(self._parameters)
        rest = names[len(args) :]
        if len(args) > len(names):
            problem = f"takes {len(names)} arguments, but got {len(args)}"
        elif extra := [x for x in kwargs if x not in rest]:
            problem = (
                f"{'got two values for' if extra[0] in names else 'has no parameter'} '{extra[0]}'"
            )
        elif missing := [x for x in rest if x not in kwargs]:
            problem = f"takes {len(names)} arguments, and argument '{missing[0]}' is missing"
        else:
            return dict(zip(names, (*args, *(kwargs[x] for x in rest)), strict=True))
        raise ArgumentError(f"{self.name} {problem}", f"call {self.name}({', '.join(names)})")

    def _scalar(self, name: str, value: Any) -> Any:
        declared = self._parameters[name]
        dtype, cure = _DTYPES[declared["dtype"]], "pass a number"
        if ELEMENT_TYPES[dtype].is_float:
            if isinstance(value, numbers.Real):
                return float(value)
        else:
            low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            low = 0 if declared["is_symbol"] else low
            if isinstance(value, numbers.Integral) and low <= int(value) <= high:
                return bool(value) if dtype == "bool" else int(value)
            cure = f"pass an int from {low} to {high}"
        shown = "a tensor" if arrays.is_array(value) else repr(value)
        raise ArgumentError(
            f"{self._what(name)} is {shown}, but is declared {declared['dtype']}", cure
        )

    def _array(self, name: str, value: object) -> Any:
        declared, what = self._parameters[name], self._what(name)
        array, dtypes = arrays.as_array(value, what), [_DTYPES[declared["dtype"]]]
        if name in self._signed and name_of(array.dtype) == "uint8":
            raise ArgumentError(
                f"{what} has dtype {array.dtype}, but is declared i8, and the kernel uses its sign",
                "declare it tkl.u8 or, if the bytes are signed, pass a view of them as int8",
            )
        dtypes += ["uint8"] * self._takes_either_sign(name)
        arrays.require_dtype(array, dtypes, what, f"is declared {declared['dtype']}")
        if array.ndim != len(dims := declared["dims"]):
            raise ArgumentError(
                f"{what} has shape {tuple(array.shape)}, but is declared [{', '.join(dims)}]",
                f"pass a tensor with {len(dims)} dimensions",
            )
        if problem := _unusable(array, name in self._written):
            raise ArgumentError(f"{what} {problem[0]}", problem[1])
        return array

    def _check_shapes(self, given: Mapping[str, Any]) -> None:
        """A symbol has the size of its first axis, by preference of a tensor that must agree."""
        sizes = {x: given[x] for x, p in self._parameters.items() if p.get("is_symbol")}
        for name in sorted(self._tensors, key=lambda x: bool(self._parameters[x]["own_size"])):
            for declared, size in zip(
                self._parameters[name]["declared"], given[name].shape, strict=True
            ):
                if symbol := _lone_symbol(declared):
                    sizes.setdefault(symbol, size)
        for name in self._tensors:
            own, shape = self._parameters[name], tuple(given[name].shape)
            required = own["physical" if own["own_size"] else "declared"]
            for dim, declared, actual in zip(own["dims"], required, shape, strict=False):
                if declared and actual != (expected := _evaluate(declared, sizes)):
                    raise ArgumentError(
                        f"{self._what(name)} has shape {shape}, so {dim} = {actual}, "
                        f"but {'the others have' if declared[1:] else 'it is compiled for'} "
                        f"{dim} = {expected}",
                        f"make the sizes of {dim} agree",
                    )


def _is_addressable(array: np.ndarray[Any, Any]) -> bool:
    """Whether a kernel can step through it, by whole elements and forwards."""
    return array.flags.aligned and all(x >= 0 and x % array.itemsize == 0 for x in array.strides)


def _unusable(array: Any, is_written: bool) -> tuple[str, str] | None:
    """Why a kernel cannot have it in place, and the cure."""
    if isinstance(array, np.ndarray):
        if is_written and not (array.flags.writeable and _is_addressable(array)):
            return "is written, but is read-only, reversed or not aligned", "pass a copy of it"
    elif problem := _unusable_tensor(array, is_written):
        return problem
    if is_written and repeats_elements(array):
        return "is written, but some of its elements share memory", "pass a contiguous copy"
    return None


def _unusable_tensor(tensor: Any, is_written: bool) -> tuple[str, str] | None:
    import torch

    from wave_lang import _pytorch

    is_traced = _pytorch.is_tracing() or _pytorch.get_dispatch_mode(
        _pytorch.TorchDispatchModeKey.PROXY
    )
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_traced or is_wrapper or _pytorch.is_functorch_wrapped_tensor(tensor):
        return (
            "is being traced, or has no data of its own",
            "use the kernel's source with tkw.torch_op",
        )
    if is_written and tensor.requires_grad and torch.is_grad_enabled():
        return "is written, but requires grad", "pass tensor.detach(), or use torch.no_grad()"
    if is_written and tensor.is_neg():
        return "is written, but is a negated view", "pass tensor.resolve_neg()"
    return None
