"""`load`, and what it returns."""

from __future__ import annotations

import io
import os
import zipfile
from pathlib import Path
from typing import Any

from wave_lang.aot import _signature
from wave_lang.errors import ArgumentError, LoadError
from wave_lang.launch import host


class LoadedModel:
    """Called like the model that was exported. Only `load` makes one."""

    def __init__(self, data: bytes, what: str) -> None:
        from wave_lang.launch.runtime import Function, Vmfb

        damaged = f"{what} is truncated, damaged or not a VMFB", "export the model again"
        if not zipfile.is_zipfile(io.BytesIO(data)):
            raise LoadError(*damaged)
        try:
            vmfb = Vmfb(data)
        except (ValueError, RuntimeError, IndexError) as error:
            raise LoadError(f"{damaged[0]}: {error}", damaged[1]) from None
        found = vmfb.find_attribute(_signature.ATTRIBUTE)
        if found is None:
            raise LoadError(f"{what} was not made by aot.export", "run it with iree.runtime")
        signature = _signature.parse(found[1], what)
        if missing := sorted(set(signature.features) - host.features()):
            raise LoadError(
                f"{what} is built for {signature.cpu}, and this CPU lacks {', '.join(missing)}",
                f'compile it again with target_cpu="{host.best_cpu()}"',
            )
        self._what = what
        self._caller = _signature.Caller(signature, what)
        self._dtypes = [_signature.dtype_of(leaf) for leaf in signature.outputs if "dtype" in leaf]
        self._function = Function(vmfb, found[0], signature.scratch_bytes, signature.driver)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self._caller.flatten(args, kwargs)
        try:
            results = self._function(inputs, self._dtypes)
        except (ValueError, RuntimeError, IndexError) as error:
            reason = str(error).split("; ")[1:2] or [str(error)]  # after IREE's status code
            raise ArgumentError(f"{self._what} refused its arguments: {reason[0]}") from None
        return self._caller.unflatten(results)


def load(source: str | os.PathLike[str] | bytes | memoryview) -> LoadedModel:
    """Load a VMFB that `export(...).compile(...)` wrote, from a path or from memory.

    The file holds machine code, so load only what you would run as a program.
    """
    if isinstance(source, str | os.PathLike):
        return LoadedModel(Path(source).read_bytes(), os.fspath(source))
    try:
        data = bytes(memoryview(source))
    except TypeError:
        raise LoadError(
            f"load cannot read a {type(source).__name__}",
            "give a path, bytes, or compile(None).map_memory()",
        ) from None
    return LoadedModel(data, "the VMFB")
