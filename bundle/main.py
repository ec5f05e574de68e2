"""Runs the bundled tests on this machine's GPU, times models and kernels, and prints one table.

The work is done by a child process. One that fails or hangs is replaced, and the rest goes on.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
import zipfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import architectures
import torch
import torch.nn.functional as F

from wave_lang._jit.saved import load_kernel
from wave_lang._runtime import drivers
from wave_lang._runtime.model import load

LONGEST_JOB = 60  # seconds


class Row(NamedTuple):
    work: str
    result: str
    ratio: float | None = None
    """Our speed as a multiple of PyTorch's."""


def device_for(target):
    return "cpu" if target == "vulkan" else "cuda"


def seconds(function, device, calls):
    finish = torch.cuda.synchronize if device == "cuda" else list
    finish()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    finish()
    return (time.perf_counter() - start) / calls


def race(ours, peer, device, rounds):
    """Our time and our speed's ratio: the medians of rounds in which both take turns."""
    calls = max(1, int(0.02 / seconds(ours, device, 2)))
    times = [(seconds(ours, device, calls), seconds(peer, device, calls)) for _ in range(rounds)]
    return statistics.median(a for a, _ in times), statistics.median(b / a for a, b in times)


def require_close(found, expected, tolerance=1e-2):
    error = (found.float() - expected.float()).abs().max() / expected.float().abs().max()
    assert error < tolerance, f"it is wrong by {error:.3g} of the largest value"


def run_test(job, path, device, rounds):
    before, after = torch.load(path.with_suffix(".pt"), weights_only=True)
    arguments = [x.to(device) if isinstance(x, torch.Tensor) else x for x in before]
    load_kernel(path)(*arguments)
    torch.testing.assert_close(
        arguments, after, rtol=2e-2, atol=2e-2, equal_nan=True, check_device=False
    )
    return []


def problem_of(kind, sizes, device):
    """Our arguments, with the result last; the peer; and the number of operations."""
    if kind == "gemm":
        m, n, k = sizes
        a, b, c = (torch.randn(x, device=device).half() for x in ((m, k), (n, k), (m, n)))
        return (a, b, c), partial(torch.mm, a, b.T), 2 * m * n * k
    q, k, v = torch.randn(3, *sizes, device=device).half()
    peer = partial(F.scaled_dot_product_attention, q, k, v)
    return (q, k, v, torch.empty(sizes, device=device)), peer, 4 * q.numel() * sizes[2]


def run_kernel(job, path, device, rounds):
    arguments, peer, operations = problem_of(job["kernel"], job["sizes"], device)
    (ours := partial(load_kernel(path), *arguments))()
    require_close(arguments[-1], peer())
    own, ratio = race(ours, peer, device, rounds)
    return [Row(job["name"], f"{own * 1e6:.1f} us, {operations / own / 1e12:.1f} TFLOPS", ratio)]


def captured(function):
    """A function that replays it, and its result."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function()
    return graph.replay, result


def run_model(job, path, device, rounds):
    model = architectures.seeded(name := job["name"])
    arguments = [x.to(device) for x in model.example()]
    ours = partial(load(path, parameters=model.state_dict()), *arguments)
    peer = partial(model.to(device), *arguments)
    require_close(ours(), expected := peer(), 3e-2)
    own, ratio = race(ours, peer, device, rounds)
    rows = [Row(name, f"{own * 1e3:.2f} ms", ratio)]
    (replay, result), (peers_replay, _) = captured(ours), captured(peer)
    own, ratio = race(replay, peers_replay, device, rounds)
    require_close(result, expected, 3e-2)
    return [*rows, Row(f"{name}, both in CUDA graphs", f"{own * 1e3:.2f} ms", ratio)]


RUNNERS = {"test": run_test, "model": run_model, "kernel": run_kernel}


def card_and_targets():
    targets = drivers.targets_for(torch.cuda.current_device()) if torch.cuda.is_available() else ()
    return targets and torch.cuda.get_device_name(), targets


class Child:
    def __init__(self):
        self.pool = multiprocessing.get_context("fork").Pool(1)

    def run(self, function, *arguments):
        try:
            return self.pool.apply_async(function, arguments).get(LONGEST_JOB)
        except Exception:
            self.pool.terminate()  # a card's fault spoils every later call of its process
            self.__init__()
            raise


def attempt(job, *rest):
    """Not every exception can be sent to the parent."""
    try:
        return RUNNERS[job["kind"]](job, *rest)
    except Exception as error:
        raise RuntimeError(f"{type(error).__name__}: {error}") from None


def run_jobs(child, folder, targets, rounds, deadline):
    """Gives each target's rows, and the number of jobs that did not pass."""
    rows, passed, missed = {x: [] for x in targets}, dict.fromkeys(targets, 0), 0
    for job in json.loads((folder / "index.json").read_text()):
        for target in (x for x in targets if (folder / f"{job['file']}.{x}").exists()):
            print(target, job["name"], file=sys.stderr, flush=True)
            try:
                if time.monotonic() + LONGEST_JOB > deadline:
                    raise TimeoutError("the time is up")
                path = folder / f"{job['file']}.{target}"
                rows[target] += child.run(attempt, job, path, device_for(target), rounds)
                passed[target] += job["kind"] == "test"
            except (RuntimeError, TimeoutError, multiprocessing.TimeoutError) as error:
                print(problem := str(error) or "it hangs or crashes", file=sys.stderr)
                rows[target].append(Row(job["name"], f"FAILED: {problem.splitlines()[0][:60]}"))
                missed += 1
    return {x: [Row("tests", f"{passed[x]} passed"), *rows[x]] for x in targets}, missed


def show(rows):
    width = max(len(row.work) for own in rows.values() for row in own)
    print(f"| target  | {'work':<{width}} | ratio | result |\n|---|---|---|---|")
    for target, own in rows.items():
        for work, result, ratio in own:
            shown = f"{ratio:.2f}" if ratio else ""
            print(f"| {target:<7} | {work:<{width}} | {shown:>5} | {result} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", help="the default is the GPU's own, and sm_90a on Hopper")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--minutes", type=float, default=8, help="after which it stops")
    args = parser.parse_args()
    deadline, child = time.monotonic() + 60 * args.minutes, Child()
    card, fitting = child.run(card_and_targets)
    if not (fitting := [args.target] if args.target else fitting):
        sys.exit("PyTorch sees no GPU that there is a target for")
    with tempfile.TemporaryDirectory() as name, zipfile.ZipFile(Path(__file__).parent) as archive:
        archive.extractall(name, [x for x in archive.namelist() if x.startswith("data/")])
        folder = Path(name, "data")
        if not (built := [x for x in fitting if any(folder.glob(f"*.{x}"))]):
            sys.exit(
                f"the bundle has nothing for {fitting[0]}; build it with --targets {fitting[0]}"
            )
        targets = [x for x in built if x in (built[0], "sm_90a")]
        rows, missed = run_jobs(child, folder, targets, args.rounds, deadline)
    child.pool.terminate()
    print(
        card or targets[0], f"with torch {torch.__version__}. A ratio is of speeds, to PyTorch's."
    )
    show(rows)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
