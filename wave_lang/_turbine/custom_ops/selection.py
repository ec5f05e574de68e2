"""What a `CustomOp` says of its arguments and results, for one call."""

from __future__ import annotations

from collections.abc import Sequence
from types import UnionType
from typing import Any, TypeVar

import torch
from torch import Tensor

from wave_lang._export.types import builtin_tensor, shape_of
from wave_lang.errors import ArgumentError


class _Descriptor:
    ir_arity = 0
    is_list = False
    v: Any = None

    def generate_meta(self) -> object:
        return self.v

    @property
    def mlir_type_asm(self) -> str | list[str]:
        raise ArgumentError(f"{type(self).__name__} has no value in MLIR", "use its v")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.spec_key})"  # type: ignore[attr-defined]


def _meta(t: Tensor) -> Tensor:
    return torch.empty(t.shape, dtype=t.dtype, device="meta")


class TensorArg(_Descriptor):
    """`spec_dims` has None for each size that the code takes at run time."""

    ir_arity = 1

    def __init__(self, t: Tensor) -> None:
        self.t = t
        self.spec_dims: list[Any] = [None] * t.ndim

    def specialize_all_dims(self) -> None:
        self.spec_dims = list(self.t.shape)

    def specialize_dims(self, *indices: int) -> None:
        for axis in indices:
            self.spec_dims[axis] = self.t.shape[axis]

    @property
    def spec_key(self) -> str:
        return f"{self.t.dtype}{list(shape_of(self.spec_dims))}"

    @property
    def mlir_type_asm(self) -> str:
        return builtin_tensor(shape_of(self.spec_dims), self.t.dtype)

    def generate_meta(self) -> Tensor:
        return _meta(self.t)


class TensorListArg(_Descriptor):
    is_list = True

    def __init__(self, ts: Sequence[Tensor]) -> None:
        self.ts, self.ir_arity = list(ts), len(ts)
        self.spec_dims: list[list[Any]] = [[None] * t.ndim for t in ts]

    @property
    def spec_key(self) -> str:
        return str(
            [(t.dtype, shape_of(dims)) for t, dims in zip(self.ts, self.spec_dims, strict=True)]
        )

    @property
    def mlir_type_asm(self) -> list[str]:
        return [
            builtin_tensor(shape_of(dims), t.dtype)
            for t, dims in zip(self.ts, self.spec_dims, strict=True)
        ]

    def generate_meta(self) -> list[Tensor]:
        return list(map(_meta, self.ts))


class AttrArg(_Descriptor):
    """A constant, of which the code is made anew for each value."""

    def __init__(self, v: Any) -> None:
        self.v = self.spec_value = v

    @property
    def spec_key(self) -> str:
        return repr(self.spec_value)


class IntArg(_Descriptor):
    ir_arity = 1
    mlir_type_asm = "i64"

    def __init__(self, v: int) -> None:
        self.v, self.spec_value = v, None

    @property
    def spec_key(self) -> str:
        return f"int {self.spec_value}"


class EmptyOptionalTensorArg(_Descriptor):
    spec_key = "None"


ArgDescriptor = TensorArg | TensorListArg | AttrArg | IntArg | EmptyOptionalTensorArg
D = TypeVar("D", bound=ArgDescriptor)


class KernelSelection:
    """`arg` is a position in the operator's signature. Each method returns a descriptor."""

    def __init__(self, op: Any, args: Sequence[object]) -> None:
        self.op, self.args, self.variant = op, args, "default"
        self.arg_descs: list[Any] = [None] * len(args)
        self.result_descs: list[Any] = []
        self.inplace_tied_arg_descs: list[TensorArg] = []

    @property
    def spec_key(self) -> str:
        sides = ([x and x.spec_key for x in side] for side in (self.arg_descs, self.result_descs))
        return f"{self.variant}: {' -> '.join(map(str, sides))}"

    def get_provided_arg_descs(self) -> list[ArgDescriptor]:
        return [x for x in self.arg_descs if x and not isinstance(x, EmptyOptionalTensorArg)]

    def _yielded(self) -> list[TensorArg]:
        """The results that are present, and then the tied arguments."""
        return [x for x in (*self.result_descs, *self.inplace_tied_arg_descs) if x.ir_arity]

    def generate_meta_returns(self) -> object:
        results = [x.generate_meta() for x in self.result_descs]
        return results[0] if len(results) == 1 else tuple(results) or None

    def _argument(self, arg: int, kinds: type | UnionType, what: str, is_list: bool = False) -> Any:
        name = type(self.op).__name__
        if arg not in range(len(self.args)) or self.arg_descs[arg] is not None:
            raise ArgumentError(
                f"select of {name} describes argument {arg}, which is absent or described already",
                "describe each position of the signature once",
            )
        value = self.args[arg]
        items = value if is_list and isinstance(value, list | tuple) else [value]
        if is_list != (items is value) or not all(isinstance(x, kinds) for x in items):
            raise ArgumentError(
                f"select of {name} takes argument {arg} for {what}, "
                f"but it is of type {type(value).__name__}",
                "make select and the signature agree, and give an attribute a constant",
            )
        return list(items) if is_list else value

    def _describe(self, arg: int, descriptor: D) -> D:
        self.arg_descs[arg] = descriptor
        return descriptor

    def arg_tensor(self, arg: int, *, inplace_tied: bool = False) -> TensorArg:
        """A tied argument is written in place. Its new value is yielded after the results."""
        descriptor = TensorArg(self._argument(arg, Tensor, "a tensor"))
        self.inplace_tied_arg_descs += [descriptor] * inplace_tied
        return self._describe(arg, descriptor)

    def arg_optional_tensor(self, arg: int) -> TensorArg | None:
        if self._argument(arg, Tensor | None, "a tensor") is not None:
            return self.arg_tensor(arg)
        self._describe(arg, EmptyOptionalTensorArg())
        return None

    def arg_tensor_list(self, arg: int) -> TensorListArg:
        return self._describe(arg, TensorListArg(self._argument(arg, Tensor, "tensors", True)))

    def arg_int(self, arg: int) -> IntArg:
        return self._describe(arg, IntArg(self._argument(arg, int | torch.SymInt, "an int")))

    def attr_str(self, arg: int) -> AttrArg:
        return self._describe(arg, AttrArg(self._argument(arg, str, "a string")))

    def attr_int(self, arg: int) -> AttrArg:
        return self._describe(arg, AttrArg(self._argument(arg, int, "an int")))

    def attr_float(self, arg: int) -> AttrArg:
        return self._describe(arg, AttrArg(float(self._argument(arg, int | float, "a float"))))

    def attr_list_int(self, arg: int) -> AttrArg:
        return self._describe(arg, AttrArg(self._argument(arg, int, "ints", True)))

    def attr_list_float(self, arg: int) -> AttrArg:
        return self._describe(arg, AttrArg(self._argument(arg, int | float, "floats", True)))

    def attr_list_bool(self, arg: int) -> AttrArg:
        return self._describe(arg, AttrArg(self._argument(arg, bool, "bools", True)))

    def return_tensor(self, t: Tensor) -> TensorArg:
        self.result_descs.append(descriptor := TensorArg(t))
        return descriptor

    def return_new_tensor(self, size: Sequence[int], dtype: torch.dtype) -> TensorArg:
        return self.return_tensor(torch.empty(list(size), dtype=dtype, device="meta"))

    def maybe_return_tensor(self, t: Tensor | None) -> TensorArg | None:
        if t is not None:
            return self.return_tensor(t)
        self.result_descs.append(EmptyOptionalTensorArg())
        return None
