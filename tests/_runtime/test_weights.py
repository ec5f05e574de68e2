"""Weights are prepared once, stored once, and stay as narrow as they are."""

import os
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, close, compiled
from torch import nn
from torch.export import Dim

from wave_lang import aot
from wave_lang.errors import ExportError, OptionError


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(3001, 128), nn.Linear(128, 3001, bias=False)
        self.head.weight = self.table.weight
        self.q, self.k, self.mix = nn.Linear(128, 128), nn.Linear(128, 128), nn.Conv1d(128, 128, 3)
        nn.init.normal_(self.table.weight, std=0.1)

    def forward(self, ids):
        x = self.mix(self.table(ids).mT).mT
        q, k = (f(x).unflatten(-1, (2, 64)).transpose(1, 2) for f in (self.q, self.k))
        return self.head(F.scaled_dot_product_attention(q, k, k).transpose(1, 2).flatten(2))


IDS = torch.arange(2989, 3001).view(2, 6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
@pytest.mark.sampled(2)
def test_the_file_holds_each_weight_once(dtype, tolerance):
    model = Tied().to(dtype).requires_grad_(False)
    data = aot.export(model, args=(IDS,)).compile(None).map_memory()
    assert len(data) < 1.3 * sum(x.nbytes for x in model.parameters())
    loaded = aot.load(data)
    close(loaded(IDS), model(IDS), tolerance)
    with pytest.raises(ValueError, match="embedding in 'table' is out of range for size 3001"):
        loaded(IDS + 1)


@pytest.mark.parametrize("weight_dtype", [None, torch.int8])
def test_external_weights_are_prepared_at_load(weight_dtype, tmp_path):
    with torch.device("meta"):
        outline = Tied()
    aot.externalize_module_parameters(outline)
    exported = aot.export(outline, args=(IDS.to("meta"),), weight_dtype=weight_dtype)
    exported.compile(path := tmp_path / "model.vmfb")
    assert b"_pack_" in path.read_bytes()
    for name in ("first.irpa", "second.safetensors"):
        model = Tied().requires_grad_(False)
        aot.save_module_parameters(tmp_path / name, model)
        loaded = aot.load(path, parameters=tmp_path / name)
        close(loaded(IDS), model(IDS), 5e-3 if weight_dtype else 1e-4)


def test_int8_weights_are_rounded_by_row():
    layer, x = nn.Linear(500, 1000).requires_grad_(False), torch.randn(7, 500)
    layer.weight[0] = 0
    layer.weight[1] *= 1000
    exported = aot.export(
        layer, args=(x,), dynamic_shapes=({0: Dim.DYNAMIC},), weight_dtype=torch.int8
    )
    data = exported.compile(None).map_memory()
    assert len(data) < 0.3 * layer.weight.nbytes
    scales = (layer.weight.abs().amax(1, keepdim=True) / 127).clamp(min=1e-30)
    rounded = (layer.weight / scales).round() * scales
    for rows in (x, x[:1]):
        close(aot.load(data)(rows), F.linear(rows, rounded, layer.bias), 1e-3)
    with pytest.raises(OptionError, match=r"weight_dtype is torch\.int32\s.*torch\.int8"):
        aot.export(layer, args=(x,), weight_dtype=torch.int32)


def test_a_weight_that_another_entry_point_changes_is_not_prepared_once():
    model, ids = Tied().requires_grad_(False), IDS[:1]
    programs = aot.FxProgramsBuilder(model)

    @programs.export_program(args=(ids,))
    def run(model, ids):
        return model(ids)

    def double(model):
        for layer in (model.k, model.mix):
            layer.weight.mul_(2)

    with pytest.raises(ExportError, match="changes a tensor that it holds under two names"):
        programs.export_program(lambda model: model.table.weight.mul_(2))
    programs.export_program(double)
    loaded = aot.load(aot.export(programs).compile(None).map_memory())
    loaded.double()
    double(model)
    close(loaded.run(ids), model(ids))


def test_large_results_are_the_callers_own_and_memory_does_not_grow():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    layer = nn.Linear(8, 1 << 12).requires_grad_(False)
    model, x = (
        Function(lambda f, x: (f(x), x.sum() + f.bias.expand(80, -1)) * 2, layer),
        torch.randn(80, 8),
    )
    loaded = compiled(model, x)
    first = loaded(x)
    for result in loaded(x + 1)[:2]:
        result.zero_()
    first[2].zero_()
    close(first[:2], model(x)[:2])
    before = resident()
    for _ in range(500):
        loaded(x)
    assert resident() - before < 30 << 20
    del loaded
    close(first[:2], model(x)[:2])


def test_tags_are_pickled_by_their_public_names():
    model = nn.Linear(2, 2)
    aot.externalize_module_parameters(model, external_scope="own")
    aot.DeviceTensorTrait(1).set(model.bias)
    data = pickle.dumps(model)
    assert b"wave_lang.aot.tensor_traits" in data and b"wave_lang._" not in data
    bias = pickle.loads(data).bias
    assert aot.ExternalTensorTrait.get(bias) == aot.ExternalTensorTrait("own", "bias")
    assert aot.DeviceTensorTrait.get(bias).ordinal == 1
