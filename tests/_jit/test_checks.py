"""`tkw.check`, on every target and through every door."""

import ctypes
import json
import subprocess
import sys
import zipfile
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from conftest import sometimes
from helpers import DATA, Function, K, M, N, build, close, run, same
from test_saved import card  # noqa: F401

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import aot
from wave_lang._runtime import host
from wave_lang.errors import ArgumentError, CheckError, DTypeError, LoadError, WaveError
from wave_lang.kernel.wave.compile import WaveCompileOptions, load_kernel, wave_compile

Matrix = tkl.Memory[M, N, tkl.f32]
TOOLS = Path(sys.executable).parent
TARGETS = ["interpreter", "cpu", "sm_80", sometimes("gfx942", 2), sometimes("vulkan", 2)]
ODD = 'x is "too" large\\\r\n\x01 %s }é'


@tkw.wave()
def logarithm(x: Matrix, out: Matrix):
    tile = tkw.read(x)
    tkw.check(tile > 0.0, "x must be positive")
    tkw.check(tile < 100.0, ODD)
    tkw.write(tkw.log(tile), out)


def good(*shape):
    return torch.rand(shape) + 0.5


def bad(value=-1.0):
    x = good(70, 5)
    x[69, 4] = value
    return x


def behaves(call):
    """Padding reads 0, which would fail. A failure leaves nothing behind."""
    for _ in range(2):
        close(call(x := good(70, 5)), x.log())
        with pytest.raises(WaveError, match=r"test_checks\.py:\d+: x must be positive"):
            call(bad())
    with pytest.raises(WaveError, match='x is "too" large'):
        call(bad(200.0))


def writing(kernel):
    return lambda x: run(kernel, x, shape=tuple(x.shape))


@pytest.mark.parametrize("target", TARGETS)
def test_a_failed_check_raises_at_its_line(target):
    kernel = writing(build(logarithm, target, dynamic=[M, N]))
    behaves(kernel)
    x = bad()
    x[0, 0] = 200.0
    with pytest.raises(CheckError, match="must be positive") as caught:
        kernel(x)
    assert caught.value.location.source.startswith("tkw.check(tile > 0.0")
    assert kernel(good(0, 5)).shape == (0, 5)


def test_a_direct_call_checks_any_layout_and_any_number_of_threads():
    behaves(writing(logarithm))
    behaves(lambda x: writing(logarithm)(x.T).T)
    x = good(2000, 300)
    x[1234, 299] = torch.nan
    with pytest.raises(CheckError, match="must be positive"):
        writing(logarithm)(x)


@pytest.mark.parametrize("target", TARGETS[:3])
def test_conditionals_loops_and_symbols(target):
    @tkw.wave([tkw.WorkgroupConstraint(M, 1, 0), tkw.TilingConstraint(K, 16)])
    def total(
        x: tkl.Memory[M, K, tkl.i32], lengths: tkl.Memory[M, tkl.i32], out: tkl.Memory[M, tkl.i32]
    ):
        tkw.check(M < 4, "too many rows")
        length = tkw.read(lengths)

        @tkw.conditional(length > 30)
        def _():
            tkw.check(length & 1, "a long row must be odd")

        tkw.set_symbol(K, length)

        @tkw.iterate(K, init_args=[tkl.Register[M, tkl.i32](0)])
        def loop(acc):
            tile = tkw.read(x)

            @tkw.conditional(tile < 10)
            def _():
                tkw.check(tile == 1, "a small element is not 1")

            return tkw.sum(tile, acc, dim=K)

        tkw.write(loop, out)

    kernel = build(total, target, dynamic=[M, K])
    x = torch.ones(4, 40, dtype=torch.int32)
    x[0, 20], x[1, 3] = 2, 50

    def call(*lengths):
        rows = len(lengths)
        return run(kernel, x[:rows], torch.tensor(lengths).int(), shape=rows, dtype=torch.int32)

    assert call(20, 33, 0).tolist() == [20, 82, 0]
    for lengths, problem in (([21], "not 1"), ([2, 32], "odd"), ([1] * 4, "too many")):
        with pytest.raises(CheckError, match=problem):
            call(*lengths)


def test_a_check_stays_on_the_native_path(monkeypatch):
    kernel = build(logarithm, dynamic=[M, N])
    monkeypatch.setattr(kernel, "_call_slowly", None)
    behaves(writing(kernel))


