"""Options that save files, time a call or replace the code."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import M, N, adder, build, run, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang._runtime import host
from wave_lang.kernel.wave import cache
from wave_lang.kernel.wave.wave_sim import wave_sim


@tkw.wave()
def add_to(x: tkl.Memory[M, tkl.f32], factor: tkl.f32, out: tkl.Memory[M, tkl.f32]):
    tkw.write(tkw.read(out) + tkw.read(x) * factor, out)


def test_a_timed_call_updates_the_callers_tensor_once(tmp_path, target):
    options = {"benchmark_batch_size": 4, "benchmark_repetitions": 3}
    path, out = tmp_path / "times.json", torch.ones(3)
    kernel = build(add_to, target, {M: 3}, run_bench=True, benchmark_results_file=path, **options)
    for expected in (3, 5):
        kernel(torch.ones(3), 2.0, out)
        assert out.tolist() == [expected] * 3
        assert len(json.loads(path.read_text())["repetitions"]) == 3
        path.unlink()


def test_the_vmfb_runs_under_irees_own_tool(tmp_path):
    build(add_to, dynamic=[M], create_vmfb_file=tmp_path / "k.vmfb", func_name="entry")
    tool = Path(sys.executable).with_name("iree-run-module")
    inputs = (f"--input={text}" for text in ("2xf32=1 2", "0.5", "2xf32=10 20"))
    command = [tool, f"--module={tmp_path}/k.vmfb", "--device=local-task", "--function=entry"]
    assert "2xf32=10.5 21" in subprocess.check_output([*command, *inputs], text=True)


@pytest.mark.parametrize("cpu", ["x86-64-v2", "x86-64-v4"])
def test_the_vmfb_starts_only_on_a_cpu_that_has_its_instructions(cpu, tmp_path):
    build(adder([N]), subs={N: 64}, create_vmfb_file=tmp_path / "k.vmfb", target_cpu=cpu)
    command = [Path(sys.executable).with_name("iree-run-module"), f"--module={tmp_path}/k.vmfb"]
    command += ["--function=binary", *["--input=64xf32=1"] * 3]
    done = subprocess.run(command, capture_output=True, text=True)
    if not host.missing_features(cpu):
        assert "=2 2" in done.stdout
    else:
        assert done.returncode > 0
        assert "this CPU lacks" in done.stderr or host.best_cpu() == "aarch64"


def test_dumps(tmp_path):
    folders = {name: tmp_path / name for name in ("dump_binaries", "dump_intermediates")}
    build(add_to, dynamic=[M], dump_schedule=tmp_path / "stages", **folders)
    assert (folders["dump_binaries"] / "add_to.so").read_bytes().startswith(b"\x7fELF")
    assert {".ll", ".s"} <= {path.suffix for path in folders["dump_intermediates"].iterdir()}
    assert "write out" in (tmp_path / "stages").read_text()


def test_edited_mlir_is_what_runs():
    text = build(adder([N]), subs={N: 3}).asm.replace("arith.addf", "arith.mulf")
    x = torch.tensor([1.0, 3, 4])
    same(run(build(adder([N]), subs={N: 3}, override_mlir=text), x, x, shape=3), x * x)


def test_the_cache_manager_counts_and_keeps_the_latest(tmp_path, monkeypatch):
    monkeypatch.setenv("WAVE_CACHE_LIMIT", "1")
    monkeypatch.setattr("wave_lang._jit.cache._manager", None)
    cache.reset_cache_manager(tmp_path)
    for size in (1, 2, 1):
        build(add_to, subs={M: size})
    manager = cache.get_cache_manager()
    assert (manager.cache_misses, manager.cache_hits, len(manager.session_cache)) == (2, 1, 1)
    assert cache.is_cache_enabled() and len(list(tmp_path.iterdir())) == 2


def test_wave_sim_needs_no_values_for_tiles_or_hints():
    vector = tkl.Memory[M, tkl.sym.ADDRESS_SPACE, tkl.f32]

    @wave_sim([tkw.WorkgroupConstraint(M, tkl.sym.BLOCK_M, 0)])
    def kernel(x: vector, out: vector):
        tkw.write(-tkw.read(x, elements_per_thread=tkl.sym.ELEMENTS), out)

    same(run(kernel, torch.ones(100), shape=100), -torch.ones(100))
