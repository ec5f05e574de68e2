"""What a server asks of a loaded model: arrays, sessions, threads, signals and shared memory."""

import dataclasses
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import served
import torch
from helpers import ROOT, Function, Holder, close, compiled, output_of, python, same
from torch import nn
from torch.export import Dim

from wave_lang import aot
from wave_lang._runtime import threads
from wave_lang.errors import ArgumentError, LaunchError, OptionError

IDS = np.array([3, 499, 7])


@pytest.fixture(scope="module")
def pure(tmp_path_factory):
    return served.export(tmp_path_factory.mktemp("pure") / "model.vmfb", has_state=False)


@pytest.fixture(scope="module")
def stateful(tmp_path_factory):
    return served.export(tmp_path_factory.mktemp("stateful") / "model.vmfb", has_state=True)


def without_pytorch(script, *args):
    head = "import os, sys, time; sys.modules.update(torch=None, sympy=None)\n"
    head += "sys.modules['iree.compiler'] = None; import numpy as np; from wave_lang import aot\n"
    head += "def status(key): return int(open('/proc/self/status').read().split(key)[1].split()[0])"
    indented = "".join(f"\n        {line}" for line in head.splitlines())
    return output_of(python(indented + script, *args, OPENBLAS_NUM_THREADS="1"))