def test_a_size_that_is_fixed_may_decide_a_check():
    @tkw.wave()
    def sums(x: Matrix, out: tkl.Memory[M, tkl.f32]):
        tkw.check(N < 6, "the rows are too long")
        tkw.write(tkw.sum(tkw.read(x), dim=N), out)

    for _ in range(2):
        same(run(sums, torch.ones(2, 5), shape=2), torch.full((2,), 5.0))
        with pytest.raises(CheckError, match="too long"):
            run(sums, torch.ones(2, 6), shape=2)


def test_a_message_must_be_text():
    @tkw.wave()
    def swapped(x: Matrix):
        tkw.check("positive", tkw.read(x) > 0.0)

    with pytest.raises(DTypeError, match="the message of check"):
        swapped(good(1, 1))


@pytest.mark.parametrize("target", ["cpu", sometimes("vulkan", 2)])
def test_a_saved_kernel_checks(target, tmp_path):
    build(logarithm, target, dynamic=[M, N]).save(tmp_path / "log")
    assert json.loads(zipfile.ZipFile(tmp_path / "log").read("kernel.json"))["format"] == 5
    behaves(writing(load_kernel(tmp_path / "log")))


def test_format_3_still_opens():
    """The file is never made again. It writes x + y for i8 and u8, and checks that y is above 0."""
    x, y = torch.tensor([-1, 5]).char(), torch.tensor([255, 1]).byte()
    with pytest.raises(LoadError) if host.missing_features("x86-64-v2") else nullcontext():
        kernel = load_kernel(DATA / "format-3.cpu.kernel")
        assert run(kernel, x, y, shape=2).tolist() == [254, 6]
        with pytest.raises(CheckError, match=r"mixed\.py:\d+: y is 0"):
            run(kernel, x, y - 1, shape=2)
        with pytest.raises(ArgumentError, match="uses its sign"):
            run(kernel, y, y, shape=2)


@pytest.mark.parametrize("is_saved", [False, True])
def test_on_a_card_a_later_call_raises(card, is_saved, tmp_path):  # noqa: F811
    kernel = wave_compile(WaveCompileOptions(dynamic_symbols=[M, N], target="sm_80"), logarithm)
    if is_saved:
        kernel.save(tmp_path / "log")
        kernel = load_kernel(tmp_path / "log")
    card.tensors, x, out = 3, good(4, 8), good(4, 8)
    kernel(x, out)
    kernel(x, out)
    assert card.launches[0] == card.launches[1]
    assert not any("Sync" in name or "Memcpy" in name for name in card.calls)
    ctypes.c_int32.from_address(card.launches[0][1][2]).value = 1
    with pytest.raises(CheckError, match="x must be positive"):
        kernel(x, out)
    kernel(x, out)
    assert len(card.launches) == 3


def test_an_operator_checks():
    operator = tkw.torch_op(logarithm)
    behaves(operator)
    behaves(lambda x: torch.vmap(operator)(x.view(2, 35, 5)).view(70, 5))
    behaves(torch.compile(operator, backend="aot_eager"))
    x = good(3, 5).requires_grad_()
    operator(x).sum().backward()
    close(x.grad, 1 / x.detach())


def stock_run(path, function, *inputs):
    command = [TOOLS / "iree-run-module", f"--module={path}", f"--function={function}"]
    command += (f"--input=70x5xf32={x}" for x in inputs)
    return subprocess.run(command, capture_output=True, text=True)


def test_an_exported_model_checks(tmp_path):
    exported = aot.export(Function(tkw.torch_op(logarithm)), args=(good(70, 5),))
    exported.compile(tmp_path / "log.vmfb")
    behaves(aot.load(tmp_path / "log.vmfb"))
    exported.save_mlir(tmp_path / "log.mlir")
    flags = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    flags += ["--iree-llvmcpu-target-cpu=host", "-o", tmp_path / "stock.vmfb"]
    subprocess.run([TOOLS / "iree-compile", tmp_path / "log.mlir", *flags], check=True)
    for path in (tmp_path / "log.vmfb", tmp_path / "stock.vmfb"):
        assert "=[0 0 0 0 0]" in stock_run(path, "main", 1).stdout
        assert "x must be positive" in stock_run(path, "main", -1).stderr


def test_a_kernels_own_vmfb_checks(tmp_path):
    build(logarithm, dynamic=[M, N], create_vmfb_file=tmp_path / "log.vmfb")
    assert "=[0 0 0 0 0]" in stock_run(tmp_path / "log.vmfb", "logarithm", 1, 7).stdout
    assert "x must be positive" in stock_run(tmp_path / "log.vmfb", "logarithm", -1, 7).stderr
