"""A pytest plug-in that runs the end-to-end tests of Wave's repository on the CPU, unedited.

Usage, in a checkout of Wave at v3.9.1 from which `wave_lang/` has been removed:

    PYTHONPATH=<this folder> pytest -p on_cpu --noconftest --continue-on-collection-errors \
        tests/kernel/wave

It stands in for their conftest, drops the marks that ask for a certain GPU, and makes "cuda" mean
the CPU. It leaves out what Wave runs only on request (performance and expensive tests), and, unless
`--every-case` is given, cases of over 300 GFLOP and all but one of those that differ only in hints.

With `--simulate gfx942`, it runs the cases of up to 1 GFLOP on that target in the simulator.
"""

import functools
import math
import random
import re

import pytest
import torch
from torch.overrides import TorchFunctionMode

from wave_lang.kernel.wave.compile import WaveCompileOptions

NARROW = (torch.float16, torch.bfloat16)
PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "einsum", "linear", "conv2d"}
HINTS = re.compile("mfma|threads_per_wave|schedul|buffer_ops|runtime|mem_space|optimiz|to_shared")


def work_of(item):
    """Roughly, the floating-point operations of a GEMM or an attention."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    shape = parameters.get("shape") or parameters.get("input_shape") or ()
    if getattr(shape, "query_seq_len", None):
        shape = shape.num_query_heads, shape.query_seq_len, shape.kv_seq_len, 2 * shape.head_size
    elif not isinstance(shape, tuple) or not all(isinstance(size, int) for size in shape):
        return 0
    elif len(shape) == 5 and "ttention" in item.name:
        shape = *shape[:2], shape[2] + shape[3], shape[4]
    return 2 * math.prod(shape) * parameters.get("batch", 1) if len(shape) < 5 else 0


def distinct(items, most):
    """One case of each kind, drawn with a fixed seed so that the hints still vary."""
    kinds = {}
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        rest = {name: value for name, value in parameters.items() if not HINTS.search(name)}
        if work_of(item) <= most and not item.get_closest_marker("skip"):
            kinds.setdefault((item.path, item.originalname, repr(rest)), []).append(item)
    draw = random.Random(0)
    return [draw.choice(cases) for cases in kinds.values()]


class OnCpu(TorchFunctionMode):
    """Also multiplies narrow floats in f32, as a GPU does, which is far faster here too."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "cuda":
            return args[0]
        if "cuda" in str(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if name == "to":
            args = ["cpu" if isinstance(x, str | torch.device) else x for x in args]
        narrow = [x for x in args if isinstance(x, torch.Tensor) and x.dtype in NARROW]
        if name in PRODUCTS and narrow and "out" not in kwargs:
            wide = [x.float() if isinstance(x, torch.Tensor) else x for x in args]
            return function(*wide, **kwargs).to(narrow[0].dtype)
        return function(*args, **kwargs)


@pytest.fixture(autouse=True)
def on_cpu(monkeypatch, request):
    if target := request.config.getoption("--simulate"):
        monkeypatch.setenv("WAVE_DEFAULT_ARCH", target)
        simulated = functools.partialmethod(WaveCompileOptions.__init__, simulate=True)
        monkeypatch.setattr(WaveCompileOptions, "__init__", simulated)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *_: None)
    torch.manual_seed(0)
    with OnCpu():
        yield


run_bench = pytest.fixture(name="run_bench")(lambda: False)
perf_filename_tk = pytest.fixture(name="perf_filename_tk")(lambda: None)
perf_filename_tk2 = pytest.fixture(name="perf_filename_tk2")(lambda: (None, None))
perf_filename_iree = pytest.fixture(name="perf_filename_iree")(lambda: None)


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true")
    parser.addoption("--simulate", metavar="TARGET")
    parser.addoption("--runperf", action="store_true")
    parser.addoption("--dump-perf-files-path")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        marks = {mark.name for mark in item.iter_markers()}
        return "require_e2e" in marks and not marks & {"perf_only", "expensive_test"}

    items[:] = filter(is_wanted, items)
    if not config.getoption("--every-case"):
        items[:] = distinct(items, 1e9 if config.getoption("--simulate") else 300e9)
    for item in items:
        for node in item.listchain():
            node.own_markers[:] = [
                mark
                for mark in node.own_markers
                if "Default architecture" not in mark.kwargs.get("reason", "")
            ]
