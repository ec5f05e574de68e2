"""One file for several CPUs, and its code under qemu: on Arm, on Haswell and on Nehalem."""

import copy
import os
import platform
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from emulated import OnArm, built_walker
from helpers import ROOT, Function, Holder, close, gemm, same
from template_cases import CASES, OURS, Library
from torch import nn
from torch.export import Dim

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import aot
from wave_lang._runtime import host, programs, vmfb
from wave_lang._runtime.contents import contents_of
from wave_lang.errors import LoadError, OptionError
from wave_lang.kernel.wave.compile import wave_compile

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="this Python is not for x86")


@pytest.fixture(scope="module")
def walker(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    return built_walker(base.parent if "PYTEST_XDIST_WORKER" in os.environ else base)


def cpu_chosen(path, features, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(host, "features", lambda: frozenset(features))
        return programs.best_plan(contents_of(vmfb.read(path, "it"), "it"), "it")


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    """Its table is packed, for the layer that shares it, and each CPU wants other panels."""
    table, head = nn.Embedding(1001, 256), nn.Linear(256, 1001)
    head.weight = table.weight
    nn.init.normal_(table.weight, std=0.1)
    model = nn.Sequential(table, nn.Linear(256, 256), nn.GELU(), nn.LayerNorm(256), head)
    path, ids = tmp_path_factory.mktemp("several") / "model.vmfb", torch.arange(990, 1001)
    exported = aot.export(model.requires_grad_(False), args=(ids,), dynamic_shapes=({0: Dim.AUTO},))
    exported.compile(path, target_cpu=["x86-64-v2", "aarch64", "x86-64-v3", "x86-64-v4"])
    return path, model, ids


def test_a_file_for_four_cpus_holds_its_weights_once(several, monkeypatch):
    path, model, ids = several
    assert path.stat().st_size < 1.2 * sum(x.nbytes for x in model.parameters())
    for cpu, features in host.FEATURES.items():
        assert cpu_chosen(path, features, monkeypatch).cpu == cpu
    with pytest.raises(LoadError, match=r"built for x86-64-v4 or .* aarch64, and this CPU lacks"):
        cpu_chosen(path, (), monkeypatch)
    for is_mapped in (False, True):
        close(aot.load(path, mmap=is_mapped)(ids[:5]), model(ids[:5]))


@on_x86
def test_stock_iree_runs_the_first_cpus_code(several, tmp_path):
    path, model, ids = several
    np.save(tmp_path / "ids.npy", ids)
    flags = [f"--module={path}", f"--input=@{tmp_path}/ids.npy", f"--output=@{tmp_path}/out.npy"]
    tool = Path(sys.executable).with_name("iree-run-module")
    subprocess.run([tool, "--function=main", *flags], check=True, capture_output=True)
    close(torch.from_numpy(np.load(tmp_path / "out.npy")), model(ids))


def test_arm_multiplies_blocks_with_and_without_its_dot_instruction(walker, tmp_path):
    layers = (nn.Linear(70, 40), nn.ReLU(), nn.Linear(40, 50))
    model, x = nn.Sequential(*layers).requires_grad_(False), torch.randn(7, 70)
    for weight_format in ("int4", "int8"):
        exported = aot.export(model, args=(x,), weight_format=weight_format)
        exported.compile(path := tmp_path / "model.vmfb", target_cpu=["x86-64-v2", "aarch64"])
        plans = contents_of(vmfb.read(path, "it"), "it").plans
        assert ["asimddp" in own.features for own in plans if own.cpu == "aarch64"] == [True, False]
        expected = [aot.load(path)(x)]
        for rank in (0, 1):
            close(OnArm(walker, path, rank=rank).run([("main", x)], expected), expected)


def test_arm_takes_its_weights_from_an_x86_file(several, walker):
    path, model, ids = several
    close(OnArm(walker, path).run([("main", ids)], [model(ids)]), [model(ids)])


@on_x86
@pytest.mark.parametrize(("emulated", "cpu"), [("Haswell", "x86-64-v3"), ("Nehalem", "x86-64-v2")])
def test_an_older_x86_chooses_its_own_code_and_runs_it(several, emulated, cpu, tmp_path):
    path, model, ids = several
    kernels = [tmp_path / name for name in (cpu, "x86-64-v4")]
    for kernel in kernels:
        options = tkw.compile.WaveCompileOptions(
            subs=dict.fromkeys((tkl.sym.M, tkl.sym.N, tkl.sym.K), 70), target_cpu=kernel.name
        )
        wave_compile(options, gemm(tkl.f16)).save(kernel)
    script = """
        import sys
        sys.modules["torch"] = None
        import numpy as np
        from wave_lang import aot, errors
        from wave_lang._runtime import programs
        from wave_lang.kernel.wave.compile import load_kernel

        model = aot.load(sys.argv[1])
        np.save(sys.argv[4], model(np.arange(990, 1001)))
        a, c = (np.arange(4900).reshape(70, 70) % 7).astype("f2"), np.empty((70, 70), "f4")
        load_kernel(sys.argv[2])(a, a, c)
        (program,) = programs._OPEN.values()
        print(program.plan.cpu, (c == a.astype(int) @ a.astype(int).T).all())
        try:
            load_kernel(sys.argv[3])
        except errors.LoadError as error:
            print(error.problem.rpartition("lacks ")[2])
    """
    command = ["qemu-x86_64", "-cpu", emulated, sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(
        [*command, path, *kernels, tmp_path / "out.npy"],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"},
    )
    assert done.stdout.startswith(f"{cpu} True\n") and "avx512f" in done.stdout, done.stderr
    close(torch.from_numpy(np.load(tmp_path / "out.npy")), model(ids))


@on_x86
def test_dot_instructions_get_plans_where_a_model_uses_them(tmp_path, monkeypatch):
    model, path = Function(tkw.torch_op(gemm(tkl.i8, tkl.i32))), tmp_path / "model.vmfb"
    a, b = torch.randint(-128, 128, (2, 70, 96), dtype=torch.int8)
    aot.export(model, args=(a, b)).compile(path, target_cpu=["x86-64-v3", "x86-64-v4"])
    for cpu, dot in (("x86-64-v3", "avx_vnni"), ("x86-64-v4", "avx512_vnni")):
        for features in (host.FEATURES[cpu], host.FEATURES[cpu] | {dot}):
            assert set(cpu_chosen(path, features, monkeypatch).features) == features
    assert b"avx512" not in zipfile.ZipFile(path).read("module.fb")
    if not host.missing_features("x86-64-v3"):
        same(aot.load(path)(a, b), a.int() @ b.int().T)


@pytest.mark.parametrize("cpus", [[], ["aarch64", 3], ["aarch64", "z80"], {"aarch64"}])
def test_a_bad_list_of_cpus_is_refused(cpus):
    exported = aot.export(nn.ReLU(), args=(torch.ones(2),))
    with pytest.raises(OptionError, match="target_cpu is"):
        exported.compile(None, target_cpu=cpus)


def transformer():
    sizes = {"vocab_size": 50, "hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 1}
    model = transformers.BertModel(transformers.BertConfig(**sizes, num_attention_heads=2))
    ids = torch.randint(50, (2, 19))
    return Function(lambda bert, ids: bert(ids)[0], model), [(ids,)]


def convolutions():
    first = nn.Conv2d(3, 20, 3, padding=1), nn.BatchNorm2d(20), nn.ReLU(), nn.MaxPool2d(2)
    last = nn.Conv2d(20, 8, 3, stride=2), nn.Flatten(), nn.Linear(72, 5), nn.Softmax(-1)
    return nn.Sequential(*first, *last), [(torch.randn(2, 3, 14, 14),)]


def state_and_a_branch():
    def step(own, x, at):
        own.cache.index_copy_(0, at, own.layer(x))
        total = own.cache.sum(0)
        return torch.cond(x.sum() > 0, torch.sin, torch.erf, (total,))

    model = Holder(step, cache=torch.zeros(6, 40), layer=nn.Linear(9, 40))
    return model, [(torch.rand(1, 9) * sign, torch.tensor([sign + 1])) for sign in (1, -1, 1)]


@pytest.mark.parametrize("make", [transformer, convolutions, state_and_a_branch])
@torch.no_grad()
def test_a_model_on_arm(make, walker, tmp_path):
    model, calls = make()
    exported = aot.export(copy.deepcopy(model.eval()), args=calls[0])
    exported.compile(path := tmp_path / "model.vmfb", target_cpu="aarch64", verify=False)
    expected = [model(*args) for args in calls]
    close(OnArm(walker, path).run([("main", *args) for args in calls], expected), expected)


class ArmLibrary(Library):
    def __init__(self, walker, folder):
        super().__init__(OURS)
        self.walker, self.path = walker, folder / "kernel.vmfb"

    def compile(self, options, kernel, schedule=None):
        options.target_cpu, options.create_vmfb_file = "aarch64", self.path
        options.func_name = "main"
        interface = super().compile(options, kernel, schedule)._interface
        on_arm = OnArm(self.walker, self.path, is_model=False)

        def call(*args):
            pairs = zip(interface.parameters, args, strict=False)
            written = [x for p, x in pairs if p.name in interface.written]
            for x, new in zip(written, on_arm.run([("main", *args)], written), strict=True):
                x.copy_(new)

        return call


@pytest.mark.sampled(10)
@pytest.mark.parametrize("name", CASES)
def test_a_template_on_arm(name, walker, tmp_path):
    CASES[name](ArmLibrary(walker, tmp_path))
