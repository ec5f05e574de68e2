import errno
import os
import pathlib
import stat

import pytest
import torch
from helpers import N, build, elementwise, output_of, python, run

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang._codegen import iree_compile
from wave_lang._jit.cache import CacheManager, key_of
from wave_lang.errors import OptionError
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
        if path.parent != cache:
            return write(path, data)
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
        from wave_lang._codegen import iree_compile

        if sys.argv[1:]:
            iree_compile.compile_executable = None
        a = torch.ones(9, 40)
        print(run(gemm(), a, a, shape=(9, 9)).mean().item(), "iree.compiler" in sys.modules)
    """
    processes = [python(script, PYTHONHASHSEED=str(seed)) for seed in range(8)]
    assert [output_of(process) for process in processes] == ["40.0 False"] * 8
    assert len(list(cache.iterdir())) == 1
    assert output_of(python(script, "cannot compile")) == "40.0 False"


def test_the_least_recently_used_entries_go_and_nothing_else(cache, monkeypatch):
    monkeypatch.setenv("WAVE_CACHE_MAX_MB", "1")
    manager, keys = CacheManager(), [key_of(str(n)) for n in range(6)]
    cache.mkdir()
    others = ["tuning.json", "mine.kernel", f"{keys[5]}.kernel", ".notes.0123456789abcdef.tmp"]
    for name in others:
        (cache / name).write_text("the user's")
        os.utime(cache / name, (0, 0))
    for age, key in enumerate(keys[:3]):
        manager.store(key, age, bytes(300_000), False)
        os.utime(cache / f"{key}.kernel", (age + 1, age + 1))
    assert manager.load(keys[0], False) == (0, bytes(300_000))
    manager.store(keys[3], 3, bytes(300_000), False)
    manager.store(keys[4], 4, bytes(1 << 20), False)
    assert {x.name for x in cache.iterdir()} == {*others, *(f"{keys[n]}.kernel" for n in (0, 2, 3))}


def test_many_small_entries_stay_below_the_cap(cache, monkeypatch):
    monkeypatch.setenv("WAVE_CACHE_MAX_MB", "1")
    manager = CacheManager()
    for n in range(300):
        manager.store(key_of(str(n)), n, bytes(5000), False)
        assert sum(x.stat().st_size for x in os.scandir(cache)) <= 1 << 20
    assert len(os.listdir(cache)) > 200


def test_a_cap_that_is_no_number(cache, monkeypatch):
    monkeypatch.setenv("WAVE_CACHE_MAX_MB", "2G")
    with pytest.raises(OptionError, match="WAVE_CACHE_MAX_MB is '2G'"):
        scaled()


def test_the_cache_is_private_whatever_the_umask(cache):
    before = os.umask(0)
    try:
        CacheManager().store(key_of(""), 0, b"code", False)
    finally:
        os.umask(before)
    assert [stat.S_IMODE(x.stat().st_mode) for x in (cache, *cache.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize("fault", ["writable", "foreign", "link", "pipe"])
def test_an_entry_that_others_could_have_made_is_not_used(fault, cache, tmp_path, monkeypatch):
    manager, key, elsewhere = CacheManager(), key_of(""), tmp_path / "elsewhere"
    manager.store(key, 0, b"theirs", False)
    (entry,) = cache.iterdir()
    with monkeypatch.context() as patch:
        if fault == "writable":
            entry.chmod(0o620)
        elif fault == "foreign" and os.geteuid() == 0:
            os.chown(entry, 12345, -1)
        elif fault == "foreign":
            patch.setattr(os, "geteuid", lambda: 12345)
        else:
            entry.rename(elsewhere)
            entry.symlink_to(elsewhere) if fault == "link" else os.mkfifo(entry)
        assert manager.load(key, False) is None
    manager.store(key, 1, b"ours", False)
    assert manager.load(key, False) == (1, b"ours")
    assert not elsewhere.exists() or elsewhere.read_bytes().endswith(b"theirs")
