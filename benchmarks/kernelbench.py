"""Exports KernelBench's problems at CPU sizes, and times each against the fastest of three peers.

Usage: python benchmarks/kernelbench.py FOLDER LEVEL [NUMBER ...]

FOLDER is a checkout of github.com/ScalingIntelligence/KernelBench.
"""

import argparse
import ast
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import peers
import torch
from timing import describe_machine, race, report, report_mean
from torch.utils.flop_counter import FlopCounterMode

from wave_lang import aot
from wave_lang.errors import WaveError

MOST_FLOPS, MOST_ELEMENTS, MOST_WEIGHTS = 9e9, 6e6, 7e7
GOALS = {1: 1.0, 2: 1.1, 3: 1.1}


def divided(name, size, scale):
    """The batch shrinks first, and channels least. Nothing else falls below 32."""
    if "batch" in name:
        return max(size // scale**2, min(size, 1))
    return max(size // (max(scale // 8, 1) if "channel" in name else scale), min(size, 32))


def problem_at(source, scale):
    module, names = ast.parse(source), {}
    for assignment in (x for x in module.body if isinstance(x, ast.Assign)):
        name = ast.unparse(assignment.targets[0]).lower()
        for x in ast.walk(assignment.value):
            if type(getattr(x, "value", None)) is int:
                x.value = divided(name, x.value, scale)
    exec(compile(module, "problem", "exec"), names)
    return names["Model"](*names["get_init_inputs"]()).eval(), tuple(names["get_inputs"]())


def fits(source, scale):
    with torch.device("meta"), FlopCounterMode(display=False) as flops:
        try:
            model, inputs = problem_at(source, scale)
            tensors = [x for x in (*inputs, model(*inputs)) if torch.is_tensor(x)]
        except Exception:  # the sizes no longer suit each other
            return False
    return (
        flops.get_total_flops() < MOST_FLOPS
        and sum(map(torch.numel, tensors)) < MOST_ELEMENTS
        and sum(map(torch.numel, model.parameters())) < MOST_WEIGHTS
    )


@torch.no_grad()
def export(path, folder):
    """The scale and the seconds that it took, or else why there is no file."""
    torch.set_num_threads(1)
    source = path.read_text()
    scale = next((2**n for n in range(14) if fits(source, 2**n)), None)
    if scale is None:
        return "no size fits"
    torch.manual_seed(0)
    model, inputs = problem_at(source, scale)
    start = time.perf_counter()
    try:
        aot.export(model, args=inputs).compile(folder / path.stem)
    except WaveError as error:  # which includes a result that is not PyTorch's
        return f"FAILED: {error}"
    return scale, time.perf_counter() - start


@torch.no_grad()
def measure(path, folder, exported, goal):
    if isinstance(exported, str):
        return print(f"{path.stem}: {exported}")
    torch.manual_seed(0)
    model, inputs = problem_at(path.read_text(), exported[0])
    loaded = aot.load(folder / path.stem)
    (folder / path.stem).unlink()
    others = {"eager": lambda: model(*inputs), **peers.from_onnx(model, inputs)}
    ours, *times = race([lambda: loaded(*inputs), *others.values()], rounds=3, pause=0.01)
    best, peer = min(zip(times, others, strict=True), key=lambda x: statistics.median(x[0]))
    return report(f"{path.stem[:30]:31}{exported[1]:3.0f} s {peer[:6]}", ours, best, goal)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("level", type=int, choices=GOALS)
    parser.add_argument("numbers", type=int, nargs="*")
    arguments = parser.parse_args()
    folder, goal = arguments.folder / f"KernelBench/level{arguments.level}", GOALS[arguments.level]
    paths = {int(path.name.partition("_")[0]): path for path in folder.glob("*.py")}
    if not paths or set(arguments.numbers) - paths.keys():
        parser.error(f"{folder} does not have those problems")
    chosen = [paths[number] for number in arguments.numbers or sorted(paths)]
    print(describe_machine(), flush=True)
    with tempfile.TemporaryDirectory() as name:
        # All are exported first, so that nothing else runs while one is timed.
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
            exports = list(pool.map(partial(export, folder=Path(name)), chosen))
        ratios = [measure(x, Path(name), own, goal) for x, own in zip(chosen, exports, strict=True)]
    report_mean(f"Level {arguments.level}", list(filter(None, ratios)), goal)
