"""Reads a saved kernel, and runs one for a CPU, with neither its source nor the compiler.

The file is a zip of `kernel.json` and an image for each variant. `docs/gpus.md` describes it. A
change to the fields needs a new `FORMAT_VERSION`, and a default for earlier files in the readers.
"""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from wave_lang._location import Location
from wave_lang._runtime import host
from wave_lang._runtime.kernel_arguments import Interface
from wave_lang._runtime.threads import threads_for
from wave_lang.errors import ArgumentError, CheckError, LoadError

FORMAT_VERSION = 5
"""2 adds `maps`, 3 `checks`, `signed` and u8, and 4 the wider unsigned types."""
INDEX = "kernel.json"
CPU_RECIPE = "dense", "zeros", "derived", "words", "workgroups", "cycles", "together"
"""The fields of a CPU's variant, in the order in which the launcher takes them."""

Fields = Mapping[str, Any]
Kernel = Callable[..., None]


def no_variant(name: str) -> ArgumentError:
    return ArgumentError(
        f"{name} was saved with no code for tensors of these strides and inner sizes",
        "pass contiguous tensors of the declared shapes, or make such a call before saving",
    )


def _raise_failure(checks: Sequence[Fields], flags: Sequence[int]) -> None:
    failed = next(check for check, is_set in zip(checks, flags, strict=True) if is_set)
    raise CheckError(failed["problem"], failed["cure"], failed["at"] and Location(*failed["at"]))


class CpuKernel:
    """Called like the kernel that was saved, on tensors or on any other arrays."""

    def __init__(self, fields: Fields, images: Sequence[bytes]) -> None:
        from wave_lang._runtime._native import Launcher  # which the GPUs' bundle lacks

        self._interface, self._launcher = Interface(fields), Launcher()
        self._launcher._reset(self._interface.for_launcher(), None)
        self._launcher._take_arrays(threads_for(None).each)
        for variant, image in zip(fields["variants"], images, strict=True):
            checks = variant.get("checks", ())
            recipe = [variant[x] for x in CPU_RECIPE]
            recipe += len(checks), partial(_raise_failure, checks)
            self._launcher._add_variant(image, *recipe)

    def __call__(self, /, *args: object, **kwargs: object) -> None:
        launch, name = self._launcher._launch, self._interface.name
        try:
            if not kwargs and launch(args, False):
                return
            if not launch(self._interface.checked(args, kwargs), True):
                raise no_variant(name)
        except OverflowError as most:
            raise ArgumentError(
                f"with these sizes, {name} needs more than {most} workgroups", "use larger tiles"
            ) from None


def _opened(
    archive: zipfile.ZipFile, what: str, for_gpu: Callable[[Fields, Sequence[bytes]], Kernel] | None
) -> Kernel:
    fields = json.loads(archive.read(INDEX))
    if fields["format"] not in range(1, FORMAT_VERSION + 1):
        raise LoadError(
            f"{what} has format {fields['format']}, and this release reads up to {FORMAT_VERSION}",
            "upgrade wave-lang-portable",
        )
    target = fields["target"]
    images = [archive.read(f"{i}.image") for i in range(len(fields["variants"]))]
    if target not in host.FEATURES:
        if for_gpu is None:
            raise LoadError(
                f"{what} is for {target}, and a GPU's kernel needs PyTorch",
                "install wave-lang-portable, in place of wave-lang-portable-runtime",
            )
        return for_gpu(fields, images)
    if missing := host.missing_features(target, fields.get("features", ())):
        raise LoadError(
            f"{what} is built for {target}, and this CPU lacks {', '.join(missing)}",
            f'compile it again with target_cpu="{host.best_cpu()}"',
        )
    return CpuKernel(fields, images)


def open_kernel(
    path: str | os.PathLike[str], for_gpu: Callable[[Fields, Sequence[bytes]], Kernel] | None
) -> Kernel:
    """`for_gpu` makes a kernel of the fields and the images, if they are a GPU's."""
    if not isinstance(path, str | os.PathLike):
        raise LoadError(f"load_kernel got {path!r}", "give a path")
    with open(path, "rb") as file:
        try:
            return _opened(zipfile.ZipFile(file), os.fspath(path), for_gpu)
        except LoadError:
            raise
        except (
            zipfile.BadZipFile,
            zlib.error,
            LookupError,
            ValueError,
            TypeError,
            AttributeError,
            RuntimeError,
            OSError,
            EOFError,
        ) as error:
            raise LoadError(
                f"{os.fspath(path)} is truncated, damaged or not a saved kernel: {error}",
                "save the kernel again",
            ) from None


def load_kernel(path: str | os.PathLike[str]) -> Kernel:
    """Load what a compiled kernel's `save` wrote for a CPU.

    The file holds machine code, so load only what you would run as a program.
    """
    return open_kernel(path, None)
