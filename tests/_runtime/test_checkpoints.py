"""External weights: the files that they come from, their checks, and the model's own copy."""

import json
import os
import struct
import threading
from pathlib import Path

import gguf
import pytest
import torch
from helpers import close, output_of, python, same
from safetensors.torch import load_file, save_file
from torch import nn

from wave_lang import aot
from wave_lang._cli.main import main
from wave_lang.errors import ArgumentError, LoadError, OptionError

IDS, TYPES = torch.tensor([7, 90]), gguf.GGMLQuantizationType


def new_model(dtype=torch.float32):
    """The table is read in place, and the layer's weight is packed."""
    return nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 64)).to(dtype).requires_grad_(False)


def exported(model):
    aot.externalize_module_parameters(model)
    return bytes(aot.export(model, args=(IDS,)).compile(None).map_memory())


@pytest.fixture(scope="module")
def vmfb():
    return exported(new_model())


def write_gguf(path, tensors, types=(), **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    for name, x in tensors.items():
        if x.dtype == torch.bfloat16:
            writer.add_tensor(name, x.view(torch.uint8).numpy(), raw_dtype=TYPES.BF16)
        else:
            writer.add_tensor(name, x.contiguous().numpy(), raw_dtype=dict(types).get(name))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_shards(folder, tensors):
    places = {name: f"model-0000{int(name[0]) + 1}-of-00002.safetensors" for name in tensors}
    for shard in set(places.values()):
        save_file(
            {k: x.contiguous() for k, x in tensors.items() if places[k] == shard}, folder / shard
        )
    (index := folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": places})
    )
    return index


def write(form, folder, tensors):
    if form == "gguf":
        return write_gguf(folder / "w.gguf", tensors)
    if form == "shards":
        return write_shards(folder, tensors)
    builder = aot.ParameterArchiveBuilder()
    for name, x in tensors.items():
        builder.add_tensor(name, x)
    builder.save(folder / f"w.{form}")
    return folder / f"w.{form}"


FORMS = ["irpa", "safetensors", "gguf", "shards"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("opened", [Path, aot.ParameterArchive, lambda path: path.parent])
def test_a_model_outlives_its_file(vmfb, tmp_path, form, opened):
    model = new_model()
    loaded = aot.load(vmfb, parameters=opened(write(form, tmp_path, model.state_dict())))
    for change in (lambda x: bytes(len(x)), lambda x: b""):
        for path in tmp_path.iterdir():
            path.write_bytes(change(path.read_bytes()))
        close(loaded(IDS), model(IDS))


def test_a_model_outlives_changes_to_its_module_also_after_a_fork(vmfb, tmp_path):
    (tmp_path / "model.vmfb").write_bytes(vmfb)
    script = """
        import os, sys, torch
        from test_checkpoints import IDS, aot, new_model

        torch.set_num_threads(1)
        os.chdir(sys.argv[1])
        model = new_model()
        expected = model(IDS)
        aot.save_module_parameters("w.irpa", model)
        (builder := aot.ParameterArchiveBuilder()).add_module(model)
        sources = model, model.state_dict(), builder, "w.irpa"
        loaded = [aot.load("model.vmfb", parameters=source) for source in sources]
        for weight in model.parameters():
            weight += 1
        os.truncate("w.irpa", 0)
        if child := os.fork():
            os.waitpid(child, 0)
        print(*(torch.allclose(x(IDS), expected, atol=1e-4) for x in loaded), flush=True)
        os._exit(0)
    """
    assert (
        output_of(python(script, tmp_path, PYTHONPATH=[Path(__file__).parent])).split()
        == ["True"] * 8
    )


def test_an_archive_that_is_truncated_before_the_load(vmfb, tmp_path):
    archive = aot.ParameterArchive(path := write("irpa", tmp_path, new_model().state_dict()))
    os.truncate(path, 0)
    with pytest.raises(LoadError, match="has been truncated"):
        aot.load(vmfb, parameters=archive)


def test_without_a_folder_for_the_copy_it_stays_in_memory(vmfb, tmp_path, monkeypatch, caplog):
    model = new_model()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    close(aot.load(vmfb, parameters=model)(IDS), model(IDS))
    assert "stays in memory" in caplog.text


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("change", "problem"),
    [(torch.t, r"shape \[32, 64\]"), (torch.Tensor.int, "int32"), (torch.flatten, r"\[2048\]")],
)
def test_a_weight_of_the_right_size_and_the_wrong_type(vmfb, tmp_path, form, change, problem):
    tensors = new_model().state_dict()
    tensors["1.weight"] = change(tensors["1.weight"])
    with pytest.raises(LoadError, match=rf"'1.weight' is .*{problem}.* but was exported"):
        aot.load(vmfb, parameters=write(form, tmp_path, tensors))


def test_bf16_in_gguf(tmp_path):
    data, tensors = exported(model := new_model(torch.bfloat16)), model.state_dict()
    close(aot.load(data, parameters=write("gguf", tmp_path, tensors))(IDS), model(IDS), 0.03)
    with pytest.raises(LoadError, match=r"is torch\.float16"):
        aot.load(
            data, parameters=write("gguf", tmp_path, {k: x.half() for k, x in tensors.items()})
        )


@pytest.mark.parametrize("kind", [TYPES.Q8_0, TYPES.Q4_0, TYPES.Q5_1])
def test_quantised_gguf_tensors_are_dequantised(vmfb, tmp_path, kind):
    model = new_model()
    tensors, types = model.state_dict(), dict.fromkeys(["0.weight", "1.weight"], kind)
    for name in types:
        blocks = gguf.quantize(tensors[name].numpy(), kind)
        tensors[name].copy_(torch.from_numpy(gguf.dequantize(blocks, kind)))
        tensors[name] = torch.from_numpy(blocks)
    path = write_gguf(tmp_path / "w.gguf", tensors, types)
    close(aot.load(vmfb, parameters=path)(IDS), model(IDS))
    with pytest.raises(ArgumentError, match=kind.name):
        dict(aot.ParameterArchive(path).items())["0.weight"].as_tensor()


def test_gguf_that_cannot_be_read_is_refused_by_name(vmfb, tmp_path):
    path, model = tmp_path / "w.gguf", new_model()
    blocks = torch.zeros(64, gguf.GGML_QUANT_SIZES[TYPES.Q8_1][1], dtype=torch.uint8)
    write_gguf(path, model.state_dict() | {"1.weight": blocks}, {"1.weight": TYPES.Q8_1})
    with pytest.raises(LoadError, match=r"'1\.weight' is quantised as Q8_1"):
        aot.load(vmfb, parameters=path)
    write_gguf(path, model.state_dict(), endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(LoadError, match="big-endian"):
        aot.load(vmfb, parameters=path)

    data = write_gguf(path, model.state_dict() | {"unused": torch.ones(64)}).read_bytes()
    as_f32, as_newer = (struct.pack("<IQI", 1, 64, kind) for kind in (0, 999))
    path.write_bytes(data.replace(b"unused" + as_f32, b"unused" + as_newer))
    close(aot.load(vmfb, parameters=path)(IDS), model(IDS))
    path.write_bytes(data.replace(b"1.bias" + as_f32, b"1.bias" + as_newer))
    with pytest.raises(LoadError, match=r"'1\.bias' is GGML type 999"):
        aot.load(vmfb, parameters=path)
    for size in (4, 30, 100, len(data) - 40):
        path.write_bytes(data[:size])
        with pytest.raises(LoadError, match="truncated"):
            aot.load(vmfb, parameters=path)


def test_unused_tensors_of_newer_dtypes(vmfb, tmp_path):
    model, raw = new_model(), torch.arange(6, dtype=torch.uint8)
    dtypes = torch.float8_e8m0fnu, torch.float4_e2m1fn_x2, torch.float8_e4m3fnuz, torch.bool
    unused = {str(dtype): raw.clone().view(dtype) for dtype in dtypes} | {"none": torch.ones(0)}
    save_file(model.state_dict() | unused, path := tmp_path / "w.safetensors")
    close(aot.load(vmfb, parameters=path)(IDS), model(IDS))
    entries = dict(aot.ParameterArchive(path).items())
    for dtype in dtypes:
        same(entries[str(dtype)].as_flat_tensor(), raw)


def test_the_index_says_which_shard_has_a_weight(vmfb, tmp_path, capsys):
    index = write_shards(tmp_path, (model := new_model()).state_dict())
    first, second = sorted(tmp_path.glob("*.safetensors"))
    save_file(load_file(second) | {"0.weight": torch.zeros(100, 32)}, second)
    text = index.read_text()
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        index.write_text(text, encoding)
        close(aot.load(vmfb, parameters=index)(IDS), model(IDS))
    (tmp_path / "model.vmfb").write_bytes(vmfb)
    assert main(["inspect", str(tmp_path)]) == 0
    assert "1.weight: float32[64, 32]" in capsys.readouterr().out
    bench = ["bench", str(tmp_path / "model.vmfb"), "--parameters", str(index), "--runs=1"]
    assert main([*bench, "--profile"]) == 0
    for changed, problem in [
        (text[:-5], "not JSON"),
        ("{}", "no weight_map"),
        (text.replace(first.name, "gone.safetensors"), "'gone.safetensors', which is missing"),
        (text.replace(second.name, first.name), "which lacks it"),
        (text.replace(first.name, f"../{first.name}"), "not a file in its folder"),
    ]:
        index.write_text(changed)
        with pytest.raises(LoadError, match=problem):
            aot.load(vmfb, parameters=tmp_path)
    index.unlink()
    with pytest.raises(LoadError, match="several files"):
        aot.load(vmfb, parameters=tmp_path)


def test_weights_come_through_a_fifo(vmfb, tmp_path):
    model = new_model()
    os.mkfifo(path := tmp_path / "w.safetensors")
    threading.Thread(target=aot.save_module_parameters, args=(path, model), daemon=True).start()
    close(aot.load(vmfb, parameters=path)(IDS), model(IDS))


@pytest.mark.parametrize("form", FORMS)
def test_an_archives_access(tmp_path, form):
    path = write(form, tmp_path, {"0": torch.ones(3)})
    for options, expected in [({}, 1), ({"mmap": False}, 1), ({"writable": True}, 5)]:
        aot.ParameterArchive(path, **options).items()[0][1].as_tensor().fill_(5)
        assert aot.ParameterArchive(path).items()[0][1].as_tensor().tolist() == [expected] * 3
    with pytest.raises(OptionError, match="readable"):
        aot.ParameterArchive().load(path, readable=False)
