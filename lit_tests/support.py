"""Prints a kernel's IR for a lit test, for a fixed machine."""

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang._runtime import host
from wave_lang.kernel.wave.compile import WaveCompileOptions, wave_compile

host.l2_bytes = lambda: 512 << 10

B, M, N, K = tkl.sym.B, tkl.sym.M, tkl.sym.N, tkl.sym.K
MK, NK, MN = (tkl.Memory[dims, tkl.f32] for dims in [(M, K), (N, K), (M, N)])
MK16, NK16 = (tkl.Memory[dims, tkl.f16] for dims in [(M, K), (N, K)])
VECTOR = tkl.Memory[M, tkl.f32]
GPU_TILES = [
    tkw.WorkgroupConstraint(M, 64, 0),
    tkw.WorkgroupConstraint(N, 64, 1),
    tkw.TilingConstraint(K, 32),
    tkw.WaveConstraint(M, 32),
    tkw.WaveConstraint(N, 32),
    tkw.HardwareConstraint(threads_per_wave=64),
]


def show(after, constraints=None, subs=None, dynamic=(), cpu="x86-64-v3", manual=None, **more):
    """A decorator that prints the graph after a pass, after "tracing", or as "mlir"."""

    def decorate(function):
        options = WaveCompileOptions(
            subs={B: 4, M: 1024, N: 1024, K: 1024, **(subs or {})},
            dynamic_symbols=dynamic,
            target_cpu=cpu,
            compile_to_mlir=True,
            print_ir_before=["simplify"] if after == "tracing" else [],
            print_ir_after=[] if after in ("tracing", "mlir") else [after],
            print_mlir=after == "mlir",
            **more,
        )
        wave_compile(options, tkw.wave(constraints)(function), manual)

    return decorate


def zeros(*dims):
    return tkl.Register[dims, tkl.f32](0.0)


def product(a, b):
    return tkw.iterate(K, [zeros(M, N)])(lambda acc: tkw.mma(tkw.read(a), tkw.read(b), acc))


def streaming_attention(q, k, v, out):
    """Its loop rescales the accumulator, as online softmax does."""

    @tkw.iterate(K, init_args=[zeros(M, N)])
    def total(acc):
        scores = tkw.mma(tkw.read(k), tkw.read(q), zeros(K, M))
        return tkw.mma(tkw.read(v), scores, acc * tkw.max(scores, dim=K))

    tkw.write(total, out)


def half_attention(q, k, v, out):
    @tkw.iterate(K, init_args=[zeros(M, N)])
    def total(acc):
        scores = tkw.mma(tkw.read(k), tkw.read(q), zeros(K, M))
        weights = tkw.cast(scores - tkw.max(scores, dim=K), tkl.f16)
        return tkw.mma(tkw.read(v), weights, acc)

    tkw.write(total, out)


HALF_ATTENTION = [*(tkl.Memory[dims, tkl.f16] for dims in [(M, B), (K, B), (K, N)]), MN]
QUERY_TILES = [
    *GPU_TILES[:2],
    tkw.TilingConstraint(K, 64),
    tkw.WaveConstraint(M, 16),
    GPU_TILES[-1],
]
ATTENTION = [tkl.Memory[dims, tkl.f32] for dims in [(M, B), (K, B), (K, N), (M, N)]]
