"""Checks each kernel against PyTorch, then times both in the same run.

Usage: python benchmarks/kernel_speed.py [--seed N] [suite ...]
"""

import functools
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fused
import roofline
import sources
import torch
import torch.nn.functional as F
from sources import K1, K2, B, K, M, N
from timing import main, race, report, report_mean

import wave_lang.kernel.lang as tkl
from wave_lang.kernel.wave.compile import WaveCompileOptions, wave_compile

SQUARES = [(n, n, n) for n in (256, 384, 512, 768, 1024, 1536, 2048)]
SKINNY = [(1, 4096, 4096), (4, 2048, 2048), (16, 4096, 1024), (4096, 1, 1024), (4096, 16, 1024)]
SKINNY += [(2048, 2048, 16), (64, 64, 16384)]
RAGGED = [(257, 257, 257), (1023, 1025, 1027), (100, 333, 1001)]
# Layers of MiniLM, BERT, SmolLM2, GPT-2's head and ResNet-50.
FROM_MODELS = [(128, 1152, 384), (128, 384, 1536), (512, 3072, 768), (64, 1536, 576)]
FROM_MODELS += [(32, 50257, 768), (3136, 64, 576), (49, 512, 4608)]


def compare(name, kernel, inputs, out, peer, goal, products=0, tolerance=1e-4):
    """`products` counts f32 multiply-adds, or what takes as long."""
    kernel(*inputs, out)
    expected = peer()
    atol = tolerance * expected.abs().max().item()
    torch.testing.assert_close(out, expected.to(out.dtype), rtol=0, atol=atol)
    limits = [roofline.traffic(inputs, [out]), roofline.arithmetic(2 * products)]
    ours, theirs, *least = race([lambda: kernel(*inputs, out), peer, *limits])
    return report(name, ours, theirs, goal, least)


def compiled(kernel, subs):
    return wave_compile(WaveCompileOptions(subs=subs), kernel)


def random_shapes(count, multiple):
    return [[random.randrange(256, 2049, multiple) for _ in "mnk"] for _ in range(count)]


def compare_gemm(name, kernel, shape, goal, dtype=torch.float32):
    m, n, k = shape
    a, b = torch.randn(m, k).to(dtype), torch.randn(n, k).to(dtype)
    wide_a, wide_b, out, peer_out = a.float(), b.float().T, torch.empty(m, n), torch.empty(m, n)

    def peer():
        return torch.mm(wide_a, wide_b, out=peer_out)

    products = m * n * k / products_per_lane(kernel)
    return compare(f"{name} {m}x{n}x{k}", kernel, (a, b), out, peer, goal, products)


def products_per_lane(kernel):
    return 4 if "vpdpbusd" in kernel.asm else 2 if "vdpbf16ps" in kernel.asm else 1


def for_shape(kernel, shape):
    return compiled(kernel, dict(zip((M, N, K), shape, strict=True)))


def for_any_shape(kernel):
    return wave_compile(WaveCompileOptions(dynamic_symbols=[M, N, K]), kernel)


def gemm():
    shapes = SQUARES + SKINNY + RAGGED + FROM_MODELS + random_shapes(2, 1)
    kernel = sources.gemm(tkl.f32)
    ratios = [compare_gemm("gemm", for_shape(kernel, x), x, 0.85) for x in shapes]
    report_mean("gemm", ratios, 1.05)


def int8():
    for shape in SQUARES[::2] + RAGGED[1:2] + FROM_MODELS[:4]:
        m, n, k = shape
        narrow, wide = (for_shape(sources.gemm(x), shape) for x in (tkl.i8, tkl.f32))
        a, b = (torch.randint(-128, 128, (rows, k), dtype=torch.int8) for rows in (m, n))
        out, wide_arguments = torch.empty(m, n, dtype=torch.int32), (a.float(), b.float())
        narrow(a, b, out)
        assert torch.equal(out.double(), a.double() @ b.double().T)

        def peer(wide=wide, inputs=wide_arguments, out=torch.empty(m, n)):  # noqa: B008
            wide(*inputs, out)
            return out

        name, products = f"int8 gemm {m}x{n}x{k} against our f32", m * n * k
        compare(name, narrow, (a, b), out, peer, 2.5, products / products_per_lane(narrow))


def fusion():
    ratios = []
    for kernel, reference, inputs, products in fused.cases():
        peer = functools.partial(torch.compile(reference, dynamic=False), *inputs)
        out = torch.empty_like(peer())
        tolerance = 1e-4 if out.is_floating_point() else 1 / 127  # a tie may round either way
        ratios.append(compare(kernel.__name__, kernel, inputs, out, peer, 1, products, tolerance))
    report_mean("fused kernels against torch.compile", ratios, 1.5)


