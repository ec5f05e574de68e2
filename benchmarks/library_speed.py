"""Times the library's kernels on f16 data, against the fastest way to do the same in PyTorch.

Usage: python benchmarks/library_speed.py [--seed N] [suite ...]
"""

import random
import statistics
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from timing import main, race, report

import wave_lang.kernel.lang as tkl
from wave_lang.kernel.wave import MMAType
from wave_lang.kernel.wave.compile import WaveCompileOptions, wave_compile
from wave_lang.kernel.wave.templates import paged_decode_attention as paged
from wave_lang.kernel.wave.templates.attention_common import AttentionShape
from wave_lang.kernel.wave.templates.conv import get_igemm_conv2d
from wave_lang.kernel.wave.templates.extend_attention import get_extend_attention_kernel
from wave_lang.kernel.wave.templates.prefill_attention import get_prefill_attention_kernel

MMAS = (MMAType.F32_16x16x16_F16,) * 2
DTYPES = (torch.float16, torch.float32)
# Query heads, heads of keys and values, and depth.
HEADS = [(32, 8, 128), (16, 16, 64), (16, 2, 64)]


def compiled(kernel, subs, dynamic=()):
    return wave_compile(WaveCompileOptions(subs=subs, dynamic_symbols=dynamic), kernel)


def compare(name, ours, out, peers, goal):
    """Every peer must agree with us. The fastest in a first, short race is then timed."""
    ours()
    for peer in peers:
        expected = peer().float()
        torch.testing.assert_close(out.float(), expected, rtol=0, atol=5e-3 * expected.abs().max())
    trials = [statistics.median(times) for times in race(peers, rounds=3)]
    report(name, *race([ours, peers[trials.index(min(trials))]]), goal)


def halves(*shapes):
    return [torch.randn(shape).half() for shape in shapes]


