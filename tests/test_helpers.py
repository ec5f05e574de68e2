"""The helper functions under `kernel.wave.utils`."""

import pytest
import torch

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.errors import DTypeError
from wave_lang.kernel.wave.compile import WaveCompileOptions
from wave_lang.kernel.wave.utils import general_utils, mma_utils, run_utils, torch_utils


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
