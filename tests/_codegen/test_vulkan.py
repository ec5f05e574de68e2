"""Kernels that run for real on Vulkan's first device, which in CI is Mesa's lavapipe."""

import gc
import subprocess
import sys

import pytest
import torch
from helpers import (
    K1,
    K2,
    ROOT,
    B,
    K,
    M,
    N,
    adder,
    attention,
    build,
    close,
    elementwise,
    gemm,
    output_of,
    python,
    run,
    same,
    softmax,
)
from template_cases import CASES, MMA, OURS, Library, attend, causal, halves

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang._runtime import vm
from wave_lang.errors import UnsupportedError
from wave_lang.kernel.wave.scheduling.schedule import SchedulingType
from wave_lang.kernel.wave.templates.gemm import get_splitk_gemm_kernel


@pytest.mark.parametrize("kind", [SchedulingType.NONE, SchedulingType.PREFETCH])
def test_gemm(kind):
    kernel = build(gemm(tkl.f16), "vulkan", dynamic=[M, N, K], schedule=kind)
    assert "spirv.ControlBarrier" in kernel.isa
    for m, n, k in ((130, 72, 96), (1, 8, 0), (0, 8, 8)):
        a, b = halves((m, k), (n, k))
        close(run(kernel, a, b, shape=(m, n)), a.float() @ b.float().T)


@pytest.mark.parametrize("length", [5, 1000])
def test_softmax(length):
    x = -10 * torch.rand(37, length)
    close(run(build(softmax(), "vulkan", {N: length}, [M]), x, shape=x.shape), x.softmax(1), 1e-6)


def test_attention():
    """Scores pass through shared memory here, which has no room for a tile of 128 queries."""
    kernel = build(attention(tkl.f16, causal=True), "vulkan", {B: 2, N: 64, K1: 64}, [M, K2])
    q, k, v = halves((2, 150, 64), (2, 200, 64), (2, 200, 64))
    close(run(kernel, q, k, v, shape=q.shape), attend(q, k, v, seen=causal(150, 200)), 2e-3)


@pytest.mark.parametrize(
    "name", [x for x in CASES if "speculative" in x or "mxfp4" in x or "rpe.get_ext" in x]
)
@pytest.mark.sampled(3)
def test_templates_with_control_flow_and_packed_types(name):
    CASES[name](Library(OURS, "vulkan"))


def test_no_atomic_sum_is_lost():
    @tkw.wave([tkw.WorkgroupConstraint(M, 64, 0)])
    def histogram(bins: tkl.Memory[M, tkl.i32], out: tkl.Memory[N, tkl.i32]):
        i, place = tkw.IndexMapping.iterator(0), tkw.IndexMapping.dynamic_val(0)
        mapping, x = tkw.IndexMapping(1, {N: place}, {M: i}), tkw.read(bins)
        tkw.atomic_add(x + 1, out, mapping=mapping, mapping_dynamic_vals=(x,))

    bins, out = torch.randint(3, (50_000,), dtype=torch.int32), torch.zeros(3, dtype=torch.int32)
    build(histogram, "vulkan", {M: len(bins), N: 3})(bins, out)
    same(out, torch.zeros_like(out).index_add(0, bins, bins + 1))


