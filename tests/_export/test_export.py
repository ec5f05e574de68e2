import io
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import DATA, Function, N, close, compiled, gemm, output_of, python, same, softmax
from torch import nn
from torch.export import Dim

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import aot
from wave_lang._runtime import host
from wave_lang.errors import ArgumentError, CompileError, ConstraintError, LoadError

TOOLS = Path(sys.executable).parent


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(24), nn.Linear(24, 50), nn.Linear(50, 24)
        self.softmax = tkw.torch_op(softmax())

    def forward(self, x, extra, *, gain, mode="fast"):
        y = x + self.down(F.gelu(self.up(self.norm(x)))) * gain
        return {"y": y, "weights": self.softmax(y), "more": (extra["same"], x, None, 3, y)}


def block_inputs(rows):
    return torch.randn(rows, 24), {"same": torch.ones(rows, dtype=torch.bool)}


@pytest.fixture(scope="module")
def block(tmp_path_factory):
    model, rows = Block().eval().requires_grad_(False), Dim("rows", min=1, max=300)
    shapes = {"x": {0: rows}, "extra": {"same": {0: rows}}, "gain": None, "mode": None}
    keywords = {"gain": torch.tensor(2.0), "mode": "fast"}
    exported = aot.export(model, args=block_inputs(5), kwargs=keywords, dynamic_shapes=shapes)
    path = tmp_path_factory.mktemp("block") / "block.vmfb"
    exported.compile(path)
    return model, exported, path, keywords


def test_a_loaded_model_is_called_like_the_original(block):
    model, _, path, keywords = block
    loaded = aot.load(path)
    for rows in (1, 5, 300):
        x, extra = block_inputs(rows)
        x = x.T.contiguous().T
        actual = loaded(x, mode="fast", extra=extra, gain=keywords["gain"])
        close(actual, model(x, extra, **keywords))
        assert isinstance(actual["more"], tuple)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"x": torch.ones(5, 25)}, r"'x' has shape \(5, 25\), but axis 1 must be 24"),
        ({"x": torch.ones(301, 24)}, "'x' .* axis 0 must be at most 300"),
        ({"x": torch.ones(0, 24)}, "'x' .* axis 0 must be at least 1"),
        ({"x": torch.ones(4, 24)}, r"extra\['same'\]' .* must be 4, to agree with argument 'x'"),
        ({"x": torch.ones(24)}, r"'x' has shape \(24,\)"),
        ({"x": torch.ones(5, 24).double()}, "'x' has dtype torch.float64"),
        ({"x": torch.ones(5, 24, device="meta")}, "'x' is not a dense tensor on the CPU"),
        ({"gain": 2.0}, "'gain' is of type float"),
        ({"mode": "slow"}, "'mode' was fixed at 'fast'"),
        ({"extra": {}}, "'extra' is not structured"),
        ({"other": 1}, "'other' is repeated, or was not exported"),
    ],
)
def test_a_wrong_argument_is_named(block, change, problem):
    x, extra = block_inputs(5)
    with pytest.raises(ArgumentError, match=problem):
        aot.load(block[2])(**{"x": x, "extra": extra, **block[3], **change})


def run_with_stock_iree(path, folder, x):
    np.save(folder / "x.npy", x.numpy())
    np.save(folder / "same.npy", np.ones(len(x), dtype=bool))
    flags = [f"--input=@{folder}/x.npy", f"--input=@{folder}/same.npy", "--input=f32=2"]
    flags += [f"--output=@{folder}/{i}.npy" for i in range(5)]
    subprocess.run(
        [TOOLS / "iree-run-module", f"--module={path}", "--function=main", *flags], check=True
    )
    return [torch.from_numpy(np.load(folder / f"{i}.npy")) for i in range(2)]


def test_the_vmfb_runs_under_stock_iree(block, tmp_path):
    model, _, path, keywords = block
    x, extra = block_inputs(7)
    close(run_with_stock_iree(path, tmp_path, x), list(model(x, extra, **keywords).values())[:2])


@pytest.mark.parametrize(
    ("x", "flags", "problem"),
    [
        ("301x24xf32", "301xi1", "axis 0 of argument 'x' must be at most 300"),
        ("40x24xf32", "3xi1", "must agree with argument 'x'"),
        ("3x24xf64", "3xi1", "element type mismatch"),
        ("24xf32", "3xi1", "rank mismatch"),
    ],
)
def test_the_guards_hold_under_stock_iree(block, x, flags, problem):
    inputs = (f"--input={kind}" for kind in (x, flags, "f32=1"))
    command = [TOOLS / "iree-run-module", f"--module={block[2]}", "--function=main", *inputs]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode > 0 and problem in done.stderr


def test_stock_iree_runs_only_code_that_this_cpu_has(tmp_path):
    cpu = "aarch64" if host.best_cpu() == "aarch64" else "x86-64-v4"
    aot.export(Function(torch.neg), args=(torch.ones(64),)).compile(tmp_path / "m", target_cpu=cpu)
    command = [TOOLS / "iree-run-module", f"--module={tmp_path / 'm'}", "--input=64xf32=1"]
    done = subprocess.run([*command, "--function=main"], capture_output=True, text=True)
    assert "this CPU lacks" in done.stderr if host.missing_features(cpu) else "=-1" in done.stdout


