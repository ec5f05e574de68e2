"""Exported models that keep state, have several entry points, or have external weights."""

import dataclasses
import gc
import json
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import DATA, Function, close, compiled, same
from torch import nn
from torch.export import Dim

from wave_lang import aot
from wave_lang._runtime import host
from wave_lang.errors import ArgumentError, ExportError, LoadError

TOOLS = Path(sys.executable).parent


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(11, 4), nn.Linear(4, 11)
        self.head.weight = self.table.weight
        self.register_buffer("cache", torch.zeros(6, 4), persistent=False)
        self.register_buffer("length", torch.tensor(0))
        self.register_buffer("allowed", torch.arange(11) % 3 > 0)
        self.requires_grad_(False)

    def forward(self, ids):
        self.cache[self.length + torch.arange(ids.shape[0])] = self.table(ids)
        self.length += ids.shape[0]
        return self.head(self.cache.sum(0)) * self.allowed, self.cache


def programs_of(model):
    programs, ids = aot.FxProgramsBuilder(model), torch.tensor([1, 2, 3])

    @programs.export_program(args=(ids,), dynamic_shapes={"ids": {0: Dim("n", max=6)}})
    def feed(decoder, ids):
        return decoder(ids)

    programs.export_program(lambda decoder: decoder.length + 0, name="count")
    return programs


@pytest.fixture(scope="module")
def external(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("decoder"), Decoder()
    aot.externalize_module_parameters(model)
    aot.export(programs_of(model)).compile(folder / "model.vmfb")
    return folder / "model.vmfb"


def check_decoder(loaded, model):
    first = loaded.feed(torch.tensor([5, 7]))
    expected = [x.clone() for x in model(torch.tensor([5, 7]))]
    close(loaded.functions["feed"](ids=torch.tensor([9])), model(torch.tensor([9])))
    close(first, tuple(expected))
    same(loaded.count(), torch.tensor(3))


def test_state_advances_and_is_shared_by_saved_programs(tmp_path):
    model = Decoder()
    assert programs_of(model).save(tmp_path / "programs.json") == 6
    exported = aot.export(aot.FxPrograms.load(tmp_path / "programs.json"))
    loaded = aot.load(exported.compile(None).map_memory())
    check_decoder(loaded, model)
    with pytest.raises(ArgumentError, match="out of range"):
        loaded.feed(torch.tensor([1, 2, 3, 4]))
    close(loaded.feed(torch.tensor([1])), model(torch.tensor([1])))
    with pytest.raises(ArgumentError, match="none is main"):
        loaded()


@pytest.mark.parametrize("name", ["weights.irpa", "weights.safetensors"])
def test_weights_are_swapped_without_compiling(external, tmp_path, name):
    for model in (Decoder(), Decoder()):
        aot.save_module_parameters(tmp_path / name, model)
        data = (tmp_path / name).read_bytes()
        assert data.count(model.head.weight.numpy().tobytes()) == 1
        entries = dict(aot.ParameterArchive(tmp_path / name).items())
        same({key: entry.as_tensor() for key, entry in entries.items()}, dict(model.state_dict()))
        check_decoder(aot.load(external, parameters=tmp_path / name), model)
        assert (tmp_path / name).read_bytes() == data


def test_other_sources_of_weights(external, tmp_path):
    model = Decoder()
    tensors = {key: x.clone() for key, x in model.state_dict().items() if key != "table.weight"}
    safetensors.torch.save_file(tensors, tmp_path / "theirs.safetensors")
    sources = tmp_path / "theirs.safetensors", tensors, {"model": [tensors]}
    for loaded in [aot.load(external, parameters=source) for source in sources]:
        (fresh := Decoder()).load_state_dict(model.state_dict())
        check_decoder(loaded, fresh)
    assert tensors["length"] == 0


def test_other_programs_read_our_files(external, tmp_path):
    model, ids = Decoder(), torch.tensor([4, 1])
    np.save(tmp_path / "ids.npy", ids.numpy())
    for name in ("w.irpa", "w.safetensors"):
        aot.save_module_parameters(tmp_path / name, model)
    same(
        safetensors.torch.load_file(tmp_path / "w.safetensors")["table.weight"], model.table.weight
    )
    expected = model(ids)[0]
    for name in ("w.irpa", "w.safetensors"):
        flags = [f"--parameters=model={name}", "--input=@ids.npy", "--output=@y.npy", "--output="]
        command = [TOOLS / "iree-run-module", f"--module={external}", "--function=feed", *flags]
        subprocess.run(command, check=True, cwd=tmp_path)
        close(torch.from_numpy(np.load(tmp_path / "y.npy")), expected)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda w: None, "are external"),
        (lambda w: {k: x for k, x in w.items() if k != "head.bias"}, "lack 'head.bias'"),
        (lambda w: w | {"head.bias": torch.ones(12)}, r"'head.bias' .* exported as .* \[11\]"),
        (lambda w: w | {"head.bias": torch.ones(11).int()}, "'head.bias' is torch.int32"),
        (lambda w: 3, "of type int"),
    ],
)
def test_wrong_weights_are_named(external, change, problem):
    with pytest.raises(LoadError, match=problem):
        aot.load(external, parameters=change(dict(Decoder().state_dict())))


