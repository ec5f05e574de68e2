"""Each template factory against PyTorch. The same cases run on our templates and on Wave's."""

import importlib
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from helpers import aim, close

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.wave.compile import WaveCompileOptions, wave_compile
from wave_lang.kernel.wave.templates.attention_common import AttentionShape
from wave_lang.kernel.wave.utils import mxfp_utils

MMA = tkw.MMAType.F32_16x16x16_F16
MMAS, FP8_MMAS = (MMA, MMA), (tkw.MMAType.F32_16x16x32_F8, tkw.MMAType.F32_16x16x32_K4_F8)
SCALED = tkw.ScaledMMAType.F32_16x16x128_F8F6F4
OURS = "wave_lang.kernel.wave.templates"
LN2 = math.log(2)
CASES = {}


@dataclass
class Library:
    package: str
    target: str = "cpu"
    is_ours: bool = True
    """If not, cases keep to the inputs for which Wave's template is right."""
    simulate: object = False

    def module(self, name):
        return importlib.import_module(f"{self.package}.{name}")

    def compile(self, options, kernel, schedule=None):
        options.simulate = self.simulate
        aim(options, self.target)
        return wave_compile(options, kernel, schedule)

    def build(self, kernel, subs, dynamic=()):
        return self.compile(WaveCompileOptions(subs=subs, dynamic_symbols=dynamic), kernel)

    def run(self, template, *inputs, shape, dtype=torch.float32):
        out = torch.full(shape, 77.0).to(dtype)
        self.build(*template)(*inputs, out)
        return out


def case(name, **variants):
    """The function gets the library, the factory, and the arguments of one variant."""
    module, factory = name.split(".")

    def register(function):
        for variant, options in (variants or {"": {}}).items():
            CASES[f"{name} {variant}".strip()] = lambda library, options=options: function(
                library, getattr(library.module(module), factory), **options
            )
        return function

    return register


def halves(*shapes):
    return [torch.randn(shape).half() for shape in shapes]


def ints(values):
    return torch.as_tensor(values).int()


