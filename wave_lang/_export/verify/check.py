"""Checks a compiled model against its captured programs, on their examples."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context, copy_context
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from wave_lang import _pytorch
from wave_lang._export.compile import deployment
from wave_lang._export.compile.target import ModuleTarget
from wave_lang._export.mlir.module import Module
from wave_lang._export.verify.reference import Captured, Noise, Reference, copy_of, updated_inputs
from wave_lang._export.verify.tolerance import Comparison
from wave_lang._pytorch import pytree
from wave_lang._runtime import host, programs, vmfb
from wave_lang._runtime.contents import contents_of
from wave_lang._runtime.failures import OutOfMemoryError
from wave_lang._runtime.model import LoadedModel
from wave_lang._runtime.plan import Plan
from wave_lang._runtime.session import Session, shared_by_sessions
from wave_lang._runtime.threads import threads_for
from wave_lang._tensors import identity_of
from wave_lang.errors import LaunchError, LoadError, WaveError

_WHAT = "the compiled model"
_ROUNDS_WITH_STATE = 3
_NOISES = [(0, 0), *((i, sign * x) for i, x in enumerate((1, 1, 2, 2, 4, 4)) for sign in (1, -1))]
"""Seeds and scales. They come in pairs with opposite errors, so that a near tie falls both ways."""


class Unverifiable(Exception):
    """The message says why."""


@dataclass
class Disagreement:
    entry: Captured
    position: int | None
    """Among the results of its graph."""
    problem: str


@dataclass
class Evidence:
    """What an export keeps, for `compile` to check its result."""

    rounding: str | None
    entries: list[Captured] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    """Why the other entry points cannot be checked."""
    externals: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By scope and name, each external weight, which may be abstract."""
    obstacle: str = ""
    """Why none can."""
    digest: str = ""
    """Of the module as we left it."""
    context: Context = field(default_factory=copy_context)
    """It has the decompositions of the export."""

    def add(self, name: str, program: ExportedProgram) -> None:
        specs, tensors = program.graph_signature.input_specs, program.constants | program.state_dict
        if program.example_inputs is None or any(x.kind == InputKind.TOKEN for x in specs):
            self.gaps.append(f"'{name}' has no examples that PyTorch can run it on")
            return
        structure = program.call_spec.in_spec
        arguments = [i for i, x in enumerate(specs) if x.kind == InputKind.USER_INPUT]
        inputs = [tensors.get(x.target or "") for x in specs]
        examples = structure.flatten_up_to(program.example_inputs)
        for position, x in zip(arguments, examples, strict=True):
            inputs[position] = copy_of(x)
        graph, outputs = program.graph_module, updated_inputs(program)
        self.entries.append(Captured(name, graph, inputs, arguments, structure, outputs))


def has_data(x: object) -> bool:
    return not isinstance(x, Tensor) or not (x.is_meta or isinstance(x, _pytorch.FakeTensor))


def find_disagreement(
    evidence: Evidence, module: Module, target: ModuleTarget, path: Path
) -> Disagreement | None:
    """Raises `Unverifiable` if no call can be compared."""
    externals = [x for scope in evidence.externals.values() for x in scope.values()]
    if target.has_own_devices:
        raise Unverifiable("it is for several devices")
    if missing := min(
        (sorted(x.features - host.features()) for x in target.several or [target]), key=len
    ):
        raise Unverifiable(f"this CPU lacks {', '.join(missing)}")
    if evidence.obstacle or not evidence.entries:
        raise Unverifiable(evidence.obstacle or "; ".join(evidence.gaps) or "it has no functions")
    inputs = (x for entry in evidence.entries for x in entry.inputs)
    are_tensors = all(isinstance(x, Tensor) for x in externals)
    if not are_tensors or not all(map(has_data, (*inputs, *externals))):
        raise Unverifiable("its weights or examples have no data, as on the meta device")
    if module.digest() != evidence.digest:
        raise Unverifiable("its MLIR has been edited")

    contents = contents_of(vmfb.read(path, _WHAT, is_mapped=True), _WHAT)

    def load(plan: Plan | None) -> LoadedModel:
        try:
            external = programs.external_weights(contents, evidence.externals or None, _WHAT)
            image, threads = vmfb.read(path, _WHAT), threads_for(None)
            program = programs.program_of(image, contents, plan, external, threads, _WHAT)
            return LoadedModel(Session(shared_by_sessions(program, threads, _WHAT), None))
        except (LoadError, LaunchError) as error:
            raise Unverifiable(error.problem) from None

    rounds = _ROUNDS_WITH_STATE if deployment.has_state(module) else 1
    # This machine's GPU may have limits that the target's has not.
    machines_faults = OutOfMemoryError if target.cpu else LaunchError

    def disagreement(plan: Plan | None) -> Disagreement | None:
        loader = functools.partial(load, plan)
        check = functools.partial(_compare, module, evidence.rounding, loader, machines_faults)
        found = check(evidence.entries * rounds, len(evidence.entries))
        # An example from `torch.empty` can hold anything, and then says nothing of the model.
        sanitised = list(map(_sanitised, evidence.entries)) if found else []
        if any(sanitised):
            entries = [new or old for new, old in zip(sanitised, evidence.entries, strict=True)]
            found = check(entries * rounds, len(entries))
        return found

    runnable: list[Plan | None] = [plan for plan in contents.plans if not programs.lacking(plan)]
    with _isolated():
        return next(filter(None, map(disagreement, runnable or [None])), None)


