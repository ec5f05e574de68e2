"""The helper functions under `kernel.wave.utils`."""

import pytest
import torch

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.errors import DTypeError
from wave_lang.kernel._support.indexing import IndexingContext
from wave_lang.kernel.wave.compile import WaveCompileOptions
from wave_lang.kernel.wave.iree_utils import generate_iree_ref
from wave_lang.kernel.wave.utils import general_utils, mma_utils, run_utils, torch_utils
from wave_lang.kernel.wave.utils.reference_kernel_utils import scaled_dot_product_attention_bhsd


@pytest.mark.parametrize(
    ("instruction", "load", "store"),
    [
        (tkw.MMAType.F32_16x16x16_F16, 4, 4),
        (tkw.MMAType.F32_32x32x8_F16, 4, 16),
        (tkw.MMAType.F32_16x16x32_K4_F8, 8, 4),
        (tkw.MMAType.RDNA4_WAVE32_F32_16x16x16_F16, 8, 8),
        (tkw.GenericDot(), 4, 1),
    ],
)
def test_elements_per_lane(instruction, load, store):
    assert mma_utils.get_mfma_load_elems_per_thread(instruction) == load
    assert mma_utils.get_mfma_store_elems_per_thread(instruction) == store


def test_the_default_target(monkeypatch):
    assert run_utils.set_default_run_config(WaveCompileOptions()).target == "cpu"
    monkeypatch.setenv("WAVE_DEFAULT_ARCH", "interpreter")
    assert run_utils.get_default_arch() == "interpreter"


def test_small_helpers():
    assert (general_utils.ceildiv(7, 2), general_utils.clamp(9, 1, 4)) == (4, 4)
    assert torch_utils.device_full((2,), 3).tolist() == [3, 3]
    assert general_utils.torch_dtype_to_wave(torch.bfloat16) == tkl.bf16
    with pytest.raises(DTypeError, match="complex64"):
        general_utils.torch_dtype_to_wave(torch.complex64)


def test_symbolic_helpers():
    assert general_utils.delinearize_index(59, [5, 4, 3]) == [4, 3, 2]
    assert general_utils.torch_dtype_range(torch.float8_e4m3fnuz) == [-240, 240]
    grid = tkl.Grid[tkl.sym.M, tkl.sym.N]
    assert (grid.rank, grid.symbolic_shape) == (2, (tkl.sym.M, tkl.sym.N))
    with IndexingContext() as context:
        context.bind_constant(tkl.sym.M, 6)
        assert IndexingContext.current().get_static_value(tkl.sym.M / 2) == 3
        assert context.get_static_value(tkl.sym.N) is None
    x = torch_utils.quantized_tensor((1000,), torch.half, 5)
    assert x.unique().tolist() == list(range(-5, 6))


def test_a_leak_is_noticed():
    kept = []
    general_utils.check_leaks(lambda: torch.ones(1).item())()
    with pytest.warns(RuntimeWarning, match="left 1 tensors"):
        general_utils.check_leaks(lambda: kept.append(torch.ones(1)))()


def test_references():
    q, k, v = torch.randn(3, 2, 9, 9).half()
    out = torch.empty(2, 9, 9)
    generate_iree_ref("chain_mmt", [q, k, v], [out])
    expected = v.float() @ (q.float() @ k.float().mT).half().float().mT
    torch.testing.assert_close(out, expected, rtol=0, atol=0.02)
    x, w, out = torch.randn(1, 2, 9, 9), torch.randn(3, 2, 3, 3), torch.empty(1, 3, 4, 4)
    generate_iree_ref("conv_2d_nchw_fchw", [x, w], [out])
    torch.testing.assert_close(out, torch.conv2d(x, w, stride=2))
    hidden = torch.tensor([[1] + [0] * 8])
    out = scaled_dot_product_attention_bhsd(q[None], k[None], v[None], True, 0, hidden)
    torch.testing.assert_close(out[0], v.float() * (1 - hidden.T))
