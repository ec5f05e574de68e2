"""A stable sort of each row."""

import torch
from gallery import Case, run

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.lang import Memory, f32, i32

M, N = tkl.sym.M, tkl.sym.N


@tkw.wave()
def sort(x: Memory[M, N, f32], values: Memory[M, N, f32], places: Memory[M, N, i32]):
    in_order, old_places = tkw.sort(tkw.read(x), dim=N)
    tkw.write(in_order, values)
    tkw.write(old_places, places)


def of_rows(m, n):
    x = torch.randn(m, n)
    results = torch.empty(m, n), torch.empty(m, n, dtype=torch.int32)
    ours = lambda: sort(x, *results) or results  # noqa: E731
    return Case(f"Sort of {m} rows of {n}", ours, x.sort, lambda: x.sort(stable=True))


def cases(small=False):
    for shape in [(5, 300)] if small else [(4, 32_000), (4096, 256)]:
        yield of_rows(*shape)


if __name__ == "__main__":
    run(cases)
