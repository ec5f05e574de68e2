"""The launcher: argument checks, threads, and when a call compiles."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import K, M, N, adder, build, close, gemm, output_of, python, run, same, softmax
from torch.fx.experimental.proxy_tensor import make_fx

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang._jit import callable as calls
from wave_lang._runtime import host
from wave_lang.errors import ArgumentError, OptionError
from wave_lang.kernel.lang.global_symbols import GLOBAL_ADDRESS_SPACE
from wave_lang.kernel.wave.scheduling.schedule import SchedulingType
from wave_lang.kernel.wave.utils.general_utils import get_default_scheduling_params

A, W = torch.ones(4, 6), torch.ones(5, 6)
SCALE = 2.0


@pytest.fixture
def compilations(monkeypatch):
    """The kernels that were compiled or fetched from the cache."""
    seen, compile_binary = [], calls.compile_binary
    monkeypatch.setattr(calls, "compile_binary", lambda *a: seen.append(a) or compile_binary(*a))
    return seen


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (lambda c: (A, c), "takes 3 arguments, and argument 'c' is missing"),
        (lambda c: (A, W, c, c), "takes 3 arguments, but got 4"),
        (lambda c: (A.half(), W, c), "'a' of gemm has dtype torch.float16, but is declared f32"),
        (lambda c: (A, W.int(), c), "'b' of gemm has dtype torch.int32"),
        (lambda c: (A[0], W, c), r"'a' of gemm has shape \(6,\), but is declared \[M, K\]"),
        (lambda c: (A, W[:, :5], c), "'b' of gemm .* K = 5, but argument 'a' has K = 6"),
        (lambda c: (A, W, c[:3]), "'c' of gemm .* M = 3, but argument 'a' has M = 4"),
        (lambda c: (A, W.to("meta"), c), "'b' of gemm is on device meta"),
        (lambda c: (A.numpy(), W, c), "'a' of gemm is of type ndarray"),
        (lambda c: (None, W, c), "'a' of gemm is of type NoneType"),
        (lambda c: (A.to_sparse(), W, c), "'a' of gemm is sparse"),
        (lambda c: (torch._efficientzerotensor(4, 6), W, c), "'a' of gemm has no data"),
        (lambda c: (A, W, c.requires_grad_()), "'c' of gemm is written, but requires grad"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(arguments, problem, target):
    kernel = gemm() if target == "cpu" else build(gemm(), target, dynamic=[M, N, K])
    for _ in ("before the kernel is compiled", "after"):
        c = torch.zeros(4, 5)
        with pytest.raises(ArgumentError, match=problem):
            kernel(*arguments(c))
        assert not c.any()
        same(run(kernel, A, W, shape=(4, 5)), torch.full((4, 5), 6.0))


def test_a_static_size_is_checked():
    with pytest.raises(ArgumentError, match="M = 4, but it is compiled for M = 8"):
        build(gemm(), subs={M: 8, N: 5, K: 6})(A, W, torch.zeros(4, 5))


def test_a_tensor_whose_storage_has_shrunk_is_refused():
    kernel, x = adder(), torch.ones(100, 100)
    run(kernel, x, x, shape=(100, 100))
    x.untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match="has no data"):
        run(kernel, x, x, shape=(100, 100))


def test_scalars_are_checked():
    @tkw.wave()
    def fill(value: tkl.i8, out: tkl.Memory[N, tkl.i8]):
        tkw.write(value, out)

    assert run(fill, np.int64(-128), shape=2, dtype=torch.int8).tolist() == [-128, -128]
    for value in (128, 2**70, 1.5, torch.tensor(1)):
        with pytest.raises(ArgumentError, match="'value' of fill"):
            run(fill, value, shape=2, dtype=torch.int8)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_direct_call_cannot_be_left_out_of_a_trace():
    kernel = adder()

    def function(x):
        return run(kernel, x, x, shape=(4, 6))

    function(A)
    with pytest.raises(ArgumentError, match="records a graph"):
        make_fx(function)(A)
    with pytest.raises(ArgumentError, match="records a graph"):
        torch.jit.trace(function, A)


def test_keywords_parameters_and_inference_tensors():
    kernel, weight = adder(), torch.nn.Parameter(torch.ones(2, 3))
    with torch.inference_mode():
        out = torch.zeros(2, 3)
        kernel(weight, out=out, b=weight)
    same(out, torch.full((2, 3), 2.0))
    with torch.no_grad():
        kernel(out, out, weight)
    assert weight.eq(4).all()


def test_autograd_notices_that_a_saved_tensor_was_written():
    x, saved = torch.ones(2, 3, requires_grad=True), torch.ones(2, 3)
    loss = (x * saved).sum()
    adder()(x, x, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tiled_sizes_never_recompile_and_untiled_ones_do_once(compilations):
    kernel = softmax()
    for rows, columns in [(1, 8), (2, 8), (0, 8), (17, 8), (3, 9), (5, 8), (300, 9)]:
        x = torch.randn(rows, columns)
        close(run(kernel, x, shape=(rows, columns)), x.softmax(1))
    assert len(compilations) == 2


def test_an_untiled_size_from_a_mapped_argument_selects_its_variant():
    i, j = map(tkw.IndexMapping.iterator, range(2))
    backwards = tkw.IndexMapping(2, inputs={M: i, N: N - 1 - j}, outputs={M: i, N: j})

    @tkw.wave()
    def kernel(x: tkl.Memory[M, N, tkl.f32], out: tkl.Memory[M, tkl.f32]):
        tkw.write(tkw.sum(tkw.read(x, mapping=backwards), dim=N), out)

    for columns in (5, 9, 3, 5):
        assert run(kernel, torch.ones(2, columns), shape=2).tolist() == [columns] * 2


def test_dense_tensors_take_the_native_path_and_are_not_copied(monkeypatch):
    kernel, x = adder(), torch.randn(1001)[1:].view(20, 50)
    for a in (x, x.reshape(50, 20).T):
        run(kernel, a, a, shape=(20, 50))
    monkeypatch.setattr(type(kernel), "_call_slowly", lambda *_: pytest.fail("slow"), raising=False)
    for a in (x, x.reshape(50, 20).T):
        same(run(kernel, a, a, shape=(20, 50)), a + a)


def test_rebinding_a_global_a_closure_value_or_a_helper_is_seen(monkeypatch):
    offset = 0.0

    def scale(x):
        return x * SCALE

    helper = scale

    @tkw.wave()
    def kernel(x: tkl.Memory[N, tkl.f32], out: tkl.Memory[N, tkl.f32]):
        tkw.write(helper(tkw.read(x)) + offset, out)

    def results():
        both = (kernel, build(kernel, dynamic=[N]))
        return [run(k, torch.ones(1), shape=1).item() for k in both]

    assert results() == [2, 2]
    offset = 10.0
    assert results() == [12, 12]
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert results() == [13, 13]
    helper = tkw.abs
    assert results() == [11, 11]


def test_a_program_in_waves_style():
    block_m, block_n, space, width = tkl.sym.BLOCK_M, tkl.sym.BLOCK_N, tkl.sym.AS, tkl.sym.WIDTH
    constraints: list[tkw.Constraint] = [tkw.WorkgroupConstraint(M, block_m, 1)]
    constraints += [tkw.WorkgroupConstraint(N, block_n, 0), tkw.Assumption(M > 4)]
    constraints += [tkw.WaveConstraint(M, block_m), tkw.WaveConstraint(N, block_n / 2)]
    constraints += [tkw.HardwareConstraint(threads_per_wave=64, vector_shapes={M: 1, N: block_n})]

    @tkw.wave(constraints)
    def copy_kernel(a: "tkl.Memory[M, N, space, tkl.f16]", b: tkl.Memory[M, N, 2, tkl.f16]):
        tkw.write(tkw.read(a, elements_per_thread=width), b, elements_per_thread=width)

    subs = {N: 200, block_m: 1, block_n: 128, width: block_n / 64, space: GLOBAL_ADDRESS_SPACE}
    subs.update(get_default_scheduling_params())
    compiled = build(
        copy_kernel, None, subs, [M], canonicalize=True, schedule=SchedulingType.MODULO
    )
    a, b = torch.randn(2, 9, 200).half()
    assert compiled(a, b) == compiled.asm
    same(b, a)


def test_a_kernel_that_cannot_run_here_says_so():
    foreign = next(cpu for cpu in host.FEATURES if host.missing_features(cpu))
    with pytest.raises(OptionError, match=f"compiled for {foreign}, and this CPU lacks"):
        run(build(gemm(), dynamic=[M, N, K], target_cpu=foreign), A, W, shape=(4, 5))
    with pytest.raises(OptionError, match="only as far as MLIR"):
        run(build(gemm(), dynamic=[M, N, K], compile_to_mlir=True), A, W, shape=(4, 5))


def test_a_module_that_holds_a_kernel_can_be_copied():
    module = torch.nn.Module()
    module.kernel, module.op = adder(), tkw.torch_op(adder())
    twin = copy.deepcopy(module)
    same(run(twin.kernel, A, A, shape=(4, 6)), twin.op(A, A))


def test_threads_share_one_cold_kernel(compilations):
    kernel, a = gemm(), torch.randn(200, 200)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: run(kernel, a, a, shape=(200, 200)), range(16)))
    for result in results:
        close(result, a @ a.T, 1e-3)
    assert len(compilations) == 1


def test_python_runs_during_a_long_call(threads):
    threads(1)
    kernel, a, c = gemm(), torch.ones(2048, 2048), torch.zeros(2048, 2048)
    run(kernel, A, W, shape=(4, 5))
    worker = threading.Thread(target=kernel, args=(a, a, c))
    worker.start()
    seen_half_done = False
    while worker.is_alive() and not seen_half_done:
        seen_half_done = bool(c[0, 0] != 0 and c[-1, -1] == 0)
        time.sleep(0.001)
    worker.join()
    assert seen_half_done


def test_kernels_run_on_pytorchs_threads_and_survive_a_fork():
    script = """
        import os, torch
        from helpers import close, gemm, run

        def thread_count():
            return len(os.listdir("/proc/self/task"))

        kernel, a = gemm(), torch.ones(256, 256)
        torch.set_num_threads(1)
        start = thread_count()
        run(kernel, a, a, shape=(256, 256))
        print(thread_count() - start)

        torch.set_num_threads(5)
        start, out = thread_count(), torch.empty(256, 256)
        kernel(a, a, out)
        ours = thread_count()
        torch.ones(1 << 20).exp()
        print(ours > start, thread_count() - ours)

        if os.fork() == 0:
            out = torch.empty(256, 256)
            kernel(a, a, out)
            os._exit(0 if out.numpy().min() == 256 else 1)
        print(os.wait()[1])
    """
    assert output_of(python(script)).splitlines() == ["0", "True 0", "0"]


def test_importing_starts_no_thread_and_leaves_iree_alone():
    script = """
        import os, sys, torch
        before = len(os.listdir("/proc/self/task"))
        import wave_lang.kernel.lang, wave_lang.kernel.wave, wave_lang.aot
        print(len(os.listdir("/proc/self/task")) - before, "iree.compiler" in sys.modules)
    """
    assert output_of(python(script)) == "0 False"
