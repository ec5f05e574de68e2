"""The machine's limits, from C loops that do nothing but multiply and add, or read and write."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import torch


@functools.cache
def _library():
    source = Path(__file__).with_suffix(".c")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", f"{folder}/roofline.so"], check=True)
        library = ctypes.CDLL(f"{folder}/roofline.so")
    library.multiply_adds.argtypes = ctypes.c_long, ctypes.c_float, ctypes.c_int
    library.multiply_adds.restype = ctypes.c_double
    library.move.argtypes = *[ctypes.c_void_p, ctypes.c_size_t] * 2, ctypes.c_int
    return library


def arithmetic(operations):
    """A function that does that many f32 operations, a multiply-add being two."""
    run, threads = _library().multiply_adds, torch.get_num_threads()
    steps = int(operations / run(1, 0.5, threads))
    return lambda: run(steps, 0.5, threads)


def traffic(inputs, outputs):
    """A function that reads and writes as many bytes, so that they meet the same caches."""
    source, target = (
        torch.ones(sum(x.nbytes for x in tensors), dtype=torch.uint8)
        for tensors in (inputs, outputs)
    )
    run, threads = _library().move, torch.get_num_threads()
    return lambda: run(source.data_ptr(), len(source), target.data_ptr(), len(target), threads)
