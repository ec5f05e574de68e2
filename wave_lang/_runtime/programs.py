"""Opens a VMFB's program: chooses its plan, binds its weights, and shares it among loads."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from wave_lang._runtime import arrays, failures, host, vmfb
from wave_lang._runtime.backend import Program
from wave_lang._runtime.contents import contents_of, translated
from wave_lang._runtime.plan import Contents, Plan
from wave_lang._runtime.signature import Signature
from wave_lang._runtime.threads import Threads
from wave_lang.errors import LoadError
from wave_lang.support.logging import runtime_logger

if TYPE_CHECKING:
    from wave_lang._runtime.parameters.snapshot import Snapshot

_OPEN: weakref.WeakValueDictionary[Hashable, Program] = weakref.WeakValueDictionary()
"""By the file, whether it is mapped, the contents of any external weights, and its GPU."""


def open_program(
    source: vmfb.Source, what: str, parameters: object, threads: Threads, is_mapped: bool
) -> Program:
    if parameters is None and (
        known := _OPEN.get((vmfb.identity_of(source), is_mapped, None, None))
    ):
        return known
    image = vmfb.read(source, what, is_mapped)
    contents = contents_of(image, what)
    plan = best_plan(contents, what)
    external = external_weights(contents, parameters, what)
    if image.identity is None:
        return program_of(image, contents, plan, external, threads, what)
    key = image.identity, is_mapped, external and external.fingerprint(), _gpu_for(contents)
    if known := _OPEN.get(key):
        return known
    if is_mapped and plan and any(x.stored != x.wanted for x in plan.weights.values()):
        runtime_logger.warning(
            "%s holds its weights as another CPU wants them, so this process packs a copy of its "
            "own for %s. To share them, name that CPU first in target_cpu.",
            what,
            plan.cpu,
        )
    return _OPEN.setdefault(key, program_of(image, contents, plan, external, threads, what))


def _gpu_for(contents: Contents) -> int | None:
    """PyTorch's current one, if that is of the kind that the code is for."""
    driver, torch = next(iter(contents.signatures.values())).driver, arrays.imported_torch()
    if torch is None or driver != ("hip" if torch.version.hip else "cuda"):
        return None
    return torch.cuda.current_device() if torch.cuda.is_available() else None


def lacking(target: Plan | Signature) -> list[str]:
    """The features that its code needs, and this CPU has not."""
    return sorted(set(target.features) - host.features())


def best_plan(contents: Contents, what: str) -> Plan | None:
    """Raises `LoadError` if this CPU can run none of the file's code."""
    targets: Sequence[Plan | Signature] = contents.plans or list(contents.signatures.values())
    if all(map(lacking, targets)):
        nearest = min(map(lacking, targets), key=len)
        cpus = " or ".join(dict.fromkeys(x.cpu for x in targets))
        raise LoadError(
            f"{what} is built for {cpus}, and this CPU lacks {', '.join(nearest)}",
            f'compile it again with target_cpu="{host.best_cpu()}"',
        )
    return next((plan for plan in contents.plans if not lacking(plan)), None)


def external_weights(contents: Contents, parameters: object, what: str) -> Snapshot | None:
    wanted = next(iter(contents.signatures.values())).weights
    if not wanted and parameters is None:
        return None
    from wave_lang._runtime.parameters.binding import snapshot_of

    try:
        return snapshot_of(wanted, parameters, what)
    except failures.FAILURES as error:
        failures.check_memory(error, f"loading the weights of {what}")
        raise


def program_of(
    image: vmfb.Image,
    contents: Contents,
    plan: Plan | None,
    external: Snapshot | None,
    threads: Threads,
    what: str,
) -> Program:
    """It takes the image over."""
    obstacle = None
    if (gpu := _gpu_for(contents)) is not None:
        from wave_lang._runtime.bytecode.translate import Untranslatable
        from wave_lang._runtime.gpu.card import Card
        from wave_lang._runtime.gpu.program import GpuProgram

        try:
            return GpuProgram(contents, *translated(image, what), external, Card(gpu), what)
        except Untranslatable as error:
            obstacle = error
    from wave_lang._runtime.cpu_program import CpuProgram  # which the GPUs' bundle lacks

    if plan is not None:
        segments, stored = list(map(image.bytes_at, plan.segments)), {}
        if len(contents.plans) > 1:
            from wave_lang._runtime.stored_weights import weights_for

            try:
                stored = weights_for(plan, image)
            except (MemoryError, OSError) as error:
                failures.check_memory(error, f"packing the weights of {what}")
                raise
        return CpuProgram(contents, plan, segments, stored, external, threads, what)

    from wave_lang._runtime.bytecode.translate import Untranslatable

    if next(iter(contents.signatures.values())).cpu:
        try:
            return CpuProgram(contents, *translated(image, what), {}, external, threads, what)
        except Untranslatable as error:
            obstacle = error
    from wave_lang._runtime.iree_program import IreeProgram

    program = IreeProgram(image, contents, external, what)
    if obstacle:
        runtime_logger.warning(
            "%s has %s, so IREE's own runtime runs it. There, arguments and results are copied, "
            "launches are slower, and calls take turns.",
            what,
            obstacle,
        )
    return program
