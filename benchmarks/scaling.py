"""How time and memory grow when a size is ten times the usual one.

Memory is the rise in a fresh process's peak during a call, beyond the arguments.
Usage: python benchmarks/scaling.py
"""

import multiprocessing
import re
import statistics
from pathlib import Path

import sources
import torch
from sources import K1, K2, B, K, M, N
from timing import describe_machine, race, show_time

import wave_lang.kernel.lang as tkl
from wave_lang.kernel.wave.compile import WaveCompileOptions, wave_compile

DIMS = {"gemm": [(M, K), (N, K)], "attention": [(B, M, K1), (B, K2, N)], "softmax": [(M, N)]}
# A kernel, its arguments' shapes at a size, the usual size, and the growth of its arithmetic.
CASES = {
    "gemm, rows": (sources.gemm(tkl.f32), lambda n: [(n, 1024), (1024, 1024), (n, 1024)], 1024, 10),
    "gemm, all sizes": (sources.gemm(tkl.f32), lambda n: [(n, n)] * 3, 512, 1000),
    "attention, tokens": (sources.attention(False), lambda n: [(8, n, 64)] * 4, 1024, 100),
    "softmax, rows": (sources.softmax, lambda n: [(n, 1024)] * 2, 4096, 10),
    "softmax, length": (sources.softmax, lambda n: [(64, n)] * 2, 32000, 10),
}


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def measure(name, size):
    kernel, shapes, _, _ = CASES[name]
    tensors = [torch.randn(shape) for shape in shapes(size)]
    sizes = {}
    for shape, dims in zip(shapes(size), DIMS[kernel.__name__], strict=False):
        sizes |= zip(dims, shape, strict=True)
    compiled = wave_compile(WaveCompileOptions(subs=sizes), kernel)
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before = resident("VmRSS")
    (times,) = race([lambda: compiled(*tensors)], rounds=5)
    return statistics.median(times), resident("VmHWM") - before


if __name__ == "__main__":
    print(describe_machine())
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, (_, _, size, work) in CASES.items():
            (usual, least), (large, most) = (pool.apply(measure, (name, size * n)) for n in (1, 10))
            print(
                f"{name:20}{size:6}: {show_time(usual)} {least / 1e6:5.1f} MB   ten times: "
                f"{show_time(large)} {most / 1e6:5.1f} MB   "
                f"{large / usual:.1f}x for {work}x the work"
            )
