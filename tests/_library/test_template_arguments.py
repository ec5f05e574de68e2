"""Each argument of a template is honoured or refused, and no token is left unwritten."""

import json
import math
from dataclasses import dataclass, replace

import pytest
import torch
from conftest import sometimes
from helpers import close
from template_cases import CASES, MMA, MMAS, OURS, RAGGED, Library, attend, attend_tokens, halves

import wave_lang.kernel.lang as tkl
from wave_lang.errors import OptionError
from wave_lang.kernel.wave.nn import WaveQuantLinear
from wave_lang.kernel.wave.nn.functional import wave_sdpa
from wave_lang.kernel.wave.templates.attention_common import AttentionShape
from wave_lang.kernel.wave.tuner import tune_attention

LIBRARY = Library(OURS)
DENSE = AttentionShape(2, 2, 16, 16, num_seqs=1, query_seq_len=20, kv_seq_len=20)


def factory(name):
    module, function = name.split(".")
    return getattr(LIBRARY.module(module), f"get_{function}")


@dataclass
class Misinformed(Library):
    """Announces a longest sequence that is too short."""

    longest: int = 0

    def run(self, template, *inputs, shape):
        kernel, subs, *dynamic = template
        subs = {**subs, tkl.sym.MAX_SEQ_LEN: self.longest, tkl.sym.BLOCK_N_Q: 32}
        inputs = [self.longest if isinstance(x, int) else x for x in inputs]
        return super().run((kernel, subs, *dynamic), *inputs, shape=shape)


@pytest.mark.parametrize("name", [x for x in CASES if x.startswith(("prefill", "extend"))])
@pytest.mark.parametrize(
    ("target", "longest"),
    [("cpu", 40), ("interpreter", 0), pytest.param("sm_80", 40, marks=pytest.mark.sampled(4))],
)
def test_a_sequence_longer_than_announced_is_written_whole(name, target, longest):
    CASES[name](Misinformed(OURS, target, longest=longest))


@pytest.mark.parametrize("target", ["cpu", sometimes("gfx942")])
def test_decode_sees_every_key_however_few_splits_there_are(target):
    *kernels, subs, _, dynamic, merged, splits = factory(
        "decode_attention.decode_attention_kernels"
    )((2, 5, 16, 16, 40), MMA, use_dynamic_dims=True)
    library, (q, k, v) = Library(OURS, target), halves((2, 5, 16), (2, 150, 16), (2, 150, 16))
    partial = torch.empty(splits, 2, 16, 5), torch.empty(splits, 2, 5)
    library.build(kernels[0], subs, dynamic)(q, k, v.mT, *partial)
    out = library.run((kernels[1], subs, merged), *partial, shape=(2, 5, 16))
    close(out, attend(q, k, v, scale=math.log(2)), 2e-3)


def test_a_scale_of_zero_weighs_all_keys_alike():
    q, k, v = halves(*[(2, 20, 16)] * 3)
    template = factory("vanilla_attention.vanilla_attention_kernel")(DENSE, MMAS, False, scale=0.0)
    out = Library(OURS, "interpreter").run(template, q, k, v, shape=q.shape)
    close(out, v.float().mean(1, keepdim=True).expand_as(out), 2e-3)


def test_the_scales_of_inputs_apply_without_fp8():
    q, k, v = halves(*[(1, 20, 2, 16)] * 3)
    make = factory("gqa_vanilla_attention.gqa_bshd_attention_kernel")
    template = make(DENSE, MMAS, q_scale=0.5, k_scale=4.0, v_scale=2.0)
    out = Library(OURS, "interpreter").run(template, q, k, v, shape=q.shape)
    close(out, attend_tokens(q * 0.5, k * 4, v * 2), 4e-3)


