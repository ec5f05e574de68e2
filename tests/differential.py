"""Runs a generated kernel on a target, with random settings, and compares with the interpreter."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest import mock

import torch
from helpers import GPUS, NVIDIA, between_unmapped_pages, build, same

from wave_lang._codegen import targets
from wave_lang._codegen.cpu.machine import Machine
from wave_lang._runtime import host
from wave_lang.errors import CheckError
from wave_lang.kernel.wave.scheduling.schedule import SchedulingType


@dataclass
class Problem:
    kernel: object
    sizes: dict
    dynamic: list
    arguments: list


def on_cpu(problem, rng):
    lanes, registers = rng.choice([(4, 32), (8, 16), (16, 32)])
    machine = Machine(host.best_cpu(), lanes, registers, 512 << 10, rng.choice([16, 4096]) << 10)
    before = torch.get_num_threads()

    def run():
        torch.set_num_threads(rng.choice([1, 2, 3]))
        compare("cpu", problem, rng)

    # A new thread has no more scratch memory than this kernel asks for.
    with mock.patch.object(targets, "machine_for", lambda name: machine):
        try:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(run).result()
        finally:
            torch.set_num_threads(before)


def simulated(problem, rng):
    target = rng.choice([*GPUS, "vulkan"])
    compare(target, problem, rng, simulate=True, **gpu_options(rng))


def as_ptx(problem, rng):
    target = rng.choice(NVIDIA)
    compare(target, problem, rng, simulate="ptx", **gpu_options(rng))


def on_vulkan(problem, rng):
    compare("vulkan", problem, rng, **gpu_options(rng))


def gpu_options(rng):
    return {
        "schedule": rng.choice(list(SchedulingType)),
        "use_global_to_shared": rng.random() < 0.5,
        "multi_buffer_count": rng.choice([None, None, 2]),
    }


def compare(target, problem, rng, **options):
    def copies(copy):
        return [copy(x) if isinstance(x, torch.Tensor) else x for x in problem.arguments]

    def check(found):
        assert failure_of(compiled, found) == failure
        for own, wanted in zip(found, expected, strict=True):
            same(*(x.float() if is_tiny(x) else x for x in (own, wanted)))

    expected, sizes = copies(torch.clone), (problem.sizes, problem.dynamic)
    failure = failure_of(build(problem.kernel, "interpreter", *sizes), expected)
    compiled = build(problem.kernel, target, *sizes, **options)
    check(copies(between_unmapped_pages if target == "cpu" else torch.clone))
    if target == "cpu":
        check(copies(lambda x: between_unmapped_pages(x, at_end=False)))
    if rng.random() < 0.3:
        check(copies(lambda x: scattered_copy(x, rng)))
    return compiled


def failure_of(kernel, arguments):
    """A kernel that divides by zero still runs to its end, so its outputs can be compared too."""
    try:
        kernel(*arguments)
    except CheckError as error:
        return str(error)


def is_tiny(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.element_size() == 1


def scattered_copy(x, rng):
    """The same values, with gaps between them and the axes in another order."""
    order, step = rng.sample(range(x.ndim), x.ndim), rng.choice([1, 1, 2])
    base = torch.zeros([x.shape[axis] * step + 1 for axis in order], dtype=x.dtype)
    view = between_unmapped_pages(base)[(slice(1, None, step),) * x.ndim]
    return view.permute([order.index(axis) for axis in range(x.ndim)]).copy_(x)
