"""Counts from our PTX and from Triton's, for the same f16 kernels and tiles. It needs no GPU.

Triton and `ptxas` come from `pip install triton nvidia-cuda-nvcc`.
"""

import re

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import wave_lang.kernel.lang as tkl
from wave_lang._codegen.gpu.assembly import by_ptxas
from wave_lang._library.gemms import Gemm
from wave_lang.kernel.wave import MMAType
from wave_lang.kernel.wave.compile import WaveCompileOptions, wave_compile
from wave_lang.kernel.wave.scheduling.schedule import SchedulingType
from wave_lang.kernel.wave.templates.attention_common import AttentionShape
from wave_lang.kernel.wave.templates.vanilla_attention import get_bhsd_attention_kernel

MMA, SIZE = MMAType.F32_16x16x16_F16, tl.constexpr(4096)
COUNTED = {
    "mma": r"mma\.sync|wgmma\.mma_async",
    "ldmatrix": "ldmatrix",
    "copies": r"cp\.async\.(?:c[ag]|bulk\.tensor)",
    "barriers": r"bar(?:rier)?\.sync",
}


@triton.jit
def _matrix(start, width: tl.constexpr, rows: tl.constexpr, columns: tl.constexpr):
    """Before Hopper, Triton makes plain copies of a descriptor's."""
    return tl.make_tensor_descriptor(start, [SIZE, width], [width, 1], [rows, columns])


@triton.jit
def gemm(a, b, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    left, right = _matrix(a, SIZE, M, K), _matrix(b, SIZE, N, K)
    top, side, total = tl.program_id(0) * M, tl.program_id(1) * N, tl.zeros((M, N), tl.float32)
    for k in range(0, SIZE, K):
        total = tl.dot(left.load([top, k]), right.load([side, k]).T, total)
    places = (top + tl.arange(0, M))[:, None] * SIZE + side + tl.arange(0, N)
    tl.store(out + places, total)


@triton.jit
def attention(q, k, v, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    head, top = tl.program_id(1) * SIZE * K, tl.program_id(0) * M
    queries = _matrix(q + head, K, M, K).load([top, 0])
    keys, values = _matrix(k + head, K, N, K), _matrix(v + head, K, N, K)
    best, total = tl.full((M,), -1e30, tl.float32), tl.zeros((M,), tl.float32)
    mixed = tl.zeros((M, K), tl.float32)
    for first in range(0, SIZE, N):
        scores = tl.dot(queries, keys.load([first, 0]).T) * (1.4426950 / K**0.5)
        higher = tl.maximum(best, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(best - higher)
        best, total = higher, total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(tl.float16), values.load([first, 0]), mixed * decay[:, None])
    places = head + (top + tl.arange(0, M))[:, None] * K + tl.arange(0, K)
    tl.store(out + places, mixed / total[:, None])


def by_triton(kernel, tiles, threads, target):
    names = kernel.arg_names
    kinds = {x: "*fp32" if x == "out" else "constexpr" if x.isupper() else "*fp16" for x in names}
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(names) - 3)}
    source = triton.compiler.ASTSource(kernel, kinds, dict(zip("MNK", tiles, strict=True)), aligned)
    card = GPUTarget("cuda", int(target[3:5]), 32)
    options = {"num_warps": threads // 32, "num_stages": 3, "ptx_version": 87}
    found = triton.compile(source, card, options)
    return found.asm["ptx"], threads, found.metadata.shared


def by_us(kernel, tiles, waves, target):
    if kernel is gemm:
        form = Gemm([SIZE.value] * 3, MMA, tiles, waves)
        ours, subs = form.kernel(), form.subs()
    else:
        lengths = {"query_seq_len": SIZE.value, "kv_seq_len": SIZE.value}
        shape = AttentionShape(32, 32, tiles[2], tiles[2], 1, **lengths)
        ours, subs, _ = get_bhsd_attention_kernel(shape, (MMA, MMA), False)
        subs |= dict(zip((tkl.sym.BLOCK_M, tkl.sym.BLOCK_K2, tkl.sym.BLOCK_N), tiles, strict=True))
    options = WaveCompileOptions(subs=subs, target=target, schedule=SchedulingType.PREFETCH)
    report = (compiled := wave_compile(options, ours)).report()
    return compiled.isa, report.threads, report.shared_bytes


def loops_of(ptx):
    """The innermost one that multiplies, and a producer's. An mbarrier's wait is none."""
    jumps = ((ptx.find(f"\n{x[1]}:"), x.end()) for x in re.finditer(r"bra\S*\s+(\$L\w+);", ptx))
    loops = sorted((ptx[start:end] for start, end in jumps if 0 <= start < end), key=len)
    found = (
        next((x for x in loops if re.search(COUNTED[key], x)), "") for key in ("mma", "copies")
    )
    return list(dict.fromkeys(found))


def counts_of(ptx, threads, shared, target):
    step, *producers = loops_of(ptx)
    counts = {name: len(re.findall(pattern, step)) for name, pattern in COUNTED.items()}
    counts["copies"] += sum(len(re.findall(COUNTED["copies"], x)) for x in producers)
    lines = re.sub(r"//.*|\s\.(?:reg|loc|pragma)\b.*", "", step).count(";")
    return [threads, *by_ptxas(ptx, target), shared, *counts.values(), lines]


def main():
    columns = "threads", "registers", "spills", "shared", *COUNTED, "all"
    print(f"Triton {triton.__version__}. The last five are instructions in the loop's body.")
    print(" " * 40 + "".join(f"{x:>10}" for x in columns))
    for target, kernel, tiles, waves in (
        ("sm_80", gemm, (128, 128, 32), (2, 2)),
        ("sm_80", attention, (128, 64, 64), (4, 1)),
        ("sm_90a", gemm, (128, 256, 64), (4, 2)),
        ("sm_90a", attention, (128, 128, 128), (8, 1)),
    ):
        ours = by_us(kernel, tiles, waves, target)
        theirs = by_triton(kernel, tiles, ours[1] // 384 * 256 or ours[1] // 128 * 128, target)
        for who, code in (("Triton", theirs), ("ours", ours)):
            title = f"{target} {kernel.__name__} {'x'.join(map(str, tiles))}, {who}"
            print(f"{title:<40}" + "".join(f"{x!s:>10}" for x in counts_of(*code, target)))


if __name__ == "__main__":
    main()
