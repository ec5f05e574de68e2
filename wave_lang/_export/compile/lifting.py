"""Takes the weights out of a planned module, so that a file for several CPUs holds them once.

Needs weights as literals and as the first values of globals. Gives parameters in their place.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor

from wave_lang._export.mlir import conversion, weights
from wave_lang._export.mlir.building import attribute, inside, ir, nested
from wave_lang._export.mlir.module import Module, replace
from wave_lang._export.types import builtin_tensor
from wave_lang._runtime.plan import STORED_SCOPE, Panels
from wave_lang._tensors import identity_of

_LEAST_BYTES = 1024


@dataclass(frozen=True)
class Lifted:
    shape: list[int]
    """Before it is packed."""
    panels: Panels | None
    """As this module wants it."""
    forms: dict[Panels | None, Tensor]
    """The same weight in each way that any target has wanted it."""


def _with_other_forms(store: weights.Weights) -> dict[Hashable, Lifted]:
    """By the identity of each form of a weight that has been packed."""
    forms: dict[Hashable, dict[Panels | None, Tensor]] = {}
    shapes = {}
    for (key, layout), shape in store.packed.items():
        if (key, layout) in store.derived:
            forms.setdefault(key, {})[layout.axis, layout.width] = store.derived[key, layout]
            shapes[key] = shape
            if (plain := store.derived.get(key, store.data.get(key))) is not None:
                forms[key][None] = plain
    return {
        identity_of(tensor): Lifted(shapes[key], panels, own)
        for key, own in forms.items()
        for panels, tensor in own.items()
    }


def lift_weights(module: Module) -> dict[str, Lifted]:
    """By the keys of the parameters."""
    store, found = module.weights, dict[str, Lifted]()
    known = _with_other_forms(store)
    keys: dict[ir.Attribute, str] = {}
    globals_: dict[ir.Attribute, weights.Global] = {}

    def parameter(value: ir.Attribute, kind: str) -> str:
        data, key = store.data[value], keys.setdefault(value, str(len(keys)))
        found[key] = known.get(identity_of(data)) or Lifted(list(data.shape), None, {None: data})
        return weights.external(STORED_SCOPE, key, kind)

    for op in nested(module.operation):
        field = {"util.global": "initial_value", "torch.vtensor.literal": "value"}.get(op.name)
        value = field and attribute(op, field)
        if (data := store.data.get(value)) is None or data.nbytes < _LEAST_BYTES:
            continue
        kind = builtin_tensor(tuple(data.shape), data.dtype)
        with inside(op):
            if op.name == "util.global":
                op.attributes[field] = ir.Attribute.parse(parameter(value, kind))
                continue
            if value not in globals_:
                initial = parameter(value, kind)
                globals_[value] = weights.add_global(
                    module.operation, "stored", kind, initial, False
                )
            replace(op, [conversion.to_torch(globals_[value].load(), op.result.type)])
    return found
