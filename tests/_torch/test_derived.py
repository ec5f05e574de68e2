"""Derived gradients, against finite differences and PyTorch's, and on every way of running them."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from gradient_cases import CASES
from gradient_cases import Matrix as Doubles
from helpers import Function, K, M, N, attention, close, gemm, softmax, unverified

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import aot
from wave_lang._codegen.gradient import replay
from wave_lang._ir import dtypes, functions
from wave_lang._jit.kernel import WaveKernel
from wave_lang._jit.options import WaveCompileOptions
from wave_lang._language.tracer import current
from wave_lang._torch import derived
from wave_lang.errors import UnsupportedError

Matrix = tkl.Memory[M, N, tkl.f32]


def check(ours, theirs, *inputs, tolerance=1e-4):
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    actual, expected = ours(*inputs), theirs(*inputs)
    close(actual, expected, tolerance)
    seed = torch.randn_like(expected)
    close(*(torch.autograd.grad(y, leaves, seed) for y in (actual, expected)), tolerance)


def check_differences(kernel, *inputs):
    operator = tkw.torch_op(kernel)

    def call(*given):
        copies = [x.clone() if torch.is_tensor(x) else x for x in given]
        found = operator(*copies)
        results = () if found is None else found if isinstance(found, tuple) else (found,)
        return *results, *(x for x in copies if torch.is_tensor(x) and x.is_floating_point())

    leaves = [
        x.requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs
    ]
    assert torch.autograd.gradcheck(call, leaves, nondet_tol=1e-12)


@pytest.fixture
def backward_on(monkeypatch):
    """Runs the gradients' kernels on another target, scheduled as for a GPU."""

    def choose(target):
        options = WaveCompileOptions(target=target, simulate=target.startswith(("sm_", "gfx")))
        plan = derived.Plan
        monkeypatch.setattr(derived, "WaveKernel", lambda *x: made(WaveKernel(*x, options)))
        monkeypatch.setattr(derived, "Plan", lambda *x: plan(*x[:-1], target != "vulkan"))

    def made(kernel):
        kernels.append(kernel)
        return weakref.proxy(kernel)  # operators live for ever, and would keep a device open

    kernels = []
    yield choose
    kernels.clear()


@pytest.mark.parametrize("name", CASES)
def test_against_finite_differences(name):
    check_differences(*CASES[name]())


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("count", [1, 16])
@pytest.mark.sampled(8)
def test_with_other_numbers_of_threads(name, count, threads):
    threads(count)
    check_differences(*CASES[name]())


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", ["sm_80", "gfx942", "interpreter"])
@pytest.mark.sampled(8)
def test_on_other_targets(name, target, backward_on):
    kernel, *inputs = CASES[name]()
    leaves = [x.requires_grad_() for x in inputs if torch.is_tensor(x) and x.is_floating_point()]

    def gradients():
        copies = [x.clone() if torch.is_tensor(x) else x for x in inputs]
        found = tkw.torch_op(kernel)(*copies)
        results = [*(found if isinstance(found, tuple) else [found]), *copies]
        total = sum(x.sin().sum() for x in results if torch.is_tensor(x) and x.requires_grad)
        return torch.autograd.grad(total, leaves)

    expected = gradients()
    backward_on(target)
    close(gradients(), expected, 1e-10)


@pytest.mark.parametrize("target", ["sm_90a", "gfx950", "gfx1201", "vulkan"])
@pytest.mark.sampled(2)
def test_half_precision_on_a_gpu(target, backward_on):
    backward_on(target)
    a, b = torch.randn(70, 48).half(), torch.randn(96, 48).half()
    check(tkw.torch_op(gemm(tkl.f16)), lambda a, b: a.float() @ b.float().T, a, b, tolerance=2e-2)


@pytest.mark.parametrize("name", ["ragged_rows", "a_while_loop_and_a_conditional"])
def test_a_loop_that_is_longer_than_its_tape(name, monkeypatch):
    monkeypatch.setattr(replay, "_CHUNK_ELEMENTS", 0)
    monkeypatch.setattr(replay, "_LEAST_CHUNK", 2)
    check_differences(*CASES[name]())


def test_every_function():
    smooth = [f for f in functions.ALL if "float" in f.kinds and not f.is_predicate]
    pairs = [
        "add",
        "sub",
        "mul",
        "div",
        "fmod",
        "floor_div",
        "rem",
        "maximum",
        "minimum",
        "atan2",
        "pow",
    ]

    @tkw.wave()
    def kernel(x: Doubles, y: Doubles, out: tkl.Memory[len(smooth), M, N, tkl.f64]):
        for i, function in enumerate(smooth):
            operands = [tkw.read(x), tkw.read(y)][: 1 + (function.name in pairs)]
            tkw.write(current().apply(function, *operands), out, at={len(smooth): i})

    check_differences(kernel, *torch.rand(2, 1, 3, dtype=torch.float64) * 3 + 0.1)


def test_kinks_are_pytorchs():
    def function(space, x):
        return space.maximum(x, x * 0.0) + space.abs(x) + space.clamp(x, 0.0, 1.0) + x**2.5

    @tkw.wave()
    def kernel(x: Matrix, out: Matrix):
        tile = tkw.read(x)
        tkw.write(function(tkw, tile) + tkw.max(tile, dim=N), out)

    def theirs(x):
        return function(torch, x) + x.amax(1, keepdim=True)

    check(tkw.torch_op(kernel), theirs, torch.tensor([[0.0, 1.0, 1.0, 0.5]]))


def test_a_derived_product():
    check(tkw.torch_op(gemm()), lambda a, b: a @ b.T, torch.randn(70, 45), torch.randn(9, 45))


