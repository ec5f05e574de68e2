"""What a card requires of our code: aligned wide accesses, and shared memory that it has."""

import re
from types import SimpleNamespace

import pytest
import torch
from helpers import TORCH, K, M, N, build, elementwise, gemm, gemm_tiling, same

import wave_lang.kernel.lang as tkl
from wave_lang._codegen.gpu import assembly
from wave_lang._codegen.targets import target_for_device
from wave_lang._runtime import drivers
from wave_lang.errors import ConstraintError


def assembly_for(kernel, target, tensors):
    """The final code of the variant that the call takes, and LLVM's IR of it."""
    compiled = build(kernel, target, {N: len(tensors[0])})
    compiled(*tensors)
    files = assembly.intermediates_of(compiled._runners[target, True].binaries[-1])
    return [
        next(data.decode() for name, data in files.items() if name.endswith(suffixes))
        for suffixes in ((".ptx", ".rocmasm"), ".optimized.ll")
    ]


@pytest.mark.parametrize("dtype", [tkl.f32, tkl.f16, tkl.i8])
@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_a_tensor_that_is_not_aligned_gets_no_access_that_needs_it(target, dtype):
    kernel = elementwise(lambda a: a + a, dtype, dtype)
    x, out = torch.arange(2 * 4112).remainder(50).to(TORCH[dtype]).view(2, -1)
    isa, llvm = assembly_for(kernel, target, [x[1:4097], out[:4096]])
    same(out[:4096], x[1:4097] * 2)
    size = x.element_size()
    assert {int(n) for n in re.findall(r"= load .*, align (\d+)", llvm)} == {size}
    if target == "sm_80":
        loads = re.findall(r"ld\.global(?:\.nc)?\.(\S+)", isa)
        assert loads and all(re.fullmatch(rf"[a-z]{8 * size}", kind) for kind in loads)
        assert re.search(r"st\.global\.v\d", isa), "the aligned one keeps its wide stores"
    else:  # a vector load takes any address, but a scalar one drops its low bits
        assert "global_load" in isa and not re.search(r"s_load\w+ \S+ s\[(?![0-5]:)", isa)


@pytest.mark.parametrize(
    ("capability", "target", "limit"),
    [
        ((7, 5), "sm_75", 65_536),
        ((8, 0), "sm_80", 166_912),
        ((8, 6), "sm_86", 101_376),
        ((8, 7), "sm_86", 166_912),
        ((8, 9), "sm_89", 101_376),
        ((10, 3), "sm_100", 232_448),
        ((13, 0), "sm_120", 131_072),
    ],
)
def test_a_card_gets_the_nearest_target_with_its_own_limit(capability, target, limit, monkeypatch):
    found = SimpleNamespace(major=capability[0], minor=capability[1])
    found.shared_memory_per_block_optin = limit
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(drivers, "targets_for", drivers.targets_for.__wrapped__)
    gpu = target_for_device(torch.device("cuda")).gpu
    assert (gpu.name, gpu.shared_bytes) == (target, limit)


@pytest.mark.parametrize("target", ["sm_86", "sm_89", "sm_120"])
def test_tiles_fit_the_smaller_shared_memory(target):
    kernel, sizes = gemm(tkl.f16, constraints=gemm_tiling(128, 128, 256)), {M: 256, N: 256, K: 512}
    assert build(kernel, "sm_80", sizes).report().shared_bytes > 101_376
    with pytest.raises(ConstraintError, match=f"the limit on {target} is 101,376"):
        build(kernel, target, sizes)
    compiled = build(gemm(tkl.f16), target, sizes)
    assert compiled.report().shared_bytes > 0 and f".target {target}" in compiled.isa
