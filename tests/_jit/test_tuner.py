"""The tuner and its file. No test depends on which candidate is truly the fastest."""

import json
import logging
import math
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from helpers import DATA, Function, K, M, N, build, close, compiled, gemm, product, run, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang._codegen.cpu.target import CpuTarget
from wave_lang._codegen.gpu.launch import Variant
from wave_lang._jit import trials, tuner
from wave_lang._runtime import drivers
from wave_lang.errors import KernelWarning, OptionError
from wave_lang.kernel.wave.compile import WaveCompileOptions, wave_compile
from wave_lang.kernel.wave.perf.utils import BaseBenchmark
from wave_lang.kernel.wave.tuner import tune_attention as front

STEP = tkl.sym.STEP


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("WAVE_TUNING_FILE", str(path := tmp_path / "tuning.json"))
    return path


@pytest.fixture
def clock(monkeypatch):
    """Makes a candidate's time a function of its subs."""

    def use(seconds):
        monkeypatch.setattr(tuner.Bench, "seconds", lambda _, kernel: seconds(kernel._subs))

    return use


def counting():
    """It adds `x` to `out`, and shows in `steps` how it was tiled, if that is not 4."""

    @tkw.wave([tkw.TilingConstraint(N, STEP)])
    def count(x: tkl.Memory[N, tkl.f32], out: tkl.Memory[N, tkl.f32]):
        @tkw.iterate(N, init_args=[])
        def each():
            tile = tkw.read(x)
            tkw.write(tkw.read(out) + tile + tkw.max(tile, dim=N) * 1e-9 * STEP, out)

    return count


def step_of(call, size):
    """Which the result shows only when it is far smaller than in the tuned call."""
    x, out = torch.zeros(size), torch.zeros(size)
    x[0] = 1e9
    call(x, out)
    return round(out[1].item())


def test_calls_compiles_and_exports_use_the_choice_for_their_sizes(file, clock):
    clock(lambda subs: {4: 2e-3, 8: 3e-3, 16: 1e-3}[subs["STEP"]])
    kernel, x, out = counting(), torch.rand(100), torch.ones(100)
    op = tkw.torch_op(kernel, {STEP: 4})
    assert step_of(op, 100) == 4
    result = tkw.tune(kernel, x, out, subs={STEP: 4}, space={STEP: [8, 16]}, seconds=math.inf)
    same(out, torch.ones(100))
    assert (result.choice["subs"], result.seconds, result.default_seconds) == (
        {"STEP": 16},
        1e-3,
        2e-3,
    )
    assert json.loads(file.read_text())["entries"][0]["sizes"] == {"N": 128}

    assert [step_of(op, size) for size in (64, 65, 128, 129, 100)] == [4, 16, 16, 4, 16]
    assert step_of(wave_compile(WaveCompileOptions(subs={STEP: 4, N: 70}), counting()), 70) == 16
    assert step_of(wave_compile(WaveCompileOptions(subs={STEP: 2, N: 70}), counting()), 70) == 2
    assert step_of(compiled(Function(lambda x, out: op(x, out) or x + 0), x, out), 100) == 16


def test_candidates_that_fail_or_differ_are_passed_over(clock):
    tiling = [tkw.WorkgroupConstraint(M, STEP, 0), tkw.WaveConstraint(M, 4)]

    @tkw.wave([*tiling, tkw.HardwareConstraint(64)])
    def scale(x: tkl.Memory[M, tkl.f32], out: tkl.Memory[M, tkl.f32]):
        tkw.write(tkw.read(x) * STEP, out)

    clock(lambda subs: 1 / subs["STEP"])
    args, space = (torch.randn(1), torch.zeros(1)), {STEP: [6, 8]}
    result = tkw.tune(scale, *args, subs={STEP: 4}, space=space, seconds=math.inf, progress=None)
    problems = " ".join(x.problem or "" for x in result.trials)
    assert "does not divide" in problems and "differs from the interpreter" in problems
    assert result.choice["subs"] == {} and result.seconds == result.default_seconds


def test_blocks_of_a_product_are_tried_and_shown(capsys):
    @tkw.wave()
    def gemm(
        a: tkl.Memory[M, K, tkl.f32], b: tkl.Memory[N, K, tkl.f32], c: tkl.Memory[M, N, tkl.f32]
    ):
        tkw.write(product(a, b), c)

    class Enough(Exception):
        pass

    def stop(trial):
        tuner._show(trial)
        assert trial.problem is None
        if trial.choice["blocks"]:
            raise Enough

    a, b, c = torch.randn(3, 130, 130)
    with pytest.raises(Enough):
        tkw.tune(gemm, a, b, c, seconds=math.inf, progress=stop)
    assert " ms" in capsys.readouterr().err
    gemm(a, b, c)
    close(c, a @ b.T)


