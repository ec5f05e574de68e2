"""What loading and calling refuse, and how they say so."""

import dataclasses
import json
import os
import pickle
import zipfile

import iree.runtime as rt
import pytest
import torch
from helpers import Function, compiled, same
from torch import nn
from torch.export import Dim

from wave_lang import aot
from wave_lang._runtime import failures
from wave_lang._turbine.launchable import _compile
from wave_lang.errors import ArgumentError, LaunchError, LoadError
from wave_lang.runtime import Launchable


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


torch.export.register_dataclass(Batch, serialized_type_name="test_loading.Batch")


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def saved_programs(folder, function=lambda model, x: model(x), example=None):
    programs = aot.FxProgramsBuilder(model := nn.Linear(2, 2))
    programs.export_program(function, args=(example or torch.ones(2),), name="main")
    programs.save(folder / "p.json")
    return model


def rewrite(path, changes):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    root = next(iter(members)).partition("/")[0]
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (members | {f"{root}/{k}": x for k, x in changes.items()}).items():
            archive.writestr(name, data)


@pytest.mark.parametrize("place", ["examples", "legacy", "weight_9", "tensor_9", "opaque_obj_0"])
def test_programs_unpickle_nothing_unless_asked(tmp_path, place):
    saved_programs(tmp_path)
    torch.save(payload := MakesFolder(tmp_path / "ran"), tmp_path / "payload")
    data = pickle.dumps(payload) if "obj" in place else (tmp_path / "payload").read_bytes()
    entry = {"path_name": place, "is_param": False, "use_pickle": True, "tensor_meta": None}
    kind = "weights" if place == "weight_9" else "constants"
    listed = {
        f"data/{kind}/{place}": data,
        f"data/{kind}/model_{kind}_config.json": json.dumps({"config": {"x": entry}}),
    }
    named = {"examples": "data/sample_inputs/model.pt", "legacy": "data/weights/model.pt"}
    rewrite(tmp_path / "p_main.pt2", {named[place]: data} if place in named else listed)
    with pytest.raises(LoadError, match="pickled objects"):
        aot.FxPrograms.load(tmp_path / "p.json")
    assert not (tmp_path / "ran").exists()
    if place == "tensor_9":
        assert aot.FxPrograms.load(tmp_path / "p.json", weights_only=False).programs
        assert (tmp_path / "ran").exists()


def test_programs_whose_examples_are_dataclasses_open(tmp_path):
    model = saved_programs(tmp_path, lambda model, batch: model(batch.x), Batch(torch.ones(2)))
    exported, x = aot.export(aot.FxPrograms.load(tmp_path / "p.json")), torch.randn(2)
    torch.testing.assert_close(aot.load(exported.compile(None).map_memory())(Batch(x)), model(x))


def test_a_changed_weight_in_a_program_is_noticed(tmp_path):
    weight, path = saved_programs(tmp_path).weight.detach().numpy(), tmp_path / "p_main.pt2"
    path.write_bytes(path.read_bytes().replace(weight.tobytes(), (-weight).tobytes()))
    with pytest.raises(LoadError, match="damaged"):
        aot.FxPrograms.load(tmp_path / "p.json")


def test_running_out_of_memory_is_called_that():
    cube = Function(lambda x: x[:, None, None] * x[:, None] * x)
    loaded = compiled(cube, torch.ones(3), shapes=({0: Dim.DYNAMIC},))
    # The first is too large for IREE, and the second for PyTorch, in any address space.
    for x in (torch.ones(1 << 19), torch.ones(1).expand(1 << 58)):
        with pytest.raises(LaunchError, match="ran out of memory") as caught:
            loaded(x)
        assert isinstance(caught.value, MemoryError)
    same(loaded(torch.ones(2)), torch.ones(2, 2, 2))


@pytest.mark.parametrize(
    ("status", "kind", "message"),
    [
        ("<vm>:0: FAILED_PRECONDITION; a; b; \n[ 0] bytecode", ArgumentError, "arguments: a; b$"),
        (
            "a.c:5: INTERNAL; the device hung; while invoking x",
            LaunchError,
            "ran: the device hung\n",
        ),
        ("a.c:5: DATA_LOSS", LaunchError, "reports data loss"),
        ("INVALID_ARGUMENT; while invoking x; \n[ 0]", LaunchError, "reports invalid argument"),
        ("a.c:5: INTERNAL; CUDA error 'CUDA_ERROR_OUT_OF_MEMORY'", MemoryError, "out of memory"),
        ("<vm>:0: FAILED_PRECONDITION; the pool is out of memory", ArgumentError, "the pool"),
    ],
)
def test_only_a_refusal_is_blamed_on_the_arguments(status, kind, message):
    with pytest.raises(kind, match=message):
        raise failures.call_error(RuntimeError(f"Error invoking function: {status}"), "it")


def test_is_async_says_whether_a_function_takes_fences():
    body = """(%x: tensor<2xf32>) -> tensor<2xf32> {} {{
        %y = arith.addf %x, %x : tensor<2xf32>
        util.return %y : tensor<2xf32>
    }}"""
    fenced = body.format('attributes {iree.abi.model = "coarse-fences"}')
    source, modules = (
        f"util.func public @fenced{fenced} util.func public @plain{body.format('')}",
        [],
    )

    def call(name, is_async):
        def loader(device):
            if not modules:
                data = _compile(source.encode(), device)
                modules.append(rt.VmModule.copy_buffer(device.vm_instance, data))
            return name, modules[0]

        return Launchable(loader, is_async=is_async)(torch.ones(2)).tolist()

    assert call("fenced", True) == call("plain", False) == call("plain", None) == [2, 2]
    for name, is_async in ("fenced", False), ("plain", True):
        with pytest.raises(ArgumentError, match="is_async"):
            call(name, is_async)
