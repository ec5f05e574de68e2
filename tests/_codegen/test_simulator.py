"""The simulator notices what is wrong with damaged MLIR, and each of our barriers is needed."""

import re
from dataclasses import replace

import pytest
import torch
from helpers import K1, K2, TORCH, B, K, M, N, attention, build, close, elementwise, gemm, run, same
from template_cases import halves

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import errors
from wave_lang._codegen.gpu import hardware
from wave_lang.kernel.wave.scheduling.schedule import SchedulingType

SIZES = {M: 64, N: 64, K: 128}
BARRIER = re.compile(r"^ *gpu\.barrier.*\n", re.MULTILINE)


def run_edited(target, edit, **options):
    text = build(gemm(tkl.f16), target, SIZES, **options).asm
    edited = edit(text)
    assert edited != text
    kernel = build(gemm(tkl.f16), target, SIZES, override_mlir=edited, **options)
    run(kernel, *halves((64, 128), (64, 128)), shape=(64, 64))


def fault_of(target, edit, problem, **options):
    with pytest.raises(errors.SimulationError, match=problem) as caught:
        run_edited(target, edit, **options)
    assert caught.value.location.file.endswith("helpers.py")
    return caught.value.location.source


@pytest.mark.parametrize("target", ["gfx942", "sm_80"])
@pytest.mark.parametrize("kind", ["NONE", "PREFETCH", "FOUR_STAGE", "PREFETCH_ATTENTION"])
@pytest.mark.parametrize("is_attention", [False, True])
@pytest.mark.sampled(3)
def test_deleting_any_barrier_is_a_race(target, kind, is_attention):
    if is_attention:
        kernel, sizes = attention(tkl.f16), {B: 1, M: 128, N: 32, K1: 32, K2: 320}
        arguments = [*halves((1, 128, 32), (1, 320, 32), (1, 320, 32)), torch.empty(1, 128, 32)]
    else:
        kernel, sizes = gemm(tkl.f16), {**SIZES, K: 192}
        arguments = [*halves((64, 192), (64, 192)), torch.empty(64, 64)]
    text = build(kernel, target, sizes, schedule=SchedulingType[kind]).asm
    barriers = list(BARRIER.finditer(text))
    assert barriers
    for found in barriers:
        edited = text[: found.start()] + text[found.end() :]
        with pytest.raises(
            errors.SimulationError, match=r"a race: .* barrier between them is missing"
        ):
            build(kernel, target, sizes, override_mlir=edited)(*arguments)


def test_a_race_names_the_read():
    source = fault_of(
        "gfx942", lambda text: BARRIER.sub("", text), "reads shared memory that thread"
    )
    assert "tkw.read(a)" in source


def test_a_divergent_barrier():
    def edit(text):
        thread = re.search(r"(%\w+) = gpu.thread_id", text)[1]
        test = (
            f"%few = arith.constant 64 : index\n%first = arith.cmpi slt, {thread}, %few : index\n"
        )
        return BARRIER.sub(lambda found: f"{test}scf.if %first {{\n{found[0]}}}\n", text, count=1)

    fault_of("sm_80", edit, "a divergent barrier: only 64 of 128 threads")


@pytest.mark.parametrize(
    ("target", "wait"), [("sm_80", r"(wait\.group )(\d+)"), ("gfx950", r"(wait load\()(\d+)")]
)
def test_a_copy_that_is_read_before_its_wait(target, wait):
    def edit(text):
        return re.sub(wait, lambda found: f"{found[1]}{int(found[2]) + 1}", text)

    options = {"use_global_to_shared": True, "schedule": SchedulingType.PREFETCH}
    fault_of(target, edit, "asynchronous copy is to fill, before its wait", **options)


def test_an_address_out_of_range():
    def edit(text):
        return text.replace("arith.constant 32 : index", "arith.constant 64 : index")

    fault_of("gfx942", edit, r"an address out of range: element \d+ of \d+ in ")


def test_uninitialised_shared_memory():
    @tkw.wave([tkw.WorkgroupConstraint(M, 8, 0)])
    def kernel(out: tkl.Memory[M, tkl.f32]):
        tkw.write(tkw.read(tkw.allocate([M], [8], tkl.f32)), out)

    with pytest.raises(errors.SimulationError, match="uninitialised shared memory") as caught:
        run(build(kernel, "sm_80", {M: 8}), shape=8)
    assert "tkw.allocate" in caught.value.location.source


