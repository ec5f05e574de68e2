"""Writes a compiled kernel to the file that `_runtime/saved.py` reads, and runs one for a GPU."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Sequence

from wave_lang._codegen import targets
from wave_lang._codegen.launch import Binary, Signature
from wave_lang._codegen.target import CompiledTarget
from wave_lang._files import replacing
from wave_lang._ir import dtypes, index
from wave_lang._ir.types import Assertion, Buffer, Parameter, Scalar, is_hidden
from wave_lang._jit.calls import bind, checked_call, took_shortcut
from wave_lang._location import Location
from wave_lang._runtime.saved import FORMAT_VERSION, INDEX, Fields, Kernel, no_variant, open_kernel
from wave_lang.errors import OptionError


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


def _parameter(fields: Fields) -> Parameter:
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


def _variant(fields: Fields, image: bytes, target: CompiledTarget) -> Binary:
    assertions = tuple(
        Assertion(x["problem"], x["cure"], x["at"] and Location(*x["at"]))
        for x in fields.get("checks", ())
    )
    fields = {"maps": [], "is_persistent": False, **fields}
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
        archive.writestr(INDEX, json.dumps(description))
        for number, variant in enumerate(variants):
            archive.writestr(f"{number}.image", variant.image)


class _GpuKernel:
    """Called like the kernel that was saved, on PyTorch's tensors and streams."""

    def __init__(self, fields: Fields, images: Sequence[bytes]) -> None:
        parameters = list(map(_parameter, fields["parameters"]))
        written, signed = frozenset(fields["written"]), frozenset(fields.get("signed", ()))
        self._signature = Signature(fields["name"], parameters, written, signed)
        self._target = target = targets.gpu_for_arch(fields["target"])
        self._runner = target.runner(self._signature, None)
        for variant, image in zip(fields["variants"], images, strict=True):
            self._runner.add(_variant(variant, image, target))

    def __call__(self, /, *args: object, **kwargs: object) -> None:
        if took_shortcut((self._runner,), args, not kwargs):
            return
        signature = self._signature
        call = checked_call(signature, self._target, args, bind(signature, args, kwargs))
        if not self._runner.launch(call):
            raise no_variant(signature.name)


def load_kernel(path: str | os.PathLike[str]) -> Kernel:
    """Load what a compiled kernel's `save` wrote.

    The file holds machine code, so load only what you would run as a program.
    """
    return open_kernel(path, _GpuKernel)
