"""The bundle's models, made small, as its runner takes them."""

import importlib
from functools import partial

import pytest
import torch
from helpers import ROOT, output_of, python
from torch import nn

from wave_lang import aot

SMALL = {
    "MiniLM": ((50, 32, 2, 1), (2, 16)),
    "ResNet-50": ((8, (1, 1)), (2, 16)),
    "SmolLM2": ((50, 48, 3, 1), (1, 16)),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", SMALL)
def test_a_model_is_checked_and_timed_alone_and_in_a_graph(name, gpu, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "bundle")
    builder, runner, models = map(importlib.import_module, ["build", "main", "architectures"])
    kind, (sizes, inputs) = models.MODELS[name], SMALL[name]
    example = kind.example

    def captured(function):
        with gpu.capture() as replay:
            return replay, function()

    monkeypatch.setitem(models.MODELS, name, partial(kind, *sizes))
    monkeypatch.setattr(kind, "example", lambda model: example(model, *inputs))
    builder.save_model(name, ["sm_89"], tmp_path / name)
    monkeypatch.setattr(kind, "example", lambda model: map(gpu.tensor, example(model, *inputs)))
    monkeypatch.setattr(runner, "captured", captured)
    monkeypatch.setattr(runner, "seconds", lambda function, *_: [function(), 1][1])
    with torch.no_grad():
        rows = runner.run_model({"name": name}, tmp_path / f"{name}.sm_89", "cpu", 1)
    assert [row.ratio for row in rows] == [1, 1] and "CUDA graphs" in rows[1].work


def test_a_model_needs_only_pytorch_and_numpy(tmp_path):
    aot.externalize_module_parameters(layer := nn.Linear(4, 4).half())
    exported = aot.export(layer, args=(torch.ones(2, 4).half(),))
    exported.compile(tmp_path / "model", target="sm_89", verify=False)
    source = """
        import sys
        for name in ("iree", "safetensors", "ml_dtypes", "wave_lang._runtime._native"):
            sys.modules[name] = None
        import mock_gpu, pytest, torch
        from wave_lang._runtime.model import load

        gpu, layer = mock_gpu.plug_in(pytest.MonkeyPatch()), torch.nn.Linear(4, 4).half()
        x = gpu.tensor(torch.ones(2, 4).half())
        loaded = load(sys.argv[1], parameters=layer.state_dict())
        print(torch.allclose(loaded(x), layer(x), atol=2e-3))
    """
    assert output_of(python(source, tmp_path / "model")) == "True"