def test_a_gpus_tiles_are_tuned_by_its_own_clock_for_that_card_alone(monkeypatch):
    """The card is simulated, and the more shared memory a kernel uses, the faster it is."""
    cuda, launched, make = torch.device("cuda", 0), [], trials.GpuBench.kernel_for

    def simulated(bench, choice):
        (kernel := make(bench, choice))._options.simulate = True
        return kernel

    def launch(variant, *args, run=Variant.run):
        launched.append(variant.binary.shared_bytes)
        return run(variant, *args)

    event = SimpleNamespace(
        record=list, synchronize=list, elapsed_time=lambda _: 1e3 / launched[-1]
    )
    monkeypatch.setattr(Variant, "run", launch)
    monkeypatch.setattr(trials, "_LAUNCHES", 1)
    monkeypatch.setattr(trials.GpuBench, "kernel_for", simulated)
    monkeypatch.setattr(
        trials.targets, "target_for_device", lambda _: SimpleNamespace(name="sm_80")
    )
    monkeypatch.setattr(tuner, "device_of", lambda _: cuda)
    monkeypatch.setattr(tuner, "_FACTORS", (1, 2))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    monkeypatch.setattr(drivers, "card_for", lambda target: "a card")

    a, b, c = torch.randn(70, 50).half(), torch.randn(16, 50).half(), torch.zeros(70, 16)
    result = tkw.tune(gemm(tkl.f16), a, b, c, seconds=math.inf, progress=None)
    assert result.choice["blocks"] == {"M": 128, "K": 64} and not c.any()
    assert len(result.trials) == 3 and not any(x.problem for x in result.trials)
    for card, is_tuned in (("a card", True), ("another", False)):
        monkeypatch.setattr(drivers, "card_for", lambda target, card=card: card)
        kernel = build(gemm(tkl.f16), "sm_80", dynamic=[M, N, K])
        close(run(kernel, a, b, shape=c.shape), a.float() @ b.float().T)
        assert (launched[-1] == max(launched)) == is_tuned
        run(kernel, a[:8], b, shape=(8, 16))
        assert launched[-1] == min(launched)


GOOD = (DATA / "format-1.tuning.json").read_text()


@pytest.mark.parametrize(
    "text",
    [
        "",
        GOOD[:-20],
        "[]",
        '{"tiles": 3}',
        GOOD.replace('"format": 1', '"format": 2'),
        GOOD.replace(": 16", ": -1"),
    ],
    ids=["empty", "cut", "list", "foreign", "newer", "negative"],
)
def test_a_bad_file_is_reported_ignored_and_kept(text, file, clock):
    clock(lambda subs: 1e-2 / subs["STEP"])
    file.write_text(text)
    kernel, args = counting(), (torch.rand(100), torch.ones(100))
    with pytest.warns(KernelWarning, match="tuning.json is ignored"):
        assert step_of(tkw.torch_op(kernel, {STEP: 4}), 100) == 4
    tkw.tune(kernel, *args, subs={STEP: 4}, space={STEP: [16]}, seconds=math.inf)
    assert step_of(tkw.torch_op(kernel, {STEP: 4}), 100) == 16
    assert file.read_text() == text


def test_a_file_of_format_1_is_used_and_added_to(file, monkeypatch):
    shutil.copy(DATA / "format-1.tuning.json", file)
    assert step_of(tkw.torch_op(counting(), {STEP: 4}), 100) == 4
    monkeypatch.setattr(CpuTarget, "machine_name", lambda _: "a CPU")
    assert step_of(tkw.torch_op(counting(), {STEP: 4}), 100) == 16
    tkw.tune(counting(), torch.rand(9), torch.ones(9), subs={STEP: 4}, seconds=0.1)
    assert json.loads(file.read_text())["entries"][:-1] == json.loads(GOOD)["entries"]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"seconds": 0}, "seconds is 0"),
        ({"space": {STEP: 8}}, "space gives STEP 8"),
        ({"space": {M: [8]}}, "M, which has no default"),
    ],
)
def test_wrong_options(options, problem):
    with pytest.raises(OptionError, match=problem):
        tkw.tune(counting(), torch.ones(3), torch.ones(3), subs={STEP: 4}, **options)


def test_waves_fronts(file, tmp_path, monkeypatch):
    config = front.AttentionConfig(1, 2, 64, 64, 16, 16, (tkw.MMAType.F32_16x16x16_F16,) * 2)
    logger = front.TuningLogger(logging.getLogger("tuning"), tmp_path / "schedules")
    choice, seconds = front.tune_attention(config, seconds=5, logger=logger)
    assert json.loads(file.read_text())["entries"][0]["choice"] == choice and seconds > 0
    assert json.loads((tmp_path / "tuning_history.json").read_text()) == logger.history
    calls = []
    timed = front.measure_with_rpd(calls.append, 0, num_warmup=1, num_iterations=2, config=config)
    assert len(calls) == 3
    assert timed.latency_ms * timed.throughput_tflops == pytest.approx(4e-9 * 2 * 64 * 64 * 16)
    monkeypatch.setattr("sys.argv", ["benchmark", "--config", "shapes.json"])
    assert BaseBenchmark().parse().num_iterations == 100
