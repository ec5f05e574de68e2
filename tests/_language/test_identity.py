"""Tuning entries are stored under these digests, so a renaming must leave each as it is."""

import pytest

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.lang import global_symbols as symbols
from wave_lang.kernel.wave import constraints
from wave_lang.kernel.wave.symbolic_constraints import SymbolicAlias
from wave_lang.kernel.wave.templates import conv, gemm, speculative_decoding, vanilla_attention
from wave_lang.kernel.wave.templates.attention_common import AttentionShape
from wave_lang.kernel.wave.templates.extend_attention import get_extend_attention_kernel
from wave_lang.kernel.wave.templates.gqa_decode_attention import get_gqa_decode_attention_kernels
from wave_lang.kernel.wave.templates.reordered_gemm import get_reordered_matmul

M, N, K, U, BLOCK = (getattr(tkl.sym, x) for x in ("M", "N", "K", "U", "BLOCK"))
MMA = tkw.MMAType.F32_16x16x16_F16
SHAPE = AttentionShape(4, 4, 32, 32, num_seqs=2, query_seq_len=64, kv_seq_len=64)
TOKENS = (9, 4, 32)
UNARY = "abs cbrt cos erf exp exp2 log log10 log2 reciprocal round roundeven rsqrt sin sinh sqrt"


def arithmetic():
    @tkw.wave()
    def kernel(x: tkl.Memory[M, N, tkl.f32], scale: tkl.f32, out: tkl.Memory[M, N, tkl.f32]):
        a = b = tkw.read(x) * scale
        for name in UNARY.split():
            a = getattr(tkw, name)(a)
        for function in (tkw.atan2, tkw.fmod, tkw.maximum, tkw.minimum, tkw.powf):
            a = function(a, b)
        holds = ~((a < b) & (a <= b) | (a > b) ^ (a >= b)) & (a == b) | (a != b)
        tkw.write(tkw.select(holds, -tkw.tanh(a) / b % 3.0, (a - b) // 2.0 + 1.0), out)

    return kernel, {}


def reductions():
    @tkw.wave([tkw.WorkgroupConstraint(M, 1, 0)])
    def kernel(
        x: tkl.Memory[M, N, tkl.f32],
        least: tkl.Memory[M, N, tkl.i32],
    ):
        row = tkw.read(x)
        row = tkw.cumsum(row, dim=N) + tkw.sum(row, dim=N) + tkw.min(row, dim=N)
        tkw.check(row > 0.0, "a row is not positive")
        tkw.atomic_min(tkw.bitcast(row, tkl.i32), least)

        @tkw.conditional(symbols.WORKGROUP_0 < 1)
        def first():
            tkw.atomic_add(1, least)

    return kernel, {}


def threads():
    tiling = [
        tkw.HardwareConstraint(64, (1, 1, 1), None, constraints.GenericDot(), {M: 1, N: 64}),
        tkw.WorkgroupConstraint(M, 1, 1, apply_fn=lambda number: number),
        tkw.WorkgroupConstraint(N, BLOCK, 0),
        tkw.WaveConstraint(N, BLOCK),
        tkw.DeviceConstraint(M, M / 2, 0),
        tkw.Assumption(N > 0),
        tkw.IteratorBindings({tkl.sym.m: M}),
        SymbolicAlias(U, N, lambda size: size / 2),
    ]

    @tkw.wave(tiling)
    def kernel(x: tkl.Memory[M, N, tkl.sym.ADDRESS_SPACE, tkl.f32], out: tkl.Memory[M, N, tkl.f32]):
        shared = tkw.allocate([M, N], [1, BLOCK], tkl.f32)
        tkw.write(tkw.read(x), shared)
        other = tkw.shuffle(tkw.read(shared), 1, 64, tkw.ShuffleMode.XOR)
        tkw.write(other + tkw.scalar(symbols.THREAD_0, tkl.f32), out)

    return kernel, {BLOCK: 64, tkl.sym.ADDRESS_SPACE: tkl.AddressSpace.GLOBAL_MEMORY}


def second_of_split_attention():
    caches = [(2, 64, 4, 32)] * 2
    return get_gqa_decode_attention_kernels(SHAPE, MMA, 2, *caches)[1::2]


KERNELS = {
    "arithmetic": arithmetic,
    "reductions": reductions,
    "threads": threads,
    "split K": lambda: gemm.get_splitk_gemm_kernel((64, 64, 256), 2, MMA),
    "persistent": lambda: gemm.get_persistent_gemm_kernel((64, 64, 256), MMA),
    "scaled": lambda: gemm.get_scaled_gemm_kernel(
        (64, 64, 256), tkw.ScaledMMAType.F32_16x16x128_F8F6F4
    ),
    "reordered": lambda: get_reordered_matmul(256, 256, 64, 64, 64, 32, 2, MMA),
    "convolution": lambda: conv.get_igemm_conv2d(
        "nhwc_hwcf", 1, 8, 8, 4, 3, 3, 8, 2, tkl.f16, tkl.f32
    ),
    "attention": lambda: vanilla_attention.get_vanilla_attention_kernel(SHAPE, MMA, False, True),
    "extend": lambda: get_extend_attention_kernel(SHAPE, MMA, *[TOKENS] * 6, is_causal=True),
    "merge": second_of_split_attention,
    "sampling": lambda: speculative_decoding.get_speculative_sampling_kernel(2, 3, 1, 1, 4, 9, 8),
}
DIGESTS = {
    "arithmetic": "bda1c4073705d0f33238a7dea62898d9",
    "reductions": "74534016e25bacf3e5424f0b4d9b181c",
    "threads": "a123bca589745b0de7d67e1034b16fe4",
    "split K": "40d0588371a29768a055fed807de84cd",
    "persistent": "f194cb7804a87f40adf664d22705b06f",
    "scaled": "3f9f60ec5d29247e928dce9ace9ca933",
    "reordered": "a4650203f028387db9d81352a0fcfc11",
    "convolution": "bd35bd76bfd188967edbb277632b0630",
    "attention": "ed9ad3c34615f05247dfaba3b2f5f86e",
    "extend": "8514b4d220148602eb8365590d0526ae",
    "merge": "7445aac21d19ce7104aa38052fcdf936",
    "sampling": "b022cb0e585c9534e97dbdf95dc73c45",
}


def digest_of(name):
    kernel, subs, *_ = KERNELS[name]()
    return kernel._definition.identity({str(symbol): x for symbol, x in subs.items()})[0]


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_keeps_the_digest_of_its_stored_tuning(name):
    assert digest_of(name) == DIGESTS[name]