def test_threads_that_scatter_to_one_place():
    i = tkw.IndexMapping.iterator(0)

    @tkw.wave()
    def kernel(out: tkl.Memory[M, tkl.i32]):
        tkw.write(tkw.self_index(M, tkl.i32), out, mapping=tkw.IndexMapping(1, {M: i}, {M: i // 2}))

    with pytest.warns(errors.KernelWarning, match="threads write different values"):
        run(build(kernel, "gfx942", {M: 64}), shape=64, dtype=torch.int32)


@pytest.mark.parametrize("target", ["gfx942", "gfx1201", "sm_80"])
@pytest.mark.parametrize("operand", ["a", "c"])
def test_a_corrupt_layout_gives_wrong_numbers(target, operand, monkeypatch):
    """The simulator would agree with the emitter if it read the same table."""
    gpu, (a, b) = hardware.GPUS[target], halves((64, 128), (64, 128))
    fragment = getattr(gpu.instructions[0], operand)
    lanes = list(fragment.lanes)
    first, second = [i for i, digit in enumerate(lanes) if digit[0] == "m"][-1], 0
    lanes[first], lanes[second] = lanes[second], lanes[first]
    if operand == "a" and target == "sm_80":
        lanes = [*fragment.lanes[:2], *fragment.lanes[:1:-1]]
    corrupt = replace(gpu.instructions[0], **{operand: replace(fragment, lanes=tuple(lanes))})
    monkeypatch.setitem(hardware.GPUS, target, replace(gpu, instructions=(corrupt,)))
    out = run(build(gemm(tkl.f16), target, SIZES), a, b, shape=(64, 64))
    assert (out - a.float() @ b.float().T).abs().max() > 1


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1201", "sm_90", "vulkan"])
@pytest.mark.parametrize(
    "wish", [tkw.MMAType.F32_16x16x16_F16, tkw.MMAType.F32_32x32x8_F16, tkw.GenericDot()], ids=str
)
@pytest.mark.parametrize(
    "dtype", [tkl.f16, tkl.bf16, tkl.f8e4m3fn, tkl.f8e5m2fnuz, tkl.i8, tkl.f32], ids=str
)
@pytest.mark.sampled(5)
def test_each_instruction(target, wish, dtype):
    total = tkl.i32 if dtype == tkl.i8 else tkl.f32

    @tkw.wave([tkw.WorkgroupConstraint(M, 32, 0), tkw.HardwareConstraint(64, mma_type=wish)])
    def kernel(a: tkl.Memory[M, K, total], b: tkl.Memory[N, K, total], c: tkl.Memory[M, N, total]):
        lhs, rhs = (tkw.cast(tkw.read(x), dtype) for x in (a, b))
        tkw.write(tkw.mma(lhs, rhs, tkl.Register[M, N, total](1)), c)

    a, b = torch.randint(-4, 5, (2, 32, 64)).to(torch.int32 if dtype == tkl.i8 else torch.float32)
    compiled = build(kernel, target, {M: 32, N: 32, K: 64}, simulate=True)
    same(run(compiled, a, b, shape=(32, 32), dtype=a.dtype), a @ b.T + 1)
    is_scalar = isinstance(wish, tkw.GenericDot) or target == "vulkan"
    is_scalar |= dtype == tkl.f32 and not target.startswith("gfx9")
    assert is_scalar == (re.search("mfma|wmma|nvvm.mma", compiled.asm) is None)
    if target.startswith("gfx9") and dtype != tkl.f32 and "32x32" in str(wish):
        assert "v_mfma_" in compiled.isa and "32x32" in compiled.isa


@pytest.mark.parametrize("target", ["gfx942", "sm_80", "vulkan"])
@pytest.mark.parametrize("length", [3, 100, 5000])
@pytest.mark.sampled(3)
def test_folds_across_waves(target, length):
    @tkw.wave()
    def kernel(x: tkl.Memory[M, N, tkl.f32], out: tkl.Memory[M, N, tkl.f32]):
        row = tkw.read(x)
        tkw.write(tkw.cumsum(row, dim=N) - tkw.max(row, dim=N), out)

    x = torch.randint(-9, 0, (3, length)).float()
    x[1, length // 2] = torch.nan
    out = run(build(kernel, target, {M: 3, N: length}), x, shape=x.shape)
    close(out, x.cumsum(1) - x.amax(1, keepdim=True))


@pytest.mark.parametrize("target", ["gfx1201", "vulkan"])
@pytest.mark.parametrize("dtype", [tkl.i8, tkl.i64, tkl.f64, tkl.bf16], ids=str)
@pytest.mark.sampled(3)
def test_shuffles_of_other_widths(target, dtype):
    kernel = elementwise(lambda x: x - tkw.min(x, dim=N) + tkw.sum(x, dim=N), dtype, dtype)
    x = (torch.randint(-99, 99, (300,)) << 33 * (dtype.bitwidth() == 64)).to(TORCH[dtype])
    kernels = (build(kernel, name, {N: 300}) for name in (target, "interpreter"))
    same(*(run(compiled, x, shape=300, dtype=x.dtype) for compiled in kernels))


@pytest.mark.parametrize(
    ("tiles", "waves", "problem"),
    [
        (
            (128, 128, 256),
            2,
            "131,072 bytes of shared memory, .* is 65,536.*tile of K smaller than 256",
        ),
        (
            (256, 256, 16),
            8,
            "4,096 threads in a workgroup, .* is 1,024.*tile of M",
        ),
        (
            (4096, 2048, 16),
            2,
            "8,192 registers in a thread, .* is 1,024.*tile of M smaller than 4096",
        ),
    ],
)
def test_a_tiling_over_a_limit(tiles, waves, problem):
    constraints = [tkw.TilingConstraint(K, tiles[2])]
    for axis, dim in enumerate((M, N)):
        constraints += [
            tkw.WorkgroupConstraint(dim, tiles[axis], axis),
            tkw.WaveConstraint(dim, tiles[axis] // waves),
        ]
    with pytest.raises(errors.ConstraintError, match=f"(?s){problem}"):
        build(gemm(tkl.f16, constraints=constraints), "gfx942", dynamic=[M, N, K])


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"target": "cpu", "simulate": True}, "simulate is set, but the target is cpu"),
        ({"target": "gfx906"}, "target is 'gfx906'"),
        ({"device": "hip"}, "device is 'hip', which the sm_80 target cannot honour"),
        ({"schedule": "PREFETCH"}, "schedule is 'PREFETCH'"),
        ({"multi_buffer_count": 0}, "multi_buffer_count is 0"),
        ({"override_schedule": "no such file"}, "override_schedule cannot be read"),
    ],
)
def test_wrong_options(options, problem):
    with pytest.raises(errors.OptionError, match=problem):
        build(gemm(), **{"target": "sm_80", "subs": SIZES, **options})
