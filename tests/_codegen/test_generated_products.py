"""Random chains of products on simulated GPUs, which must agree with the interpreter.

The values are small whole numbers, so every order of summation gives the same result. Set
GENERATED_KERNELS to try more of them.
"""

import os
import random

import pytest
import torch
from differential import Problem, compare, gpu_options
from helpers import GPUS, K1, TORCH, B, K, M, N
from sampling import seeds

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.errors import ConstraintError
from wave_lang.kernel.lang.global_symbols import GLOBAL_ADDRESS_SPACE, SHARED_ADDRESS_SPACE

WISHES = [None, None, tkw.MMAType.F32_16x16x16_F16, tkw.MMAType.F32_32x32x8_F16, tkw.GenericDot()]


def generate(rng):
    """A GEMM, or two products in the form of attention, with a fold between or after them."""
    dtype = rng.choice([tkl.f16, tkl.f16, tkl.bf16, tkl.i8, tkl.f32, tkl.f8e4m3fn])
    total = tkl.i32 if dtype == tkl.i8 else tkl.f32
    is_chain, wishes, fold = rng.random() < 0.5, rng.choices(WISHES, k=2), rng.randrange(4)
    dims = [(M, K1), (K, K1), (N, K)] if is_chain else [(M, K), (M,), (N, K)]
    dims = [(B,) * (rng.random() < 0.3) + tuple(rng.sample(x, len(x))) for x in dims]
    dims.append((B, *rng.sample([M, N], 2)))
    spaces = rng.choices([GLOBAL_ADDRESS_SPACE, SHARED_ADDRESS_SPACE], k=3)
    t0, t1, t2 = (tkl.Memory[(*x, space, dtype)] for x, space in zip(dims, spaces, strict=False))
    constraints = [
        tkw.WorkgroupConstraint(B, rng.choice([1, 1, 2]), 2),
        tkw.TilingConstraint(K, rng.choice([8, 16, 32, 48, 64])),
    ]
    for axis, dim in enumerate((M, N)):
        tile, waves = rng.choice([4, 16, 16, 24, 32]), rng.choice([1, 1, 2, 3])
        constraints += [
            tkw.WorkgroupConstraint(dim, tile * waves, axis),
            tkw.WaveConstraint(dim, tile),
        ]

    order = rng.choice([1, -1])

    def product(a, b, acc, wish):
        return tkw.mma(*(a, b)[::order], acc, wish)

    @tkw.wave(constraints)
    def products(a: t0, b: t1, c: t2, out: tkl.Memory[dims[3], total]):
        @tkw.iterate(K, init_args=[tkl.Register[B, M, N, total](0)])
        def result(acc):
            factor = tkw.read(a)
            if is_chain:
                scores = product(factor, tkw.read(b), tkl.Register[B, M, K, total](1), wishes[0])
                scores = scores - tkw.max(scores, dim=K) if fold == 1 else scores
                factor = tkw.cast(tkw.maximum(tkw.minimum(scores, 9), -9), dtype)
            elif fold == 1:
                factor = factor * tkw.read(b)
            return product(factor, tkw.read(c), acc, wishes[1])

        after = {
            2: lambda: tkw.cumsum(result, dim=M),
            3: lambda: tkw.min(result, dim=N, block=True),
        }
        tkw.write(result + after[fold]() if fold in after else result, out)

    return products, dims, [dtype] * 3 + [total]


def problem(seed, rng):
    kernel, dims, dtypes = generate(rng)
    sizes = {B: rng.choice([1, 3]), K1: rng.choice([8, 20, 32])}
    sizes |= {dim: rng.choice([1, 16, 48, 50, 96]) for dim in (M, N)} | {
        K: rng.choice([0, 64, 77, 192])
    }
    dynamic = [dim for dim in (B, M, K) if rng.random() < 0.4]
    inputs = [
        torch.randint(-3, 4, [sizes[dim] for dim in own]).to(TORCH.get(dtype, torch.float8_e4m3fn))
        for own, dtype in zip(dims, dtypes, strict=True)
    ]
    return Problem(kernel, sizes, dynamic, inputs)


@pytest.mark.parametrize("seed", seeds(int(os.environ.get("GENERATED_KERNELS", 20))))
@pytest.mark.sampled(2)
def test_generated_products(seed, precision):
    rng = random.Random(seed)
    made, target = problem(seed, rng), rng.choice(GPUS)
    level = "ptx" if target.startswith("sm_") and rng.random() < 0.6 else True
    precision(rng.choice(["highest", "high"]))
    try:
        compiled = compare(target, made, rng, simulate=level, **gpu_options(rng))
    except ConstraintError as error:
        assert "bytes of shared memory" in str(error)
        compiled = compare("sm_90", made, rng)
    if seed % 4 == 0:
        assert "wave_products" in compiled.isa
