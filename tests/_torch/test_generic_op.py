from typing import TypeVar

import pytest
import torch
from helpers import K, M, N, close, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import aot
from wave_lang.errors import ArgumentError, DTypeError, OptionError

T = TypeVar("T")
Matrix, Row = tkl.Memory[M, N, T], tkl.Memory[N, T]


@tkw.wave()
def affine(
    x: Matrix, out: Matrix, bias: Row | None = None, factor: float = 1, act: tkl.constexpr = None
):
    y = tkw.read(x) * factor
    y = y if bias is None else y + tkw.read(bias)
    tkw.write(act(y) if act else y, out)


op = tkw.torch_op(affine)


def times(factor):
    return lambda tile: tile * factor


def test_results_are_left_out_of_a_call():
    x, bias = torch.randn(3, 5), torch.randn(5)
    for _ in range(2):
        same(op(x), x)
        close(op(x, bias, 2), 2 * x + bias)
        same(op(act=abs, x=x.double()), x.double().abs())
    assert op(x.half().to("meta"), None, 3).dtype == torch.float16
    with pytest.raises(ArgumentError, match="no parameter 'out'"):
        op(x, out=x)
    with pytest.raises(ArgumentError, match=r"'bias' .* shares T with argument 'x'"):
        op(x, bias.half())
    with pytest.raises(ArgumentError, match="'factor' of affine is 'two'"):
        op(x, bias, "two")


def test_subs_can_leave_a_plain_operator():
    plain = tkw.torch_op(affine, {T: tkl.f32, "bias": None, "factor": 1, "act": None})
    assert [x.name for x in plain._schema.arguments] == ["x"]


def test_constants_decide_which_parameters_are_results():
    @tkw.wave()
    def stats(out: Matrix, top: tkl.Memory[M, T], x: Matrix, add=False, with_top=False):
        tkw.write(tkw.read(x) + tkw.read(out) if add else tkw.read(x), out)
        if with_top:
            tkw.write(tkw.max(tkw.read(x), dim=N), top)

    own, x = tkw.torch_op(stats), torch.randn(3, 5)
    for _ in range(2):
        same(own(x), x)
        same(own(x, False, True), (x, x.amax(1)))
        own(total := torch.ones(3, 5), x, add=True)
        same(total, x + 1)
    with pytest.raises(ArgumentError, match="of stats is missing"):
        own(x, add=True)


def test_an_optional_output_is_filled_in_place_or_asked_for_in_subs():
    @tkw.wave()
    def copy(x: Row, out: Row, negated: Row | None = None):
        tkw.write(tkw.read(x), out)
        if negated is not None:
            tkw.write(-tkw.read(x), negated)

    x = torch.randn(5)
    same(tkw.torch_op(copy)(x, negated := torch.empty(5)), x)
    same(negated, -x)
    same(tkw.torch_op(copy, {"negated": True})(x), (x, -x))


def test_a_result_with_no_dtype_takes_the_inputs_unless_that_would_round_indices():
    @tkw.wave()
    def best(x: tkl.Memory[M, N], out: tkl.Memory[M, K], K: int, places: bool = False):
        tkw.write(tkw.topk(tkw.read(x), K, N)[places], out)

    x = torch.randn(3, 9).half()
    same(tkw.torch_op(best)(x, 2), x.topk(2).values)
    with pytest.raises(DTypeError, match="the result out states no dtype"):
        tkw.torch_op(best)(x, 2, True)
    assert tkw.torch_op(best, {"out": tkl.i32})(x.to("meta"), 4, True).shape == (3, 4)

    @tkw.wave()
    def convert(x: Row, out: tkl.Memory[N, TypeVar("U")]):
        tkw.write(tkw.read(x), out)

    with pytest.raises(OptionError, match="nothing gives the dtype of 'out'"):
        tkw.torch_op(convert)(x[0])


def test_backward_kernels_are_specialised_like_the_forward_one():
    @tkw.wave()
    def for_x(grad_out: Matrix, grad_x: tkl.Memory[M, N], factor: float):
        tkw.write(tkw.read(grad_out) * factor, grad_x)

    @tkw.wave()
    def for_bias(grad_out: Matrix, bias: Row, grad_bias: Row):
        tkw.write(tkw.sum(tkw.read(grad_out), dim=M), grad_bias)

    x, bias = (torch.randn(shape).double().requires_grad_() for shape in ((3, 5), 5))
    for own in (op, tkw.torch_op(affine, backward=[for_x, for_bias])):
        found = torch.autograd.grad(own(x, bias, 2).sum() + own(x).sum(), (x, bias))
        same(found, (torch.full_like(x, 3), torch.full_like(bias, 3)))


def test_vmap_and_autocast():
    x, bias = torch.randn(2, 3, 5), torch.randn(5)
    close(torch.vmap(lambda x: op(x, bias, factor=2))(x), 2 * x + bias)
    with torch.autocast("cpu"):
        found = op(x[0].bfloat16(), bias, 2)
    close(found, 2 * x[0].bfloat16().float() + bias)
    with pytest.raises(ArgumentError, match="bfloat16"):
        op(x[0].bfloat16(), bias, 2)


def test_torch_compile_holds_a_graph_to_its_constants():
    own = tkw.torch_op(affine)

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def model(x, factor, act):
        return own(own(x, None, factor, act=act), act=abs) + 1

    double, triple = times(2), times(3)
    for rows, factor, act in ((3, 2, double), (4, 2, triple), (4, 5, triple), (4, 0.5, triple)):
        x = torch.randn(rows, 5)
        close(model(x, factor, act), act(x * factor).abs() + 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        close(model(x := torch.randn(70, 9), 2, double), (x * 4).abs() + 1)


def test_export(tmp_path):
    own = tkw.torch_op(affine)

    class Model(torch.nn.Linear):
        def forward(self, x):
            return own(own(x, self.bias, 3), act=abs)

    model, x = Model(5, 5), torch.randn(3, 5)
    program = torch.export.export(model, (x,))
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert [call.namespace for call in calls] == ["wave_kernels"] * 2
    aot.export(model, args=(x,)).compile(tmp_path / "model.vmfb")
    close(aot.load(tmp_path / "model.vmfb")(x), (3 * x + model.bias).abs().detach())
