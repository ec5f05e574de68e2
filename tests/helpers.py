"""Symbols, kernels and checks that several test files use."""

import copy
import ctypes
import math
import mmap
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import aot
from wave_lang._codegen.cpu.machine import machine_for
from wave_lang._codegen.iree_compile import COMMON_FLAGS, compile_file
from wave_lang.kernel.lang.global_symbols import GLOBAL_ADDRESS_SPACE, SHARED_ADDRESS_SPACE
from wave_lang.kernel.wave.compile import WaveCompileOptions, wave_compile

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
B, M, N, K, K1, K2 = (getattr(tkl.sym, name) for name in ["B", "M", "N", "K", "K1", "K2"])
TORCH = {
    tkl.f16: torch.float16,
    tkl.bf16: torch.bfloat16,
    tkl.f32: torch.float32,
    tkl.f64: torch.float64,
    tkl.bool: torch.bool,
    tkl.i8: torch.int8,
    tkl.i16: torch.int16,
    tkl.i32: torch.int32,
    tkl.i64: torch.int64,
    tkl.u8: torch.uint8,
}
AMD = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
NVIDIA = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_90a", "sm_100", "sm_120"]
GPUS = [*AMD, *NVIDIA]
"""One of each kind."""
strays = pytest.mark.filterwarnings("ignore:.*outside its shape")
"""Marks a test that reaches outside a tensor on purpose."""


def aim(options, target):
    """AMD's and NVIDIA's targets are simulated. Vulkan runs for real."""
    options.target = target
    options.simulate = options.simulate or str(target).startswith(("gfx", "sm_"))


def build(kernel, target="cpu", subs=None, dynamic=(), **options):
    options = WaveCompileOptions(subs=subs or {}, dynamic_symbols=dynamic, **options)
    aim(options, target)
    return wave_compile(options, kernel)


def run(kernel, *inputs, shape, dtype=torch.float32):
    """The kernel's last argument, which starts as garbage."""
    out = torch.full(shape if isinstance(shape, tuple) else (shape,), 77).to(dtype)
    kernel(*inputs, out)
    return out


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def same(actual, expected):
    close(actual, expected, tolerance=0)


def between_unmapped_pages(values, at_end=True):
    """A copy that ends, or else begins, where any access is a crash."""
    page = mmap.PAGESIZE
    size = -(-values.nbytes // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, size + 2 * page), dtype=torch.uint8)
    for guard in (memory, memory[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.data_ptr()), page, 0) == 0
    inside = memory[page + (size - values.nbytes) * at_end :][: values.nbytes]
    return inside.view(values.dtype).view(values.shape).copy_(values)


def python(source, *args, **env):
    """Starts a script in a new process, which can import this module."""
    folders = [ROOT / "tests", Path(aot.__file__).parents[2], *env.pop("PYTHONPATH", ())]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders)), **env}
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, args)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=env, stdout=pipe, stderr=pipe, text=True)


def output_of(process, timeout=300):
    try:
        out, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    assert "leaked" not in errors
    return out.strip()


