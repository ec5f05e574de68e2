"""Times what a server sees of a loaded model: a call's cost, calls at once, and a cold start.

Each suite has a process of its own, and checks its results before it times them.
"""

import argparse
import logging
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from timing import describe_machine, race, ratio, report, show_time
from torch import nn

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import aot

M, N, K = tkl.sym.M, tkl.sym.N, tkl.sym.K
_FIRST_RESULT = """
import time
start = time.perf_counter()
import sys, numpy as np
ids = np.arange(1000, 1016)[None]
{}
seconds = time.perf_counter() - start
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(seconds, int(peak.split()[1]) / 1024, float(np.abs(result).sum()))
"""
_STARTS = {
    "ours": "from wave_lang import aot; result = aot.load(sys.argv[1])(ids, ids * 0 + 1)",
    "ours, with mmap": "from wave_lang import aot\n"
    "result = aot.load(sys.argv[1], mmap=True)(ids, ids * 0 + 1)",
    "onnxruntime": "import onnxruntime; session = onnxruntime.InferenceSession(sys.argv[2])\n"
    "feed = {x.name: y for x, y in zip(session.get_inputs(), (ids, ids * 0 + 1))}\n"
    "result = session.run(None, feed)[0]",
}


@tkw.wave()
def relu(x: tkl.Memory[M, N, tkl.f32], out: tkl.Memory[M, N, tkl.f32]):
    tkw.write(tkw.maximum(tkw.read(x), 0.0), out)


@tkw.wave()
def matmul(
    a: tkl.Memory[M, K, tkl.f32], b: tkl.Memory[N, K, tkl.f32], c: tkl.Memory[M, N, tkl.f32]
):
    @tkw.iterate(K, init_args=[tkl.Register[M, N, tkl.f32](0.0)])
    def total(acc):
        return tkw.mma(tkw.read(a), tkw.read(b), acc)

    tkw.write(total, c)


class OneKernel(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.operator = tkw.torch_op(kernel)

    def forward(self, *tensors):
        return self.operator(*tensors)


def layers(count, width):
    torch.manual_seed(0)
    linears = [nn.Linear(width, width) for _ in range(count)]
    for layer in linears:
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*(x for layer in linears for x in (layer, nn.ReLU()))).eval()


def vmfb(path, model, example, shapes=None):
    if not path.exists():
        aot.export(model, args=example, dynamic_shapes=shapes).compile(path)
    return path


def onnx(path, model, example, shapes=None):
    if not path.exists():
        torch.onnx.export(model, example, dynamic_shapes=shapes, verbose=False).save(path)
    return path


def mlp(folder):
    model, shapes = layers(4, 512), ({0: torch.export.Dim("rows", min=1)},)
    return model, vmfb(folder / "mlp.vmfb", model, (torch.randn(64, 512),), shapes)


def check(found, expected):
    torch.testing.assert_close(torch.as_tensor(found), expected, rtol=1e-3, atol=1e-3)


# A suite prepares its files, yields, and then times.


def one_kernel(folder):
    a, b, out = (torch.randn(1024, 1024) for _ in range(3))
    cases = {"ReLU": (relu, (a,)), "a 1024^3 product": (matmul, (a, b))}
    loaded = {}
    for name, (kernel, inputs) in cases.items():
        loaded[name] = aot.load(vmfb(folder / f"{name}.vmfb", OneKernel(kernel), inputs))
        kernel(*inputs, out)
        check(loaded[name](*inputs), out)
    yield
    for name, (kernel, inputs) in cases.items():
        arrays = [np.array(x.numpy()) for x in inputs]  # which NumPy aligns only to 16 bytes
        calls = partial(loaded[name], *inputs), partial(loaded[name], *arrays)
        on_tensors, on_arrays, direct = race([*calls, partial(kernel, *inputs, out)], rounds=11)
        report(f"{name}, against a direct call", on_tensors, direct, 0.9)
        report("  on NumPy's arrays", on_arrays, direct, 0.9)


def tiny_layers(folder):
    import onnxruntime

    cases = []
    for rows, width in ((1, 32), (8, 64)):
        model, x, stem = layers(40, width), torch.randn(rows, width), f"tiny{width}"
        ours = partial(aot.load(vmfb(folder / f"{stem}.vmfb", model, (x,))), x.numpy())
        peers = []
        for threads in {1, torch.get_num_threads()}:
            (options := onnxruntime.SessionOptions()).intra_op_num_threads = threads
            file = onnx(folder / f"{stem}.onnx", model, (x,))
            session = onnxruntime.InferenceSession(file, options)
            peers.append(partial(session.run, None, {session.get_inputs()[0].name: x.numpy()}))
        check(ours(), model(x))
        check(peers[0]()[0], model(x))
        cases.append((f"40 layers of {rows}x{width}, against onnxruntime", ours, peers))
    yield
    for name, ours, peers in cases:
        own, *others = race([ours, *peers], rounds=9, pause=0.05)
        report(name, own, min(others, key=statistics.median), 1.2)


