"""Tunes the vanilla attention template for a shape."""

import itertools
import json
import logging
import math
import os
import statistics
import timeit
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from wave_lang._files import replacing
from wave_lang._jit.compiled import wave_compile
from wave_lang._jit.options import SchedulingType, WaveCompileOptions
from wave_lang._jit.tuner import Trial, tune
from wave_lang._language.constraints import MMAHint
from wave_lang._language.symbols import sym
from wave_lang._library.arguments import check_counts
from wave_lang._library.shapes import AttentionShape
from wave_lang.errors import OptionError
from wave_lang.kernel.wave.templates.vanilla_attention import get_vanilla_attention_kernel

__all__ = [
    "AttentionConfig",
    "TimingResult",
    "TuningLogger",
    "calculate_throughput",
    "measure_with_rpd",
    "tune_attention",
]


@dataclass
class AttentionConfig:
    """The numbers of runs are for timing the choice. The CPU takes the schedule as a hint."""

    batch_size: int
    num_heads: int
    seq_len_q: int
    seq_len_k: int
    head_dim: int
    head_dim_kv: int
    mfma_variant: MMAHint
    enable_scheduling: SchedulingType = SchedulingType.MODULO
    dynamic_dims: bool = False
    num_warmup: int = 10
    num_iterations: int = 100
    random_seed: int | None = None


@dataclass
class TimingResult:
    latency_ms: float
    throughput_tflops: float
    trace_file: str | None = None


def calculate_throughput(
    batch_size: int,
    num_heads: int,
    seq_len_q: int,
    seq_len_k: int,
    head_dim: int,
    latency_seconds: float,
) -> float:
    """In TFLOP/s, for attention's two matmuls."""
    return 4e-12 * batch_size * num_heads * seq_len_q * seq_len_k * head_dim / latency_seconds


def measure_with_rpd(
    kernel_fn: Callable[..., object],
    *args: object,
    num_warmup: int,
    num_iterations: int,
    output_filename: str | None = None,
    config: AttentionConfig,
) -> TimingResult:
    """By the clock, on CPU tensors. The file gets each run, in the JSON of Chrome's traces."""
    if num_iterations < 1 or any(getattr(x, "is_cuda", False) for x in args):
        raise OptionError(
            "there is nothing on the CPU to time", "pass CPU tensors, and 1 or more runs"
        )
    for _ in range(num_warmup):
        kernel_fn(*args)
    times = timeit.repeat(lambda: kernel_fn(*args), number=1, repeat=num_iterations)
    if output_filename is not None:
        starts = itertools.accumulate(times, initial=0.0)
        events = [
            {"name": "kernel", "ph": "X", "pid": 0, "tid": 0, "ts": start * 1e6, "dur": own * 1e6}
            for start, own in zip(starts, times, strict=False)
        ]
        _write(Path(output_filename), {"traceEvents": events})
    seconds = statistics.fmean(times)
    sizes = config.batch_size, config.num_heads, config.seq_len_q, config.seq_len_k
    depths = config.head_dim, config.head_dim_kv
    throughput = statistics.fmean(calculate_throughput(*sizes, x, seconds) for x in depths)
    return TimingResult(seconds * 1e3, throughput, output_filename)


def _write(path: Path, data: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_text(json.dumps(data, indent=2, default=str) + "\n")


class TuningLogger:
    """Keeps the `history`, and writes each candidate to a file in `schedules_dir`."""

    def __init__(self, logger: logging.Logger, schedules_dir: str | os.PathLike[str]) -> None:
        self.logger, self.schedules_dir = logger, Path(schedules_dir)
        self.best_latency, self.best_iteration, self.current_iteration = math.inf, -1, 0
        self.history: list[Mapping[str, float | None]] = []

    def log_iteration(
        self, iteration: int, schedule: Mapping[str, object], latency: float, is_improvement: bool
    ) -> None:
        """`latency` is in seconds."""
        microseconds = latency * 1e6 if math.isfinite(latency) else None
        record = {
            "iteration": iteration,
            "latency_us": microseconds,
            "is_improvement": is_improvement,
        }
        self.history.append(record)
        self.current_iteration = iteration
        if is_improvement:
            self.best_latency, self.best_iteration = latency, iteration
        chosen = {str(key): value for key, value in schedule.items()}
        path = self.schedules_dir / f"schedule_{iteration:04d}.json"
        _write(path, {**record, "schedule": chosen})
        self.logger.info("candidate %d takes %.2f us", iteration, latency * 1e6)

    def log_summary(self) -> None:
        _write(self.schedules_dir.parent / "tuning_history.json", self.history)
        self.logger.info("the best of %d takes %.2f us", len(self.history), self.best_latency * 1e6)


def tune_attention(
    config: AttentionConfig, *, seconds: float = 60, logger: TuningLogger | None = None
) -> tuple[dict[str, Any], float]:
    """The choice, and its time in seconds. Later compiles of the template use it."""
    check_counts(0, num_warmup=config.num_warmup)
    check_counts(num_iterations=config.num_iterations)
    heads, queries, keys = config.batch_size * config.num_heads, config.seq_len_q, config.seq_len_k
    shape = AttentionShape(
        heads, heads, config.head_dim, config.head_dim_kv, query_seq_len=queries, kv_seq_len=keys
    )
    kernel, subs, dynamic = get_vanilla_attention_kernel(
        shape, config.mfma_variant, config.dynamic_dims
    )
    random = torch.Generator().manual_seed(config.random_seed or 0)
    sizes = (queries, config.head_dim), (keys, config.head_dim), (keys, config.head_dim_kv)
    inputs = [torch.randn(heads, *size, generator=random).half() for size in sizes]
    inputs.append(torch.zeros(heads, queries, config.head_dim_kv))

    def log(trial: Trial) -> None:
        assert logger is not None
        is_best = trial.seconds < logger.best_latency
        logger.log_iteration(len(logger.history), trial.choice, trial.seconds, is_best)

    result = tune(
        kernel,
        *inputs,
        subs=subs,
        space={sym.BLOCK_K2: [32, 64, 128, 256]},
        seconds=seconds,
        **({"progress": log} if logger else {}),
    )
    if logger:
        logger.log_summary()
    options = WaveCompileOptions(
        subs=subs, dynamic_symbols=dynamic, schedule=config.enable_scheduling, target="cpu"
    )
    timed = measure_with_rpd(
        wave_compile(options, kernel),
        *inputs,
        num_warmup=config.num_warmup,
        num_iterations=config.num_iterations,
        config=config,
    )
    return dict(result.choice), timed.latency_ms / 1e3
