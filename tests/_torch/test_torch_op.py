import pytest
import torch
import torch.nn.functional as F
from helpers import K, M, N, close, gemm, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.errors import ArgumentError, MissingSymbolError


def test_written_only_parameters_become_results():
    op, a, b = tkw.torch_op(gemm()), torch.randn(5, 7), torch.randn(3, 7)
    close(op(a, b), a @ b.T)
    assert op(a.to("meta"), b.to("meta")).shape == (5, 3)
    torch.library.opcheck(op, (a.requires_grad_(), b))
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


@tkw.wave()
def accumulate(total: tkl.Memory[M, N, tkl.f32], x: tkl.Memory[N, tkl.f32], rate: tkl.f32):
    tkw.write(tkw.read(total) + tkw.read(x) * rate, total)


def test_an_update_is_declared_as_a_mutation():
    op, total, x = tkw.torch_op(accumulate), torch.zeros(3, 4), torch.arange(4.0)
    assert [x.is_write for x in op._schema.arguments] == [True, False, False]
    torch.library.opcheck(op, (total, x, 2.0))
    version = total._version
    op(total, x, 2.0)
    assert total._version > version
    torch.compile(op, backend="aot_eager", fullgraph=True)(total, x, 1.0)
    torch.vmap(op, (0, 0, None), out_dims=None)(total[:, None], x.expand(3, 4), 1.0)
    same(total, x.expand(3, 4) * 4)


@pytest.mark.parametrize("backend", ["aot_eager", "wave"])
def test_it_compiles_whole_for_any_size_with_its_gradient(backend):
    op = tkw.torch_op(gemm())
    compiled = torch.compile(
        lambda a, b: op(a, b).sin(), backend=backend, fullgraph=True, dynamic=True
    )
    for rows, stance in ((5, "default"), (70, "fail_on_recompile")):
        a, b = torch.randn(rows, 7, requires_grad=True), torch.randn(3, 7)
        with torch.compiler.set_stance(stance):
            found, wanted = compiled(a, b), (a @ b.T).sin()
        close(found, wanted)
        close(*(torch.autograd.grad(y.sum(), a) for y in (found, wanted)))


@pytest.mark.parametrize("axes", [(0, None), (None, 1), (2, 0)])
def test_vmap(axes):
    a, b = (torch.randn(*[4] * (2 + (axis is not None))) for axis in axes)
    close(torch.vmap(tkw.torch_op(gemm()), axes)(a, b), torch.vmap(F.linear, axes)(a, b))


def test_autocast_gives_the_kernel_the_dtypes_that_it_declares():
    op, a = tkw.torch_op(gemm()), torch.randn(4, 4)
    with torch.autocast("cpu"):
        narrow = a @ a
        found = op(narrow, a)
    assert narrow.dtype == torch.bfloat16
    close(found, narrow.float() @ a.T)