def linear():
    for activation, reference in ((sources.relu, F.relu_), (sources.gelu, F.gelu)):
        for m, n, k in SQUARES[::2] + random_shapes(1, 64):
            kernel = compiled(sources.linear(activation), {M: m, N: n, K: k})
            inputs = torch.randn(m, k), torch.randn(n, k), torch.randn(n)

            def peer(inputs=inputs, reference=reference):
                return reference(F.linear(*inputs))

            name = f"linear + {activation.__name__} {m}x{n}x{k}"
            compare(name, kernel, inputs, torch.empty(m, n), peer, 0.95, m * n * k)


def ragged():
    kernel = for_any_shape(sources.gemm(tkl.f32))
    for shape in [*RAGGED, *SKINNY, SQUARES[-1], *random_shapes(3, 1)]:
        compare_gemm("dynamic gemm", kernel, shape, 0.85)


def narrow():
    for dtype, torch_dtype in ((tkl.f16, torch.float16), (tkl.bf16, torch.bfloat16)):
        kernel = for_any_shape(sources.gemm(dtype))
        for shape in SQUARES[::2] + random_shapes(1, 1):
            compare_gemm(f"{dtype} gemm", kernel, shape, 0.85, torch_dtype)


def attention():
    goal = 1.25 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 1.1
    shapes = [(12, 128, 32), (12, 128, 64), (8, 256, 64), (8, 512, 64), (8, 1024, 64)]
    shapes += [(8, 2048, 64), (8, 2048, 128), (6, random.randrange(128, 2049), 80)]
    for causal in (False, True):
        kernel = sources.attention(causal)
        for shape in shapes:
            q, k, v, out = torch.randn(4, *shape)

            def peer(q=q[None], k=k[None], v=v[None], causal=causal):
                return F.scaled_dot_product_attention(q, k, v, is_causal=causal)[0]

            name = f"{'causal ' * causal}attention {'x'.join(map(str, shape))}"
            products = q.numel() * shape[1] * (1 if causal else 2)
            compare(name, kernel, (q, k, v), out, peer, goal, products)


def rows():
    shapes = [(128, 384), (4096, 128), (1024, 1024), (512, 4096), (64, 32000)]
    for m, n in [*shapes, (random.randrange(256, 2049), random.randrange(256, 2049))]:
        x, out, peer_out = torch.randn(3, m, n)
        weight, bias = torch.randn(2, n)

        def softmax(x=x, out=peer_out):
            return torch.softmax(x, -1, out=out)

        def layer_norm(x=x, weight=weight, bias=bias):
            return F.layer_norm(x, weight.shape, weight, bias)

        compare(f"softmax {m}x{n}", sources.softmax, (x,), out, softmax, 1.2)
        compare(f"layer norm {m}x{n}", sources.layer_norm, (x, weight, bias), out, layer_norm, 1.1)


def call():
    a, b, c, peer_c = (torch.randn(16) for _ in range(4))
    add, torch_add = sources.add, torch.add
    add(a, b, c)
    torch.testing.assert_close(c, a + b)
    times = race([lambda: add(a, b, c), lambda: torch_add(a, b, out=peer_c)])
    report("tiny call against torch.add(out=)", *times, 1 / 1.5)


def compile_once():
    """Run in a process of its own by `compiling`."""
    kernel = sources.attention(causal=True)
    options = WaveCompileOptions(subs={K1: 64, N: 64}, dynamic_symbols=[B, M, K2])
    start = time.perf_counter()
    wave_compile(options, kernel)
    print(time.perf_counter() - start)


def compiling():
    def seconds(cache):
        command = [sys.executable, "-c", "import kernel_speed; kernel_speed.compile_once()"]
        env = {**os.environ, "WAVE_CACHE_DIR": cache}
        return float(subprocess.check_output(command, env=env, cwd=Path(__file__).parent))

    pairs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            pairs.append((seconds(cache), seconds(cache)))
    cold, warm = zip(*pairs, strict=True)
    report("compiling attention against 3 s", cold, [3.0] * len(cold), 1.0)
    report("a cache hit against compiling", warm, cold, 15.0)


def importing():
    for names in "wave_lang", "wave_lang.kernel.lang, wave_lang.kernel.wave", "wave_lang.aot":
        script = f"import torch, time; t = time.time(); import {names}; print(time.time() - t)"
        times = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3)]
        report(f"import {names.split()[-1]} against 0.7 s", times, [0.7] * len(times), 1.0)


if __name__ == "__main__":
    products = [gemm, linear, ragged, narrow, int8]
    main(__doc__, [*products, attention, rows, fusion, call, compiling, importing])
