"""`jittable`: a PyTorch function that traced functions can call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from wave_lang import _pytorch
from wave_lang._export.decompose.table import current_aot_decompositions
from wave_lang._pytorch import pytree
from wave_lang._turbine.abstract import AbstractTensor
from wave_lang._turbine.traced import TraceError, tracing

_EXAMPLE_SIZE = 96
"""For a dynamic size. It has many divisors, so that a function may split it."""


class jittable:
    """The tensors that it closes over become the globals that they were exported as."""

    def __init__(
        self,
        wrapped_f: Callable[..., object],
        *,
        decompose_ops: Iterable[object] | None = None,
        decomposition_table: Mapping[_pytorch.OpOverload, Callable[..., object]] | None = None,
        dynamic_shapes: object = None,
        function_name: str | None = None,
        passes: Sequence[str] = ("functorch_functionalize",),
    ) -> None:
        if not callable(wrapped_f):
            raise TraceError(f"jittable got {wrapped_f!r}", "give a function or an nn.Module")
        for name in (x for x in passes if x != "functorch_functionalize"):
            raise TraceError(
                f"jittable has no pass {name!r}", "leave passes out: a trace is always functional"
            )
        table = current_aot_decompositions() if decomposition_table is None else decomposition_table
        self.wrapped_f, self.dynamic_shapes = wrapped_f, dynamic_shapes
        self.function_name = function_name or getattr(wrapped_f, "__name__", "forward")
        self.decomposition_table = {
            **table,
            **_pytorch.get_decompositions(list(decompose_ops or ())),
        }

    def __repr__(self) -> str:
        return f"<jittable {self.function_name}>"

    def __call__(self, *args: object, dynamic_shapes: object = None, **kwargs: object) -> Any:
        trace = tracing(f"the jittable {self.function_name}")
        return trace.call_jittable(self, args, kwargs, dynamic_shapes or self.dynamic_shapes)


class _Redirected(TorchFunctionMode):
    def __init__(self, replacements: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._replacements = replacements

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(
            Tensor, lambda x: self._replacements.get(id(x), x), (args, kwargs or {})
        )
        return func(*args, **kwargs)


class _Flat(torch.nn.Module):
    """Owns what the function may change, which is the only way for export to record a change."""

    def __init__(
        self,
        function: Callable[..., object],
        leaves: Sequence[object],
        tree: _pytorch.TreeSpec,
        state: Sequence[Tensor],
    ) -> None:
        super().__init__()
        owner = getattr(function, "__self__", function)
        self.owner = owner if isinstance(owner, torch.nn.Module) else None
        self.call = function, leaves, tree
        self.originals = [id(x) for x in state]
        for position, tensor in enumerate(state):
            _pytorch.own_buffers(self)[f"state{position}"] = tensor

    def forward(self, *tensors: Tensor) -> object:
        (function, leaves, tree), rest = self.call, iter(tensors)
        # A change to an argument is not seen by the caller, whose values are not memory.
        flat = [next(rest).clone() if isinstance(x, AbstractTensor) else x for x in leaves]
        args, kwargs = tree.unflatten(flat)
        state = {key: getattr(self, f"state{i}") for i, key in enumerate(self.originals)}
        with _Redirected(state):
            return function(*args, **kwargs)


def _dims_by_leaf(
    function: jittable, given: Any, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[Any]:
    """`given` may go by position, by a parameter's name, or by `arg<position of the leaf>_1`."""
    target = getattr(function.wrapped_f, "forward", function.wrapped_f)
    try:
        names = list(inspect.signature(target).parameters)
    except ValueError:
        names = []
    named = {names[i] if i < len(names) else str(i): x for i, x in enumerate(args)} | dict(kwargs)
    rest = dict(given if isinstance(given, Mapping) else zip(named, given or (), strict=False))
    found: list[Any] = []
    for name, argument in named.items():
        tree, own = pytree.tree_structure(argument), rest.pop(name, None)
        found += [None] * tree.num_leaves if own is None else tree.flatten_up_to(own)
    found = [rest.pop(f"arg{position}_1", own) for position, own in enumerate(found)]
    for name in rest:
        raise TraceError(f"dynamic_shapes has {name!r}", f"use one of {', '.join(named)}")
    return found


def capture_call(
    function: jittable,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    dynamic_shapes: object,
    state: Sequence[Tensor],
) -> ExportedProgram:
    """Each `AbstractTensor` among the arguments is an input of the program."""
    from wave_lang._export.capture.trace import capture

    leaves, tree = pytree.tree_flatten((tuple(args), dict(kwargs)))
    examples, shapes = [], []
    for leaf, dims in zip(
        leaves, _dims_by_leaf(function, dynamic_shapes, args, kwargs), strict=True
    ):
        if isinstance(leaf, AbstractTensor):
            stated = dims if isinstance(dims, Mapping) else dict(enumerate(dims or ()))
            free = {i: stated.get(i) or Dim.AUTO for i, n in enumerate(leaf.size) if n is None}
            sizes = [_example(free[i]) if n is None else n for i, n in enumerate(leaf.size)]
            examples.append(torch.empty(sizes, dtype=leaf.dtype))
            shapes.append(free)
    flat = _Flat(function.wrapped_f, leaves, tree, state)
    return capture(flat, examples, None, (tuple(shapes),) if any(shapes) else None, strict=False)


def _example(dim: Any) -> int:
    if root := getattr(dim, "root", None):
        return int(dim.fn(_example(root)))
    low, high = getattr(dim, "min", None), getattr(dim, "max", None)
    return int(max(min(_EXAMPLE_SIZE, high or _EXAMPLE_SIZE), low or 0))
