"""Compares random kernels with the interpreter, on the CPU, simulated GPUs and Vulkan.

One worker runs them. If it crashes or hangs, the seed is reported and another takes over.
"""

from __future__ import annotations

import argparse
import gc
import itertools
import multiprocessing
import os
import random
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path

TARGETS = "cpu", "simulator", "vulkan"
TURNS = (*TARGETS[:2] * 3, "vulkan")  # whose driver is slow to compile
OUTCOMES = "agreed", "refused", "failed"
# What docs/gpus.md says that a GPU has no room for.
LIMIT = "and the limit on"


def check(seed: int) -> str:
    """The seed also picks the target and the generator."""
    import differential
    import test_generated
    import test_generated_products
    import test_generated_types
    import torch

    from wave_lang.errors import ConstraintError

    warnings.filterwarnings("ignore", ".*outside its shape")
    torch.manual_seed(seed)
    rng, target = random.Random(seed), target_of(seed)
    if (kind := seed // len(TURNS) % 4) < 2:
        problem = (test_generated, test_generated_products)[kind].problem(seed, rng)
    else:
        problem = test_generated_types.problem(seed, rng, finite=target == "vulkan")
    runs = differential.on_cpu, differential.simulated, differential.on_vulkan
    try:
        runs[TARGETS.index(target)](problem, rng)
    except ConstraintError as error:
        if target == "cpu" or LIMIT not in error.problem:
            raise
        return "refused"
    return "agreed"


def target_of(seed: int) -> str:
    return TURNS[seed % len(TURNS)]


def work(pipe: Connection) -> None:
    os.setpgid(0, 0)
    while True:
        seed, start, report = pipe.recv(), sum(os.times()[:4]), ""
        try:
            outcome = check(seed)
        except Exception:
            outcome, report = "failed", traceback.format_exc(-4)
        if target_of(seed) == "vulkan":
            gc.collect()  # an open lavapipe device keeps two threads busy
        pipe.send((outcome, report, sum(os.times()[:4]) - start))


class Worker:
    def __init__(self) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=work, args=[theirs])
        self.process.start()
        theirs.close()

    def run(self, seed: int, patience: float) -> tuple[str, str, float]:
        """The outcome, what went wrong, and the CPU's seconds."""
        self.pipe.send(seed)
        try:
            if self.pipe.poll(patience):
                return self.pipe.recv()
            report = f"no answer in {patience:g} s"
        except (EOFError, ConnectionError):
            self.process.join()
            report = f"the worker crashed with status {self.process.exitcode}"
        self.stop()
        return "failed", report, 0.0

    def stop(self) -> None:
        """With the compiler that it may be waiting for."""
        if self.process.is_alive():
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--first", type=int, default=0, help="the seed to begin with")
    parser.add_argument("--patience", type=float, default=600, help="seconds for one kernel")
    parser.add_argument("--seed", type=int, help="run only this one, in this process")
    args = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    os.environ.update(WAVE_CACHE_ON="0", MESA_SHADER_CACHE_DISABLE="1", OMP_WAIT_POLICY="passive")
    if args.seed is not None:
        print(check(args.seed))
        return 0

    counts, seconds = Counter[tuple[str, str]](), dict.fromkeys(TARGETS, 0.0)
    worker, start = Worker(), time.monotonic()
    try:
        for seed in itertools.count(args.first):
            if time.monotonic() - start >= 60 * args.minutes:
                break
            worker = worker if worker.process.is_alive() else Worker()
            outcome, report, spent = worker.run(seed, args.patience)
            counts[target_of(seed), outcome] += 1
            seconds[target_of(seed)] += spent
            if report:
                print(f"--seed {seed} failed on {target_of(seed)}: {report}", flush=True)
    except KeyboardInterrupt:
        pass
    finally:
        worker.stop()
    print(f"Seeds {args.first} to {seed - 1} in {time.monotonic() - start:.0f} s")
    for target in TARGETS:
        found = ", ".join(f"{counts[target, x]} {x}" for x in OUTCOMES)
        print(f"{target}: {found}; {seconds[target]:.0f} s of CPU")
    return any(counts[target, "failed"] for target in TARGETS)


if __name__ == "__main__":
    sys.exit(main())
