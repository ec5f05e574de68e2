"""Checks a call's arguments, and says which one is at fault."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from wave_lang import _pytorch
from wave_lang._codegen.launch import Arguments, evaluate, takes_either_sign
from wave_lang._codegen.target import Target
from wave_lang._ir import dtypes
from wave_lang._ir.index import variables_in
from wave_lang._ir.types import Buffer, Parameter, Scalar, show, size_source
from wave_lang._runtime.overlap import repeats_elements, share_elements
from wave_lang.errors import ArgumentError, MissingSymbolError


def bind(
    kernel: str,
    parameters: Sequence[Parameter],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    signed: Collection[str],
) -> dict[str, Any]:
    """The arguments by name, in order. Their types, dtypes and ranks are right.

    `signed` has the `i8` parameters whose sign matters.
    """
    names = [p.name for p in parameters]
    usage = f"call {kernel}({', '.join(names)})"
    if len(args) > len(names):
        raise ArgumentError(f"{kernel} takes {len(names)} arguments, but got {len(args)}", usage)
    given = dict(zip(names, args, strict=False))
    for name in kwargs:
        if name in given or name not in names:
            problem = "got two values for" if name in given else "has no parameter"
            raise ArgumentError(f"{kernel} {problem} '{name}'", usage)
    given.update(kwargs)
    for name in names:
        if name not in given:
            raise ArgumentError(
                f"{kernel} takes {len(names)} arguments, and argument '{name}' is missing", usage
            )
    return {p.name: _checked(kernel, p, given[p.name], signed) for p in parameters}


def _checked(kernel: str, parameter: Parameter, value: object, signed: Collection[str]) -> object:
    what = f"argument '{parameter.name}' of {kernel}"
    if isinstance(parameter, Scalar):
        return _checked_scalar(what, parameter, value)
    if not isinstance(value, Tensor):
        raise ArgumentError(f"{what} is of type {type(value).__name__}", "pass a torch.Tensor")
    wanted = dtypes.to_torch(parameter.dtype)
    if (value.dtype, wanted) == (torch.uint8, torch.int8):
        if not takes_either_sign(parameter, signed):
            raise ArgumentError(
                f"{what} has dtype torch.uint8, but is declared i8, and the kernel uses its sign",
                "declare it tkl.u8 or, if the bytes are signed, pass tensor.view(torch.int8)",
            )
    elif value.dtype != wanted:
        raise ArgumentError(
            f"{what} has dtype {value.dtype}, but is declared {parameter.dtype}",
            f"convert it with .to({wanted})",
        )
    if value.layout != torch.strided or value.is_nested:
        raise ArgumentError(f"{what} is sparse or nested", "pass an ordinary dense tensor")
    if value.ndim != len(parameter.dims):
        raise ArgumentError(
            f"{what} has shape {tuple(value.shape)}, but is declared {show(parameter.dims)}",
            f"pass a tensor with {len(parameter.dims)} dimensions",
        )
    return value


def _checked_scalar(what: str, parameter: Scalar, value: object) -> object:
    dtype = parameter.dtype
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    if dtypes.is_float(dtype) and isinstance(value, numbers.Real):
        return float(value)
    low, high = dtypes.limits(dtype)
    low = 0 if parameter.is_symbol else low
    if isinstance(value, numbers.Integral) and low <= int(value) <= high:
        return bool(value) if dtype == dtypes.i1 else int(value)
    shown = "a tensor" if isinstance(value, Tensor) else repr(value)
    raise ArgumentError(
        f"{what} is {shown}, but is declared {dtype}",
        "pass a number" if dtypes.is_float(dtype) else f"pass an int from {low} to {high}",
    )


def read_sizes(
    parameters: Sequence[Parameter], shapes: Mapping[str, Sequence[Any]]
) -> dict[str, tuple[Any, str]]:
    """The value of each symbol that is a dimension by itself, and the argument that gives it."""
    buffers = [p for p in parameters if isinstance(p, Buffer) and p.name in shapes]
    symbols = sorted(variables_in(size for b in buffers for size in b.declared))
    sources = ((symbol, size_source(buffers, symbol)) for symbol in symbols)
    return {s: (shapes[at[0].name][at[1]], at[0].name) for s, at in sources if at}


def symbol_arguments(parameters: Sequence[Parameter]) -> list[str]:
    return [p.name for p in parameters if isinstance(p, Scalar) and p.is_symbol]


def check_shapes(
    kernel: str, parameters: Sequence[Parameter], arguments: Arguments
) -> dict[str, int]:
    """The value of each size symbol, once all the arguments agree on it."""
    buffers = [p for p in parameters if isinstance(p, Buffer) and p.name in arguments]
    sources = read_sizes(buffers, {b.name: arguments[b.name].shape for b in buffers})
    sources |= {name: (arguments[name], name) for name in symbol_arguments(parameters)}
    sizes = {symbol: size for symbol, (size, _) in sources.items()}
    for buffer in buffers:
        shape = tuple(arguments[buffer.name].shape)
        required = buffer.physical if buffer.own_size else buffer.declared
        for dim, declared, actual in zip(buffer.dims, required, shape, strict=False):
            if declared is None:
                continue
            for symbol in sorted(declared.variables - sizes.keys()):
                raise MissingSymbolError(
                    f"{symbol} has no value, as no argument has it as a dimension by itself",
                    f"give {symbol} in subs",
                    buffer.location,
                )
            expected = evaluate(declared, sizes)
            if actual != expected and dim.rstrip("'") == str(expected):
                raise ArgumentError(
                    f"argument '{buffer.name}' of {kernel} has shape {shape}, "
                    f"but is declared {show(buffer.dims)}",
                    f"pass a tensor with {expected} in place of {actual}",
                )
            if actual != expected:
                others = sorted({f"'{sources[symbol][1]}'" for symbol in declared.variables})
                reason = f"argument {' and '.join(others)} has" if others else "it is compiled for"
                raise ArgumentError(
                    f"argument '{buffer.name}' of {kernel} has shape {shape}, so {dim} = {actual}, "
                    f"but {reason} {dim} = {expected}",
                    f"make the sizes of {dim} agree"
                    + ("" if others else ", or list it in dynamic_symbols"),
                )
    return sizes


def prepare_tensors(
    kernel: str, arguments: dict[str, object], written: Collection[str], target: Target
) -> None:
    """Refuses tensors that cannot be used in place, and copies inputs that an output overlaps."""
    if _pytorch.is_tracing() or _pytorch.get_dispatch_mode(_pytorch.TorchDispatchModeKey.PROXY):
        raise ArgumentError(
            f"{kernel} is called directly while PyTorch records a graph, which would leave it out",
            f"call tkw.torch_op({kernel}) instead",
        )
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    device = device_of(arguments)
    for name, tensor in tensors.items():
        problem = _misplaced(tensor, device, target)
        if problem := problem or _unusable(tensor, name in written):
            raise ArgumentError(f"argument '{name}' of {kernel} {problem[0]}", problem[1])
    for name, tensor in tensors.items():
        shared = [o for o in sorted(written) if o != name and share_elements(tensor, tensors[o])]
        if shared and name in written:
            raise ArgumentError(
                f"arguments '{name}' and '{shared[0]}' of {kernel} share memory",
                "pass separate tensors, since both are written",
            )
        if shared or tensor.is_neg():
            arguments[name] = tensor.detach().resolve_neg().clone()


def device_of(arguments: Arguments) -> torch.device:
    """That of the first tensor."""
    return next(
        (x.device for x in arguments.values() if isinstance(x, Tensor)), torch.device("cpu")
    )


def _misplaced(tensor: Tensor, device: torch.device, target: Target) -> tuple[str, str] | None:
    refusal = target.misplaced(tensor)
    if not refusal and not tensor.is_cpu and tensor.device != device:
        refusal = f"the first tensor is on {device}", "move them to one device"
    return refusal and (f"is on device {tensor.device}, but {refusal[0]}", refusal[1])


def _unusable(tensor: Tensor, is_written: bool) -> tuple[str, str] | None:
    try:
        holds_data = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and (
            tensor.data_ptr() != 0 or tensor.numel() == 0
        )
    except RuntimeError:
        holds_data = False
    if not holds_data:
        return "has no data of its own", "under export, vmap or tracing, call tkw.torch_op(kernel)"
    if not is_written:
        return None
    if tensor.requires_grad and torch.is_grad_enabled():
        return "is written, but requires grad", "pass tensor.detach(), or use torch.no_grad()"
    if tensor.is_neg():
        return "is written, but is a negated view", "pass tensor.resolve_neg()"
    if not tensor.is_contiguous() and repeats_elements(tensor):
        return "is written, but some of its elements share memory", "pass tensor.contiguous()"
    return None


def zeros_for(buffer: Buffer, sizes: Mapping[str, int]) -> Tensor:
    for symbol in sorted(variables_in(buffer.declared) - sizes.keys()):
        raise MissingSymbolError(
            f"{symbol} has no value", f"give {symbol} in subs", buffer.location
        )
    shape = [max(evaluate(size, sizes), 0) for size in buffer.declared]
    return torch.zeros(shape).to(dtypes.to_torch(buffer.dtype))
