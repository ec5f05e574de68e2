"""Our templates and layers."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from conftest import sometimes
from helpers import aim, build, close, compiled, run, same, strays
from template_cases import (
    CASES,
    DENSE,
    MMA,
    MMAS,
    OURS,
    SCALED,
    Library,
    attend,
    attend_tokens,
    causal,
    halves,
)

import wave_lang.kernel.lang as tkl
from wave_lang import errors
from wave_lang.kernel.wave import nn
from wave_lang.kernel.wave.compile import wave_compile
from wave_lang.kernel.wave.schedules import gemm_two_pp_cluster
from wave_lang.kernel.wave.templates import (
    conv,
    gemm,
    gqa_vanilla_attention,
    tagged_attention,
    tagged_mxfp4_gemm,
    vanilla_attention,
)
from wave_lang.kernel.wave.templates.attention_common import AttentionShape
from wave_lang.kernel.wave.utils import mxfp_utils


@pytest.mark.parametrize(
    "target",
    [sometimes("interpreter"), sometimes("cpu", 2)],
)
@pytest.mark.parametrize("name", CASES)
def test_template(name, target):
    CASES[name](Library(OURS, target))


@pytest.mark.parametrize(
    ("factory", "options"),
    [
        (gemm.get_splitk_gemm_kernel, {"num_splits": 4}),
        (gemm.get_persistent_gemm_kernel, {"num_ctas": 4}),
        (gemm.get_persistent_reordering_kernel, {"num_ctas": 50, "group_size_m": 2}),
    ],
)
def test_other_ways_to_share_a_gemm_out(factory, options, target):
    kernel, subs = factory((70, 130, 90), mfma_variant=MMA, block_shape=(16, 32, 32), **options)
    (a, b), c = halves((70, 90), (130, 90)), torch.zeros(70, 130)
    build(kernel, target, subs)(a, b, c)
    close(c, a.float() @ b.float().T)


def test_stream_k_has_no_workgroup_wait_for_another():
    """A kernel that does may have no more than 4,096."""
    kernel, subs = gemm.get_streamk_gemm_kernel((16, 16, 160_000), MMA, 64, (16, 16, 32), 5000)
    a, workspace = torch.ones(16, 160_000).half(), (torch.zeros(5000, 16, 16), torch.zeros(1, 1))
    assert run(build(kernel, "cpu", subs), a, a, *workspace, shape=(16, 16)).unique() == 160_000


@strays
@pytest.mark.parametrize(
    ("depth", "workgroups", "split", "parts"),
    [(150, 3, None, 4), (90, 40, None, 12), (150, 4, 1, 4), (0, 3, None, 0), (90, 3, 0, 0)],
)
def test_stream_k_splits_tiles_among_workgroups(depth, workgroups, split, parts, target):
    shape, options = (20, 50, depth), {"block_shape": (16, 32, 32), "num_ctas": workgroups}
    if split is None:
        kernel, subs = gemm.get_streamk_gemm_kernel(shape, MMA, **options)
    else:
        kernel, subs = gemm.get_hybrid_streamk_gemm_kernel(
            shape, MMA, **options, streamk_tiles=split
        )
    slots, built = max(workgroups * (4 if split is None else split), 1), build(kernel, target, subs)
    partial, locks = torch.full((slots, 16, 32), torch.nan), torch.zeros(slots, 1)
    for _ in range(2):
        a, b = halves((20, depth), (50, depth))
        close(run(built, a, b, partial, locks, shape=(20, 50)), a.float() @ b.float().T)
    assert partial[:, 0, 0].isfinite().sum() == parts and not locks.any()
    if parts:
        with pytest.raises(errors.CheckError, match="partial_buffer is too small"):
            run(built, a, b, partial[:2], locks, shape=(20, 50))
        with pytest.raises(errors.CheckError, match="lock_buffer must hold zeros"):
            run(built, a, b, partial, locks.fill_(-3), shape=(20, 50))


@pytest.mark.parametrize(
    ("name", "shuffled"),
    [
        ("mxfp4_gemm", ""),
        ("mxfp4_gemm_preshuffle_scales", "s"),
        ("splitk_mxfp4_gemm_preshuffle_b", "sb"),
    ],
)
def test_mxfp4_gemms(name, shuffled, target):
    x, w, *scales = mxfp_utils.generate_gemm_afp4wfp4_inputs((64, 96, 512))
    kernel, options = getattr(tagged_mxfp4_gemm, f"get_tagged_{name}")(
        (64, 96, 512), block_shape=(32, 32, 256)
    )
    c = torch.zeros(64, 96)
    aim(options, target)
    given = [mxfp_utils.e8m0_shuffle(s) if shuffled else s for s in scales]
    b = mxfp_utils.b_preshuffle(w.T) if "b" in shuffled else w.T
    wave_compile(options, kernel)(x, given[0], b, given[1], c)
    same(c, mxfp_utils.torchScaledGemmMXFP4(x, w, *scales))


def test_mxfp4_helpers():
    packed = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8)
    assert mxfp_utils.mxfp4_to_f32(packed).tolist() == [[0.5, 1, 6, -6]]
    assert mxfp_utils.e8m0_to_f32(torch.tensor([126, 130])).tolist() == [0.5, 8]
    shuffled = mxfp_utils.e8m0_shuffle(torch.arange(256).view(32, 8))
    assert shuffled[0].tolist() == [0, 128, 4, 132, 8, 136, 12, 140]
    x, w, *scales = mxfp_utils.generate_gemm_afp4wfp4_inputs((3, 5, 64))
    template = gemm.get_scaled_gemm_kernel((3, 5, 64), SCALED)
    out = Library(OURS).run(template, x, scales[0], w.T, scales[1], shape=(3, 5))
    same(out, mxfp_utils.torchScaledGemmMXFP4(x, w, *scales))


def test_tagged_kernels():
    kernel, options = gemm_two_pp_cluster.get_tagged_gemm((70, 130, 90))
    (a, b), c = halves((70, 90), (130, 90)), torch.zeros(70, 130)
    wave_compile(options, kernel, gemm_two_pp_cluster.get_two_pp_cluster_schedule())(a, b, c)
    close(c, a.float() @ b.float().T)
    q, k, v = halves((2, 9, 4, 8), (2, 11, 2, 8), (2, 11, 2, 8))
    template = tagged_attention.get_tagged_bshd_attention_kernel(
        AttentionShape(4, 2, 8, 8), MMAS, True
    )
    out = Library(OURS, "interpreter").run(template, q, k, v, shape=q.shape)
    close(out, attend_tokens(q, k, v), 2e-3)


def test_a_gathered_argument_of_the_wrong_size_is_refused():
    template = conv.get_igemm_conv2d("nchw_fchw", 2, 5, 5, 3, 2, 2, 4, 1, tkl.f16, tkl.f32)
    with pytest.raises(errors.ArgumentError, match=r"argument 'x'.*N = 1"):
        Library(OURS, "interpreter").run(
            template, *halves((1, 3, 5, 5), (4, 3, 2, 2)), shape=(2, 4, 4, 4)
        )


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (
            lambda: conv.get_igemm_conv2d("chwn", 1, 5, 5, 3, 2, 2, 4, 1, tkl.f16, tkl.f32),
            "layout is",
        ),
        (
            lambda: conv.get_igemm_conv2d("nchw_fchw", 1, 1, 5, 3, 2, 2, 4, 1, tkl.f16, tkl.f32),
            "cannot cross",
        ),
        (lambda: gemm.get_gemm_kernel((1, 2), False, MMA), r"shape is \(1, 2\)"),
        (
            lambda: gqa_vanilla_attention.get_gqa_bshd_attention_kernel(
                AttentionShape(3, 2, 8, 8), MMAS
            ),
            "cannot share",
        ),
        (
            lambda: vanilla_attention.get_vanilla_attention_kernel(
                AttentionShape(2, 2, 8, 8), MMAS, False
            ),
            "no size for M",
        ),
        (
            lambda: vanilla_attention.get_vanilla_attention_kernel(
                DENSE, MMAS, False, sliding_window_size=3
            ),
            "needs causal",
        ),
        (lambda: nn.WaveLinear(3, 4, dtype=torch.int8), "does not support dtype"),
        (lambda: nn.WaveLinear(3, 4)(torch.ones(2, 5).half()), "has shape"),
        (lambda: nn.WaveQuantLinear(3, 4, {}), "quant_params has no"),
        (
            lambda: nn.functional.wave_sdpa(*halves((2, 3, 4), (1, 3, 4), (2, 3, 4))),
            "argument 'key'",
        ),
        (lambda: nn.functional.wave_sdpa(*halves((2, 3, 4), (2, 5, 4), (2, 6, 4))), "K2 = 6"),
    ],
)
def test_bad_input(make, problem):
    with pytest.raises(errors.WaveError, match=problem):
        make()


@pytest.mark.parametrize("bias", [False, True])
def test_linear_loads_the_state_of_pytorchs_and_exports(bias):
    reference, layer = torch.nn.Linear(40, 30, bias), nn.WaveLinear(40, 30, bias)
    layer.load_state_dict(reference.state_dict())
    for x in halves((2, 3, 7, 40), 40, (0, 40)):
        close(layer(x).float(), reference(x.float()), 3e-3)
    (x,) = halves((5, 40))
    close(compiled(layer, x)(x), layer(x), 2e-3)


def test_quantized_linear():
    scales = {"input_scale": torch.tensor([2.0**-7]), "weight_scale": torch.tensor([2.0**-5])}
    layer = nn.WaveQuantLinear(40, 30, {**scales, "qdtype": torch.float8_e4m3fnuz})

    def rounded(x, scale):
        return (x.float() / scale).clamp(-240, 240).to(torch.float8_e4m3fnuz).float() * scale

    (x,) = halves((3, 7, 40))
    expected = F.linear(rounded(x, 2**-7), rounded(layer.weight, 2**-5), layer.bias.float())
    close(layer(x).float(), expected, 2e-3)


def test_functional_attention():
    q, k, v = halves((2, 3, 70, 16), (2, 3, 90, 16), (2, 3, 90, 8))
    out = nn.functional.wave_sdpa(q, k, v, is_causal=True, sliding_window_size=5)
    close(out, attend(q, k, v, seen=causal(70, 90, 5)), 2e-3)
    out = nn.functional.wave_sdpa(q[0, 0], k[0, 0], v[0, 0].T, is_v_transposed=True)
    close(out, attend(q, k, v)[0, 0], 2e-3)
    q, k, v = ((4 * x).round() for x in (q, k, v))
    out = nn.functional.wave_sdpa_fp8(q, k, v, 0.25, 0.25, 0.25)
    close(out, attend(q / 4, k / 4, v / 4), 0.1)


@pytest.mark.parametrize("layer", [nn.WaveLinear, nn.WaveQuantLinear])
def test_a_layer_that_was_pickled_under_its_first_path_is_found(layer):
    assert pickle.loads(f"cwave_lang.kernel.wave.nn._linear\n{layer.__name__}\n.".encode()) is layer
