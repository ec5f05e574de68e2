"""Runs the bundled tests on this machine's GPU, and then times kernels against cuBLAS and SDPA."""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time
import zipfile
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from wave_lang._jit.saved import load_kernel
from wave_lang._runtime import drivers
from wave_lang.errors import WaveError


def finish(device):
    if device == "cuda":
        torch.cuda.synchronize()


def problem_in(test, folder, target, device):
    before, after = torch.load(folder / f"{test['file']}.pt", weights_only=True)
    arguments = [x.to(device) if isinstance(x, torch.Tensor) else x for x in before]
    try:
        load_kernel(folder / f"{test['file']}.{target}")(*arguments)
        torch.testing.assert_close(
            arguments, after, rtol=2e-2, atol=2e-2, equal_nan=True, check_device=False
        )
    except (AssertionError, WaveError) as error:
        return str(error)
    return None


def seconds(function, device, calls):
    finish(device)
    start = time.perf_counter()
    for _ in range(calls):
        function()
    finish(device)
    return (time.perf_counter() - start) / calls


def problem_of(kind, sizes, device):
    """Our arguments, with the result last; the peer; and the number of operations."""
    if kind == "gemm":
        m, n, k = sizes
        a, b, c = (torch.randn(x, device=device).half() for x in ((m, k), (n, k), (m, n)))
        return (a, b, c), partial(torch.mm, a, b.T), 2 * m * n * k
    q, k, v = torch.randn(3, *sizes, device=device).half()
    peer = partial(F.scaled_dot_product_attention, q, k, v)
    return (q, k, v, torch.empty(sizes, device=device)), peer, 4 * q.numel() * sizes[2]


def compare(benchmark, path, device, rounds):
    """How many times as fast as the peer we are: the median of rounds in which both take turns."""
    arguments, peer, operations = problem_of(benchmark["kind"], benchmark["sizes"], device)
    ours = partial(load_kernel(path), *arguments)
    ours()
    expected = peer().float()
    error = (arguments[-1].float() - expected).abs().max() / expected.abs().max()
    if not error < 1e-2:
        sys.exit(f"{benchmark} is wrong by {error:.3g} of the largest value")
    calls = max(1, int(0.02 / seconds(ours, device, 1)))
    times = [(seconds(ours, device, calls), seconds(peer, device, calls)) for _ in range(rounds)]
    ratio, own = statistics.median(b / a for a, b in times), statistics.median(a for a, _ in times)
    speed = f"{own * 1e6:10.1f} us {operations / own / 1e12:7.1f} TFLOPS"
    print(f"  {benchmark['label']:<20}{speed} {ratio:5.2f}x", flush=True)
    return ratio


def run_target(folder, target, rounds):
    """Returns the number of tests that failed."""
    device = "cpu" if target == "vulkan" else "cuda"
    card = torch.cuda.get_device_name() if device == "cuda" else ""
    print(target, card, f"torch {torch.__version__}")
    index, failures = json.loads((folder / "index.json").read_text()), 0
    tests = [test for test in index["tests"] if target in test["targets"]]
    for test in tests:
        problem = problem_in(test, folder, target, device)
        print(f"FAILED {test['name']}\n{problem}" if problem else f"ok {test['name']}", flush=True)
        failures += bool(problem)
    print(f"{len(tests) - failures} passed, {failures} failed")
    for work, group in itertools.groupby(
        index["benchmarks"], lambda x: f"{x['kind']} {x['sizes']}"
    ):
        paths = [(x, path) for x in group if (path := folder / f"{x['file']}.{target}").exists()]
        if paths:
            print(work)
            print(f"  best: {max(compare(*x, device, rounds) for x in paths):.2f}x PyTorch")
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", help="the default is the GPU's own, and then sm_90a on Hopper")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    if (target := args.target or drivers.visible_target()) is None:
        sys.exit("PyTorch sees no GPU that there is a target for")
    fitting = [target] if args.target else drivers.targets_for(torch.cuda.current_device())
    with tempfile.TemporaryDirectory() as name, zipfile.ZipFile(Path(__file__).parent) as archive:
        archive.extractall(name, [x for x in archive.namelist() if x.startswith("data/")])
        folder = Path(name, "data")
        if not (built := [x for x in fitting if any(folder.glob(f"*.{x}"))]):
            sys.exit(f"the bundle has nothing for {target}; build it with --targets {target}")
        targets = [x for x in built if x in (built[0], "sm_90a")]
        failures = sum(run_target(folder, x, args.rounds) for x in targets)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
