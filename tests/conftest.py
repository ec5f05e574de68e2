import os

# Test processes share the cores, and OpenMP's idle threads would spin on them.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import gc
import random
import signal
from dataclasses import replace

import mock_gpu
import pytest
import torch
from sampling import SEED

from wave_lang._codegen import targets
from wave_lang._codegen.cpu.machine import machine_for
from wave_lang._runtime import host, vm

# With PyTorch loaded, collecting at the usual rate takes a tenth of the time.
gc.set_threshold(50_000, 20)

# A shell starts a job in the background with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Each has a vector width and a register count of its own.
CPUS = ["x86-64-v4", "x86-64-v3", "aarch64"]


def sometimes(value, n=6):
    return pytest.param(value, marks=pytest.mark.sampled(n))


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="run sampled tests in full")


def pytest_report_header():
    return f"Cases are sampled with TEST_SEED={SEED}"


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"To sample the same cases again, set TEST_SEED={SEED}")


def pytest_collection_modifyitems(config, items):
    """Keeps one in `n` of each file's cases that are marked `sampled(n)`, as `SEED` chooses."""
    groups, dropped = {}, set()
    for item in items:
        if (mark := item.get_closest_marker("sampled")) and not config.getoption("--every-case"):
            groups.setdefault((item.path.name, *mark.args), []).append(item)
    for (name, n), cases in groups.items():
        dropped.update(random.Random(f"{name} {SEED}").sample(cases, len(cases) * (n - 1) // n))
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("WAVE_")]:
        del os.environ[name]
    os.environ["WAVE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def close_gpus():
    """An open lavapipe device would take two cores from every later test."""
    yield
    if vm.OPEN:
        gc.collect()


def _use_schedule_of(cpu, monkeypatch):
    """A host that lacks the CPU's instructions runs its schedule on the vectors that it has."""
    machine = machine_for(cpu)
    if host.missing_features(cpu):
        machine = replace(machine, cpu=host.best_cpu())
    monkeypatch.setattr(targets, "machine_for", lambda name: machine)


@pytest.fixture(params=["interpreter", "cpu", sometimes("sm_80", 8)])
def target(request):
    return request.param


@pytest.fixture(
    params=["interpreter", "x86-64-v3", *map(sometimes, ["x86-64-v4", "aarch64", "gfx950"])]
)
def any_target(request, monkeypatch):
    """The interpreter, the CPU target with every vector width, and a simulated GPU."""
    if request.param not in CPUS:
        return request.param
    _use_schedule_of(request.param, monkeypatch)
    return "cpu"


@pytest.fixture
def precision():
    """Sets that of PyTorch's products in f32 until the test ends."""
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def threads():
    """Sets the number of PyTorch's threads until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def gpu(monkeypatch):
    """A mock of an sm_89."""
    yield (card := mock_gpu.plug_in(monkeypatch))
    for error in card.errors:
        raise error
