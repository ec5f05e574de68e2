"""What a save does to the file, the FIFO or the device that is there already."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from wave_lang import _files, aot
from wave_lang._cli.main import main


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("name", ["w.irpa", "w.safetensors"])
def test_a_file_keeps_its_mode_and_a_new_one_gets_the_usual(tmp_path, name):
    path, usual = tmp_path / name, tmp_path / "usual"
    usual.touch()
    aot.save_module_parameters(path, nn.Linear(2, 2))
    assert mode_of(path) == mode_of(usual)
    for mode in (0o600, 0o664, 0o444):
        path.chmod(mode)
        os.utime(path, (0, 0))
        aot.save_module_parameters(path, nn.Linear(2, 2))
        assert mode_of(path) == mode and path.stat().st_mtime > 0
    assert sorted(tmp_path.iterdir()) == [usual, path]


def test_nobody_else_can_read_a_draft_and_links_stay(tmp_path):
    (target := tmp_path / "target").touch(0o600)
    (link := tmp_path / "link").symlink_to(target)
    with _files.replacing(link) as draft:
        assert mode_of(draft.parent) == 0o700
        draft.write_text("new")
    assert link.is_symlink() and target.read_text() == "new" and mode_of(target) == 0o600


def test_a_fifo_and_a_terminal_are_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    torch.export.save(torch.export.export(nn.ReLU(), (torch.ones(2),)), tmp_path / "m.pt2")
    assert main(["export", str(tmp_path / "m.pt2"), "-o", str(pipe)]) == 0
    assert aot.load(os.read(reader, 1 << 16))(torch.tensor([-1.0, 2])).tolist() == [0, 2]
    aot.save_module_parameters(pipe, nn.Linear(2, 2))
    assert os.read(reader, 1 << 16).startswith(b"IRPA") and pipe.is_fifo()

    screen, terminal = os.openpty()
    with _files.replacing(device := Path(os.ttyname(terminal))) as draft:
        draft.write_text("shown")
    assert os.read(screen, 5) == b"shown" and device.is_char_device()
    for descriptor in (reader, screen, terminal):
        os.close(descriptor)


def test_a_folder_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(IsADirectoryError, match=tmp_path.name), _files.replacing(tmp_path):
        pytest.fail("it got a draft")


def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    script = """if True:
        import sys
        from wave_lang._files import replacing

        with replacing(sys.argv[1]) as draft:
            draft.write_text("half")
            print(flush=True)
            input()
    """

    def save():
        with _files.replacing(tmp_path / "other") as draft:
            draft.write_text("whole")

    (tmp_path / "old").write_text("old")
    command, pipe = [sys.executable, "-c", script, tmp_path / "old"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as process:
        process.stdout.readline()
        save()
        assert len(list(tmp_path.iterdir())) == 3, "that one is still being written"
        process.kill()
    (foreign := tmp_path / f".wave-lang-draft-{os.getuid()}@another-host@1").mkdir()
    save()
    assert {x.name for x in tmp_path.iterdir()} == {"old", "other", foreign.name}
    os.utime(foreign, (0, 0))
    save()
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {"old": "old", "other": "whole"}