@pytest.mark.parametrize("name", ["w.irpa", "w.safetensors"])
def test_a_truncated_archive(external, tmp_path, name):
    aot.save_module_parameters(path := tmp_path / name, Decoder())
    data = path.read_bytes()
    for size in (0, 3, 50, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(LoadError, match="truncated, damaged"):
            aot.load(external, parameters=path)


def test_an_archive_holds_any_tensor_and_blobs(tmp_path):
    tensors = {
        "scalar": torch.tensor(2.5).bfloat16(),
        "none": torch.ones(0, 3),
        "é": torch.randn(3, 2).T,
    }
    builder = aot.ParameterArchiveBuilder()
    for name, tensor in tensors.items():
        builder.add_tensor(name, tensor)
    builder.add_blob("notes", b"abc")
    builder.save(tmp_path / "w")
    entries = dict(aot.ParameterArchive(tmp_path / "w.irpa").items())
    notes = entries.pop("notes")
    found = {key: entry.as_tensor() for key, entry in entries.items()}
    assert notes.as_flat_tensor().tolist() == list(b"abc")
    with pytest.raises(ValueError, match="no dtype"):
        notes.as_tensor()
    del entries, notes
    gc.collect()
    same(found, tensors)


def test_a_model_without_data_exports_only_with_external_weights():
    with torch.device("meta"):
        model, x = nn.Linear(3, 2), torch.ones(1, 3)
    with pytest.raises(ExportError, match="meta device"):
        aot.export(model, args=(x,))
    aot.externalize_module_parameters(model, external_scope="mine", prefix="first")
    real, data = nn.Linear(3, 2), aot.export(model, args=(x,)).compile(None).map_memory()
    loaded = aot.load(data, parameters={"mine": real.state_dict(prefix="first.")})
    close(loaded(torch.ones(1, 3)), real(torch.ones(1, 3)).detach())


@dataclasses.dataclass
class Pair:
    total: torch.Tensor
    rows: int


torch.export.register_dataclass(Pair, serialized_type_name="test_state.Pair")


def test_arguments_change_only_if_the_model_changes_them():
    def function(a, b, c, counter, step):
        counter.add_(step)
        total = c + a @ b
        return Pair(total, a.shape[0] * 2), total, c

    rows = Dim("rows")
    args = torch.randn(3, 4), torch.randn(4, 2), torch.randn(3, 2), torch.zeros(2), 5
    loaded = compiled(
        Function(function), *args, shapes=({0: rows}, None, {0: rows}, None, Dim.DYNAMIC)
    )
    a, b, c, counters = torch.randn(5, 4), args[1], torch.randn(5, 2), torch.ones(2, 2)
    before = c.clone()
    pair, total, returned = loaded(a, b, c, counters[:, 0], 7)
    close((pair.total, total, pair.rows), (c + a @ b, c + a @ b, 10))
    same((c, returned, counters), (before, before, torch.tensor([[8.0, 1], [8, 1]])))
    with pytest.raises(ArgumentError, match="shares memory"):
        loaded(a, b, c, c[0], 7)


def test_batch_norm_in_training_keeps_its_statistics():
    model, x = nn.BatchNorm1d(3), torch.randn(4, 3)
    programs = aot.FxProgramsBuilder(model)
    programs.export_program(lambda norm, x: norm(x), args=(x,), name="main")
    programs.export_program(lambda norm: norm.running_var * 1, name="variance")
    loaded = aot.load(aot.export(programs).compile(None).map_memory())
    close((loaded(x), loaded.variance()), (model(x).detach(), model.running_var))


def test_everything_is_freed():
    model, x = nn.Linear(64, 64), torch.ones(2, 64)
    exported = aot.export(model, args=(x,))
    loaded = aot.load(exported.compile(None).map_memory())
    copies = exported._export.module.weights.data.values()
    watched = [weakref.ref(y) for y in (model.weight, x, loaded(x), loaded, *copies)]
    del model, x, exported, loaded, copies
    gc.collect()
    assert len(watched) > 4 and not any(ref() is not None for ref in watched)


def test_the_first_formats_of_programs_archives_and_format_3_still_open():
    """The files were written by the release that brought them in, and are never made again."""
    programs = aot.FxPrograms.load(DATA / "format-1.programs.json").programs
    first, second = (x.target.state_dict["root.weight"] for x in programs.values())
    assert first is second and first.tolist() == [[0, 1], [2, 3]]
    for name in ("format-1.irpa", "format-1.safetensors"):
        assert dict(aot.ParameterArchive(DATA / name).items())["weight"].as_tensor().equal(first)
        if not host.missing_features("x86-64-v2"):
            loaded = aot.load(DATA / "format-3.vmfb", parameters=DATA / name)
            assert [loaded.step(torch.ones(2)).tolist() for _ in "ab"] == [[1, 5], [2, 6]]
            assert loaded.twice(torch.ones(2)).tolist() == [5, 17]


def test_damaged_programs(tmp_path):
    programs_of(Decoder()).save(path := tmp_path / "p.json")
    index = json.loads(path.read_text())
    (tmp_path / "p_count.pt2").write_bytes(b"PK")
    for text, problem in [(index, "damaged"), (index | {"format": 2}, "format 2"), ([], "damaged")]:
        path.write_text(json.dumps(text))
        with pytest.raises(LoadError, match=problem):
            aot.FxPrograms.load(path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_external_weights_are_packed_after_they_are_read_in_a_model_with_state(dtype):
    class Summing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(70, 70), torch.nn.Linear(70, 9))
            self.register_buffer("total", torch.zeros(9), persistent=False)

        def forward(self, x):
            self.total += self.layers(x)
            return self.total + 0

    model, x = Summing().to(dtype), torch.ones(70, dtype=dtype)
    aot.externalize_module_parameters(model)
    loaded = aot.load(aot.export(model, args=(x,)).compile(None).map_memory(), parameters=model)
    for _ in range(2):
        close(loaded(x), model(x).detach(), 2e-2)
