"""Runs a target's passes, and verifies the kernel after each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from wave_lang._ir.kernel import AnyKernel
from wave_lang._ir.printer import print_kernel
from wave_lang._ir.verifier import verify
from wave_lang.errors import OptionError

Pass = tuple[str, Callable[[Any], Any]]


def run_passes(
    kernel: AnyKernel,
    passes: Sequence[Pass],
    print_before: Sequence[str] = (),
    print_after: Sequence[str] = (),
) -> AnyKernel:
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
        kernel = run(kernel)
        verify(kernel, after=name)
        if {name, "all"} & set(print_after):
            print(f"// after {name}\n{print_kernel(kernel)}")
    return kernel
