"""A kernel's operator, with its rules for autograd, `vmap` and autocast."""

from __future__ import annotations

from functools import cached_property, partial

import torch

from wave_lang import _pytorch
from wave_lang._torch import gradients, transforms
from wave_lang._torch.pure import NAMESPACE, PureOperator, floats

LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")


class KernelOperator(PureOperator):
    def _add_rules(self) -> None:
        if self.is_differentiable:
            gradients.register(self, lambda: self.derived)
        if self.results:
            torch.library.register_vmap(self.overload, partial(transforms.batched, self))
        transforms.register_autocast(LIBRARY, self.name, self.overload, self.inputs, self.updated)

    @property
    def is_differentiable(self) -> bool:
        return bool(floats(self.inputs) and floats(self.results))

    @cached_property
    def derived(self) -> gradients.Derived:
        found = gradients.Derived(self)
        torch.library.register_vmap(
            found.overload, partial(transforms.each_in_turn, found.overload)
        )
        return found


def overload_named(name: str) -> _pytorch.OpOverload:
    overload: _pytorch.OpOverload = getattr(getattr(torch.ops, NAMESPACE), name).default
    return overload
