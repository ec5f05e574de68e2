"""A model's tensors in its module: as literals, as globals, or by name in an archive."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from wave_lang._export.mlir.building import body_of, create, free_name, ir, quoted, symbol_names
from wave_lang._export.types import TorchType, builtin_tensor
from wave_lang._ir.types import Panels
from wave_lang._tensors import identity_of

ALIASES = "wave_lang.aliases"
"""On an external global, the other names that its tensor may be stored under."""
DTYPE = "wave_lang.dtype"
"""Likewise, its dtype, since the type of its elements has no sign."""


def _copied(tensor: Tensor) -> Tensor:
    dense = torch.empty(tensor.shape, dtype=tensor.dtype)
    return dense.copy_(tensor)


@dataclass(frozen=True)
class Global:
    symbol: str
    type: str
    is_mutable: bool

    def load(self) -> ir.Value:
        named = {"global": ir.FlatSymbolRefAttr.get(self.symbol)}
        return create("util.global.load", [], [self.type], **named).result

    def store(self, value: ir.Value) -> None:
        create("util.global.store", [value], **{"global": ir.FlatSymbolRefAttr.get(self.symbol)})


class Weights:
    """Holds each tensor that it has seen, so that its address stays its own."""

    def __init__(self) -> None:
        self.data: dict[ir.Attribute, Tensor] = {}
        """By the attribute that holds it."""
        self.derived: dict[Hashable, Tensor] = {}
        """What compiles have made of the data, by how."""
        self.packed: dict[tuple[Hashable, Panels], list[int]] = {}
        """The keys in `derived` of what has been packed, and its shape before that."""
        self.globals: dict[Hashable, tuple[Tensor, Global]] = {}
        self.zeroed: set[Hashable] = set()
        """The tensors whose globals start as zeros, and so have no data."""
        self.are_borrowed = False
        """Whether the data of a dense tensor is its own memory, and no copy."""
        self._attributes: dict[tuple[Hashable, object], tuple[Tensor, ir.Attribute]] = {}

    def is_frozen(self, tensor: Tensor) -> bool:
        return (identity_of(tensor), None) in self._attributes

    def attribute(
        self,
        tensor: Tensor,
        prepare: Callable[[Tensor], Tensor] = _copied,
        is_signed: bool = True,
    ) -> ir.Attribute:
        """Holds `prepare(tensor)`, which must have the same elements."""
        key = identity_of(tensor), None if is_signed or tensor.is_floating_point() else "signless"
        if key not in self._attributes:
            data = (Tensor.contiguous if self.are_borrowed else prepare)(tensor.detach())
            kind = builtin_tensor(tuple(data.shape), data.dtype, is_signed)
            raw = data.reshape(-1).view(torch.uint8).numpy()
            # IREE puts a small constant into its kernel, and cannot widen a resource there.
            is_narrow = data.itemsize < 4 and data.nbytes <= 1024
            if data.numel() <= 1 or data.dtype == torch.bool or is_narrow:
                is_bool = data.dtype == torch.bool
                listed = str(data.tolist()).lower() if is_bool else f'"0x{raw.tobytes().hex()}"'
                found = ir.Attribute.parse(f"dense<{listed if data.numel() else ''}> : {kind}")
            else:
                name = f"torch_tensor_{'_'.join(map(str, data.shape))}_{data.dtype}"
                found = ir.DenseResourceElementsAttr.get_from_buffer(
                    raw, name, ir.Type.parse(kind), alignment=data.itemsize
                )
            self._attributes[key], self.data[found] = (tensor, found), data
        return self._attributes[key][1]

    def as_exported(self, tensor: Tensor) -> Tensor:
        """What the module holds of it, with its own strides. That of an external one is itself."""
        key = identity_of(tensor)
        if key in self.zeroed:
            return torch.zeros_like(tensor.detach())
        known = self._attributes.get((key, None)) or self._attributes.get((key, "signless"))
        data = self.data[known[1]] if known else tensor.detach()
        if data.stride() == tensor.stride():
            return data
        return torch.empty_like(tensor.detach()).copy_(data)

    def literal(self, tensor: Tensor, prepare: Callable[[Tensor], Tensor] = _copied) -> ir.Value:
        attribute = self.attribute(tensor, prepare)
        kind = TorchType.tensor(self.data[attribute].shape, tensor.dtype).text
        return create("torch.vtensor.literal", [], [kind], value=attribute).result

    def global_of(self, tensor: Tensor) -> Global | None:
        return self.globals.get(identity_of(tensor), (None, None))[1]


def external(scope: str, key: str, kind: str) -> str:
    return f"#flow.parameter.named<{quoted(scope)}::{quoted(key)}> : {kind}"


def add_global(
    module: ir.Operation,
    name: str,
    kind: str,
    value: ir.Attribute | str | None,
    is_mutable: bool,
    aliases: Sequence[str] = (),
    **more: ir.Attribute | str,
) -> Global:
    """After the other globals, and before all functions. `value` is an attribute or its text."""
    symbol = free_name(symbol_names(module), name)
    more |= {"is_mutable": "unit"} if is_mutable else {}
    more |= {ALIASES: f"[{', '.join(map(quoted, aliases))}]"} if aliases else {}
    later = (op for op in body_of(module).operations if op.operation.name != "util.global")
    with ir.InsertionPoint(next(later, None) or body_of(module)):
        named = {"sym_name": quoted(symbol), "sym_visibility": '"private"'}
        more |= {} if value is None else {"initial_value": value}
        create("util.global", type=kind, **named, **more)
    return Global(symbol, kind, is_mutable)
