"""A histogram by atomics, of which the compiler gives each workgroup a private copy."""

import torch
from gallery import Case, run

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.lang import Memory, i32

N, BINS = tkl.sym.N, tkl.sym.BINS


@tkw.wave()
def histogram(x: Memory[N, i32], counts: Memory[BINS, i32]):
    tkw.atomic_add(1, counts, at={BINS: tkw.read(x)})


def cases(small=False):
    x = torch.randint(256, (1003 if small else 1 << 22,), dtype=torch.int32)
    counts = torch.empty(256, dtype=torch.int32)
    ours = lambda: histogram(x, counts.zero_()) or counts  # noqa: E731
    yield Case("Histogram", ours, lambda: torch.bincount(x, minlength=256))


if __name__ == "__main__":
    run(cases)