def gemm_tiling(m=64, n=64, k=32):
    return [
        tkw.WorkgroupConstraint(M, m, 0),
        tkw.WorkgroupConstraint(N, n, 1),
        tkw.TilingConstraint(K, k),
        tkw.WaveConstraint(M, m // 2),
        tkw.WaveConstraint(N, n // 2),
        tkw.HardwareConstraint(threads_per_wave=64, mma_type=tkw.MMAType.F32_16x16x16_F16),
    ]


def product(a, b, dtype=tkl.f32):
    @tkw.iterate(K, init_args=[tkl.Register[M, N, dtype](0.0)])
    def total(acc):
        return tkw.mma(tkw.read(a), tkw.read(b), acc)

    return total


def gemm(dtype=tkl.f32, total=tkl.f32, constraints=None):
    @tkw.wave(gemm_tiling() if constraints is None else constraints)
    def gemm(
        a: tkl.Memory[M, K, SHARED_ADDRESS_SPACE, dtype],
        b: tkl.Memory[N, K, SHARED_ADDRESS_SPACE, dtype],
        c: tkl.Memory[M, N, GLOBAL_ADDRESS_SPACE, total],
    ):
        tkw.write(product(a, b, total), c)

    return gemm


def elementwise(function, *dtypes, dims=(N,)):
    """A kernel that writes `function` of one or two inputs. The last dtype is the result's."""
    *inputs, result = (tkl.Memory[dims, dtype] for dtype in dtypes)
    first, last = inputs[0], inputs[-1]

    def unary(a: first, out: result):
        tkw.write(function(tkw.read(a)), out)

    def binary(a: first, b: last, out: result):
        tkw.write(function(tkw.read(a), tkw.read(b)), out)

    return tkw.wave()([unary, binary][len(inputs) - 1])


def adder(dims=(M, N)):
    return elementwise(lambda a, b: a + b, tkl.f32, tkl.f32, tkl.f32, dims=dims)


def softmax():
    @tkw.wave()
    def softmax(x: tkl.Memory[M, N, tkl.f32], out: tkl.Memory[M, N, tkl.f32]):
        row = tkw.read(x)
        weights = tkw.exp(row - tkw.max(row, dim=N))
        tkw.write(weights / tkw.sum(weights, dim=N), out)

    return softmax


def attention(dtype=tkl.f32, causal=False):
    """Written as Wave's users write it: with mappings, registers for constants, and hand masks."""
    constraints = [
        tkw.WorkgroupConstraint(M, 128, 0),
        tkw.WorkgroupConstraint(N, 64, 1),
        tkw.WorkgroupConstraint(B, 1, 2),
        tkw.TilingConstraint(K2, 64),
        tkw.WaveConstraint(M, 32),
        tkw.WaveConstraint(N, 64),
        tkw.HardwareConstraint(threads_per_wave=64, vector_shapes={B: 0, M: 16, N: 16}),
    ]
    i, j, k = map(tkw.IndexMapping.iterator, range(3))
    transposed = tkw.IndexMapping(3, inputs={B: i, N: j, M: k}, outputs={B: i, M: k, N: j})
    values = tkw.IndexMapping(3, inputs={B: i, N: j, K2: k}, outputs={B: i, N: j, K2: k})

    @tkw.wave(constraints)
    def attention(
        q: tkl.Memory[B, M, K1, GLOBAL_ADDRESS_SPACE, dtype],
        k: tkl.Memory[B, K2, K1, SHARED_ADDRESS_SPACE, dtype],
        v: tkl.Memory[B, K2, N, SHARED_ADDRESS_SPACE, dtype],
        out: tkl.Memory[B, M, N, GLOBAL_ADDRESS_SPACE, tkl.f32],
    ):
        scale = tkl.Register[B, M, K2, tkl.f32](math.log2(math.e) / K1**0.5)
        zero, hidden = (tkl.Register[M, K2, tkl.f32](x) for x in (0.0, -1e6))
        first = [tkl.Register[B, M, tkl.f32](x) for x in (-1e6, 0.0)]

        @tkw.iterate(K2, init_args=[*first, tkl.Register[B, N, M, tkl.f32](0.0)])
        def loop(old_max, old_sum, acc):
            scores = tkw.mma(tkw.read(k), tkw.read(q), tkl.Register[B, K2, M, tkl.f32](0.0))
            keys = tkw.self_index(K2, tkl.i32)
            seen = tkw.broadcast(tkw.apply_expr(keys, lambda x: x < K2), [M, K2])
            if causal:
                seen = seen & (tkw.broadcast(tkw.self_index(M, tkl.i32), [M, K2]) >= keys)
            scores = tkw.permute(scores, [B, M, K2]) * scale + tkw.select(seen, zero, hidden)
            new_max = tkw.max(scores, old_max, dim=K2)
            decay, weights = tkw.exp2(old_max - new_max), tkw.exp2(scores - new_max)
            new_sum = tkw.sum(weights, old_sum * decay, dim=K2)
            weights = tkw.cast(weights, dtype)
            return new_max, new_sum, tkw.mma(tkw.read(v, mapping=values), weights, acc * decay)

        _, total, acc = loop
        tkw.write(acc * tkw.reciprocal(total), out, mapping=transposed, elements_per_thread=4)

    return attention


class Function(torch.nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleList(modules)

    def forward(self, *args):
        return self.function(*self.layers, *args)


def compiled(model, *args, shapes=None):
    exported = aot.export(model.eval(), args=args, dynamic_shapes=shapes and (shapes,))
    return unverified(exported)


class Holder(torch.nn.Module):
    """`function(self, *args)` is its forward. The tensors among the parts are its buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            (self.register_buffer if torch.is_tensor(part) else self.add_module)(name, part)

    def forward(self, *args):
        return self.function(self, *args)


def unverified(exported, **options):
    return aot.load(exported.compile(None, verify=False).map_memory(), **options)


def by_stock_iree(exported, folder):
    """Its reference implementations, compiled as the docs say."""
    exported.save_mlir(folder / "plain.mlir")
    flags = [*machine_for("host").iree_flags, *COMMON_FLAGS]
    flags += ["--iree-preprocessing-pass-pipeline=builtin.module(util.func(convert-scf-to-cf))"]
    compile_file(folder / "plain.vmfb", folder / "plain.mlir", flags, "the references")
    return aot.load(folder / "plain.vmfb")


def kernels_of(exported):
    """Their kinds. Any other work is in brackets."""
    kinds = (
        x.kernel.rpartition("_")[0] if x.kernel else f"({x.operator})" for x in exported.report()
    )
    return " ".join(kinds)


@torch.no_grad()
def check_calls(model, *calls, shapes=None, tolerance=1e-4):
    """Exports with the first, and compares each call's results and arguments with eager's."""
    loaded = compiled(copy.deepcopy(model), *copy.deepcopy(calls[0]), shapes=shapes)
    for call in calls:
        ours, theirs = copy.deepcopy(call), copy.deepcopy(call)
        close((loaded(*ours), ours), (model(*theirs), theirs), tolerance)
