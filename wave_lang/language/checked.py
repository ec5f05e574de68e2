"""Launches code that has checks: passes it their flags, and raises for the first that is set."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from wave_lang.compiler.binary import Binary
from wave_lang.errors import CheckError
from wave_lang.ir.types import CHECKS, Assertion
from wave_lang.language.arguments import NativeParameter, device_of, native_parameter
from wave_lang.language.gpu_launch import Launch, Shortcuts
from wave_lang.launch._native import Launcher
from wave_lang.passes.checks import flags_parameter, raise_first_failure

Assertions = tuple[Assertion, ...]


def _new_flags(assertions: Assertions, pinned: bool = False) -> Tensor:
    return torch.zeros(len(assertions), dtype=torch.int32, device="cpu", pin_memory=pinned)


class CpuChecks:
    """The variants of a CPU kernel that have checks, and so take one more argument."""

    def __init__(self, parameters: Sequence[NativeParameter] = ()) -> None:
        self._parameters = parameters
        self._launchers: dict[Assertions, Launcher] = {}

    def add(self, binary: Binary) -> None:
        if (launcher := self._launchers.get(binary.assertions)) is None:
            flags = native_parameter(flags_parameter(len(binary.assertions)), [CHECKS])
            launcher = Launcher()
            launcher._reset([*self._parameters, flags], None)
        launcher._add_variant(*binary.for_launcher)
        # Another thread may be going through the old dictionary.
        self._launchers = {**self._launchers, binary.assertions: launcher}

    def launch(self, args: Sequence[Any], vetted: bool) -> bool:
        """As the native launcher's: false, with nothing written, if no variant fits."""
        for assertions, launcher in self._launchers.items():
            if not vetted and (torch._C._is_tracing() or torch._C._len_torch_dispatch_stack()):
                return False
            if launcher._launch((*args, flags := _new_flags(assertions)), vetted):
                raise_first_failure(assertions, flags.tolist())
                return True
        return False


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

    def take_shortcut(self, args: Sequence[Any]) -> bool:
        """A shortcut cannot tell one variant's flags from another's."""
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
