import pytest
import torch
from helpers import K, M, N, close, gemm, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.errors import ArgumentError, MissingSymbolError


def test_written_only_parameters_become_results():
    op, a, b = tkw.torch_op(gemm()), torch.randn(5, 7), torch.randn(3, 7)
    close(op(a, b), a @ b.T)
    assert op(a.to("meta"), b.to("meta")).shape == (5, 3)
    torch.library.opcheck(op, (a, b))
    with pytest.raises(ArgumentError, match=r"'b' of gemm .* K = 6, but argument 'a' has K = 7"):
        op(a, b[:, 1:])


def test_several_results_a_scalar_and_an_update_in_place():
    @tkw.wave()
    def step(
        state: tkl.Memory[M, N, tkl.f32],
        rate: tkl.f32,
        top: tkl.Memory[M, tkl.f32],
        signs: tkl.Memory[N, M, tkl.bool],
    ):
        x = tkw.read(state)
        tkw.write(x * rate, state)
        tkw.write(tkw.max(x, dim=N), top)
        tkw.write(x > 0, signs)

    before = torch.randn(4, 9)
    state = before.clone()
    top, signs = tkw.torch_op(step)(state, 0.5)
    same(state, before * 0.5)
    same(top, before.amax(1))
    same(signs, before.T > 0)


def test_what_the_kernel_leaves_unwritten_is_zero():
    i = tkw.IndexMapping.iterator(0)

    @tkw.wave()
    def spread(x: tkl.Memory[N, tkl.f32], out: tkl.Memory[K, tkl.f32]):
        tkw.write(tkw.read(x), out, mapping=tkw.IndexMapping(1, {N: i}, {K: 2 * i}))

    with pytest.raises(MissingSymbolError, match="the shape of the result out needs K"):
        tkw.torch_op(spread)
    op = tkw.torch_op(spread, subs={K: 2 * N + 1})
    for _ in range(3):
        torch.full((7,), 9.0)  # dirties the memory that the result is likely to get
        assert op(torch.ones(3)).tolist() == [1, 0, 1, 0, 1, 0, 0]


def test_a_backward_pass_is_refused_and_not_silently_wrong():
    a = torch.randn(3, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        tkw.torch_op(gemm())(a, a).sum().backward()
