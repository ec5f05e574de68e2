"""A few kernels, after IREE has lowered them and LLVM has optimised them."""

import pytest
import torch
from helpers import K1, K2, B, K, M, N, attention, build, close, gemm
from llvm_threads import run_llvm
from template_cases import attend, halves

import wave_lang.kernel.lang as tkl
from wave_lang.kernel.wave.scheduling.schedule import SchedulingType

on_both = pytest.mark.parametrize(("target", "lanes"), [("gfx942", 64), ("sm_80", 32)])


def run_lowered(kernel, sizes, target, lanes, folder, tensors, workgroups):
    compiled = build(
        kernel, target, sizes, schedule=SchedulingType.PREFETCH, dump_intermediates=folder
    )
    text = next(folder.glob("*.optimized.ll")).read_text()
    run_llvm(text, f"wave_{kernel.__name__}", tensors, workgroups, compiled.report().threads, lanes)


@on_both
def test_gemm(target, lanes, tmp_path):
    (a, b), c = halves((70, 88), (40, 88)), torch.zeros(70, 40)
    run_lowered(gemm(tkl.f16), {M: 70, N: 40, K: 88}, target, lanes, tmp_path, [a, b, c], 2)
    close(c, a.float() @ b.float().T)


@on_both
@pytest.mark.sampled(2)
def test_attention(target, lanes, tmp_path):
    (q, k, v), out = halves((1, 100, 16), (1, 90, 16), (1, 90, 24)), torch.zeros(1, 100, 24)
    sizes = {B: 1, M: 100, N: 24, K1: 16, K2: 90}
    run_lowered(attention(tkl.f16), sizes, target, lanes, tmp_path, [q, k, v, out], 1)
    close(out, attend(q, k, v), 2e-3)
