"""Checks exported models, times them beside PyTorch, onnxruntime and Inductor, and draws a chart.

Each model has a process of its own, and Inductor an empty cache, so that compiles can be compared.
"""

import argparse
import logging
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnxruntime
import torch
from matplotlib import pyplot
from models import CASES
from timing import describe_machine, race, ratio, report

from wave_lang import aot

PEERS = {"eager PyTorch": "#9aa5b1", "onnxruntime": "#2b6cb0", "Inductor": "#dd8a2e"}


def with_onnxruntime(case, folder):
    program = torch.onnx.export(
        case.model, case.example, dynamic_shapes=case.dynamic_shapes, verbose=False
    )
    program.save(folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)

    def call(*inputs):
        feed = {x.name: y.numpy() for x, y in zip(session.get_inputs(), inputs, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return call


@torch.no_grad()
def compare(name, folder):
    """For each run of the model, our speed as a multiple of each peer's."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    case, start = CASES[name](), time.perf_counter()
    exported = aot.export(case.model, args=case.example, dynamic_shapes=case.dynamic_shapes)
    exported.compile(folder / "model.vmfb")
    middle = time.perf_counter()
    inductor = torch.compile(case.model, dynamic=False, options={"freezing": True})
    inductor(*next(iter(case.runs.values()))[0])
    seconds = middle - start, time.perf_counter() - middle
    print(
        f"{name}: export and compile {seconds[0]:.0f} s, Inductor's first call {seconds[1]:.0f} s"
    )

    models = [aot.load(folder / "model.vmfb"), case.model, with_onnxruntime(case, folder), inductor]
    found = {}
    for label, (inputs, goal) in case.runs.items():
        expected = case.model(*inputs)
        for model in models:
            tolerance = 1e-4 * expected.abs().max().item()
            torch.testing.assert_close(model(*inputs), expected, rtol=0, atol=tolerance)
        calls = [lambda model=model, inputs=inputs: model(*inputs) for model in models]
        own, *others = race(calls, burst=0.15, pause=0.1)
        ratios = {peer: ratio(own, x) for peer, x in zip(PEERS, others, strict=True)}
        for peer, times in zip(PEERS, others, strict=True):
            report(f"{name} {label} against {peer}", own, times, goal)
        found[f"{name} {label}\n{statistics.median(own) * 1e3:.0f} ms"] = ratios
    return found


def draw(results, path):
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(9, 3.4), layout="constrained")
    for number, (peer, colour) in enumerate(PEERS.items()):
        places = [row + 0.27 * (number - 1) for row in range(len(results))]
        bars = axes.bar(places, [x[peer] for x in results.values()], 0.25, label=peer, color=colour)
        axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(results)), list(results), fontsize=9)
    axes.set_ylabel("Our speed, as a multiple of the peer's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(ncols=len(PEERS), frameon=False, loc="outside upper center")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--chart", type=Path, help="such as docs/models.svg")
    options = parser.parse_args()
    if unknown := set(options.models) - CASES.keys():
        parser.error(f"no model is called {unknown.pop()}; choose from {', '.join(CASES)}")
    print(f"{describe_machine()}, onnxruntime {onnxruntime.__version__}", flush=True)
    results, context = {}, multiprocessing.get_context("spawn")
    for name in options.models or CASES:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as pool:
            results |= pool.submit(compare, name, Path(folder)).result()
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
