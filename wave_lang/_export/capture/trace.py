"""Captures a model with `torch.export`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection
from torch.multiprocessing.reductions import StorageWeakRef

from wave_lang import _pytorch
from wave_lang._export.capture import assignments
from wave_lang._export.capture.assignments import Examples
from wave_lang._export.decompose.recurrent import KeepingLayers
from wave_lang._export.failures import explained
from wave_lang._pytorch import pytree
from wave_lang.errors import ExportError, OptionError

Shapes = dict[str, object] | tuple[object, ...] | list[object] | None
"""As `dynamic_shapes` of `torch.export`."""
_SIDE_EFFECTS = "While compiling, we found certain side effects"


def capture(
    module: nn.Module,
    args: Sequence[object] | None,
    kwargs: Mapping[str, object] | None,
    dynamic_shapes: Any,
    strict: bool,
    may_be_saved: bool = False,
) -> ExportedProgram:
    """A program that `may_be_saved` has no operator that is private to export."""
    if not isinstance(args, tuple | list | None):
        raise OptionError(f"args is of type {type(args).__name__}", "pass a tuple: args=(x,)")
    examples = tuple(args or ()), dict(kwargs or {})
    with explained("torch.export cannot capture the model"), torch.no_grad():
        if isinstance(dynamic_shapes, ShapesCollection | AdditionalInputs):
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, *examples)
        examples = _unaliased(module, examples)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
            if strict and (program := _strictly(module, examples, dynamic_shapes)):
                return program
            with nullcontext() if may_be_saved else KeepingLayers():
                return _with_state(module, examples, dynamic_shapes)


def _strictly(module: nn.Module, examples: Examples, shapes: Shapes) -> ExportedProgram | None:
    """None for a model that passes, but has side effects, which a strict trace drops."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _SIDE_EFFECTS)
        program = _exported(module, examples, shapes, strict=True)
    others = [x for x in caught if not str(x.message).startswith(_SIDE_EFFECTS)]
    for x in others:
        warnings.warn_explicit(x.message, x.category, x.filename, x.lineno)
    return program if others == caught else None


def _with_state(module: nn.Module, examples: Examples, shapes: Shapes) -> ExportedProgram:
    """What the model assigns to its attributes for its next call becomes state, or is refused."""

    def traced() -> tuple[ExportedProgram, assignments.Assignments]:
        with assignments.kept_as_state(module) as lost:
            return _exported(module, examples, shapes, strict=False), lost

    program, lost = traced()
    read = {id(x) for x in program.constants.values()}
    state = [x for x in lost.plain if id(getattr(x.module, x.name)) in read]
    with assignments.as_buffers(state):
        if state:
            program, _ = traced()
        if lost.numbers:
            with assignments.set_to(lost.numbers):
                second, again = traced()
            if again.numbers and second.graph_module.code != program.graph_module.code:
                raise ExportError(
                    f"the model keeps a Python number in {_listed(again.numbers)} for its next "
                    "call, but an export would fix its value",
                    "keep it in a buffer, as in self.register_buffer(name, torch.tensor(0))",
                )
        if lost.others:
            with assignments.kept_as_state(module):
                is_lost = assignments.remembers_arguments(module, examples)
            if is_lost:
                raise ExportError(
                    f"the model keeps tensors in {_listed(lost.others)} for its next call, "
                    "but state must have one shape and dtype from the start",
                    "register a buffer of the largest size, and write into it",
                )
    return program


def _listed(attributes: Iterable[assignments.Attribute]) -> str:
    return ", ".join(f"'{x.path}'" for x in attributes)


def _exported(
    module: nn.Module, examples: Examples, shapes: Shapes, strict: bool
) -> ExportedProgram:
    program = torch.export.export(module, *examples, dynamic_shapes=shapes, strict=strict)
    constants = (x for x in program.constants.values() if isinstance(x, Tensor))
    if any(map(_pytorch.is_functorch_wrapped_tensor, constants)):
        # What `torch.func.grad` computes is seen only by a trace below autograd.
        program = _pytorch.export(module, *examples, shapes, strict=False, pre_dispatch=False)
    return program


def _unaliased(module: nn.Module, examples: Examples) -> Examples:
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
    separate = [own(x) if isinstance(x, Tensor) else x for x in leaves]
    is_same = all(x is y for x, y in zip(leaves, separate, strict=True))
    return examples if is_same else tree.unflatten(separate)