class Foreign:
    """An array of a library that has only DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __array_namespace__(self):
        return type("Namespace", (), {"from_dlpack": Foreign})


def test_results_are_of_the_arguments_library(pure):
    model, picks = aot.load(pure), np.arange(3)
    for convert, kind in (
        (np.asarray, np.ndarray),
        (torch.from_numpy, torch.Tensor),
        (Foreign, Foreign),
    ):
        found = model(convert(IDS), picks=convert(picks))["hidden"]
        assert type(found) is kind
        np.testing.assert_allclose(np.from_dlpack(found), served.HIDDEN[IDS], atol=1e-4)
    assert isinstance(model(IDS, torch.arange(3))["hidden"], torch.Tensor)
    for wrong, problem in [
        (IDS.astype("i4"), r'dtype int32, but was exported as int64\s.*astype\("int64"\)'),
        (IDS.astype(">i8"), "dtype >i8"),
        (IDS[:2], "axis 0 must be 2, to agree"),
        (IDS.tolist(), "of type list"),
        (np.ma.masked_less(IDS, 5), "masked"),
    ]:
        with pytest.raises(ArgumentError, match=problem):
            model(wrong, picks)


def at_offset(values, offset):
    memory = np.zeros(values.nbytes + 128, np.uint8)
    placed = memory[-memory.ctypes.data % 64 + offset :][: values.nbytes].view(values.dtype)
    placed[:] = values.ravel()
    return placed.reshape(values.shape)


def test_arguments_may_lie_anywhere_and_share_nothing_with_results():
    def function(own, x, total, narrow):
        total += x.sum(0)
        before, own.last = own.last, x
        return own.layer(x), x, x.sin(), before, total, narrow + narrow

    model = Holder(function, layer=nn.Linear(32, 32), last=torch.zeros(8, 32)).requires_grad_(False)
    x, narrow = np.random.randn(8, 32).astype("f4"), np.arange(3).astype(ml_dtypes.bfloat16)
    loaded = compiled(model, torch.ones(8, 32), torch.ones(32), torch.ones(3).bfloat16())
    read_only = np.broadcast_to(x, x.shape)
    placed = [at_offset(x, offset) for offset in (0, 4, 16, 1)]
    totals = (at_offset(np.ones(32, "f4"), offset) for offset in (0, 4, 1, 16, 0))
    before = np.zeros_like(x)
    for own, total in zip(
        [*placed, read_only, np.asfortranarray(x)], [*totals, np.ones(64, "f4")[::-2]], strict=True
    ):
        found = loaded(own, total, narrow)
        expected = model.layer(torch.tensor(x)), x, np.sin(x), before, 1 + x.sum(0)
        for result, wanted in zip(
            (*found[:5], own, total), (*expected, x, expected[4]), strict=True
        ):
            np.testing.assert_allclose(result, wanted, atol=1e-4)
        assert found[5].dtype == narrow.dtype and found[5].tolist() == [0, 2, 4]
        for changed in (*found, own) if own.flags.writeable else found:
            changed[...] = 9
        np.testing.assert_allclose(total, expected[4], atol=1e-4)
        before = x
    with pytest.raises(ArgumentError, match="changed, but is read-only"):
        loaded(x, read_only[0], narrow)
    with pytest.raises(ArgumentError, match="changed, but shares memory"):
        loaded(x, x[0], narrow)
    loaded(torch.ones(8, 32), total := torch.ones(32), torch.ones(3).bfloat16())
    assert total._version == 1


def test_large_arguments_and_results_are_not_copied_and_loads_share_weights(tmp_path):
    model = nn.Linear(2048, 2048).requires_grad_(False)
    rows = ({0: Dim("rows", min=1)},)
    aot.export(model, args=(torch.ones(2, 2048),), dynamic_shapes=rows).compile(tmp_path / "inner")
    aot.externalize_module_parameters(model)
    model.register_buffer("calls", torch.zeros(1))
    model.register_forward_hook(lambda own, _, y: y + own.calls.add_(1))
    aot.export(model, args=(torch.ones(2, 2048),)).compile(tmp_path / "outer")
    aot.save_module_parameters(tmp_path / "weights.irpa", model)
    script = """
        def growth(work, key="RssAnon:"):
            before = status(key)
            kept.append(work())
            return round((status(key) - before) / 16384)  # in sizes of the weight

        import iree.runtime
        os.chdir(sys.argv[1])
        kept, x = [], np.ones((2048, 2048), "f4")
        print(growth(lambda: aot.load("inner")), growth(lambda: aot.load("inner", threads=1)))
        print(growth(lambda: kept[0](x), "VmHWM:"))
        print(growth(lambda: aot.load("inner", mmap=True)), growth(lambda: kept[-1](x[:1])))
        load = lambda: aot.load("outer", parameters="weights.irpa")
        print(growth(load), growth(load), growth(kept[-1].session))
        print(*(round(float((model(x[:2]) - kept[0](x[:2])).mean())) for model in kept[-3:]))
    """
    assert without_pytorch(script, tmp_path).splitlines() == ["1 0", "1", "0 0", "1 0 0", "1 1 1"]


def test_a_file_that_has_changed_is_loaded_anew(tmp_path):
    model, x, path = nn.Linear(2, 2).requires_grad_(False), torch.ones(2), tmp_path / "model.vmfb"
    data = bytes(aot.export(model, args=(x,)).compile(None).map_memory())
    aot.externalize_module_parameters(model)
    path.write_bytes(data)
    first, expected = aot.load(path), model(x)
    path.write_bytes(aot.export(model, args=(x,)).compile(None).map_memory())
    second = aot.load(path, parameters=model)
    model.bias += 1
    close(
        [own(x) for own in (first, second, aot.load(path, parameters=model))],
        [expected, expected, expected + 1],
    )


def test_sessions_have_state_of_their_own_which_resets_and_survives_a_fork(stateful):
    def calls(model):
        total, count = model.remember(IDS[:1], np.array([0]))
        np.testing.assert_allclose(total, served.TABLE[3])
        return int(count) - 100

    model = aot.load(stateful)
    other = model.session()
    assert list(map(calls, (model, model, other, model))) == [1, 2, 1, 3]
    other.remember(IDS[:1], np.array([5]))
    other.reset()
    assert calls(other) == calls(aot.load(stateful)) == 1
    if not (child := os.fork()):
        try:
            os._exit(calls(model))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == calls(model) == 4


@pytest.fixture(scope="module")
def spinner():
    """It takes as many steps as it is told to."""

    def spin(steps, x):
        def step(i, x):
            return i + 1, x.sin()

        return torch.while_loop(lambda i, x: i < steps, step, (torch.zeros_like(steps), x))[0]

    def spin_and_count(own, steps, x):
        return own.total.add_(spin(steps, x))

    example = torch.tensor(3), torch.ones(9)
    return compiled(Function(spin), *example), compiled(
        Holder(spin_and_count, total=torch.tensor(0)), *example
    )


def interrupted(call, meanwhile):
    """Makes a call that would never end. `meanwhile` runs in another thread, and then Ctrl-C."""
    has_begun, found = threading.Event(), []

    def other():
        try:
            has_begun.wait()
            found.append(meanwhile())
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    # The alarm's handler can run only in the midst of the call.
    before = signal.signal(signal.SIGALRM, lambda *_: has_begun.set())
    (thread := threading.Thread(target=other)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            call(np.array(2**62), np.ones(9, "f4"))
    finally:
        signal.signal(signal.SIGALRM, before)
        thread.join()
    return found


def test_a_short_call_ends_while_a_long_one_runs_and_ctrl_c_stops_that(spinner):
    model, short = spinner[0], (np.array(4), np.ones(9, "f4"))
    assert interrupted(model, lambda: model(*short)) == [4]
    assert model(*short) == 4


def test_state_that_was_left_half_changed_is_not_used(spinner):
    model, short = spinner[1], (np.array(4), np.ones(9, "f4"))
    assert interrupted(model, lambda: model.session()(*short)) == [4]
    with pytest.raises(LaunchError, match=r"stopped midway.*\s.*reset\(\)"):
        model(*short)
    model.reset()
    assert model(*short) == 4


def test_threads_keep_to_the_affinity_and_rest_when_idle(pure):
    script = """
        def workers():
            tasks = (int(x) for x in os.listdir("/proc/self/task"))
            return [x for x in tasks if "wave-" in open(f"/proc/self/task/{x}/comm").read()]

        def run(**options):
            aot.load(sys.argv[1], **options)(*np.zeros((2, 3000), int))
            time.sleep(0.1)

        def ran_for():
            return [open(f"/proc/self/task/{x}/schedstat").read() for x in workers()]

        everywhere, first = os.sched_getaffinity(0), {min(os.sched_getaffinity(0))}
        os.sched_setaffinity(0, first)
        run()
        print(len(workers()))
        for cpus in (first, everywhere, first):
            os.sched_setaffinity(0, cpus)
            run(threads=3)
            print(len(workers()), all(os.sched_getaffinity(x) == cpus for x in workers()))
        before = ran_for()
        time.sleep(0.3)
        print(ran_for() == before)
    """
    assert without_pytorch(script, pure).splitlines() == ["0", *["2 True"] * 3, "True"]


@pytest.mark.parametrize(
    ("group", "mount", "files", "expected"),
    [
        (
            "0::/a/b",
            "/ {} rw - cgroup2 none rw",
            {"a/cpu.max": "250 100", "a/b/cpu.max": "max 100"},
            2.5,
        ),
        ("0::/", "/ {} rw shared:1 - cgroup2 none rw", {"cpu.max": "50 100"}, 0.5),
        ("0::/a", "/ {} rw - cgroup2 none rw", {}, float("inf")),
        (
            "3:cpu,cpuacct:/box/a",
            "/box {} rw - cgroup none rw,cpu,cpuacct",
            {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100"}
            | {"a/cpu.cfs_quota_us": "300", "a/cpu.cfs_period_us": "100"},
            3,
        ),
    ],
)
def test_the_quota_is_read_from_either_kind_of_cgroup(group, mount, files, expected, tmp_path):
    listing = f"1 0 0:1 / / rw - ext4 /dev/root rw\n2 1 0:2 {mount.format(tmp_path)}\n"
    for name, text in {**files, "cgroup": group, "mountinfo": listing}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.quota(tmp_path) == expected


def test_the_default_number_of_threads_keeps_to_the_quota(monkeypatch):
    monkeypatch.setattr(threads, "quota", lambda: 1.5)
    assert threads.threads_for(None) == (1, 1) and threads.threads_for(3) == (3, 1)


@pytest.mark.parametrize(
    "options", [{"threads": 0}, {"threads": 1.5}, {"mmap": "yes"}, {"mmap": True}, {"seed": "a"}]
)
def test_bad_options_are_refused(pure, options):
    with pytest.raises(OptionError, match=f"{next(iter(options))} is"):
        aot.load(pure.read_bytes(), **options)


@dataclasses.dataclass
class Draw:
    noise: torch.Tensor
    doubled: torch.Tensor
    absent: None = None


torch.export.register_dataclass(Draw, serialized_type_name="test_serving.Draw")


def test_without_pytorch_there_are_named_fields_and_seeds(tmp_path):
    model, x = Function(lambda given: Draw(torch.rand(4), given.noise * 2)), torch.ones(2)
    aot.export(model, args=(Draw(x, x + 1),)).compile(path := tmp_path / "model.vmfb")
    loaded = aot.load(path, seed=5)
    first = loaded(Draw(x, x))
    assert type(first) is Draw
    same(loaded.session(seed=5)(Draw(x, x)).noise, first.noise)
    script = """
        given = dict.fromkeys(["noise", "doubled"], np.ones(2, "f4"))
        seeded, unseeded = aot.load(sys.argv[1], seed=5), aot.load(sys.argv[1])
        found = seeded(given)
        print(found.noise.tolist(), found["doubled"], found[1], found.absent)
        draws = [model(given).noise.tobytes() for model in (seeded, seeded, unseeded, unseeded)]
        seeded.reset()
        print(len(set(draws)), (seeded(given).noise == found.noise).all())
        try:
            aot.export
        except ImportError as error:
            print(str(error).split()[:4])
    """
    assert without_pytorch(script, path).splitlines() == [
        f"{first.noise.tolist()} [2. 2.] [2. 2.] None",
        "4 True",
        "['aot.export', 'needs', 'the', 'compiler,']",
    ]


def test_a_server_may_exit_while_its_daemon_threads_are_in_calls(pure):
    script = """
        import threading

        def serve():
            while True:
                model(*np.zeros((2, 300), int))

        model = aot.load(sys.argv[1])
        for _ in range(4):
            threading.Thread(target=serve, daemon=True).start()
        time.sleep(0.1)
        print("done")
    """
    assert without_pytorch(script, pure) == "done"


@pytest.mark.parametrize("flags", [[], ["--torch"]])
def test_sixteen_threads_with_forks_and_errors(pure, stateful, flags):
    command = [sys.executable, Path(served.__file__), pure, stateful, *flags]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    calls, *memory = map(
        int, output_of(subprocess.Popen(command, env=environment, **pipes)).split()
    )
    # A leak of one result in ten would be more than this.
    assert calls > 200 and memory[-1] - memory[1] < 40
