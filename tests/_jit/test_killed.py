"""A process that is killed midway spoils nothing, and the next one clears up after it."""

import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from helpers import Function, N, adder, build, output_of, python, run, same

from wave_lang import aot
from wave_lang._files import scratch_folder
from wave_lang.errors import CompileError
from wave_lang.kernel.wave.cache import reset_cache_manager


@pytest.fixture
def folders(tmp_path, monkeypatch):
    cache, scratch = tmp_path / "cache", tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("WAVE_CACHE_DIR", str(cache))
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return cache, scratch


def test_killed_in_a_compile_and_in_a_write_to_the_cache(folders):
    script = """
        import os, pathlib, signal, subprocess
        from helpers import N, adder, build

        def die_compiling(command, **options):
            subprocess.Popen(command, env=options["env"])
            os.killpg(0, signal.SIGKILL)

        def die_writing(path, data, write=pathlib.Path.write_bytes):
            is_entry = ".kernel" in path.name
            write(path, data[: len(data) // 2] if is_entry else data)
            if is_entry:
                os.killpg(0, signal.SIGKILL)

        for patch in (pathlib.Path, "write_bytes", die_writing), (subprocess, "run", die_compiling):
            if not (child := os.fork()):
                os.setpgid(0, 0)
                setattr(*patch)
                build(adder((N,)), subs={N: 3})
                os._exit(0)
            print(os.waitpid(child, 0)[1])
    """
    assert output_of(python(script)).split() == ["9", "9"]
    cache, scratch = folders
    (draft,) = cache.iterdir()
    assert draft.suffix == ".tmp" and list(scratch.rglob("*.mlir"))

    x = torch.ones(3)
    same(run(build(adder((N,)), subs={N: 3}), x, x, shape=3), x + x)
    assert draft.exists(), "for all that anyone knows, it is still being written"
    assert not list(scratch.glob("wave-lang*"))
    os.utime(draft, (0, 0))
    reset_cache_manager()
    build(adder((N,)), subs={N: 4})
    assert [path.suffix for path in cache.iterdir()] == [".kernel"] * 2


def test_scratch_that_is_in_use_stays(folders):
    with scratch_folder() as first, scratch_folder() as second:
        assert first.is_dir() and second.is_dir()
    assert not list(folders[1].iterdir())


def test_a_killed_compiler_is_an_error_and_can_be_tried_again(folders, tmp_path, monkeypatch):
    class Doomed(subprocess.Popen):
        def __init__(self, command, **options):
            super().__init__(command, **options)
            if Path(command[0]).name == "iree-compile":
                self.send_signal(signal.SIGKILL)

    x, kernel, model = torch.ones(3), adder((N,)), tmp_path / "model.vmfb"
    model.write_text("the last export")
    exported = aot.export(Function(torch.neg), args=(x,))
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", Doomed)
        for attempt in (lambda: run(kernel, x, x, shape=3), lambda: exported.compile(model)):
            with pytest.raises(CompileError, match="killed by SIGKILL"):
                attempt()
    assert model.read_text() == "the last export"
    assert not [*tmp_path.glob(".*"), *folders[1].glob("wave-lang*")]
    same(run(kernel, x, x, shape=3), x + x)
