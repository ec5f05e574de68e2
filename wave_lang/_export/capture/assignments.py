"""Tensors that a model assigns to its attributes while it is captured.

PyTorch keeps only those of the outermost module's buffers, in an order that breaks a swap.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from wave_lang import _pytorch
from wave_lang._pytorch import pytree

Examples = tuple[tuple[object, ...], dict[str, object]]
"""The positional and the keyword arguments of a call."""
_MODULES_OWN = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class Attribute:
    path: str
    module: nn.Module
    name: str


@dataclass
class Assignments:
    """Those that the captured program does not keep."""

    plain: list[Attribute] = field(default_factory=list)
    """Tensors that would be kept if they were buffers."""
    others: list[Attribute] = field(default_factory=list)
    numbers: dict[Attribute, float] = field(default_factory=dict)
    """With their new values."""


def _attributes(root: nn.Module) -> dict[Attribute, Any]:
    return {
        Attribute(f"{path}.{name}".lstrip("."), module, name): value
        for path, module in root.named_modules()
        for name, value in (vars(module) | _pytorch.own_buffers(module)).items()
        if name not in _MODULES_OWN
    }


def _tensors(root: nn.Module) -> dict[Attribute, list[Tensor]]:
    return {
        attribute: [x for x in pytree.tree_leaves(value) if isinstance(x, Tensor)]
        for attribute, value in _attributes(root).items()
    }


def _numbers(root: nn.Module) -> dict[Attribute, float]:
    return {key: x for key, x in _attributes(root).items() if type(x) in (bool, int, float)}


def _is_alike(old: Tensor, new: Tensor) -> bool:
    return old.dtype == new.dtype and _pytorch.statically_known_true(
        _pytorch.sym_eq(old.shape, new.shape)
    )


@contextmanager
def kept_as_state(root: nn.Module) -> Iterator[Assignments]:
    """While it lasts, a call ends by copying what it assigned to buffers into the old tensors."""
    found = Assignments()
    before: dict[Attribute, list[Tensor]] = {}
    numbers = _numbers(root)

    def finish(_: nn.Module, args: object, results: object) -> object:
        found.numbers = {key: x for key, x in _numbers(root).items() if numbers.get(key, x) != x}
        updates = []
        for attribute, new in _tensors(root).items():
            old, buffers = before.get(attribute, []), _pytorch.own_buffers(attribute.module)
            if list(map(id, old)) == list(map(id, new)):
                continue
            is_alike = len(old) == len(new) == 1 and _is_alike(old[0], new[0])
            if attribute.name in buffers and old:
                updates.append((attribute, old[0], (new if is_alike else old)[0].clone()))
            if not is_alike:
                found.others.append(attribute)
            elif attribute.name not in buffers:
                is_tensor = isinstance(getattr(attribute.module, attribute.name), Tensor)
                (found.plain if is_tensor else found.others).append(attribute)
        if updates:  # A result may be one of the old tensors.
            results = pytree.tree_map_only(Tensor, torch.clone, results)
        for attribute, target, value in updates:
            if attribute.module is root or attribute not in found.others:
                setattr(attribute.module, attribute.name, target.copy_(value))
        return results

    with (
        root.register_forward_pre_hook(lambda *_: before.update(_tensors(root)), prepend=True),
        root.register_forward_hook(finish),
    ):
        yield found


@contextmanager
def as_buffers(attributes: Collection[Attribute]) -> Iterator[None]:
    values = {x: vars(x.module).pop(x.name) for x in attributes}
    try:
        for x, value in values.items():
            x.module.register_buffer(x.name, value, persistent=False)
        yield
    finally:
        for x, value in values.items():
            delattr(x.module, x.name)
            setattr(x.module, x.name, value)


@contextmanager
def set_to(values: Mapping[Attribute, object]) -> Iterator[None]:
    old = {x: getattr(x.module, x.name) for x in values}
    try:
        for x, value in values.items():
            setattr(x.module, x.name, value)
        yield
    finally:
        for x, value in old.items():
            setattr(x.module, x.name, value)


class _Twice(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, first: Examples, second: Examples) -> object:
        self.model(*first[0], **first[1])
        return self.model(*second[0], **second[1])


def remembers_arguments(root: nn.Module, examples: Examples) -> bool:
    """Whether a second call uses, other than through buffers, what the first made of its own."""
    first, second = (pytree.tree_map_only(Tensor, torch.clone, examples) for _ in range(2))
    program = torch.export.export(_Twice(root), (first, second))
    names = program.graph_signature.user_inputs[: len(pytree.tree_leaves(first))]
    pending = [x for x in program.graph.find_nodes(op="placeholder") if x.name in names]
    reached = set(pending)
    while pending:
        fresh = {x for x in pending.pop().users if x not in reached and not _writes_buffer(x)}
        reached |= fresh
        pending += fresh
    return program.graph.output_node() in reached


def _writes_buffer(node: torch.fx.Node) -> bool:
    """Into a tensor that the model holds, directly or through views and earlier writes."""

    def returns_operand(x: torch.fx.Node) -> bool:
        schema = _pytorch.schema_of(x.target) if isinstance(x.target, _pytorch.OpOverload) else None
        return bool(schema and schema.returns and schema.returns[0].alias_info)

    if not returns_operand(node) or not _pytorch.schema_of(node.target).is_mutable:
        return False
    while returns_operand(node):
        node = node.all_input_nodes[0]
    return node.op == "placeholder"
