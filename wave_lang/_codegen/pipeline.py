"""Runs a target's passes, and verifies the kernel after each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from wave_lang._ir.kernel import AnyKernel
from wave_lang._ir.printer import print_kernel
from wave_lang._ir.verifier import verify
from wave_lang.errors import ConstraintError, OptionError

Pass = tuple[str, Callable[[Any], Any]]


@dataclass(frozen=True)
class Misfit:
    """What a pass gives in place of a kernel that exceeds one of the target's limits."""

    error: ConstraintError
    is_authors: bool = True
    """False if what the author asked for would fit, but not with what the compiler has added."""


def run_passes(
    kernel: AnyKernel,
    passes: Sequence[Pass],
    print_before: Sequence[str] = (),
    print_after: Sequence[str] = (),
) -> AnyKernel:
    if isinstance(result := try_passes(kernel, passes, print_before, print_after), Misfit):
        raise result.error
    return result


def try_passes(
    kernel: AnyKernel,
    passes: Sequence[Pass],
    print_before: Sequence[str] = (),
    print_after: Sequence[str] = (),
) -> AnyKernel | Misfit:
    print_before, print_after = (
        [x] if isinstance(x, str) else x for x in (print_before, print_after)
    )
    names = [*(name for name, _ in passes), "all"]
    for name in sorted({*print_before, *print_after} - set(names)):
        raise OptionError(
            f"there is no pass {name!r} to print the IR of", f"list some of {', '.join(names)}"
        )
    for name, run in passes:
        if {name, "all"} & set(print_before):
            print(f"// before {name}\n{print_kernel(kernel)}")
        if isinstance(kernel := run(kernel), Misfit):
            return kernel
        verify(kernel, after=name)
        if {name, "all"} & set(print_after):
            print(f"// after {name}\n{print_kernel(kernel)}")
    return kernel