@contextmanager
def _isolated() -> Iterator[None]:
    with torch.no_grad(), torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
        yield


def _sanitised(entry: Captured) -> Captured | None:
    """With 1 for each float of the examples that is NaN or of an extreme size, if there is one."""
    inputs, is_changed = list(entry.inputs), False
    for position in entry.arguments:
        if isinstance(x := inputs[position], Tensor) and x.is_floating_point() and x.itemsize > 1:
            sizes = x.double().abs()
            is_moderate = (sizes == 0) | ((sizes > 1e-12) & (sizes < 1e12))
            inputs[position], is_changed = (
                x.where(is_moderate, 1),
                is_changed or not is_moderate.all(),
            )
    return replace(entry, inputs=inputs) if is_changed else None


def weights_of(module: Module) -> Callable[[Tensor], Tensor]:
    """As they were at export, and with state of their own."""
    state: dict[object, Tensor] = {}

    def weight(tensor: Tensor) -> Tensor:
        known, found = module.weights.global_of(tensor), module.weights.as_exported(tensor)
        if not (known and known.is_mutable):
            return found
        if (key := identity_of(tensor)) not in state:
            state[key] = found.clone()
        return state[key]

    return weight


def _run_reference(
    module: Module, calls: Sequence[Captured], noise: Noise | None
) -> Iterator[list[object]]:
    reference = Reference(weights_of(module), noise)
    return map(reference.call, calls)


def _compare(
    module: Module,
    rounding: str | None,
    load: Callable[[], LoadedModel],
    machines_faults: type[LaunchError],
    calls: Sequence[Captured],
    least: int,
) -> Disagreement | None:
    """PyTorch must be able to make the `least` first calls. Later, a cache may be full."""
    loaded, expected = load(), list[list[object]]()
    try:
        for results in _run_reference(module, calls, None):
            expected.append(results)
    except Exception as error:
        if len(expected) < least:
            said = f"{type(error).__name__}: {error}".partition("\n")[0]
            raise Unverifiable(f"PyTorch cannot run it on its examples ({said})") from None
    calls = calls[: len(expected)]

    comparisons: list[list[tuple[str, Comparison]]] = []
    for number, (entry, wanted) in enumerate(zip(calls, expected, strict=True)):
        call = f"'{entry.name}'" + (f", in call {number // least + 1}," if number >= least else "")
        examples = entry.examples()
        args, kwargs = entry.structure.unflatten(examples)
        try:
            results = pytree.tree_leaves(loaded.functions[entry.name](*args, **kwargs))
        except machines_faults as error:
            raise Unverifiable(error.problem) from None
        except WaveError as error:
            return Disagreement(entry, None, f"{call} fails ({error.problem})")
        names = [f"result {i} of {call}" for i in range(len(results))]
        names += [f"argument {i} of {call}" for i in range(len(examples))]
        pairs = map(Comparison, [*results, *examples], wanted)
        comparisons.append(list(zip(names, pairs, strict=True)))
    del loaded

    def first() -> Disagreement | None:
        for entry, own in zip(calls, comparisons, strict=True):
            for position, (name, comparison) in enumerate(own):
                if problem := comparison.problem():
                    return Disagreement(entry, position, f"{name} {problem}")
        return None

    noises = (Noise(seed, scale, rounding) for seed, scale in _NOISES)
    while (found := first()) and (noise := next(noises, None)):
        try:
            runs = list(_run_reference(module, calls, noise))
        except Exception:
            continue  # The noise has made an index or a check fail.
        for own, noisy in zip(comparisons, runs, strict=True):
            for (_, comparison), x in zip(own, noisy, strict=True):
                comparison.widen(x)
    return found