def pointers(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def sdpa(dtype, q, k, v, **options):
    """On [tokens, heads, depth]."""
    q, k, v = (x.to(dtype).transpose(0, 1)[None] for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)[0].transpose(0, 1)


def decode_once(heads, kv_heads, depth, lengths):
    total, count, splits = sum(lengths), len(lengths), 2
    q, k, v = halves((count, heads, depth), *[(2 * total, kv_heads, depth)] * 2)
    rows, starts = torch.randperm(2 * total)[:total], pointers(lengths)
    shape = paged.paged_decode_attention_shape(heads, kv_heads, depth, depth, 1, count)
    parts = paged.get_paged_decode_attention_kernels(shape, MMAS, splits)
    first, second = compiled(*parts[::2]), compiled(*parts[1::2])
    partial_shapes = paged.get_paged_decode_intermediate_arrays_shapes(shape, splits)
    logits, indices, out = list(map(torch.empty, partial_shapes)), rows.int(), torch.empty_like(q)

    def ours():
        first(q, k, v, starts, indices, *logits)
        second(*logits, starts, out)

    def peer(dtype):
        # The heads of a group go in as one head's queries, which beats enable_gqa.
        groups = q.view(count, kv_heads, -1, depth).transpose(1, 2)
        results = [
            sdpa(dtype, group, k.index_select(0, own), v.index_select(0, own))
            for group, own in zip(groups, rows.split(lengths), strict=True)
        ]
        return torch.stack(results).transpose(1, 2).reshape(q.shape)

    name = f"paged decode {heads}/{kv_heads}x{depth}, {count} of {min(lengths)}-{max(lengths)}"
    compare(name, ours, out, [partial(peer, dtype) for dtype in DTYPES], 2.0)


def decode():
    for heads in HEADS:
        for count, longest in ((32, 512), (8, 4096)):
            decode_once(*heads, random_lengths(count, longest))


def random_lengths(count, longest):
    return [random.randint(longest // 16, longest) for _ in range(count)]


def prefill_once(heads, kv_heads, depth, lengths):
    total, scale = sum(lengths), 0.6931471805599453  # the kernel's scores are in bits
    q, k, v = halves((total, heads, depth), *[(total, kv_heads, depth)] * 2)
    q, out = q * depth**-0.5, torch.empty(q.shape)
    shape = AttentionShape(heads, kv_heads, depth, depth, None, len(lengths), max(lengths))
    kernel = compiled(
        *get_prefill_attention_kernel(shape, MMAS, q.shape, k.shape, v.shape, q.shape)
    )
    ours = partial(kernel, q, k, v, pointers(lengths)[:-1], torch.tensor(lengths).int(), out)

    def peer(dtype):
        parts = zip(*(x.split(lengths) for x in (q, k, v)), strict=True)
        return torch.cat([sdpa(dtype, *part, scale=scale) for part in parts])

    name = f"prefill {heads}/{kv_heads}x{depth}, {len(lengths)} of {min(lengths)}-{max(lengths)}"
    compare(name, ours, out, [partial(peer, dtype) for dtype in DTYPES], 1.3)


def prefill():
    for heads in HEADS:
        for count, longest in ((16, 128), (8, 512), (4, 1024)):
            prefill_once(*heads, random_lengths(count, longest))


def extend_once(heads, kv_heads, depth, new, cached):
    q, k, v = halves((sum(new), heads, depth), *[(sum(new), kv_heads, depth)] * 2)
    caches = halves(*[(2 * sum(cached), kv_heads, depth)] * 2)
    rows, out = torch.randperm(2 * sum(cached))[: sum(cached)], torch.empty(q.shape)
    shape = AttentionShape(heads, kv_heads, depth, depth, max_seq_len=max(new))
    shapes = (x.shape for x in (q, k, v, *caches, out))
    kernel = compiled(*get_extend_attention_kernel(shape, MMAS, *shapes, is_causal=True))
    indices = pointers(new), pointers(cached), rows.int()
    ours = partial(kernel, q, k, v, *caches, *indices, max(new), out)
    masks = [torch.ones(n, c + n).tril(c).bool() for n, c in zip(new, cached, strict=True)]

    def peer(dtype):
        results = []
        parts = zip(rows.split(cached), masks, *(x.split(new) for x in (q, k, v)), strict=True)
        for own, mask, queries, *fresh in parts:
            pairs = zip(caches, fresh, strict=True)
            keys, values = (torch.cat([old.index_select(0, own), x]) for old, x in pairs)
            results.append(sdpa(dtype, queries, keys, values, attn_mask=mask))
        return torch.cat(results)

    name = f"extend {heads}/{kv_heads}x{depth}, {len(new)} of {max(cached)}+{max(new)}"
    compare(name, ours, out, [partial(peer, dtype) for dtype in DTYPES], 1.3)


def extend():
    for heads in HEADS:
        for count, new, cached in ((16, 64, 512), (4, 512, 1024)):
            extend_once(*heads, random_lengths(count, new), random_lengths(count, cached))


def convolution_once(layout, n, c, size, nf, taps, stride):
    x, w = halves((n, c, size, size), (nf, c, taps, taps))
    template = get_igemm_conv2d(layout, n, size, size, c, taps, taps, nf, stride, tkl.f16, tkl.f32)
    if layout == "nchw_fchw":
        peer = partial(F.conv2d, x.float(), w.float(), stride=stride)
        out = given = torch.empty_like(peer())
    else:
        wide = (t.float().contiguous(memory_format=torch.channels_last) for t in (x, w))
        peer = partial(F.conv2d, *wide, stride=stride)
        out = torch.empty_like(peer())
        x, w, given = (
            x.movedim(1, 3).contiguous(),
            w.permute(2, 3, 1, 0).contiguous(),
            out.movedim(1, 3),
        )
    name = f"conv {layout[:4]} {n}x{c}x{size}x{size} -> {nf}, {taps}x{taps}/{stride}"
    compare(name, partial(compiled(*template), x, w, given), out, [peer], 0.8)


def convolution():
    """ResNet-50's layers, already padded, and one at random."""
    layers = [(1, 3, 230, 64, 7, 2), (1, 64, 58, 64, 3, 1), (4, 128, 30, 128, 3, 1)]
    layers += [(4, 256, 16, 256, 3, 1), (4, 512, 9, 512, 3, 1), (2, 128, 58, 128, 3, 2)]
    layers += [(2, 256, 56, 64, 1, 1)]
    layers += [(2, random.randint(20, 200), random.randint(12, 60), random.randint(40, 200), 3, 1)]
    for layout in ("nchw_fchw", "nhwc_hwcf"):
        for layer in layers:
            convolution_once(layout, *layer)


if __name__ == "__main__":
    main(__doc__, [decode, prefill, extend, convolution])
