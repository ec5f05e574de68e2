"""Ways to share out a GEMM's work that need a GPU's own means. The bundle has them too."""

import torch
from helpers import close
from template_cases import MMA, halves

from wave_lang.kernel.wave.schedules import gemm_two_pp_cluster
from wave_lang.kernel.wave.templates.gemm import get_hybrid_streamk_gemm_kernel


def stream_k(library):
    template = get_hybrid_streamk_gemm_kernel((70, 130, 90), MMA, 64, (64, 64, 32), 5, 2)
    (a, b), workspace = halves((70, 90), (130, 90)), (torch.zeros(10, 64, 64), torch.zeros(10, 1))
    close(library.run(template, a, b, *workspace, shape=(70, 130)), a.float() @ b.float().T)


def ping_pong(library):
    kernel, options = gemm_two_pp_cluster.get_tagged_gemm((130, 70, 328))
    (a, b), c = halves((130, 328), (70, 328)), torch.empty(130, 70)
    library.compile(options, kernel, gemm_two_pp_cluster.get_two_pp_cluster_schedule())(a, b, c)
    close(c, a.float() @ b.float().T)


CASES = {"stream-K": stream_k, "ping-pong": ping_pong}
