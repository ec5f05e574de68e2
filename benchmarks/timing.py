"""Times several functions in turn, so that a busy machine slows them all alike."""

import argparse
import random
import statistics
import time
from pathlib import Path

import torch


def describe_machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), "CPU")
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{name}, {vectors}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def _seconds(function, calls):
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def race(functions, rounds=15, burst=0.02, pause=0.0):
    """Each function's seconds per call in each of the rounds of about `burst` seconds each.

    A pause lets the threads of one runtime stop spinning before the next is timed.
    """
    calls = [max(1, int(burst / _seconds(f, 3))) for f in functions]
    times = [[] for _ in functions]
    for _ in range(rounds):
        for function, count, samples in zip(functions, calls, times, strict=True):
            if pause:
                time.sleep(pause)
                function()
            samples.append(_seconds(function, count))
    return times


def show_time(seconds):
    return f"{seconds * 1e3:8.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:8.2f} us"


def ratio(ours, peer):
    """How many times as fast as the peer we are: the median over the rounds."""
    return statistics.median(b / a for a, b in zip(ours, peer, strict=True))


def report(name, ours, peer, goal, limits=()):
    """Returns the ratio. `limits` has the times of loops that bound ours from below."""
    found = ratio(ours, peer)
    verdict = "" if found >= goal else "  MISSED"
    times = f"{show_time(statistics.median(ours))}  peer {show_time(statistics.median(peer))}"
    share = f"  {max(ratio(ours, x) for x in limits):4.0%} of the roofline" if limits else ""
    print(f"{name:44}{times}  {found:5.2f}x  (goal {goal:.2f}x){share}{verdict}", flush=True)
    return found


def report_mean(name, ratios, goal):
    mean = statistics.geometric_mean(ratios)
    verdict = "" if mean >= goal else "  MISSED"
    print(f"{name}: geometric mean of {len(ratios)}, {mean:.2f}x  (goal {goal:.2f}x){verdict}")


def main(usage, functions):
    """Runs the suites that the command line names."""
    suites = {function.__name__: function for function in functions}
    parser = argparse.ArgumentParser(description=usage.splitlines()[0])
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(suites)}")
    parser.add_argument("--seed", type=int, default=random.randrange(1000), help="for the shapes")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - suites.keys():
        parser.error(f"no suite is called {unknown.pop()}; choose from {', '.join(suites)}")
    print(f"{describe_machine()}, seed {arguments.seed}")
    for suite in arguments.suites or suites:
        random.seed(arguments.seed)
        suites[suite]()
