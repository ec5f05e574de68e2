"""Every library kernel on every GPU target."""

import copy
import re

import pytest
import torch
from helpers import AMD, NVIDIA, Function, aim, close, elementwise
from template_cases import CASES, MMA, MMAS, OURS, SCALED, Library

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import aot, errors
from wave_lang.kernel.wave.compile import WaveCompileOptions, wave_compile
from wave_lang.kernel.wave.schedules import gemm_two_pp_cluster
from wave_lang.kernel.wave.templates import (
    gemm,
    paged_decode_attention,
    prefill_attention,
    tagged_mxfp4_gemm,
)
from wave_lang.kernel.wave.templates.attention_common import AttentionShape

GPUS = [*AMD, *NVIDIA, "vulkan"]


def assembled(options, kernel, schedule, target):
    """Compiled down to machine code, by ptxas too if it is there."""
    options.target = target
    compiled = wave_compile(options, kernel, schedule)
    assert compiled.report().threads >= 8
    return compiled


class Simulated(Library):
    """Each call is made in the interpreter as well."""

    def compile(self, options, kernel, schedule=None):
        reference = copy.copy(options)
        aim(reference, "interpreter")
        interpreted, simulated = (
            wave_compile(reference, kernel),
            super().compile(options, kernel, schedule),
        )
        assert simulated.report().threads >= 32

        def call(*arguments):
            expected = [x.clone() if isinstance(x, torch.Tensor) else x for x in arguments]
            interpreted(*expected)
            simulated(*arguments)
            # The order of a sum can tip the rounding of a weight to fp8.
            is_coarse = "f8" in interpreted.asm or "bf16" in interpreted.asm
            close(arguments, tuple(expected), 2e-2 if is_coarse else 2e-3)

        return call


class Compiled(Exception):
    pass


class OnlyCompiled(Library):
    def compile(self, options, kernel, schedule=None):
        compiled = assembled(options, kernel, schedule, self.target)

        def call(*arguments):
            raise Compiled(compiled.isa)

        return call


@pytest.mark.parametrize("target", ["gfx942", "sm_80"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(8)
def test_template_matches_the_interpreter(name, target):
    CASES[name](Simulated(OURS, target))


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(66)
def test_template_compiles(name, target):
    with pytest.raises(Compiled, match="wave_"):
        CASES[name](OnlyCompiled(OURS, target))


def options_of(template):
    return (
        WaveCompileOptions(subs=template[1], dynamic_symbols=(*template, ())[2]),
        template[0],
        None,
    )


SERVED = AttentionShape(32, 8, 128, 128, num_seqs=8, max_seq_len=2048)
QUERIES, KEYS = (4096, 32, 128), (4096, 8, 128)
PAGED = paged_decode_attention.paged_decode_attention_shape(32, 8, 128, 128, 1, 8)
FULL_SIZE = {
    "prefill": lambda: options_of(
        prefill_attention.get_prefill_attention_kernel(SERVED, MMAS, QUERIES, KEYS, KEYS, QUERIES)
    ),
    "paged decode": lambda: options_of(
        paged_decode_attention.get_paged_decode_attention_kernels(PAGED, MMAS, 8)[::2]
    ),
    "persistent": lambda: options_of(gemm.get_persistent_gemm_kernel((2048,) * 3, MMA)),
    "ping-pong": lambda: (
        *gemm_two_pp_cluster.get_tagged_gemm()[::-1],
        gemm_two_pp_cluster.get_two_pp_cluster_schedule(),
    ),
    "mxfp4": lambda: (*tagged_mxfp4_gemm.get_tagged_mxfp4_gemm()[::-1], None),
}


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("name", FULL_SIZE)
@pytest.mark.sampled(30)
def test_default_tiles_fit_at_real_sizes(name, target):
    assembled(*FULL_SIZE[name](), target)


@pytest.mark.parametrize(
    ("target", "dtype", "instructions"),
    [
        ("gfx942", torch.float16, "v_mfma_f32_16x16x16_f16 global_load_dwordx4 ds_read_b128"),
        ("gfx950", torch.bfloat16, "v_mfma_f32_16x16x32_bf16 global_load_lds_dwordx4"),
        ("gfx1201", torch.float16, "v_wmma_f32_16x16x16_f16 global_load_b128"),
        ("gfx90a", torch.bfloat16, "v_mfma_f32_16x16x16bf16_1k"),
        ("gfx1100", torch.float16, "v_wmma_f32_16x16x16_f16"),
        ("sm_75", torch.float16, "mma.sync.aligned.m16n8k8 ldmatrix"),
        ("sm_120", torch.float16, "mma.sync ldmatrix cp.async.cg sm_120"),
        ("sm_80", torch.float16, "mma.sync ldmatrix cp.async.cg"),
        ("sm_90", torch.bfloat16, "mma.sync ldmatrix cp.async.cg sm_90"),
    ],
)
def test_gemm_uses_the_hardware(target, dtype, instructions):
    options, *rest = options_of(gemm.get_gemm_kernel((512,) * 3, False, MMA, dtype))
    options.use_global_to_shared = True
    compiled = assembled(options, *rest, target)
    assert [word for word in instructions.split() if word not in compiled.isa] == []
    report = compiled.report()
    assert not report.spills and set(report.bank_conflicts.values()) == {1}
    assert report.shared_bytes == 2 * 64 * 32 * 2
    assert re.search(r"registers +\w+\n.*Loop 0 over K.*Shared memory", str(report), re.DOTALL)


def test_gfx950_multiplies_mxfp4_as_it_is_packed():
    template = gemm.get_scaled_gemm_kernel((256, 256, 1024), SCALED)
    assert "v_mfma_scale_f32_16x16x128_f8f6f4" in assembled(*options_of(template), "gfx950").isa


@pytest.mark.parametrize(
    "target", [*(pytest.param(x, marks=pytest.mark.sampled(13)) for x in GPUS[:-1]), "vulkan"]
)
def test_a_model_exports_with_its_own_kernel(target):

    double = tkw.torch_op(
        elementwise(lambda x: x * 2, tkl.f32, tkl.f32, dims=(tkl.sym.M, tkl.sym.N))
    )

    def forward(linear, norm, x):
        heads = norm(linear(x).relu()).view(1, -1, 2, 16).transpose(1, 2)
        mixed = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
        y = double(mixed.transpose(1, 2).reshape(-1, 32)).tanh()
        return y.cumsum(1).index_put([torch.tensor([1])], y[0])

    model = Function(forward, torch.nn.Linear(24, 32), torch.nn.LayerNorm(32)).eval()
    shapes = (({0: torch.export.Dim("rows", max=512)},),)
    exported = aot.export(model, args=(torch.randn(9, 24),), dynamic_shapes=shapes)
    data = bytes(exported.compile(None, target=target).map_memory())
    assert b'{"format": 5' in data and b"wave_unary" in data
    if target == "vulkan":
        x = torch.randn(70, 24)
        close(aot.load(data)(x), model(x).detach())
    elif not torch.cuda.is_available():
        with pytest.raises(errors.LaunchError, match=r"there is no (cuda|hip) device"):
            aot.load(data)