def attend(q, k, v, scale=None, bias=0.0, seen=None, cap=0.0):
    """On [..., heads, tokens, depth]."""
    k, v = (x.float().repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q.float() @ k.mT * (scale or q.shape[-1] ** -0.5)
    scores = (cap * torch.tanh(scores / cap) if cap else scores) + bias
    scores = scores if seen is None else scores.masked_fill(~seen, -math.inf)
    return scores.softmax(-1).nan_to_num() @ v


def attend_tokens(q, k, v, **options):
    """On [..., tokens, heads, depth]."""
    return attend(*(x.transpose(-2, -3) for x in (q, k, v)), **options).transpose(-2, -3)


def distances(queries, keys):
    return torch.arange(queries)[:, None] - torch.arange(keys)


def causal(queries, keys, window=-1):
    back = distances(queries, keys)
    return (back >= 0) & (back <= window if window > 0 else True)


def t5_bias(table, queries, keys):
    back, reach = distances(queries, keys), len(table) - 1
    return table[torch.where((back >= 0) & (back < reach), back, reach)]


def check_gemm(library, template, transposed=False):
    a, b = halves((70, 90), (130, 90))
    inputs = (a.T.contiguous(), b.T.contiguous()) if transposed else (a, b)
    close(library.run(template, *inputs, shape=(70, 130)), a.float() @ b.float().T)


@case("gemm.get_gemm_kernel", static={"dynamic": False}, dynamic={"dynamic": True})
@case("dist_gemm.get_dist_gemm_kernel")
def gemm(library, factory, dynamic=(True, False, False)):
    check_gemm(library, factory((70, 130, 90), dynamic, MMA))


@case("gemm.get_gemm_kernel_transpose_a_b")
def transposed_gemm(library, factory):
    check_gemm(library, factory((70, 130, 90), False, MMA), transposed=True)


@case("reordered_gemm.get_reordered_matmul")
def reordered_gemm(library, factory):
    check_gemm(library, factory(70, 130, 90, 16, 32, 32, 2, MMA))


@case("moe.get_gemm_kernel")
def expert_gemm(library, factory):
    check_gemm(library, factory(70, 90, 130, MMA, tkl.f16))


@case("moe.get_silu_and_mul_kernel")
def silu_and_mul(library, factory):
    x, y = halves((5, 300), (5, 300))
    x = x if library.is_ours else x.abs() + 1
    gate = F.silu(x) if library.is_ours else x / (1 - torch.exp2(-x))  # Wave's is no SiLU
    out = library.run(factory(5, 300, tkl.f16), x, y, shape=(5, 300), dtype=torch.half)
    close(out, gate * y, 5e-3)


@case("test_kernels.get_gemm_prefetch_kernel_and_schedule")
def scheduled_gemm(library, factory):
    kernel, schedule, options = factory((70, 130, 90), MMA, compile_to_mlir=False)
    (a, b), c = halves((70, 90), (130, 90)), torch.empty(70, 130)
    library.compile(options, kernel, schedule)(a, b, c)
    close(c, a.float() @ b.float().T)


@case("test_kernels.get_broadcast_scaled_add")
def scaled_add(library, factory):
    a, b = halves((5, 300), 5)
    close(library.run(factory((5, 600)), a, b, shape=(5, 300), dtype=torch.half), a + b[:, None], 0)


@case("test_kernels.get_broadcasted_scale_gemm_mxfp4")
def mxfp4_gemm(library, factory):
    x, w, x_scales, w_scales = mxfp_utils.generate_gemm_afp4wfp4_inputs((40, 50, 576))
    row_scales = x_scales[:, 0].contiguous()
    inputs = x, row_scales, w.T, w_scales
    expected = mxfp_utils.torchScaledGemmMXFP4(x, w, row_scales[:, None].expand(-1, 18), w_scales)
    close(library.run(factory((40, 50, 576), SCALED), *inputs, shape=(40, 50)), expected)


@case(
    "conv.get_igemm_conv2d",
    nchw={"layout": "nchw_fchw", "stride": 1, "channels": 3},
    nhwc={"layout": "nhwc_hwcf", "stride": 2, "channels": 16},
)
def convolution(library, factory, layout, stride, channels):
    width, taps = (21, 2) if library.is_ours else (13, 3)  # Wave's needs squares
    x, w = halves((2, channels, 13, width), (20, channels, 3, taps))
    expected = F.conv2d(x.float(), w.float(), stride=stride)
    template = factory(layout, 2, 13, width, channels, 3, taps, 20, stride, tkl.f16, tkl.f32)
    if layout == "nhwc_hwcf":
        x, w, expected = x.movedim(1, 3), w.permute(2, 3, 1, 0), expected.movedim(1, 3)
    close(library.run(template, x.contiguous(), w.contiguous(), shape=expected.shape), expected)


DENSE = AttentionShape(3, 3, 32, 24, batch_size=1, query_seq_len=150, kv_seq_len=200)


def dense_inputs():
    return halves((3, 150, 32), (3, 200, 32), (3, 200, 24))


@case(
    "vanilla_attention.get_vanilla_attention_kernel",
    plain={"dynamic_dims": False, "is_v_transposed": True, "scale": 0.3},
    window={"dynamic_dims": True, "is_causal": True, "sliding_window_size": 30},
)
def vanilla(library, factory, **options):
    q, k, v = dense_inputs()
    given = v.mT.contiguous() if options.get("is_v_transposed") else v
    out = library.run(factory(DENSE, MMAS, **options), q, k, given, shape=(3, 150, 24))
    seen = causal(150, 200, 30) if options.get("is_causal") else None
    close(out, attend(q, k, v, options.get("scale"), seen=seen), 2e-3)


@case("vanilla_attention.get_bshd_attention_kernel", causal={}, masked={"masked": True})
@case("vanilla_attention.get_bhsd_attention_kernel", causal={"heads_first": True})
def with_heads(library, factory, heads_first=False, masked=False):
    q, k, v = (x[None] for x in dense_inputs())
    mask = torch.randint(2, (1, 150), dtype=torch.int8)
    expected = attend(q, k, v, seen=(mask == 0).view(150, 1) if masked else causal(150, 200))
    if not heads_first:
        q, k, v, expected = (x.transpose(1, 2).contiguous() for x in (q, k, v, expected))
    template = factory(DENSE, MMAS, True, is_causal=not masked, is_custom_mask=masked)
    close(library.run(template, q, k, v, *[mask] * masked, shape=expected.shape), expected, 3e-3)


@case("alibi_attention.get_alibi_attention_kernel")
def alibi(library, factory):
    (q, k, v), slopes = dense_inputs(), torch.rand(3)
    out = library.run(factory(DENSE, MMAS, False), q, k, v.mT, slopes, shape=(3, 150, 24))
    bias = -slopes.view(3, 1, 1) * distances(150, 200).clamp(min=0)
    close(out, attend(q, k, v, LN2, bias * LN2), 2e-3)


@case("t5_rpe_attention.get_t5_rpe_attention_kernel")
def t5(library, factory):
    (q, k, v), table = dense_inputs(), 4 * torch.randn(11)
    out = library.run(factory(DENSE, MMAS, False, 10), q, k, v.mT, table, shape=(3, 150, 24))
    close(out, attend(q, k, v, LN2, t5_bias(table, 150, 200) * LN2), 2e-3)


@case("evoformer.get_evoformer_kernel")
def evoformer(library, factory):
    shapes = (2, 3, 70, 2, 16), (2, 3, 90, 2, 16), (2, 3, 90, 2, 8), (2, 3, 90), (2, 2, 70, 90)
    q, k, v, mask, bias = (torch.randn(shape).bfloat16() for shape in shapes)
    template = factory((2, 1), (3, 1), (90, 64), (2, 1), (16, 16), (70, 64), (8, 32), MMA, tkl.bf16)
    inputs = q, k, v.transpose(2, 4), mask, bias
    out = library.run(template, *inputs, shape=(2, 3, 70, 2, 8), dtype=torch.bfloat16)
    both = mask[:, :, None, None].float() + bias[:, None]
    close(out.float(), attend_tokens(q, k, v, scale=LN2, bias=both * LN2), 2e-2)


def whole_numbers(*shapes):
    return [torch.randint(-8, 9, shape).half() for shape in shapes]


@case("quantized_attention.get_brevitas_pertensor_fp8_attention_kernel")
def fp8(library, factory):
    q, k, v = whole_numbers((3, 150, 32), (3, 200, 32), (3, 200, 24))
    template = factory(DENSE, FP8_MMAS, is_causal=True, q_scale=0.25, k_scale=0.125, v_scale=0.0625)
    out = library.run(template, q, k, v, shape=(3, 150, 24))
    close(out, attend(q / 4, k / 8, v / 16, seen=causal(150, 200)), 2e-2)


@case("gqa_vanilla_attention.get_gqa_bshd_attention_kernel", window={}, fp8={"is_fp8": True})
def grouped_query(library, factory, is_fp8=False):
    n = 150 if library.is_ours else 160  # Wave's drops a last tile of keys that is not full
    q, k, v = whole_numbers((2, n, 6, 32), (2, n, 2, 32), (2, n, 2, 24))
    shape = AttentionShape(6, 2, 32, 24, num_seqs=2, query_seq_len=n, kv_seq_len=n)
    options = {"is_causal": True, "layer_scaling": 0.01, "sliding_window_size": 70}
    template = factory(shape, FP8_MMAS if is_fp8 else MMAS, **options, use_fp8=is_fp8)
    out = library.run(template, q, k, v, shape=(2, n, 6, 24))
    close(out, attend_tokens(q, k, v, scale=0.01, seen=causal(n, n, 70)), 0.3 if is_fp8 else 5e-3)


NEW, CACHED = [70, 1, 0, 140], [0, 100, 5, 37]
RAGGED = AttentionShape(4, 2, 32, 16, num_seqs=4, max_seq_len=140, block_size=64)


def pointers(lengths):
    return F.pad(torch.tensor(lengths).cumsum(0), (1, 0)).int()


def ragged_inputs(tokens):
    return halves((tokens, 4, 32), (tokens, 2, 32), (tokens, 2, 16))


@case("prefill_attention.get_prefill_attention_kernel")
def prefill(library, factory):
    q, k, v = ragged_inputs(211)
    template = factory(RAGGED, MMAS, q.shape, k.shape, v.shape, (211, 4, 16))
    out = library.run(template, q, k, v, pointers(NEW)[:-1], ints(NEW), shape=(211, 4, 16))
    parts = zip(*(x.split(NEW) for x in (q, k, v)), strict=True)
    close(out, torch.cat([attend_tokens(*part, scale=LN2) for part in parts]), 2e-3)


@case(
    "extend_attention.get_extend_attention_kernel",
    causal={"is_causal": True, "logit_cap": 2.0},
    masked={"use_custom_mask": True},
)
@case(
    "extend_attention_rpe.get_extend_attention_rpe_kernel",
    causal={"is_causal": True, "max_rpe_context_length": 9},
)
def extend(library, factory, **options):
    (q, k, v), (_, k_cache, v_cache) = ragged_inputs(211), ragged_inputs(300)
    rows, table = torch.randperm(300)[:142], torch.randn(10)
    masks = [torch.rand(n, c + n) < 0.7 for n, c in zip(NEW, CACHED, strict=True)]
    for mask in masks:
        mask[:, -1:] = True
    masks[1][:, :99] = False  # the whole first tile of keys
    masks[3][2] &= not library.is_ours  # Wave's averages the values for a row with no key
    has_table, has_mask = "max_rpe_context_length" in options, "use_custom_mask" in options
    extra = [table] * has_table
    if has_mask:
        extra = [
            torch.cat([m.flatten() for m in masks]).char(),
            pointers([m.numel() for m in masks]),
        ]
    inputs = q, k, v, k_cache, v_cache
    template = factory(RAGGED, MMAS, *(x.shape for x in inputs), (211, 4, 16), **options)
    indices = pointers(NEW), pointers(CACHED), rows.int()
    out = library.run(template, *inputs, *indices, *extra, 140, shape=(211, 4, 16))

    for i, (new, cached) in enumerate(zip(NEW, CACHED, strict=True)):
        own, old = rows.split(CACHED)[i], [x.split(NEW)[i] for x in (q, k, v, out)]
        expected = attend_tokens(
            old[0],
            torch.cat([k_cache[own], old[1]]),
            torch.cat([v_cache[own], old[2]]),
            bias=F.pad(t5_bias(table, new, new), (cached, 0)) if has_table else 0.0,
            seen=masks[i] if has_mask else F.pad(causal(new, new), (cached, 0), value=True),
            cap=options.get("logit_cap", 0.0),
        )
        close(old[3], expected, 2e-3)


def two_phases(library, templates, inputs, shapes, between, out):
    first, second = (library.build(*template) for template in templates)
    partial = [torch.full(shape, math.nan) for shape in shapes]
    first(*inputs, *partial)
    second(*partial, *between, out)
    return out.float()


@case("decode_attention.get_decode_attention_kernels", static={}, dynamic={"dynamic": True})
def decode(library, factory, dynamic=False):
    q, k, v = dense_inputs()
    *parts, splits = factory((3, 150, 24, 32, 200), MMA, dynamic)
    shapes, out = [(splits, 3, 24, 150), (splits, 3, 150)], torch.empty(3, 150, 24)
    out = two_phases(library, (parts[::2], parts[1::2]), (q, k, v.mT), shapes, (), out)
    close(out, attend(q, k, v, LN2), 2e-3)


@case("gqa_decode_attention.get_gqa_decode_attention_kernels")
def grouped_decode(library, factory):
    heads, splits = (6, 80) if library.is_ours else (64, 3)  # Wave's needs groups of 32
    q, k, v = halves((2, heads, 32), (2, 200, 2, 32), (2, 200, 2, 16))
    shape = AttentionShape(heads, 2, 32, 16, num_seqs=2, kv_seq_len=200)
    parts = factory(shape, MMAS, splits, k.shape, v.shape)
    shapes, out = [(splits, 2, 16, heads), (splits, 2, heads)], torch.empty(2, heads, 16).half()
    out = two_phases(library, (parts[::2], parts[1::2]), (q, k, v), shapes, (), out)
    close(out, attend_tokens(q[:, None], k, v)[:, 0], 2e-3)


@case(
    "paged_decode_attention.get_paged_decode_attention_kernels",
    grouped={"heads": 8, "cap": 2.0},
    single={"heads": 2, "cap": 0.0},
)
def paged_decode(library, factory, heads, cap):
    module = library.module("paged_decode_attention")
    lengths = [150, 1, 0 if library.is_ours else 2, 37]
    q, k, v = halves((4, heads, 32), (300, 2, 32), (300, 2, 16))
    rows, starts = torch.randperm(300)[: sum(lengths)], pointers(lengths)
    shape = module.paged_decode_attention_shape(heads, 2, 32, 16, 1, 4)
    parts = factory(shape, MMAS, 3, logit_cap=cap)
    shapes = module.get_paged_decode_intermediate_arrays_shapes(shape, 3)
    inputs, out = (q, k, v, starts, rows.int()), torch.empty(4, heads, 16).half()
    out = two_phases(library, (parts[::2], parts[1::2]), inputs, shapes, [starts], out)
    for i, own in enumerate(rows.split(lengths)):
        close(out[i], attend_tokens(q[i, None], k[own], v[own], cap=cap)[0], 2e-3)


@case("speculative_decoding.get_speculative_sampling_kernel")
def speculative_sampling(library, factory):
    batch, nodes, depth, words = 24, 6, 4, 9
    child, sibling = (ints([x] * batch) for x in ([1, 2, -1, 4, 5, -1], [-1, 3, -1, -1, -1, -1]))
    tokens = torch.stack([torch.randperm(words)[:nodes] for _ in range(batch)]).int()
    places = torch.randperm(batch * nodes).view(batch, nodes).int()
    target, coins = torch.randn(batch, nodes, words).softmax(-1), torch.rand(batch, nodes)
    last_coins = torch.rand(batch) * library.is_ours  # Wave's takes the first possible token

    draft, counts = torch.zeros_like(target), ints([0] * batch)
    predicts, path = ints([-1] * batch * nodes), ints([[-1] * depth] * batch)
    outputs = [x.clone() for x in (draft, predicts, counts, path)]
    for b in range(batch):
        parent, node, tried, path[b, 0] = 0, child[b, 0], 0.0, places[b, 0]
        while node >= 0 and counts[b] + 1 < depth:
            chance = target[b, parent, tokens[b, node]]
            tried += chance
            if coins[b, parent] <= tried / 0.3 or chance >= 0.25:
                counts[b] += 1
                predicts[places[b, parent]], path[b, counts[b]] = tokens[b, node], places[b, node]
                parent, node, tried = node, child[b, node], 0.0
            else:
                place = b, parent if library.is_ours else node, tokens[b, node]  # Wave's is off
                draft[place], node = target[place], sibling[b, node]
        left = (target[b, parent] - draft[b, parent]).relu().cumsum(0)
        predicts[places[b, parent]] = (left > last_coins[b] * left[-1]).nonzero()[0, 0]

    kernel, subs, dynamic = factory(batch, depth, 0.3, 0.25, nodes, words, batch * nodes)
    tree = tokens, places, child, sibling, depth
    library.build(kernel, subs, dynamic)(coins, last_coins, target, outputs[0], *tree, *outputs[1:])
    assert len(set(counts.tolist())) >= 3
    close(outputs, [draft, predicts, counts, path], 0)
