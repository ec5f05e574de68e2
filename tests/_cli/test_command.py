"""The `wave-lang` command."""

import os
import re
import signal
import subprocess
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import close
from safetensors.torch import load_file, save_file
from torch.export import Dim

from wave_lang import aot
from wave_lang._cli.main import main


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Linear(4, 3).requires_grad_(False)
    shapes = ({0: Dim("n", max=50)},)
    torch.export.save(
        torch.export.export(model, (torch.ones(2, 4),), dynamic_shapes=shapes), "net.pt2"
    )
    return model


def test_export_inspect_and_bench(model, capsys):
    assert main(["export", "net.pt2", "--parameters", "net.irpa"]) == 0
    x = torch.randn(9, 4)
    close(aot.load("net.vmfb", parameters="net.irpa")(x), model(x))
    assert main(["inspect", "net.vmfb"]) == main(["inspect", "net.irpa"]) == 0
    bench = ["bench", "net.vmfb", "--parameters", "net.irpa", "--size"]
    assert main([*bench, "input.0=7"]) == 0
    printed = capsys.readouterr().out
    for part in (
        "input: float32[n0, 4]",
        "to 50",
        "weight: float32[3, 4]",
        "input=[7, 4]",
        "  layers\n",
        "median",
    ):
        assert part in printed
    for wrong, problem in [("input.0=51", "at most 50"), ("x.0=1", "choose among input.0")]:
        assert main([*bench, wrong]) == 1
        assert problem in capsys.readouterr().err


def test_a_hugging_face_model(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=30,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    model.save_pretrained(tmp_path / "tiny")
    assert main(["export", str(tmp_path / "tiny"), "-o", str(tmp_path / "tiny.vmfb")]) == 0
    loaded = aot.load(tmp_path / "tiny.vmfb")
    for shape in ((1, 1), (3, 13)):
        inputs = {"input_ids": torch.randint(30, shape), "attention_mask": torch.ones(shape).long()}
        close(loaded(**inputs)["logits"], model(**inputs).logits)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_bad_input_leaves_every_file_as_it_was(model, capsys):
    Path("old.vmfb").write_text("old")
    Path("cut.pt2").write_bytes(Path("net.pt2").read_bytes()[:500])
    with zipfile.ZipFile("net.pt2") as good, zipfile.ZipFile("trap.pt2", "w") as bad:
        for name in good.namelist():
            with bad.open(name, "w") as file:
                torch.save(Trap(), file) if "sample_inputs" in name else file.write(good.read(name))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for arguments, problem in [
        ("export cut.pt2 -o old.vmfb", "cannot be read"),
        ("export trap.pt2 -o old.vmfb", "cannot be read"),
        ("export absent.pt2", "No such file"),
        ("export net.pt2 -o net.pt2", "the same"),
        ("export net.pt2 -o nowhere/x.vmfb", "nowhere/x.vmfb"),
        ("export net.pt2 --target-cpu z80", "target_cpu is 'z80'"),
        ("inspect old.vmfb", "not a VMFB"),
    ]:
        assert main(arguments.split()) == 1
        assert problem in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_interrupt_leaves_nothing_behind(model, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    command = [
        Path(sys.executable).with_name("wave-lang"),
        "export",
        "net.pt2",
        "--parameters",
        "w.irpa",
    ]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, env=os.environ | {"TMPDIR": str(scratch)}
    ) as process:
        next(line for line in process.stderr if b"Compiling" in line)
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().strip() == b"wave-lang: interrupted"
    assert process.returncode == 130
    assert os.listdir() == ["net.pt2"] and not [x for x in scratch.rglob("*") if x.is_file()]


def test_the_profile_names_the_models_layers(tmp_path, capsys):
    layers = {"norm": torch.nn.LayerNorm(64)}
    layers |= {name: torch.nn.Linear(64, 64) for name in ("first", "second")}
    model = torch.nn.Sequential(OrderedDict(**layers, last=torch.nn.AvgPool1d(2)))
    aot.export(model, args=(torch.ones(9, 64),)).compile(path := tmp_path / "model.vmfb")
    assert main(["bench", str(path), "--profile", "--runs", "3"]) == 0
    rows = re.findall(r"^ +[\d.]+ +([\d.]+)  (\w+) .*?(\S+)$", capsys.readouterr().out, re.M)
    named = {(kind, layer) for _, kind, layer in rows}
    assert named >= {("rows", "norm"), ("linear", "first"), ("linear", "second")}
    assert ("elementwise", "second)") in named


class Scaled(torch.nn.Module):
    def forward(self, x, total, count):
        total += x.sum(0)
        return {"rows": x[1:] * count, "flat": [x.flatten()]}


def test_run_reads_and_writes_each_kind_of_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    x, shapes = torch.randn(5, 3), ({0: Dim("n", min=3)}, None, Dim.DYNAMIC)
    aot.export(Scaled(), args=(x, torch.ones(3), 4), dynamic_shapes=shapes).compile("m.vmfb")
    assert main(["inspect", "m.vmfb"]) == 0
    printed = capsys.readouterr().out
    assert "rows: float32[n0 - 1, 3]" in printed and "flat.0: float32[3 * n0]" in printed

    np.save("x.npy", x)
    np.save("total.npy", np.ones(3, "f4"))
    np.savez("all.npz", x=x, total=np.ones(3, "f4"), count=7)
    save_file({"total": torch.ones(3), "x": x}, "both.safetensors")
    expected = {"rows": x[1:] * 7, "flat.0": x.flatten(), "changed.total": 1 + x.sum(0)}
    for inputs in ("x.npy total.npy 7", "total=total.npy x.npy count=7", "all.npz"):
        assert main(["run", "m.vmfb", *inputs.split(), "-o", "out.npz"]) == 0
        close({key: torch.from_numpy(y) for key, y in np.load("out.npz").items()}, expected)
    assert main(["run", "m.vmfb", "-o", "out.safetensors", "both.safetensors", "7"]) == 0
    close(load_file("out.safetensors"), expected)

    np.save("objects.npy", np.array([Trap()]))
    Path("cut.npz").write_bytes(Path("all.npz").read_bytes()[:300])
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for arguments, problem in [
        ("x.npy total.npy -o out.npz", "'count' is missing"),
        ("all.npz x.npy -o out.npz", "got more"),
        ("all.npz y=x.npy -o out.npz", "'y' is repeated, or is no argument"),
        ("total.npy x.npy 7 -o out.npz", "argument 'x' has shape (3,)"),
        ("objects.npy total.npy 7 -o out.npz", "holds no plain arrays"),
        ("cut.npz -o out.npz", "truncated"),
        ("all.npz -o out.npy", "holds one array, and there are 3"),
        ("all.npz -o out.txt", "--output is"),
    ]:
        assert main(["run", "m.vmfb", *arguments.split()]) == 1
        assert problem in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
