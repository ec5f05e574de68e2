"""What a VMFB says of its model, in any format. None of its code runs."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from wave_lang._runtime import plan as _plan
from wave_lang._runtime import signature as _signature
from wave_lang._runtime import vmfb
from wave_lang._runtime.plan import Contents, Plan
from wave_lang.errors import LoadError


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (struct.error, ValueError, LookupError, TypeError) as error:
        raise vmfb.damaged(what, error) from None


def contents_of(image: vmfb.Image, what: str) -> Contents:
    """From its plans if it has any, and else from the attributes of IREE's module."""
    with _reading(what):
        if _plan.INDEX in image.members:
            return _plan.parse(bytes(image.bytes_at(image.members[_plan.INDEX])), what)
        from wave_lang._runtime.bytecode.module import Module

        module = Module(image)
    found = module.reflections(_signature.ATTRIBUTE)
    if not found:
        raise LoadError(f"{what} was not made by aot.export", "run it with iree.runtime")
    signatures = {name: _signature.parse(text, what) for name, text in found.items()}
    return Contents(signatures, list(module.reflections(vmfb.IS_RANDOM)), [])


def translated(image: vmfb.Image, what: str) -> tuple[Plan, list[memoryview]]:
    """The plan that its bytecode comes to, and the segments. Raises `Untranslatable`."""
    from wave_lang._runtime.bytecode.module import Module
    from wave_lang._runtime.bytecode.translate import translate

    with _reading(what):
        module = Module(image)
        plan, segments = translate(module)
        plan.layers = {
            x: json.loads(own) for x, own in module.reflections(_signature.LAYERS).items()
        }
    return plan, segments