def test_atomics_on_floats_are_refused():
    kernel, subs = get_splitk_gemm_kernel((70, 64, 256), num_splits=4, mfma_variant=MMA)
    with pytest.raises(UnsupportedError, match="no atomic_add on f32"):
        build(kernel, "vulkan", subs)


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_division_rounds_down_whatever_the_signs(target):
    @tkw.wave([tkw.WorkgroupConstraint(M, 64, 0)])
    def divide(a: tkl.Memory[M, tkl.i32], b: tkl.Memory[M, tkl.i32], c: tkl.Memory[M, tkl.i32]):
        x, y = tkw.read(a), tkw.read(b)
        tkw.write(x // y * 100 + tkw.apply_expr([x, y], lambda x, y: x % y), c)

    pairs = torch.cartesian_prod(torch.arange(-9, 10), torch.tensor([-7, -2, -1, 1, 3, 8]))
    a, b = pairs.int().T.contiguous()
    build(divide, target, {M: len(a)})(a, b, c := torch.empty_like(a))
    same(c, a // b * 100 + a % b)


def test_the_device_closes_with_its_last_kernel():
    """While it is open, lavapipe keeps two threads busy."""
    x, kernel = torch.ones(3), build(adder((N,)), "vulkan", {N: 3})
    same(run(kernel, x, x, shape=3), x + x)
    assert vm.OPEN
    del kernel
    gc.collect()
    assert not vm.OPEN


def test_views_scalars_and_a_grid_that_is_longer_than_an_axis():
    @tkw.wave([tkw.WorkgroupConstraint(M, 1, 0)])
    def scale(
        x: tkl.Memory[M, tkl.f32], factor: tkl.f32, shift: tkl.i64, out: tkl.Memory[M, tkl.f32]
    ):
        tkw.write(tkw.read(x) * factor + tkw.cast(shift, tkl.f32), out)

    x, both = torch.randn(70_001)[1:], torch.zeros(70_000, 2)
    build(scale, "vulkan", dynamic=[M])(x, -0.5, -3, both[:, 1])
    same(both, torch.stack([torch.zeros_like(x), x * -0.5 - 3], 1))


def test_what_a_driver_would_simplify_or_round():
    def function(x, y):
        whole = tkw.cast(x, tkl.i32) % tkw.cast(y, tkl.i32)
        return tkw.select(
            y > 0, tkw.cast(tkw.cast(x, tkl.f8e4m3fn), tkl.f32) + x % y, tkw.cast(whole, tkl.f32)
        )

    x, y = torch.tensor([[1.07, 300, 447.0, -(2.0**31), 7], [0.3, 1e-9, 3e-20, -7, -2]])
    kernel = elementwise(function, tkl.f32, tkl.f32, tkl.f32)
    same(*(run(build(kernel, name, {N: 5}), x, y, shape=5) for name in ("vulkan", "interpreter")))


def test_direct_calls_and_layers_follow_the_default_target():
    """In a process of its own, since a layer's kernel stays alive, and keeps lavapipe busy."""
    script = """
        import torch
        from helpers import adder, close, run, same
        from wave_lang.kernel.wave import nn

        x, kernel = torch.randn(5, 8), adder()
        same(run(kernel, x, x, shape=x.shape), x + x)
        layer, rows = nn.WaveLinear(40, 24), torch.randn(9, 40).half()
        close(layer(rows).float(), rows.float() @ layer.weight.float().T + layer.bias, 3e-3)
        print(len(kernel._runners["vulkan", False].binaries))
    """
    assert output_of(python(script, WAVE_DEFAULT_ARCH="vulkan")) == "1"


def test_the_bundle_builds_and_runs(tmp_path):
    build_, bundle = ROOT / "bundle" / "build.py", tmp_path / "bundle.pyz"
    options = ["--targets", "vulkan", "--only", "transpose_a_b", "[1, 2, 256, 64]"]
    subprocess.run([sys.executable, build_, "--output", bundle, *options], check=True)
    command = [sys.executable, bundle, "--target", "vulkan", "--rounds", "1"]
    printed = subprocess.check_output(command, text=True, cwd=tmp_path, timeout=300)
    assert "1 passed" in printed and printed.count("TFLOPS") >= 1 and "FAILED" not in printed


@pytest.mark.parametrize("whole", [tkl.i8, tkl.i64])
def test_a_truth_becomes_an_integer_and_then_a_float(whole):
    kernel = elementwise(lambda x: tkw.cast(tkw.cast(x > 0, whole), tkl.f32), tkl.f32, tkl.f32)
    out = run(build(kernel, "vulkan", {N: 2}), torch.tensor([3.0, -3.0]), shape=2)
    assert out.tolist() == [1, 0]