def after_pytorch(folder):
    (model, path), x, other = mlp(folder), torch.randn(64, 512), torch.randn(1 << 16)
    loaded = aot.load(path)
    check(loaded(x), model(x))
    yield

    def seconds(before):
        before()
        start = time.perf_counter()
        loaded(x)
        return time.perf_counter() - start

    after, alone = [], []
    for _ in range(9):
        for times, before in ((after, other.neg), (alone, lambda: None)):
            time.sleep(0.25 * (times is alone))  # for which Intel's threads stay awake
            times.append(statistics.median(seconds(before) for _ in range(25)))
    whose = "Intel's" if "libiomp" in os.environ.get("LD_PRELOAD", "") else "GNU's"
    report(f"After an operator, on {whose} OpenMP", after, alone, 0.95)


def short_beside_long(folder):
    (model, path), short, long = mlp(folder), torch.randn(16, 512), torch.randn(40_000, 512)
    loaded = aot.load(path)
    check(loaded(short), model(short))
    yield

    def seconds(x):
        start = time.perf_counter()
        loaded(x)
        return time.perf_counter() - start

    def sparse_calls(goes_on):
        times = []
        while goes_on(times):
            time.sleep(0.01)
            times.append(seconds(short))
        return times

    alone = sparse_calls(lambda times: len(times) < 30)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(lambda: [seconds(long) for _ in range(3)])
        beside = sparse_calls(lambda _: not running.done())
    times = *map(statistics.median, (running.result(), beside, alone)), max(beside)
    line = "Beside a call of {}, a short one takes {}; alone {}; at worst {}"
    print(line.format(*(show_time(x).strip() for x in times)))


def two_threads(folder):
    (model, path), x = mlp(folder), torch.randn(16, 512)
    loaded = aot.load(path, threads=1)
    check(loaded(x), model(x))
    yield

    def work():
        for _ in range(calls):
            loaded(x)

    def seconds_per_call(kind, count):
        callers, start = [kind(target=work) for _ in range(count)], time.perf_counter()
        for step in (kind.start, kind.join):
            for caller in callers:
                step(caller)
        return (time.perf_counter() - start) / (count * calls)

    calls, process = 500, multiprocessing.get_context("fork").Process
    ways = [(kind, count) for kind in (threading.Thread, process) for count in (2, 1)]
    times = list(zip(*([seconds_per_call(*way) for way in ways] for _ in range(9)), strict=True))
    report("Two callers with threads=1, against one", *times[:2], 1.8)
    print(f"  two processes, which share nothing but the machine: {ratio(*times[2:]):.2f}x")


def cold_start(folder):
    files = folder / "minilm.vmfb", folder / "minilm.onnx"
    if not all(x.exists() for x in files):
        from models import minilm

        case = minilm()
        for export, path in zip((vmfb, onnx), files, strict=True):
            export(path, case.model, case.example, case.dynamic_shapes)
    yield
    runs = {name: [] for name in _STARTS}
    for _ in range(5):
        for name, code in _STARTS.items():
            command = [sys.executable, "-c", _FIRST_RESULT.format(code), *files]
            runs[name].append(list(map(float, subprocess.check_output(command).split())))
    peer_seconds, peer_megabytes, expected = zip(*runs.pop("onnxruntime"), strict=True)
    for name, own in runs.items():
        seconds, megabytes, sums = zip(*own, strict=True)
        check(sums, torch.tensor(expected))
        report(f"MiniLM to its first result, {name}", seconds, peer_seconds, 1.0)
        print(f"  peak memory {max(megabytes):.0f} MB, and onnxruntime's {min(peer_megabytes):.0f}")


SUITES = {
    suite.__name__: suite
    for suite in (
        one_kernel,
        tiny_layers,
        after_pytorch,
        short_beside_long,
        two_threads,
        cold_start,
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--files", type=Path, help="a folder that keeps the exports for next time")
    parser.add_argument("--prepare", action="store_true", help="only export, and check the results")
    parser.add_argument("--intel-openmp", metavar="LIBRARY", help="libiomp5.so, to preload as well")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.suites) - SUITES.keys():
        parser.error(f"no suite is called {unknown.pop()}; choose from {', '.join(SUITES)}")
    if options.here:
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        with torch.no_grad():
            next(steps := SUITES[options.suites[0]](options.files))
            return options.prepare or next(steps, None)
    print(describe_machine(), flush=True)
    with tempfile.TemporaryDirectory() as name:
        (folder := options.files or Path(name)).mkdir(parents=True, exist_ok=True)
        for suite in options.suites or SUITES:
            command = [sys.executable, __file__, suite, "--here", "--files", folder]
            command += ["--prepare"] * options.prepare
            subprocess.run(command, check=True)
            if suite == "after_pytorch" and options.intel_openmp:
                preloaded = os.environ | {"LD_PRELOAD": options.intel_openmp}
                subprocess.run(command, check=True, env=preloaded)


if __name__ == "__main__":
    main()
