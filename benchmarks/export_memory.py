"""The peak memory of exporting, compiling and saving a model whose weights are external."""

import argparse
import os
import tempfile
import threading
import time
from pathlib import Path

import torch

from wave_lang import aot
from wave_lang._cli import sources


def resident_bytes(process):
    """Of a process and all that it has started."""
    try:
        pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
        tasks = Path(f"/proc/{process}/task").iterdir()
        children = [x for task in tasks for x in (task / "children").read_text().split()]
        # Until it runs its own program, a new child only borrows this one's memory.
        is_own = process == os.getpid() or not os.path.samefile(
            f"/proc/{process}/exe", "/proc/self/exe"
        )
    except OSError:
        return 0
    return pages * os.sysconf("SC_PAGE_SIZE") * is_own + sum(map(resident_bytes, children))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="openai-community/gpt2")
    name = parser.parse_args().model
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
        seconds, loaded = time.perf_counter() - start, aot.load(vmfb, parameters=archive)
    inputs = {"input_ids": torch.randint(999, (1, 32)), "attention_mask": torch.ones(1, 32).long()}
    for key, actual in loaded(**inputs).items():
        torch.testing.assert_close(actual, model(**inputs)[key].detach(), rtol=1e-3, atol=1e-3)
    extra = max(samples) - idle
    print(f"{name}: {weights / 1e6:,.0f} MB of weights, exported in {seconds:.0f} s")
    print(
        f"peak {extra / 1e6:,.0f} MB above idle: {extra / weights:.2f} of the weights (at most 1.5)"
    )


if __name__ == "__main__":
    main()
