"""Training, `torch.compile` and the tuner."""

import math
import os
import tempfile

import models
import sources
import torch
import torch.nn.functional as F
from timing import main, race, report

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang._jit.trials import Bench
from wave_lang._jit.tuning import Choice
from wave_lang.kernel.wave.nn import functional as wave
from wave_lang.kernel.wave.templates.attention_common import AttentionShape
from wave_lang.kernel.wave.templates.vanilla_attention import get_vanilla_attention_kernel


def attention():
    """Forward and backward."""
    for tokens in (512, 1024, 2048):
        for is_causal in (False, True):
            inputs = [torch.randn(1, 8, tokens, 64, requires_grad=True) for _ in range(3)]
            seed = torch.randn(1, 8, tokens, 64)

            def both(space, inputs=inputs, seed=seed, is_causal=is_causal):
                result = space.scaled_dot_product_attention(*inputs, is_causal=is_causal)
                return torch.autograd.grad(result, inputs, seed)

            torch.testing.assert_close(both(wave), both(F), rtol=1e-4, atol=1e-4)
            name = f"{'Causal attention' if is_causal else 'Attention'}, both ways, {tokens} tokens"
            report(name, *race([lambda: both(wave), lambda: both(F)]), 1.1)


@torch.no_grad()
def backend():
    case = models.minilm()
    ours, inductor = (
        torch.compile(case.model, backend=x, dynamic=False) for x in ("wave", "inductor")
    )
    for label, (inputs, _) in case.runs.items():
        for model in (ours, inductor):
            torch.testing.assert_close(model(*inputs), case.model(*inputs), rtol=0, atol=1e-4)
        times = race([lambda f=f, inputs=inputs: f(*inputs) for f in (ours, inductor)], burst=0.15)
        report(f"MiniLM {label} compiled, against Inductor", *times, 1.1)


def _against_exhaustive(name, kernel, args, subs=None, space=None):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WAVE_CACHE_DIR"] = folder
        found, best = (
            tkw.tune(kernel, *args, subs=subs, space=space, seconds=seconds, progress=None)
            for seconds in (60, math.inf)
        )
        bench = Bench(kernel._definition, {str(k): x for k, x in (subs or {}).items()}, args)
        kernels = [bench.kernel_for(Choice(**x)) for x in (found.choice, best.choice, {})]
        tuned, exhaustive, default = race([lambda k=k: k(*args) for k in kernels], rounds=45)
        del os.environ["WAVE_CACHE_DIR"]
    print(f"{name}: {len(found.trials)} of {len(best.trials)} candidates; chose {found.choice}")
    report(f"{name} tuned, against exhaustive", tuned, exhaustive, 0.95)
    report(f"{name} tuned, against the default", tuned, default, 1.0)


def tuner():
    _against_exhaustive("GEMM", sources.gemm(tkl.f32), tuple(torch.randn(3, 512, 512)))
    shape = AttentionShape(8, 8, 64, 64, query_seq_len=512, kv_seq_len=512)
    kernel, subs, _ = get_vanilla_attention_kernel(shape, tkw.MMAType.F32_16x16x16_F16, False)
    args = (*torch.randn(3, 8, 512, 64).half(), torch.empty(8, 512, 64))
    _against_exhaustive("Attention", kernel, args, subs, {tkl.sym.BLOCK_K2: [32, 64, 128, 256]})


if __name__ == "__main__":
    main(__doc__, [attention, backend, tuner])
