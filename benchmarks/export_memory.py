"""The peak memory of an export with external weights, and the memory of the loaded model."""

import argparse
import multiprocessing
import os
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from wave_lang import aot
from wave_lang._cli import sources


def resident_bytes(process, with_files=True):
    """Of a process and all that it has started. The system can take back a mapped file's pages."""
    try:
        pages, mapped = map(int, Path(f"/proc/{process}/statm").read_text().split()[1:3])
        tasks = Path(f"/proc/{process}/task").iterdir()
        children = [x for task in tasks for x in (task / "children").read_text().split()]
        # Until it runs its own program, a new child only borrows this one's memory.
        is_own = process == os.getpid() or not os.path.samefile(
            f"/proc/{process}/exe", "/proc/self/exe"
        )
    except OSError:
        return 0
    own = (pages if with_files else pages - mapped) * os.sysconf("SC_PAGE_SIZE") * is_own
    return own + sum(resident_bytes(x, with_files) for x in children)


def tokens(length):
    ids = torch.randint(999, (1, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def in_use(vmfb, archive, calls):
    """In a new process: what loading and a first call take, and what further calls add."""
    import iree.runtime  # noqa: F401

    idle = resident_bytes(os.getpid())
    loaded = aot.load(vmfb, parameters=archive)
    for length in (2, 1, 2):
        loaded(**tokens(length))
    first = resident_bytes(os.getpid())
    for number in range(calls):
        loaded(**tokens(1 + number % 2))
    return first - idle, resident_bytes(os.getpid()) - first


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    parser.add_argument("--calls", type=int, default=10_000)
    options = parser.parse_args()
    name = options.model
    model = sources.load_pretrained(name)
    weights = sum(x.nbytes for x in model.parameters())
    for tensor in model.parameters():
        tensor.sum()  # brings mapped weights in
    idle, samples, done = resident_bytes(os.getpid()), [], threading.Event()

    def watch():
        while not done.wait(0.01):
            samples.append(resident_bytes(os.getpid()))

    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        start, vmfb, archive = time.perf_counter(), Path(folder, "m.vmfb"), Path(folder, "m.irpa")
        aot.externalize_module_parameters(model)
        aot.export(sources.from_pretrained(model)).compile(vmfb)
        aot.save_module_parameters(archive, model)
        done.set()
        seconds, extra = time.perf_counter() - start, max(samples) - idle
        print(f"{name}: {weights / 1e6:,.0f} MB of weights, exported in {seconds:.0f} s")
        print(f"The peak above idle is {extra / weights:.2f} of the weights (at most 1.5)")
        inputs = tokens(32)
        for key, actual in aot.load(vmfb, parameters=archive)(**inputs).items():
            torch.testing.assert_close(actual, model(**inputs)[key].detach(), rtol=1e-3, atol=1e-3)

        whole = Path(folder, "whole.vmfb")
        aot.export(sources.from_pretrained(sources.load_pretrained(name))).compile(whole)
        cases = {"external": (vmfb, archive, 0), "in the VMFB": (whole, None, options.calls)}
        for label, case in cases.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                taken, added = pool.submit(in_use, *case).result()
            print(f"Loaded, with weights {label}, it takes {taken / weights:.2f} (at most 1.3)")
        print(f"{options.calls:,} calls add {added / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
