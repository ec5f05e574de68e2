"""The passes of each target, in order, and the loop that runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from wave_lang.errors import OptionError
from wave_lang.ir.kernel import Kernel
from wave_lang.ir.printer import print_kernel
from wave_lang.ir.verifier import verify
from wave_lang.passes.hoist import hoist_invariants
from wave_lang.passes.simplify import simplify
from wave_lang.targets.cpu.coarsen import coarsen
from wave_lang.targets.cpu.lanes import choose_lanes
from wave_lang.targets.cpu.machine import Machine
from wave_lang.targets.cpu.order import restore_order
from wave_lang.targets.cpu.pack import pack_operands
from wave_lang.targets.cpu.waves import merge_waves

Pass = tuple[str, Callable[[Kernel], Kernel]]


def cpu_passes(machine: Machine) -> list[Pass]:
    return [
        ("simplify", simplify),
        ("restore_order", restore_order),
        ("merge_waves", merge_waves),
        ("hoist_invariants", hoist_invariants),
        ("choose_lanes", partial(choose_lanes, machine=machine)),
        ("pack_operands", partial(pack_operands, machine=machine)),
        ("hoist_packs", hoist_invariants),
        ("coarsen", partial(coarsen, machine=machine)),
    ]


def run_passes(
    kernel: Kernel,
    passes: Sequence[Pass],
    print_before: Sequence[str] = (),
    print_after: Sequence[str] = (),
) -> Kernel:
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
