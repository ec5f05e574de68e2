"""One kernel for every size of product, down to a single row, and its two gradients."""

import torch
import torch.nn.functional as F
from gallery import Case, run, with_gradients

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.lang import Memory, Register, f32

M, N, K = tkl.sym.M, tkl.sym.N, tkl.sym.K


@tkw.wave()
def matmul(a: Memory[M, K, f32], b: Memory[N, K, f32], c: Memory[M, N, f32]):
    @tkw.iterate(K, init_args=[Register[M, N, f32](0.0)])
    def total(acc):
        return tkw.mma(tkw.read(a), tkw.read(b), acc)

    tkw.write(total, c)


def thin(name, m, n, k):
    a, b, c = torch.randn(m, k), torch.randn(n, k), torch.empty(m, n)
    return Case(name, lambda: matmul(a, b, c) or c, lambda: a @ b.T)


def cases(small=False):
    size = 70 if small else 1024
    inputs, functions = torch.randn(2, size, size), (tkw.torch_op(matmul), F.linear)
    yield Case("Matmul, both passes", *(with_gradients(f, *inputs) for f in functions))
    yield thin("Matmul of one row", 1, 4 * size, 4 * size)
    yield thin("Matmul of one column", 4 * size, 1, 4 * size)
    yield thin("Matmul of one row, from the cache", 1, size, size)


if __name__ == "__main__":
    run(cases)