@pytest.mark.parametrize("causal", [False, True])
def test_derived_online_softmax(causal):
    def theirs(*qkv):
        return F.scaled_dot_product_attention(*qkv, is_causal=causal)

    inputs = torch.randn(2, 70, 16), torch.randn(2, 90, 16), torch.randn(2, 90, 8)
    check(tkw.torch_op(attention(causal=causal)), theirs, *inputs)


def test_padding_that_holds_nan_does_not_reach_a_gradient():
    @tkw.wave()
    def project(x: tkl.Memory[M, K, tkl.f32], w: tkl.Memory[N, K, tkl.f32], out: Matrix):
        row = tkw.read(x)
        unit = row / tkw.max(tkw.abs(row), dim=K)
        found = tkw.mma(unit, tkw.read(w), tkl.Register[M, N, tkl.f32](0.0))
        tkw.write(found * tkw.sum(tkw.read(w), dim=K), out)

    def theirs(x, w):
        return (x / x.abs().amax(1, keepdim=True)) @ w.T * w.sum(1)

    check(tkw.torch_op(project), theirs, torch.randn(5, 7), torch.randn(3, 7))


def test_an_update_in_place():
    @tkw.wave()
    def scale(x: Matrix, by: tkl.Memory[N, tkl.f32]):
        tkw.write(tkw.read(x) * tkw.read(by), x)

    def ours(x, by, op=tkw.torch_op(scale)):  # noqa: B008
        op(y := x + 1, by)
        return y

    check(ours, lambda x, by: (x + 1) * by, torch.randn(3, 5), torch.randn(5))


@pytest.mark.parametrize("dtype", [tkl.f16, tkl.bf16])
def test_narrow_floats_are_summed_in_f32(dtype):
    @tkw.wave()
    def scale(x: tkl.Memory[M, N, dtype], w: tkl.Memory[N, dtype], out: tkl.Memory[M, N, dtype]):
        tkw.write(tkw.read(x) * tkw.read(w), out)

    x, w = (torch.ones(x, dtype=dtypes.to_torch(dtype), requires_grad=True) for x in ((8192, 3), 3))
    tkw.torch_op(scale)(x, w).sum().backward()
    assert w.grad.tolist() == [8192] * 3 and x.grad.dtype == x.dtype and x.grad.eq(1).all()


@pytest.mark.parametrize("shape", [(0, 5, 3), (4, 0, 3), (4, 5, 0)])
def test_empty_tensors(shape):
    m, n, k = shape
    check(tkw.torch_op(gemm()), lambda a, b: a @ b.T, torch.randn(m, k), torch.randn(n, k))


def test_attention_takes_memory_in_proportion_to_the_tokens(threads):
    threads(2)
    operator = tkw.torch_op(attention(causal=True))

    def allocated(tokens):
        x = torch.randn(2, tokens, 16, requires_grad=True)
        total = operator(x, x, x).sum()
        with torch.profiler.profile(profile_memory=True) as profile:
            total.backward()
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    assert allocated(2048) < 4.2 * allocated(512)


def test_the_gradients_that_are_not_wanted_are_not_computed():
    a, b = torch.randn(5, 7), torch.randn(3, 7, requires_grad=True)
    found = tkw.torch_op(gemm())(a, b).sum()
    with torch.profiler.profile(profile_memory=True) as profile:
        found.backward()
    assert not any(event.self_cpu_memory_usage == a.nbytes for event in profile.events())
    close(b.grad, a.sum(0).expand(3, 7))


@pytest.mark.parametrize("backend", ["aot_eager", "wave"])
def test_under_torch_compile(backend):
    multiply, normalise = tkw.torch_op(gemm()), tkw.torch_op(softmax())
    model = torch.compile(lambda a, b: normalise(multiply(a, b)), backend=backend, dynamic=True)
    for m in 5, 70:
        check(model, lambda a, b: (a @ b.T).softmax(1), torch.randn(m, 9), torch.randn(m + 1, 9))


def test_in_an_export():
    multiply, normalise = tkw.torch_op(gemm()), tkw.torch_op(softmax())

    def gradients(multiply, normalise, a, b):
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in (a, b)]
            return torch.autograd.grad(normalise(multiply(*leaves)).square().sum(), leaves)

    model = Function(lambda a, b: gradients(multiply, normalise, a, b))
    shapes = ({0: torch.export.Dim("rows")}, None)
    exported = aot.export(
        model, args=(torch.randn(200, 9), torch.randn(6, 9)), dynamic_shapes=(shapes,)
    )
    loaded = unverified(exported)
    for rows in 3, 300:
        a, b = torch.randn(rows, 9), torch.randn(6, 9)
        close(loaded(a, b), gradients(F.linear, lambda x: x.softmax(1), a, b))


def bits(x, other):
    return tkw.bitcast(tkw.bitcast(x, tkl.i32) & -256, tkl.f32)


def first_come(x, other):
    return x * tkw.atomic_add(1.0, other)


@pytest.mark.parametrize(
    ("body", "reason"), [(bits, "takes the bits of a float"), (first_come, "what an atomic found")]
)
def test_what_has_no_gradient(body, reason):
    @tkw.wave()
    def kernel(x: Matrix, other: tkl.Memory[N, tkl.f32], out: Matrix):
        tkw.write(body(tkw.read(x), other), out)

    found = tkw.torch_op(kernel)(torch.ones(2, 3, requires_grad=True), torch.ones(3))
    with pytest.raises(UnsupportedError, match=rf"(?s){reason}.*writes grad_x") as caught:
        found.sum().backward()
    assert caught.value.location.file == __file__
