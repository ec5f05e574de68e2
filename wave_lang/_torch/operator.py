"""A kernel's operator, with its rules for autograd, `vmap` and autocast."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from wave_lang import _pytorch
from wave_lang._jit.cache import Compiling
from wave_lang._torch import gradients, transforms
from wave_lang._torch.derived import Derived
from wave_lang._torch.pure import NAMESPACE, PureOperator, floats

LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")


class KernelOperator(PureOperator):
    def _add_rules(self) -> None:
        self._derived: dict[tuple[str, ...], Derived] = {}
        self.derived_rules: list[Callable[[Derived], None]] = [_add_vmap_rule]
        """Each is called on every operator for gradients, when that is first needed."""
        if self.is_differentiable:
            gradients.register(self, self.derived)
        if self.results:
            torch.library.register_vmap(self.overload, partial(transforms.batched, self))
        transforms.register_autocast(LIBRARY, self.name, self.overload, self.inputs, self.updated)

    @property
    def is_differentiable(self) -> bool:
        return bool(floats(self.inputs) and floats(self.results))

    def derived(self, wanted: tuple[str, ...]) -> Derived:
        with Compiling.lock:
            if wanted not in self._derived:
                self._derived[wanted] = Derived(self, wanted)
                for add_rule in self.derived_rules:
                    add_rule(self._derived[wanted])
            return self._derived[wanted]


def _add_vmap_rule(derived: Derived) -> None:
    torch.library.register_vmap(
        derived.overload, partial(transforms.each_in_turn, derived.overload)
    )


def overload_named(name: str) -> _pytorch.OpOverload:
    overload: _pytorch.OpOverload = getattr(getattr(torch.ops, NAMESPACE), name).default
    return overload
