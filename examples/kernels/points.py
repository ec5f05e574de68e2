"""Elementwise work on rows that are shorter than a vector."""

import torch
from gallery import Case, run

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.lang import Memory, f32

M, N = tkl.sym.M, tkl.sym.N


@tkw.wave()
def advance(place: Memory[M, N, f32], speed: Memory[M, N, f32], dt: f32, out: Memory[M, N, f32]):
    tkw.write(tkw.read(place) + dt * tkw.read(speed), out)


def cases(small=False):
    place, speed, out = torch.randn(3, 101 if small else 100_000, 3)
    ours = lambda: advance(place, speed, 0.1, out) or out  # noqa: E731
    theirs = torch.empty_like(out)
    yield Case(
        "Points in three dimensions", ours, lambda: torch.add(place, speed, alpha=0.1, out=theirs)
    )


if __name__ == "__main__":
    run(cases)
