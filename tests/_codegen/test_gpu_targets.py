"""Each target's matrix instructions, and the library's layers within each one's limits."""

import pytest
import torch
import torch.nn.functional as F
from helpers import GPUS, TORCH, K, M, N, build, close, gemm, run, same
from torch.utils._python_dispatch import TorchDispatchMode

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang._codegen import targets
from wave_lang._codegen.target import Settings
from wave_lang._jit.callable import KernelCallable, Place
from wave_lang._library import attention_training, layers
from wave_lang._torch.implementations import implementation_of
from wave_lang._torch.operator import KernelOperator

SIZES = {M: 40, N: 24, K: 72}
DTYPES = {tkl.f8e4m3fn: torch.float8_e4m3fn, tkl.f8e5m2: torch.float8_e5m2, **TORCH}


def exact_product(target, dtype):
    """Gives the kernel, once its result is right."""
    total, way = tkl.i32 if dtype == tkl.i8 else tkl.f32, "ptx" if "sm" in target else True
    a, b = (torch.randint(-3, 4, (n, 72)).float() for n in (40, 24))
    kernel = build(gemm(dtype, total), target, SIZES, simulate=way)
    found = run(
        kernel, a.to(DTYPES[dtype]), b.to(DTYPES[dtype]), shape=(40, 24), dtype=TORCH[total]
    )
    same(found.float(), a @ b.T)
    return kernel


@pytest.mark.sampled(5)
@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("dtype", [tkl.f16, tkl.bf16, tkl.i8, tkl.f8e4m3fn], ids=str)
def test_products_use_matrix_instructions(target, dtype):
    isa = exact_product(target, dtype).isa
    assert ("mma" in isa or "mfma" in isa) == ((target, dtype) != ("sm_75", tkl.bf16))


@pytest.mark.parametrize("way", [True, "ptx"])
@pytest.mark.parametrize("dtype", [tkl.f16, tkl.i8], ids=str)
def test_one_matrix_is_loaded_alone(dtype, way):
    total, sizes = (tkl.i32, (16, 8, 16)) if dtype == tkl.i8 else (tkl.f32, (16, 8, 8))
    tiling = [
        *map(tkw.WorkgroupConstraint, (M, N), sizes, (0, 1)),
        tkw.TilingConstraint(K, sizes[2]),
    ]
    kernel = build(gemm(dtype, total, tiling), "sm_75", SIZES, simulate=way)
    a, b = (torch.randint(-3, 4, (n, 72)).to(TORCH[dtype]) for n in (40, 24))
    same(run(kernel, a, b, shape=(40, 24), dtype=TORCH[total]).float(), a.float() @ b.float().T)
    assert "numTiles = 2" in kernel.asm


@pytest.mark.parametrize(("target", "word"), [("sm_86", "f16.f16"), ("sm_89", "e5m2.e5m2")])
def test_fp8_has_instructions_from_sm_89_on(target, word):
    assert word in exact_product(target, tkl.f8e5m2).isa


@pytest.mark.parametrize("way", [True, "ptx"])
def test_tf32_follows_pytorchs_setting_from_call_to_call(way, precision):
    kernel, (a, b) = build(gemm(), "sm_80", SIZES, simulate=way), torch.randn(2, 40, 72)
    for setting, least, most in (("highest", 0, 5e-5), ("high", 5e-4, 3e-2), ("highest", 0, 5e-5)):
        precision(setting)
        found = run(kernel, a, b[:24], shape=(40, 24))
        assert least <= (found - a.double() @ b[:24].double().T).abs().max() < most


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if operator := implementation_of(function, KernelOperator):
            self.found.append((operator, operator.bind(args)[1]))
        return function(*args, **(kwargs or {}))


def causal(*x):
    return layers.scaled_dot_product_attention(*x, is_causal=True)


LAYERS = {
    **{f"attention {n}": (causal, *[(2, 8, 1024, n)] * 3) for n in (128, 256)},
    "linear": (layers.linear, (4096, 1024), (2048, 1024), (2048,)),
    "softmax": (layers.softmax, (64, 131072)),
    "norm": (lambda x, w: layers.layer_norm(x, [8192], w), (64, 8192), (8192,)),
}


@pytest.mark.sampled(22)
@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_fits_in_both_directions(name, dtype, target):
    (function, *shapes), gpu = LAYERS[name], targets.target_named(target, simulate=True)
    with Calls() as calls:
        given = (torch.empty(x, dtype=dtype, device="meta", requires_grad=True) for x in shapes)
        function(*given).sum().backward()
    assert len(calls.found) > 1
    for operator, sizes in calls.found:
        kernel, settings = operator.build(sizes, target, {}), Settings()
        binary = gpu.compile(kernel, settings, gpu.specialisations(kernel, settings, None)[0])
        assert binary.shared_bytes <= gpu.gpu.shared_bytes


@pytest.mark.parametrize(("target", "depth"), [("sm_80", 16), ("gfx942", 256)])
def test_attentions_gradients_by_keys_and_by_queries(target, depth, monkeypatch):
    monkeypatch.setattr(attention_training, "_has_few_threads", lambda x: False)
    monkeypatch.setattr(KernelCallable, "_place_for", lambda *_: Place(target, True))
    given = [torch.randn(1, heads, 70, depth, requires_grad=True) for heads in (2, 1, 1)]
    seed = torch.randn(1, 2, 70, depth)
    found, expected = (
        torch.autograd.grad(f(*given, is_causal=True, enable_gqa=True), given, seed)
        for f in (layers.scaled_dot_product_attention, F.scaled_dot_product_attention)
    )
    close(found, expected)


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_a_row_that_registers_cannot_hold_is_taken_in_steps(target):
    @tkw.wave([tkw.WorkgroupConstraint(M, 1, 0)])
    def kernel(
        x: tkl.Memory[M, N, tkl.f32], best: tkl.Memory[M, K, tkl.f32], at: tkl.Memory[M, K, tkl.i32]
    ):
        row = tkw.read(x)
        values, places = tkw.topk(row - tkw.max(row, dim=N), K, N)
        tkw.write(values, best)
        tkw.write(places, at)

    built, x = (
        build(kernel, target, {M: 1, N: 128256, K: 8}),
        torch.randint(9000, (1, 128256)).float(),
    )
    built(x, best := torch.empty(1, 8), at := torch.empty(1, 8, dtype=torch.int32))
    values, places = x.sort(descending=True, stable=True)
    same((best, at.long()), (values[:, :8] - x.max(), places[:, :8]))
    assert (built.report().spills or 0) < 4