Q, K, V, OUT, GEMM = (9, 4, 32), (9, 2, 32), (9, 2, 16), (9, 4, 16), (64, 64, 64)
VANILLA, PREFILL = (
    "vanilla_attention.vanilla_attention_kernel",
    "prefill_attention.prefill_attention_kernel",
)
EXTEND, DECODE = (
    "extend_attention.extend_attention_kernel",
    "gqa_decode_attention.gqa_decode_attention_kernels",
)
REFUSED = [
    ("num_kv_heads is 1", VANILLA, (replace(DENSE, num_kv_heads=1), MMAS, False)),
    ("sliding_window_size is 0", VANILLA, (DENSE, MMAS, False, True, False, 0)),
    ("num_waves is 0", "vanilla_attention.bshd_attention_kernel", (DENSE, MMAS, False, 0, 0, 0)),
    ("q_shape", PREFILL, (RAGGED, MMAS, (9, 8, 32), K, V, OUT)),
    ("k_shape", PREFILL, (RAGGED, MMAS, Q, (9, 4, 32), V, OUT)),
    ("o_shape .*9 or more", PREFILL, (RAGGED, MMAS, Q, K, V, (8, 4, 16))),
    ("v_cache_shape", EXTEND, (RAGGED, MMAS, Q, K, V, K, K, OUT)),
    ("num_kv_splits is 0", DECODE, (DENSE, MMAS, 0, (1, 20, 2, 16), (1, 20, 2, 16))),
    ("k_shape", DECODE, (DENSE, MMAS, 2, (1, 10, 2, 16), (1, 20, 2, 16))),
    ("max_rpe_context_length", "t5_rpe_attention.t5_rpe_attention_kernel", (DENSE, MMAS, 0, -1)),
    ("num_ctas is -1", "gemm.persistent_gemm_kernel", (GEMM, MMA, 64, None, None, -1)),
    ("num_ctas is 0", "gemm.streamk_gemm_kernel", (GEMM, MMA, 64, None, 0)),
    ("group_size_m is 0", "gemm.persistent_reordering_kernel", (GEMM, MMA, 64, None, None, 4, 0)),
    ("group_m_size is 0", "reordered_gemm.reordered_matmul", (*GEMM, *GEMM, 0, MMA)),
    ("threads_per_wave is 0", "gemm.gemm_kernel", (GEMM, False, MMA, torch.float16, 0)),
]


@pytest.mark.parametrize(("problem", "name", "arguments"), REFUSED, ids=[x[0] for x in REFUSED])
def test_an_argument_that_cannot_be_honoured_is_refused(problem, name, arguments):
    with pytest.raises(ValueError, match=problem):
        factory(name)(*arguments)


def test_a_window_of_zero_is_refused_in_training_too():
    x = torch.ones(4, 16, requires_grad=True)
    with pytest.raises(OptionError, match="sliding_window_size is 0"):
        wave_sdpa(x, x, x, is_causal=True, sliding_window_size=0)


def test_a_quantised_layer_has_no_zero_point_and_follows_its_scales():
    params = {"weight_scale": 1.0, "input_scale": 1.0, "qdtype": torch.float8_e4m3fn}
    with pytest.raises(OptionError, match="input_zp"):
        WaveQuantLinear(1, 1, params | {"input_zp": torch.ones(1)})
    layer = WaveQuantLinear(1, 1, params | {"input_zp": 0, "input_scale_shape": [1]}, bias=False)
    layer.weight.data.fill_(1)
    x = torch.tensor([[17.0]]).half()
    assert layer(x) == 16
    layer.input_scale = 17.0
    assert layer(x) == 17


def test_a_measurement_writes_its_trace(tmp_path):
    config, file = (
        tune_attention.AttentionConfig(1, 1, 8, 8, 16, 48, MMAS),
        str(tmp_path / "t.json"),
    )
    timed = tune_attention.measure_with_rpd(
        list, num_warmup=0, num_iterations=3, output_filename=file, config=config
    )
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert timed.trace_file == file and len(events) == 3
    assert sum(x["dur"] for x in events) == pytest.approx(timed.latency_ms * 3e3)
    assert timed.latency_ms * timed.throughput_tflops == pytest.approx(2e-9 * 8 * 8 * (16 + 48))
