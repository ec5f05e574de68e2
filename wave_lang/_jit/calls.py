"""The way that every call takes through Python, on any target and for a saved kernel too.

It tries a shortcut, then checks the arguments, and then launches the first variant that fits.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from wave_lang._codegen.launch import Call, Runner, Signature
from wave_lang._codegen.target import Target
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Buffer, is_hidden
from wave_lang._jit import arguments as checks


def took_shortcut(runners: Collection[Runner], args: Sequence[object], is_plain: bool) -> bool:
    """Only a call that `is_plain`, with nothing to it but `args` and a launch, may take one."""
    for runner in runners:
        runner.raise_earlier_failure()
    if is_plain:
        for runner in runners:
            if runner.repeat(args):
                return True
    return False


def bind(
    signature: Signature, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, object]:
    visible = [p for p in signature.parameters if not is_hidden(p.name)]
    return checks.bind(signature.name, visible, args, kwargs, signature.signed)


def checked_call(
    signature: Signature,
    target: Target,
    args: Sequence[object],
    arguments: dict[str, object],
    graph: Callable[[Mapping[str, int]], Kernel] | None = None,
) -> Call:
    """`arguments`, from `bind`, gain the hidden ones, and copies of inputs that outputs overlap."""
    name, device = signature.name, checks.device_of(arguments)
    checks.prepare_tensors(name, arguments, signature.written & arguments.keys(), target)
    sizes = checks.check_shapes(name, signature.parameters, arguments)
    for p in signature.parameters:
        if isinstance(p, Buffer) and is_hidden(p.name):
            arguments[p.name] = checks.zeros_for(p, sizes).to(device)
    return Call(args, arguments, sizes, device, graph)
