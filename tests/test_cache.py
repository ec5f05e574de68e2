import errno
import pathlib

import pytest
import torch
from helpers import N, build, elementwise, output_of, python, run

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.compiler import iree_compile
from wave_lang.kernel.wave.cache import reset_cache_manager


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WAVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    seen, real = [], iree_compile.compile_executable
    monkeypatch.setattr(iree_compile, "compile_executable", lambda *a: seen.append(a) or real(*a))
    return seen


def scaled(factor=2.0, tile=64, **options):
    @tkw.wave([tkw.WorkgroupConstraint(N, tile, 0)])
    def kernel(x: tkl.Memory[N, tkl.f32], out: tkl.Memory[N, tkl.f32]):
        tkw.write(tkw.read(x) * factor, out)

    return run(build(kernel, dynamic=[N], **options), torch.ones(1), shape=1).item()


def test_anything_that_matters_is_in_the_key(cache, compiles, monkeypatch):
    assert (scaled(), scaled(), len(compiles)) == (2, 2, 1)
    assert (scaled(3.0), len(compiles)) == (3, 2)
    assert (scaled(tile=32), len(compiles)) == (2, 3)
    assert (scaled(func_name="other"), len(compiles)) == (2, 4)
    assert (str(scaled(0.0)), str(scaled(-0.0)), len(compiles)) == ("0.0", "-0.0", 6)
    monkeypatch.setattr(iree_compile, "version", lambda: "next")
    assert (scaled(), len(compiles)) == (2, 7)
    assert len(list(cache.iterdir())) == 7


def test_each_cpu_has_its_own_entry(cache):
    for cpu in ("x86-64-v3", "x86-64-v2", "x86-64-v3"):
        build(elementwise(tkw.exp, tkl.f32, tkl.f32), dynamic=[N], target_cpu=cpu)
    assert len(list(cache.iterdir())) == 2


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:-500] + b"\xff" + b[-499:]]
)
def test_a_damaged_entry_is_replaced(damage, cache, compiles):
    scaled()
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        reset_cache_manager()
        assert (scaled(), len(compiles)) == (2, 2)


def test_a_folder_that_cannot_be_made_is_done_without(cache):
    cache.write_text("a file is in the way")
    assert scaled() == 2
    assert cache.read_text() == "a file is in the way"


def test_a_full_disk_leaves_nothing_behind(cache, monkeypatch):
    def write_half(path, data, write=pathlib.Path.write_bytes):
        write(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pathlib.Path, "write_bytes", write_half)
    assert scaled() == 2
    assert list(cache.iterdir()) == []


def test_the_cache_can_be_turned_off(cache, compiles, monkeypatch):
    monkeypatch.setenv("WAVE_CACHE_ON", "0")
    assert (scaled(), scaled(), len(compiles), cache.exists()) == (2, 2, 2, False)


def test_eight_processes_fill_one_cache_and_a_ninth_only_reads_it(cache):
    script = """
        import sys, torch
        from helpers import gemm, run
        from wave_lang.compiler import iree_compile

        if sys.argv[1:]:
            iree_compile.compile_executable = None
        a = torch.ones(9, 40)
        print(run(gemm(), a, a, shape=(9, 9)).mean().item(), "iree.compiler" in sys.modules)
    """
    processes = [python(script, PYTHONHASHSEED=str(seed)) for seed in range(8)]
    assert [output_of(process) for process in processes] == ["40.0 False"] * 8
    assert len(list(cache.iterdir())) == 1
    assert output_of(python(script, "cannot compile")) == "40.0 False"