@pytest.mark.parametrize("name", ["block.mlir", "block.mlirbc"])
def test_saved_mlir_compiles_with_stock_iree(block, tmp_path, name):
    model, exported, _, keywords = block
    exported.verify()
    exported.save_mlir(tmp_path / name)
    flags = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    flags += ["--iree-llvmcpu-target-cpu=host", "-o", tmp_path / "plain.vmfb"]
    subprocess.run([TOOLS / "iree-compile", tmp_path / name, *flags], check=True)
    x, extra = block_inputs(7)
    actual = run_with_stock_iree(tmp_path / "plain.vmfb", tmp_path, x)
    close(actual, list(model(x, extra, **keywords).values())[:2])


def test_the_kernels_are_in_the_vmfb(block):
    for name in (b"wave_softmax", b"wave_linear", b"wave_rows"):
        assert name in block[2].read_bytes()


def test_loading_needs_no_compiler_and_survives_threads_and_a_fork(block):
    script = """
        import os, sys, torch
        from concurrent.futures import ThreadPoolExecutor
        sys.modules["iree.compiler"] = None
        from wave_lang import aot

        model = aot.load(sys.argv[1])

        def total(rows):
            extra = {"same": torch.ones(rows, dtype=torch.bool)}
            result = model(torch.ones(rows, 24), extra, gain=torch.tensor(1.0), mode="fast")
            return round(result["weights"].sum().item())

        with ThreadPoolExecutor(3) as pool:
            print(list(pool.map(total, range(1, 40))) == list(range(1, 40)))
        if os.fork() == 0:
            os._exit(total(5))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert output_of(python(script, block[2])).split() == ["True", "5"]


def edited(data, old, new):
    """A VMFB whose checksum still holds."""
    archive, data = zipfile.ZipFile(io.BytesIO(data)), data.replace(old, new)
    for member in map(archive.read, archive.namelist()):
        sums = (zlib.crc32(x).to_bytes(4, "little") for x in (member, member.replace(old, new)))
        data = data.replace(*sums)
    return data


def test_files_that_cannot_be_loaded(block, tmp_path):
    data = block[2].read_bytes()
    for damaged in (data[: len(data) // 2], data[:-1], b"", b"not a module"):
        with pytest.raises(LoadError, match="truncated, damaged or not a VMFB"):
            aot.load(damaged)
    with pytest.raises(LoadError, match="has format 9"):
        aot.load(edited(data, b'"format": 5', b'"format": 9'))
    with pytest.raises(FileNotFoundError):
        aot.load(tmp_path / "absent.vmfb")


def test_a_vmfb_for_another_cpu_is_built_but_not_loaded(block, tmp_path):
    foreign = "x86-64-v3" if host.best_cpu() == "aarch64" else "aarch64"
    block[1].compile(tmp_path / "foreign.vmfb", target_cpu=foreign)
    with pytest.raises(LoadError, match=f"built for {foreign}, and this CPU lacks"):
        aot.load(tmp_path / "foreign.vmfb")


def test_format_1_still_opens():
    """The file was written by the first release, and is never made again."""
    path = DATA / "format-1.vmfb"
    if host.missing_features("x86-64-v2"):
        with pytest.raises(LoadError, match="built for x86-64-v2"):
            aot.load(path)
    else:
        x = torch.randn(3, 4)
        close(aot.load(path)(x, scale=2)["y"], (x @ torch.arange(8.0).view(2, 4).T).relu() * 2)


def test_a_failed_compile_keeps_the_old_file(tmp_path):
    path = tmp_path / "model.vmfb"
    path.write_text("old")
    exported = aot.export(Function(torch.linalg.eigvals), args=(torch.ones(3, 3),))
    with pytest.raises(CompileError, match="linalg_eig"):
        exported.compile(path)
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("model.vmfb", "old")]


def test_weights_are_captured_at_export_and_a_given_program_is_left_alone():
    layer, x = nn.Linear(8, 8).requires_grad_(False), torch.randn(3, 8)
    program = torch.export.export(layer, (x,))
    before, expected = str(program.graph), layer(x)
    exported = aot.export(program, module_name="mine", function_name="run")
    layer.weight.zero_(), layer.bias.zero_()
    close(aot.load(exported.compile(None).map_memory())(x), expected)
    assert str(program.graph) == before
    assert "module @mine" in str(exported.mlir_module)


def test_a_users_gemm_takes_packed_weights_or_an_input():
    op = tkw.torch_op(gemm())
    model = Function(lambda w, x: op(op(x, w.weight), op(x, w.weight)), nn.Linear(300, 37))
    loaded = compiled(model, torch.randn(4, 300), shapes=({0: Dim("rows")},))
    for rows in (0, 1, 4, 200):
        x = torch.randn(rows, 300)
        close(loaded(x), model(x).detach())


def test_a_kernel_with_a_scalar_an_update_and_a_partly_written_result():
    @tkw.wave()
    def kernel(
        state: tkl.Memory[N, tkl.f32], step: tkl.i32, gain: tkl.bf16, out: tkl.Memory[N, tkl.bf16]
    ):
        tkw.write(tkw.read(state) + tkw.cast(step, tkl.f32), state)
        tkw.write(gain, out, bounds={N: 2})

    op = tkw.torch_op(kernel)

    def forward(x):
        state = x * 2
        return op(state, x.shape[0], 1.5), state

    out, state = compiled(Function(forward), torch.ones(9), shapes=({0: Dim("n")},))(torch.ones(4))
    assert (out.tolist(), out.dtype, state.tolist()) == ([1.5, 1.5, 0, 0], torch.bfloat16, [6] * 4)


def test_an_untiled_dynamic_size_needs_a_maximum():
    model, x = Function(tkw.torch_op(softmax())), torch.randn(3, 10)
    with pytest.raises(ConstraintError, match="N is dynamic"):
        compiled(model, x, shapes=({1: Dim("n")},))
    loaded = compiled(model, x, shapes=({1: Dim("n", max=100)},))
    for x in (torch.randn(3, 1), torch.randn(3, 100)):
        close(loaded(x), x.softmax(1))


def test_derived_sizes_are_checked():
    half = Dim("half", max=50)
    model = Function(lambda a, b: torch.cat([a, a]) + b)
    loaded = compiled(model, torch.ones(3), torch.ones(6), shapes=({0: half}, {0: 2 * half}))
    same(loaded(torch.ones(5), torch.ones(10)), torch.full((10,), 2.0))
    with pytest.raises(ArgumentError, match="axis 0 must be 10"):
        loaded(torch.ones(5), torch.ones(11))


def test_what_tracing_assumed_of_a_size_is_checked():
    model = Function(lambda x: x * 2 if x.shape[0] % 3 else x)
    loaded = compiled(model, torch.ones(4), shapes=({0: Dim.AUTO},))
    same(loaded(torch.ones(5)), torch.full((5,), 2.0))
    with pytest.raises(ArgumentError, match=r"the export assumed .*shape\[0\]"):
        loaded(torch.ones(6))


def test_the_sessions_flags_choose_the_target(tmp_path):
    exported = aot.export(Function(lambda x, at: x[at]), args=(torch.ones(3), torch.tensor([1])))
    flags = "--iree-hal-target-backends=llvm-cpu", "--iree-llvmcpu-target-cpu=host"
    exported.session.set_flags(*flags, "--iree-opt-level=O3")
    loaded = aot.load(exported.compile(None, target_backends=None).map_memory())
    same(loaded(torch.arange(3.0), torch.tensor([2])), torch.tensor([2.0]))
    with pytest.raises(ArgumentError, match="out of range"):
        loaded(torch.ones(3), torch.tensor([3]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.bool])
def test_reshapes_of_several_dynamic_sizes(dtype):
    def merge(x):
        rows = x.permute(2, 0, 1, 3).reshape(x.shape[2] * x.shape[0], 32)
        return rows, rows.view(-1, x.shape[0], 2, 16).flip(0)

    model, free = Function(merge), {0: Dim.DYNAMIC, 2: Dim.DYNAMIC}
    loaded = compiled(model, torch.ones(2, 4, 5, 8, dtype=dtype), shapes=(free,))
    x = torch.randint(0, 2, (3, 4, 7, 8)).to(dtype)
    same(loaded(x), model(x))


@pytest.mark.parametrize(
    ("function", "lowest"),
    [
        (lambda table, i: F.embedding(i, table), 0),
        (lambda table, i: table.T.index_select(1, i), 0),
        (lambda table, i: table.gather(0, i[:, None]), 0),
        (lambda table, i: table.T[:, i], -5),
        (lambda table, i: table.index_put([i], table[:2] + 1), -5),
    ],
)
def test_an_index_out_of_range_is_an_error(function, lowest):
    table, good = torch.randn(5, 3), torch.tensor([4, lowest])
    loaded = compiled(Function(function), table, good)
    for bad in (5, lowest - 1, 10**12):
        with pytest.raises(ArgumentError, match="out of range for size 5"):
            loaded(table, torch.tensor([0, bad]))
        same(loaded(table, good), function(table, good))


@pytest.mark.parametrize("passes", [None, "builtin.module(util.func(cse))"])
def test_a_file_has_none_of_its_authors_paths(passes):
    exported = aot.export(nn.Sequential(nn.Linear(24, 8), nn.Tanh()), args=(torch.randn(3, 24),))
    if passes:
        exported.session.set_flags(f"--iree-preprocessing-pass-pipeline={passes}")
    data = bytes(exported.compile(None).map_memory())
    assert not any(str(x).encode() in data for x in (Path(__file__).parent, TOOLS.parent))
