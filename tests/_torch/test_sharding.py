"""Kernels on DTensors and over a mesh, in two real processes."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, K, M, N, attention, close, gemm, gemm_tiling, product

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang._torch.implementations import implementation_of
from wave_lang._torch.operator import KernelOperator
from wave_lang.errors import ConstraintError
from wave_lang.kernel.wave.nn import functional as W

A, B, C = (tkl.Memory[*dims, tkl.f32] for dims in ((M, K), (N, K), (M, N)))


def splits(kernel, **shapes):
    found = implementation_of(tkw.torch_op(kernel), KernelOperator).splits(shapes)
    return " ".join(f"{dim}:{share.name}" for dim, x in found.items() for share in x.values())


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (lambda x: -x * 0.5, "K:TERM M:PIECE N:PIECE"),
        (lambda x: x + 1, "M:PIECE N:PIECE"),
        (lambda x: x * x, "M:PIECE N:PIECE"),
        (lambda x: x / K, "M:PIECE N:PIECE"),
        (lambda x: x * N, "K:TERM M:PIECE"),
        (lambda x: x * tkw.cast(tkw.self_index(M, tkl.i32), tkl.f32), "K:TERM N:PIECE"),
        (lambda x: x - tkw.max(x, dim=N), "M:PIECE"),
        (lambda x: tkw.cumsum(x, dim=N), "M:PIECE"),
    ],
)
def test_the_dimensions_that_can_be_cut(after, expected):
    @tkw.wave()
    def kernel(a: A, b: B, c: C):
        tkw.write(after(product(a, b)), c)

    assert splits(kernel, a=(8, 8), b=(8, 8)) == expected


def test_causal_attention_is_not_cut_along_its_tokens():
    shapes = dict.fromkeys("qkv", (4, 8, 8))
    assert splits(attention(), **shapes) == "B:PIECE M:PIECE N:PIECE"
    assert splits(attention(causal=True), **shapes) == "B:PIECE N:PIECE"


def torchrun(script):
    options = ["--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, script]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "tests", ROOT]))}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def test_in_two_processes():
    assert torchrun(__file__).count("passed") == 2


def test_the_example():
    assert "sharded along" in torchrun(ROOT / "examples" / "tensor_parallel.py")


def in_each_process():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))

    def check(ours, theirs, inputs, placements, expected):
        pairs = zip(inputs, placements, strict=True)
        shared = [distribute_tensor(x.detach(), mesh, [p]).requires_grad_() for x, p in pairs]
        with CommDebugMode() as messages:
            found = ours(*shared)
        assert (found.placements, messages.get_total_counts()) == ((expected,), 0)
        wanted = theirs(*inputs)
        close(found.full_tensor(), wanted)
        gradients = torch.autograd.grad(found.full_tensor().square().sum(), shared)
        close(
            [x.full_tensor() for x in gradients],
            torch.autograd.grad(wanted.square().sum(), inputs),
            1e-3,
        )

    op, factors = tkw.torch_op(gemm()), [torch.randn(n, 11, requires_grad=True) for n in (9, 7)]
    check(op, F.linear, factors, [Replicate(), Shard(0)], Shard(1))
    check(op, F.linear, factors, [Shard(1), Shard(1)], Partial())
    sdpa, qkv = (
        F.scaled_dot_product_attention,
        torch.randn(3, 4, 20, 8, requires_grad=True).unbind(),
    )
    check(tkw.torch_op(attention()), sdpa, qkv, [Shard(0)] * 3, Shard(0))
    check(W.scaled_dot_product_attention, sdpa, [x[None] for x in qkv], [Shard(1)] * 3, Shard(1))

    for dim in (N, K):
        kernel = gemm(constraints=[*gemm_tiling(), tkw.DeviceConstraint(dim, dim / 2, 0)])
        over_mesh = tkw.torch_op(kernel, mesh=mesh)
        close(over_mesh(*factors), F.linear(*factors))
        shared = (distribute_tensor(x.detach(), mesh) for x in factors)
        assert over_mesh(*shared).placements == ((Shard(1),) if dim == N else (Partial(),))

    @tkw.wave([tkw.DeviceConstraint(K)])
    def rectified(a: A, b: B, c: C):
        tkw.write(tkw.maximum(product(a, b), 0.0), c)

    with pytest.raises(ConstraintError, match=r"(?s)pieces of K.*split one of M, N"):
        tkw.torch_op(rectified, mesh=mesh)(*factors)
    torch.distributed.destroy_process_group()
    print("passed")


if __name__ == "__main__":
    in_each_process()
