"""Captures a model with `torch.export`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection
from torch.export._trace import _export
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from wave_lang.aot import _assignments
from wave_lang.aot._failures import explained
from wave_lang.errors import ExportError, OptionError


def capture(
    module: torch.nn.Module,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    strict: bool,
) -> ExportedProgram:
    if not isinstance(args, tuple | list | None):
        raise OptionError(f"args is of type {type(args).__name__}", "pass a tuple: args=(x,)")
    examples = tuple(args or ()), dict(kwargs or {})
    with explained("torch.export cannot capture the model"), torch.no_grad():
        if isinstance(dynamic_shapes, ShapesCollection | AdditionalInputs):
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, *examples)
        examples = _apart(module, examples)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
            program, lost = _traced(module, examples, dynamic_shapes, strict)
            read = {id(x) for x in program.constants.values()}
            if state := [x for x in lost.plain if id(getattr(x.module, x.name)) in read]:
                with _assignments.as_buffers(state):
                    program, _ = _traced(module, examples, dynamic_shapes, strict)
            if lost.others:
                with _assignments.as_buffers(state), _assignments.kept_as_state(module):
                    is_lost = _assignments.remembers_arguments(module, *examples)
                if is_lost:
                    names = ", ".join(f"'{x.path}'" for x in lost.others)
                    raise ExportError(
                        f"the model keeps tensors in {names} for its next call, "
                        "but state must have one shape and dtype from the start",
                        "register a buffer of the largest size, and write into it",
                    )
    return program


def _traced(
    module: torch.nn.Module, examples: Any, dynamic_shapes: Any, strict: bool
) -> tuple[ExportedProgram, _assignments.Assignments]:
    # A strict capture would trace the hooks too, and sees assignments for itself.
    hooks = (
        nullcontext(_assignments.Assignments()) if strict else _assignments.kept_as_state(module)
    )
    with hooks as lost:
        program = torch.export.export(
            module, *examples, dynamic_shapes=dynamic_shapes, strict=strict
        )
        constants = (x for x in program.constants.values() if isinstance(x, Tensor))
        if any(map(is_functorch_wrapped_tensor, constants)):
            # What `torch.func.grad` computes is seen only by a trace below autograd.
            program = _export(module, *examples, dynamic_shapes, strict=False, pre_dispatch=False)
    return program, lost


def _apart(module: torch.nn.Module, examples: Any) -> Any:
    """PyTorch would take an example for any other, or any weight, whose memory it shares."""

    def memory(x: Tensor) -> object:
        return StorageWeakRef(x.untyped_storage()) if x.layout == torch.strided else id(x)

    attributes = (x for part in module.modules() for x in vars(part).values())
    held = (*module.parameters(), *module.buffers(), *attributes)
    seen = {memory(x) for x in held if isinstance(x, Tensor)}

    def own(x: Tensor) -> Tensor:
        x = x.clone() if memory(x) in seen else x
        seen.add(memory(x))
        return x

    leaves, tree = pytree.tree_flatten(examples)
    apart = [own(x) if isinstance(x, Tensor) else x for x in leaves]
    is_same = all(x is y for x, y in zip(leaves, apart, strict=True))
    return examples if is_same else tree.unflatten(apart)
