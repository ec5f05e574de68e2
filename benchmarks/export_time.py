"""Times a first export and a second, each in a new process, without `torch.export` and the check.

Usage: python benchmarks/export_time.py [MODEL ...]
"""

import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers as hf
from models import SMOL, Named
from static_cache import entry_points
from timing import main

from wave_lang import aot


def smollm2():
    hf.logging.disable_progress_bar()
    return entry_points(hf.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32))


def efficientnet():
    b0 = hf.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280)
    model = Named(hf.EfficientNetForImageClassification(b0), "pixel_values").eval()
    return torch.export.export(model, (torch.randn(10, 3, 224, 224),))


def bert(depth):
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
    config = hf.BertConfig(vocab_size=99, num_hidden_layers=depth, **sizes)
    model = Named(hf.BertModel(config), "input_ids").eval()
    return torch.export.export(model, (torch.randint(99, (1, 64)),))


MODELS = {
    "smollm2": smollm2,
    "efficientnet": efficientnet,
    "bert_6": partial(bert, 6),
    "bert_60": partial(bert, 60),
}


def measure(name, folder):
    """The seconds, and the megabytes by which the process's peak rises."""
    os.environ["WAVE_CACHE_DIR"] = str(folder / "cache")
    captured = MODELS[name]()
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    aot.export(captured).compile(folder / "model.vmfb", verify=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - start, (peak - before) / 1000


def suite_of(name):
    def suite():
        with tempfile.TemporaryDirectory() as folder:
            for label in ("first", "second"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds, megabytes = pool.submit(measure, name, Path(folder)).result()
                print(f"{name}, {label}: {seconds:.1f} s, {megabytes:.0f} MB", flush=True)

    suite.__name__ = name
    return suite


if __name__ == "__main__":
    main(__doc__, map(suite_of, MODELS))
