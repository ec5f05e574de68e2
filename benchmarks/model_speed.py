"""Checks exported models, times them beside eager PyTorch and three runtimes, and draws a chart.

Each model has a process of its own and an empty cache, so that exports can be timed.
"""

import argparse
import json
import logging
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import peers
import torch
from matplotlib import pyplot
from models import CASES
from timing import describe_machine, race, ratio, report

from wave_lang import aot
from wave_lang._cli.loading import load_function

COLOURS = {
    "eager PyTorch": "#9aa5b1",
    "onnxruntime": "#2b6cb0",
    "OpenVINO": "#2f9e6e",
    "AOTInductor": "#dd8a2e",
}


def with_aot_inductor(model, inputs, folder):
    package = torch._inductor.aoti_compile_and_package(
        torch.export.export(model, inputs),
        package_path=str(folder / f"{time.monotonic_ns()}.pt2"),
        inductor_configs={"freezing": True},
    )
    return partial(torch._inductor.aoti_load_package(package), *inputs)


def share_in_kernels(path, inputs):
    """Of a call's time, by the launcher's clock."""
    options = argparse.Namespace(file=str(path), parameters=None, threads=None, function=None)
    function, shares = load_function(options), []
    for _ in range(7):
        function.entry.profile, start = [], time.perf_counter_ns()
        function(inputs)
        own = sum(x for symbol, x in function.entry.profile if symbol.startswith("wave_"))
        shares.append(own / (time.perf_counter_ns() - start))
    return statistics.median(shares)


@torch.no_grad()
def compare(name, folder, with_inductor):
    """For each run of the model, our speed as a multiple of each peer's."""
    os.environ["WAVE_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "cache")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    case, path, start = CASES[name](), folder / "model.vmfb", time.perf_counter()
    aot.export(case.model, args=case.example, dynamic_shapes=case.dynamic_shapes).compile(path)
    print(f"{name}: export and compile {time.perf_counter() - start:.0f} s")
    loaded, found = aot.load(path), {}
    for label, (inputs, goal) in case.runs.items():
        others = {
            "eager PyTorch": partial(case.model, *inputs),
            **peers.from_onnx(case.model, inputs),
        }
        if with_inductor:
            others["AOTInductor"] = with_aot_inductor(case.model, inputs, folder)
        calls, expected = [partial(loaded, *inputs), *others.values()], case.model(*inputs)
        for call in calls:
            tolerance = 1e-4 * expected.abs().max().item()
            torch.testing.assert_close(torch.tensor(call()), expected, rtol=0, atol=tolerance)
        own, *times = race(calls, rounds=7, burst=0.05, pause=0.03)
        for peer, theirs in zip(others, times, strict=True):
            report(f"{name} {label} against {peer}", own, theirs, goal)
        print(f"  in our kernels: {share_in_kernels(path, inputs):.1%}", flush=True)
        found[f"{name} {label}"] = dict(zip(others, (ratio(own, x) for x in times), strict=True))
    return found


def draw(results, path):
    """The worst first. Each model's label has its ratio to its fastest peer."""
    pyplot.rcParams["svg.fonttype"] = "none"
    results = dict(sorted(results.items(), key=lambda x: min(x[1].values())))
    figure, axes = pyplot.subplots(figsize=(9, 0.9 + 0.24 * len(results)), layout="constrained")
    for peer, colour in COLOURS.items():
        points = [(x[peer], row) for row, x in enumerate(results.values()) if peer in x]
        if points:
            axes.scatter(*zip(*points, strict=True), label=peer, color=colour, zorder=2)
    axes.axvline(1, color="black", linewidth=0.8)
    labels = [f"{name}: {min(x.values()):.2f}" for name, x in results.items()]
    axes.set_yticks(range(len(results)), labels, fontsize=9)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.7, 1, 1.5, 2, 3, 5], list(map(str, ticks)))
    axes.set_xlabel("Our speed, as a multiple of the peer's")
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.grid(axis="y", color="#e4e7eb")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(ncols=len(COLOURS), frameon=False, loc="outside upper center")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(CASES)}")
    parser.add_argument(
        "--inductor", nargs="*", default=CASES, help="the models that get that peer"
    )
    parser.add_argument("--log", type=Path, help="keep the ratios here, with those of other runs")
    parser.add_argument("--chart", type=Path, help="such as docs/models.svg")
    options = parser.parse_args()
    if unknown := {*options.models, *options.inductor} - CASES.keys():
        parser.error(f"no model is called {unknown.pop()}; choose from {', '.join(CASES)}")
    print(f"{describe_machine()}, {peers.VERSIONS}", flush=True)
    results = json.loads(options.log.read_text()) if options.log and options.log.exists() else {}
    for name in options.models or CASES:
        context = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as pool:
            results |= pool.submit(compare, name, Path(folder), name in options.inductor).result()
        if options.log:
            options.log.write_text(json.dumps(results))
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
