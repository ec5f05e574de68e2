"""A compiled kernel in a file, which runs without its source and without IREE's compiler.

The file is a zip of `kernel.json` and an image for each variant. `docs/gpus.md` describes it. A
change to the fields needs a new `FORMAT_VERSION`, and a migration in `LoadedKernel`.
"""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from wave_lang._codegen.cpu.dot_instructions import features_in
from wave_lang._codegen.gpu.hardware import GPUS
from wave_lang._codegen.passes.signs import signed_parameters
from wave_lang._files import replacing
from wave_lang._ir import dtypes, index
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Assertion, Buffer, Parameter, Scalar, is_hidden
from wave_lang._jit import arguments as checks
from wave_lang._jit.binary import Binary
from wave_lang._jit.checked import Assertions, GpuChecks
from wave_lang._jit.gpu_binary import GpuBinary
from wave_lang._jit.gpu_launch import Launch, Shortcuts, Variant, copy_back, facts_of, for_vulkan
from wave_lang._location import Location
from wave_lang._runtime import host
from wave_lang.errors import ArgumentError, LoadError, OptionError

FORMAT_VERSION = 3
"""2 adds `maps`, and 3 `checks`, `signed` and u8. A file has the lowest that can hold it."""
_INDEX = "kernel.json"
_NOT_STORED = ("image", "mlir", "isa", "schedule", "pictures", "conflicts", "assertions")


def _describe(p: Parameter) -> dict[str, Any]:
    fields: dict[str, Any] = {"name": p.name, "dtype": p.dtype.name}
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


def _describe_check(assertion: Assertion) -> dict[str, Any]:
    at = assertion.location
    return {"problem": assertion.problem, "cure": assertion.cure, "at": at and [at.file, at.line]}


def _assertions(checks: Sequence[dict[str, Any]]) -> Assertions:
    return tuple(Assertion(x["problem"], x["cure"], x["at"] and Location(*x["at"])) for x in checks)


def save(
    path: str | os.PathLike[str],
    kernel: Kernel,
    target: str,
    variants: Sequence[Binary | GpuBinary],
    assertions: Assertions = (),
) -> None:
    """A GPU's variants share the `assertions`. A CPU's have their own."""
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"save got {path!r}", "give a path")
    if any(is_hidden(p.name) for p in kernel.parameters):
        raise OptionError(
            f"a saved kernel cannot report the logs or the bound checks of {kernel.name}",
            "leave out debug_log and use_bound_check",
        )
    version, left_out = (2, _NOT_STORED) if target == "sm_90a" else (1, (*_NOT_STORED, "maps"))
    recipes = [{k: v for k, v in asdict(x).items() if k not in left_out} for x in variants]
    for recipe, variant in zip(recipes, variants, strict=True):
        if own := variant.assertions if isinstance(variant, Binary) else assertions:
            version, recipe["checks"] = 3, list(map(_describe_check, own))
    signed = sorted(signed_parameters(kernel.body, kernel.parameters))
    if signed or any(dtypes.is_unsigned(p.dtype) for p in kernel.parameters):
        version = 3
    description = {
        "format": version,
        "name": kernel.name,
        "target": target,
        "parameters": list(map(_describe, kernel.parameters)),
        "written": sorted(kernel.written),
        **({"signed": signed} if signed else {}),
        "features": features_in("".join(x.mlir for x in variants)),
        "variants": recipes,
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
        self._name, self._target, self._written = (
            fields["name"],
            fields["target"],
            fields["written"],
        )
        self._signed = frozenset(fields.get("signed", ()))
        self._parameters = list(map(_parameter, fields["parameters"]))
        variants = [
            {**x, "image": archive.read(f"{i}.image")} for i, x in enumerate(fields["variants"])
        ]
        assertions = [_assertions(x.pop("checks", ())) for x in variants]
        self._gpu_checks = GpuChecks(Shortcuts())
        if self._target in GPUS:
            self._assertions = assertions[0]
            self._variants = [Variant(self._name, GpuBinary(**x)) for x in variants]
            return
        from wave_lang._runtime._native import Launcher  # which the GPUs' bundle lacks

        if missing := host.missing_features(self._target, fields.get("features", ())):
            raise LoadError(
                f"{what} is built for {self._target}, and this CPU lacks {', '.join(missing)}",
                f'compile it again with target_cpu="{host.best_cpu()}"',
            )
        native = [checks.native_parameter(p, self._written, self._signed) for p in self._parameters]
        self._launcher = Launcher()
        self._launcher._reset(native, None)
        for variant, own in zip(variants, assertions, strict=True):
            self._launcher._add_variant(*Binary("", **variant, assertions=own).for_launcher)

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        self._gpu_checks.raise_earlier_failure()
        if not kwargs and self._gpu_checks.take(args):
            return
        given = checks.bind(self._name, self._parameters, args, kwargs, self._signed)
        target = self._target if self._target in GPUS else "cpu"
        checks.prepare_tensors(
            self._name, given, self._written, target, target in ("cpu", "vulkan")
        )
        sizes = checks.check_shapes(self._name, self._parameters, given)
        if target != "cpu":
            run = partial(self._run_on_gpu, sizes)
            self._gpu_checks.run(self._assertions, args, given, target == "vulkan", run)
        elif not self._launcher._launch(tuple(given.values()), True):
            raise self._no_variant()

    def _run_on_gpu(self, sizes: Mapping[str, int], given: Mapping[str, Any]) -> Launch | None:
        arguments = for_vulkan(given) if self._target == "vulkan" else given
        facts = facts_of(sizes, arguments)
        if (variant := next((x for x in self._variants if x.fits(facts)), None)) is None:
            raise self._no_variant()
        launch = variant.run(facts, arguments, False)
        copy_back(given, arguments, variant)
        return launch

    def _no_variant(self) -> ArgumentError:
        return ArgumentError(
            f"{self._name} was saved with no code for tensors of these strides and inner sizes",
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
