"""Launches GPU code that has checks: passes it their flags, and raises if one is set."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from wave_lang._codegen.passes.checks import raise_first_failure
from wave_lang._ir.types import CHECKS, Assertion
from wave_lang._jit.arguments import device_of
from wave_lang._jit.gpu_launch import Launch, Shortcuts
from wave_lang.errors import CheckError

Assertions = tuple[Assertion, ...]


def _new_flags(assertions: Assertions, pinned: bool = False) -> Tensor:
    return torch.zeros(len(assertions), dtype=torch.int32, device="cpu", pin_memory=pinned)


class GpuChecks:
    """A card sets its flags in pinned memory, where a later call sees them without waiting."""

    def __init__(self, shortcuts: Shortcuts) -> None:
        self._shortcuts = shortcuts
        self._pinned: dict[Assertions, Tensor] = {}

    def raise_earlier_failure(self) -> None:
        for assertions, flags in list(self._pinned.items()):
            if any(found := flags.tolist()):
                flags.numpy().fill(0)
                try:
                    raise_first_failure(assertions, found)
                except CheckError as error:
                    error.add_note("An earlier call on the GPU failed. This one has not been run.")
                    raise

    def take(self, args: Sequence[Any]) -> bool:
        """Launches by a shortcut, if there is one. None can tell two variants' flags apart."""
        if self._shortcuts.take(args):
            return True
        return len(self._pinned) == 1 and self._shortcuts.take((*args, *self._pinned.values()))

    def run(
        self,
        assertions: Assertions,
        args: Sequence[Any],
        arguments: Mapping[str, Any],
        is_hosted: bool,
        run: Callable[[Mapping[str, Any]], Launch | None],
    ) -> None:
        """`args` are the call's own, and `arguments` what has been made of them."""
        if not assertions:
            self._shortcuts.remember(args, arguments, run(arguments))
        elif is_hosted:
            run({**arguments, CHECKS: (flags := _new_flags(assertions))})
            raise_first_failure(assertions, flags.tolist())
        else:
            if assertions not in self._pinned:
                with torch.inference_mode(False):
                    flags = _new_flags(assertions, pinned=device_of(arguments).type == "cuda")
                self._pinned.setdefault(assertions, flags)
            arguments = {**arguments, CHECKS: self._pinned[assertions]}
            self._shortcuts.remember((*args, arguments[CHECKS]), arguments, run(arguments))
