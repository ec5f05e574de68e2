"""What `run_bench` does before each call."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from wave_lang._codegen.launch import Arguments
from wave_lang._files import replacing
from wave_lang._jit.options import WaveCompileOptions


def benchmark(
    run: Callable[[Arguments], object],
    arguments: Arguments,
    written: Collection[str],
    options: WaveCompileOptions,
) -> None:
    """Times the kernel on copies of what it writes, which are reset before each run."""
    copies = {name: like(arguments[name]) for name in written}

    def finish() -> None:
        for device in {copy.device for copy in copies.values() if copy.is_cuda}:
            torch.cuda.synchronize(device)

    def seconds() -> float:
        for name, copy in copies.items():
            copy.copy_(arguments[name].detach())
        finish()
        start = time.perf_counter()
        run({**arguments, **copies})
        finish()
        return time.perf_counter() - start

    seconds()  # it may have to compile
    size, repetitions = options.benchmark_batch_size or 1, options.benchmark_repetitions or 1
    times = [1e6 * statistics.mean(seconds() for _ in range(size)) for _ in range(repetitions)]
    results = {"real_time": statistics.median(times), "time_unit": "us", "repetitions": times}
    if options.benchmark_results_file is None:
        print(json.dumps(results))
    else:
        with replacing(options.benchmark_results_file) as draft:
            draft.write_text(json.dumps(results, indent=2) + "\n")


def like(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
