"""`simulate="ptx"`: the code that LLVM gives, and the faults that are noticed in it."""

import re
from dataclasses import replace

import gpu_cases
import pytest
import torch
from helpers import NVIDIA, K, M, N, build, elementwise, gemm, run, same
from template_cases import CASES, OURS, Library, halves

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import errors
from wave_lang._codegen.gpu import assembly

ALL = CASES | gpu_cases.CASES


@pytest.mark.sampled(56)
@pytest.mark.parametrize("target", NVIDIA)
@pytest.mark.parametrize("name", ALL)
def test_the_library(name, target):
    ALL[name](Library(OURS, target, simulate="ptx"))


@pytest.mark.parametrize("dtype", [tkl.f32, tkl.f64])
def test_halves_round_to_even(dtype):
    x = torch.tensor(
        [-2.5, -0.5, 0.5, 1.5, 2.5, 2.6], dtype=getattr(torch, f"float{dtype.bitwidth()}")
    )
    kernel = build(elementwise(tkw.roundeven, dtype, dtype), "sm_80", {N: 6}, simulate="ptx")
    same(run(kernel, x, shape=6, dtype=x.dtype), x.round())


@pytest.mark.parametrize(
    ("pattern", "replacement", "problem"),
    [
        (r"\tbar\.sync.*", "", "a race"),
        (r"\tcp\.async\.wait_group.*", "", "an asynchronous copy is to fill"),
        (r"(st\.global\S* \s*\[%rd\d+)\]", r"\1+2]", "is no multiple of"),
        (r"(st\.global\S* \s*\[%rd\d+)\]", r"\1+65536]", "an address out of range"),
        (r"\tret;", "\ttrap;", "the kernel traps"),
    ],
)
def test_a_fault_that_only_the_ptx_has(pattern, replacement, problem, monkeypatch):
    def edited(binary, assembled=assembly.assembled):
        text, count = re.subn(pattern, replacement, (found := assembled(binary)).isa)
        assert count
        return replace(found, image=text.encode())

    monkeypatch.setenv("WAVE_CACHE_ON", "0")
    monkeypatch.setattr(assembly, "assembled", edited)
    kernel = build(gemm(tkl.f16), "sm_80", {M: 64, N: 64, K: 96}, simulate="ptx")
    with pytest.raises(errors.SimulationError, match=problem):
        run(kernel, *halves((64, 96), (64, 96)), shape=(64, 64))


def test_only_nvidia_has_ptx():
    with pytest.raises(errors.OptionError, match="ptx"):
        build(gemm(), "gfx942", {M: 4, N: 4, K: 4}, simulate="ptx")
