"""`torch_op`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from wave_lang import _pytorch
from wave_lang._jit.kernel import AnyKernel, generic_of
from wave_lang._jit.options import named_subs
from wave_lang._language.definition import Definition
from wave_lang._language.symbols import dim_name
from wave_lang._torch import gradients, transforms
from wave_lang._torch.generic import GenericOperator, as_function, specialised_for_backward
from wave_lang._torch.operator import LIBRARY, KernelOperator, overload_named
from wave_lang._torch.pure import Results, schema_of, unpacked

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def torch_op(
    kernel: AnyKernel,
    subs: Mapping[Any, Any] | None = None,
    *,
    backward: AnyKernel | Sequence[AnyKernel] | None = None,
    mesh: DeviceMesh | None = None,
) -> Callable[..., Any]:
    """Register the kernel as an operator, which models can call and `aot.export` compiles in.

    Parameters that are only written become its results, zero where the kernel does not write.
    Parameters that are read and written are updated in place.

    The gradient is derived, unless `backward` has kernels for it: these read the parameters by
    name, and `grad_` before a result's name, and write `grad_` before an input's. With a `mesh`,
    its processes share the work as the kernel's `DeviceConstraint`s say.

    A generic kernel gives a function, which registers an operator for each specialisation. What
    `subs` says of constants, optional parameters and dtypes holds for all of them.
    """
    generic, rest = generic_of(kernel, subs, "torch_op")
    kernels = (
        backward if isinstance(backward, list | tuple) else [backward] * (backward is not None)
    )
    generic_steps = [generic_of(x, subs, "backward")[0] for x in kernels]
    named, split = named_subs(rest), {}
    if mesh is not None:
        from wave_lang._torch import sharding

        split = sharding.split_dims(generic.constraints, mesh)
        cut = {dim_name(constraint.dim) for constraint in split.values()}
        named = {symbol: value for symbol, value in named.items() if symbol not in cut}

    def register(definition: Definition, filled: Collection[str] = ()) -> Callable[..., Any]:
        pure = KernelOperator(definition, named, updated=filled)
        specialised = (specialised_for_backward(x, definition) for x in generic_steps)
        steps = [KernelOperator(x, {**definition.sizes, **named}) for x in specialised if x]
        if backward is not None:
            gradients.use_kernels(pure, steps)
        make_shardable(pure, *steps)
        if mesh is not None:
            return _with_updates(pure, sharding.over_mesh(pure, mesh, split))
        return _in_place(pure) if pure.updated else pure.overload

    if generic.is_plain:
        return register(generic.definition())
    return as_function(GenericOperator(generic, named, register), generic.function)


def make_shardable(*operators: KernelOperator) -> None:
    if torch.distributed.is_available():
        from wave_lang._torch import sharding

        for operator in operators:
            sharding.register(operator)


def _with_updates(pure: KernelOperator, function: Callable[..., Any]) -> Callable[..., Results]:
    """Copies the new values of what is updated into the arguments."""
    names = [p.name for p in pure.inputs]

    def update(*args: Any) -> Results:
        # The backward pass needs the values as they were.
        saves = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args)
        pairs = zip([*names, *[""] * len(args)], args, strict=False)
        values = function(
            *(x.clone() if saves and name in pure.updated else x for name, x in pairs)
        )
        values = values if isinstance(values, tuple) else (values,)
        results = dict(zip((buffer.name for buffer in pure.results), values, strict=True))
        for name in pure.updated:
            args[names.index(name)].copy_(results.pop(name))
        return unpacked(list(results.values()))

    return update


def _is_ordinary(x: object) -> bool:
    """Whether nothing records what is done to it."""
    if not isinstance(x, Tensor):
        return isinstance(x, int | float)
    is_tracked = x.requires_grad and torch.is_grad_enabled()
    is_wrapped = _pytorch.is_functorch_wrapped_tensor(x) or _pytorch.is_functional_tensor(x)
    return type(x) in (Tensor, torch.nn.Parameter) and not (is_tracked or is_wrapped or x.is_meta)


def _in_place(pure: KernelOperator) -> _pytorch.OpOverload:
    by_copy = _with_updates(pure, pure.overload)

    def update(*args: object) -> Results:
        is_watched = _pytorch.len_torch_dispatch_stack() or _pytorch.is_tracing()
        if is_watched or not all(map(_is_ordinary, args)):
            return by_copy(*args)
        with torch.no_grad():
            return pure.run(*args, in_place=True)

    name = f"{pure.name}_in_place"
    LIBRARY.define(
        name + schema_of(pure.inputs, len(pure.results) - len(pure.updated), pure.updated)
    )
    LIBRARY.impl(name, update, "CompositeImplicitAutograd")
    LIBRARY.impl(name, by_copy, "FuncTorchBatchedDecomposition")
    transforms.register_autocast(LIBRARY, name, overload_named(name), pure.inputs, pure.updated)
    return overload_named(name)
