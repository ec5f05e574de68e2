"""A compiled kernel in a file, which runs without its source and without IREE's compiler.

The file is a zip of `kernel.json` and an image for each variant. `docs/gpus.md` describes it. A
change to the fields needs a new `FORMAT_VERSION`, and a migration in `LoadedKernel`.
"""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

from wave_lang._codegen import targets
from wave_lang._codegen.launch import Binary, Signature
from wave_lang._codegen.target import CompiledTarget
from wave_lang._files import replacing
from wave_lang._ir import dtypes, index
from wave_lang._ir.types import Assertion, Buffer, Parameter, Scalar, is_hidden
from wave_lang._jit.calls import bind, checked_call, took_shortcut
from wave_lang._location import Location
from wave_lang._runtime import host
from wave_lang.errors import ArgumentError, LoadError, OptionError

FORMAT_VERSION = 3
"""2 adds `maps`, and 3 `checks`, `signed` and u8."""
_INDEX = "kernel.json"


def _describe(p: Parameter) -> dict[str, object]:
    fields: dict[str, object] = {"name": p.name, "dtype": p.dtype.name}
    if isinstance(p, Scalar):
        return fields | {"is_symbol": p.is_symbol}
    declared, physical = (
        [size and index.to_data(size) for size in x] for x in (p.declared, p.physical)
    )
    return fields | {
        "dims": p.dims,
        "declared": declared,
        "own_size": p.own_size,
        "physical": physical,
    }


def _parameter(fields: dict[str, Any]) -> Parameter:
    name, dtype = fields["name"], getattr(dtypes, fields["dtype"])
    if "dims" not in fields:
        return Scalar(name, dtype, fields["is_symbol"])
    declared, physical = (
        tuple(x and index.from_data(x) for x in fields[k]) for k in ("declared", "physical")
    )
    return Buffer(name, tuple(fields["dims"]), declared, dtype, False, fields["own_size"], physical)


def _describe_variant(binary: Binary) -> dict[str, object]:
    checks = [
        {"problem": x.problem, "cure": x.cure, "at": (at := x.location) and [at.file, at.line]}
        for x in binary.assertions
    ]
    return {name: getattr(binary, name) for name in binary.saved_fields} | {"checks": checks}


def _variant(fields: dict[str, Any], image: bytes, target: CompiledTarget) -> Binary:
    assertions = tuple(
        Assertion(x["problem"], x["cure"], x["at"] and Location(*x["at"]))
        for x in fields.get("checks", ())
    )
    fields = {"maps": [], **fields}
    recipe = {name: fields[name] for name in target.binary_type.saved_fields}
    return target.binary_type(**recipe, image=image, assertions=assertions)


def save(
    path: str | os.PathLike[str],
    signature: Signature,
    target: CompiledTarget,
    variants: Sequence[Binary],
) -> None:
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"save got {path!r}", "give a path")
    if any(is_hidden(p.name) for p in signature.parameters):
        raise OptionError(
            f"a saved kernel cannot report the logs or the bound checks of {signature.name}",
            "leave out debug_log and use_bound_check",
        )
    description = {
        "format": FORMAT_VERSION,
        "name": signature.name,
        "target": target.arch,
        "parameters": list(map(_describe, signature.parameters)),
        "written": sorted(signature.written),
        "signed": sorted(signature.signed),
        "features": sorted({feature for x in variants for feature in x.features}),
        "variants": list(map(_describe_variant, variants)),
    }
    with replacing(path) as draft, zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_INDEX, json.dumps(description))
        for number, variant in enumerate(variants):
            archive.writestr(f"{number}.image", variant.image)


class LoadedKernel:
    """Called like the kernel that was saved. Only `load_kernel` makes one."""

    def __init__(self, archive: zipfile.ZipFile, what: str) -> None:
        fields = json.loads(archive.read(_INDEX))
        if fields["format"] not in range(1, FORMAT_VERSION + 1):
            raise LoadError(
                f"{what} has format {fields['format']}, "
                f"and this release reads up to {FORMAT_VERSION}",
                "upgrade wave-lang-portable",
            )
        parameters = list(map(_parameter, fields["parameters"]))
        written, signed = frozenset(fields["written"]), frozenset(fields.get("signed", ()))
        self._signature = Signature(fields["name"], parameters, written, signed)
        self._target = target = targets.target_for_arch(fields["target"])
        variants = [
            _variant(x, archive.read(f"{i}.image"), target)
            for i, x in enumerate(fields["variants"])
        ]
        if missing := target.missing_features(fields.get("features", ())):
            raise LoadError(
                f"{what} is built for {target.arch}, and this CPU lacks {', '.join(missing)}",
                f'compile it again with target_cpu="{host.best_cpu()}"',
            )
        self._runner = target.runner(self._signature, None)
        for variant in variants:
            self._runner.add(variant)

    def __call__(self, /, *args: object, **kwargs: object) -> None:
        if took_shortcut((self._runner,), args, not kwargs):
            return
        signature = self._signature
        call = checked_call(signature, self._target, args, bind(signature, args, kwargs))
        if not self._runner.launch(call):
            raise ArgumentError(
                f"{signature.name} was saved with no code for tensors of these strides and "
                "inner sizes",
                "pass contiguous tensors of the declared shapes, or make such a call before saving",
            )


def load_kernel(path: str | os.PathLike[str]) -> LoadedKernel:
    """Load what a compiled kernel's `save` wrote.

    The file holds machine code, so load only what you would run as a program.
    """
    if not isinstance(path, str | os.PathLike):
        raise LoadError(f"load_kernel got {path!r}", "give a path")
    with open(path, "rb") as file:
        try:
            return LoadedKernel(zipfile.ZipFile(file), os.fspath(path))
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
