"""sm_90a: wgmma and TMA, simulated and assembled, and the misuses that the simulator notices."""

import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from helpers import K, M, N, build, gemm, gemm_tiling, run, same
from hopper_cases import CASES, LIBRARY_CASES, SIZES, whole
from template_cases import OURS, Library

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import errors
from wave_lang._codegen.gpu import assembly
from wave_lang._codegen.gpu.simulator import formats
from wave_lang._runtime import drivers
from wave_lang.kernel.wave.scheduling.schedule import SchedulingType

NONE, PREFETCH = SchedulingType.NONE, SchedulingType.PREFETCH


class Scheduled(Library):
    def __init__(self, kind, **options):
        super().__init__(OURS, "sm_90a")
        self.options = {"schedule": kind, **options}

    def compile(self, options, kernel, schedule=None):
        self.compiled = super().compile(replace(options, **self.options), kernel, schedule)
        return self.compiled


def lacking(words, picture):
    return [word for word in words if word not in re.sub(" +", " ", picture)]


@pytest.mark.parametrize("kind", [NONE, PREFETCH])
@pytest.mark.parametrize("name", LIBRARY_CASES)
def test_the_library_uses_both(name, kind, tmp_path):
    (case, words), library = LIBRARY_CASES[name], Scheduled(kind)
    case(library)
    report, ptx = library.compiled.report(), library.compiled.isa
    assert lacking(words, str(report)) == [] and not report.spills
    assert ".target sm_90a" in ptx and not re.search(r"mma\.sync\.|cp\.async\.c", ptx)
    if ptxas := assembly._ptxas():
        (tmp_path / "kernel.ptx").write_text(ptx)
        command = [ptxas, "--verbose", "--gpu-name=sm_90a", "kernel.ptx"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        assert not re.search("serialized|warning|injected", done.stderr)


@pytest.mark.parametrize(("number", "name"), list(enumerate(CASES)))
def test_each_form(number, name):
    (case, words), library = CASES[name], Scheduled(list(SchedulingType)[(number + 2) % 5])
    case(library)
    assert lacking(words, library.compiled._first[0].pictures) == []


@pytest.mark.sampled(3)
@pytest.mark.parametrize("simulate", [True, "ptx"])
@pytest.mark.parametrize("name", CASES | LIBRARY_CASES)
def test_each_form_with_a_producer(name, simulate):
    library = Scheduled(PREFETCH)
    library.simulate = simulate
    (CASES | LIBRARY_CASES)[name][0](library)
    has_tma = "TMA" in (pictures := library.compiled._first[0].pictures)
    assert ("by a producer" in pictures) == has_tma


def test_a_gemm_is_persistent_with_its_products_in_flight():
    kernel = build(
        gemm(tkl.f16, constraints=gemm_tiling(128, 256, 64)),
        "sm_90a",
        SIZES,
        [K],
        schedule=PREFETCH,
    )
    assert lacking(["left in flight", "grid persistent"], str(kernel.report())) == []
    assert kernel.report().threads == 384 and not kernel.report().spills
    assert re.findall(r"maxnreg\S* (\d+)", kernel.isa)[0] == "168"


@pytest.mark.parametrize("copies", [1, 4])
def test_any_number_of_steps(copies):
    kernel = build(
        gemm(tkl.f16), "sm_90a", SIZES, [K], schedule=PREFETCH, multi_buffer_count=copies
    )
    for depth in (0, 8, 64, 96, 296):
        a, b = (whole(dims, sizes={**SIZES, K: depth}) for dims in ((M, K), (N, K)))
        same(run(kernel, a, b, shape=(136, 72)), a.float() @ b.float().T)


def test_only_tensors_that_a_map_describes_get_one(monkeypatch):
    kernel, made = build(gemm(tkl.f16), "sm_90a", dynamic=[M, N, K]), []
    arguments = drivers.TensorMap.arguments
    monkeypatch.setattr(
        drivers.TensorMap, "arguments", lambda *x: made.append(x[0].tensor) or arguments(*x)
    )
    a, b = whole((M, K)), whole((N, K))
    for left, right, mapped in (
        (a[:1].expand(136, -1), b, []),  # a stride of 0
        (a[::2], b, [0, 1]),
        (a.T.contiguous().T, b, [0, 1]),
        (a[:, :91], b[:, :91], [0, 1]),  # the rows still begin on multiples of 16 bytes
        (a[:, 1:97], b[:, :96], [1]),
    ):
        made.clear()
        same(run(kernel, left, right, shape=(len(left), 72)), left.float() @ right.float().T)
        assert made == mapped


def test_factors_that_shared_memory_cannot_hold_keep_mma_sync():
    @tkw.wave([tkw.WorkgroupConstraint(M, 64, 0), tkw.WaveConstraint(M, 64)])
    def kernel(
        a: tkl.Memory[M, K, tkl.f16], b: tkl.Memory[N, K, tkl.f16], c: tkl.Memory[M, N, tkl.f32]
    ):
        tkw.write(tkw.mma(tkw.read(a), tkw.read(b), tkl.Register[M, N, tkl.f32](0.0)), c)

    for depth, word in ((64, "wgmma"), (1536, "llvm.nvvm.mma")):
        assert word in build(kernel, "sm_90a", {M: 64, N: 16, K: depth}, compile_to_mlir=True).asm


def test_irees_runtime_gets_no_tensor_maps(tmp_path):
    build(gemm(tkl.f16), "sm_90a", SIZES, create_vmfb_file=tmp_path / "gemm.vmfb")
    data = (tmp_path / "gemm.vmfb").read_bytes()
    assert b"wgmma.mma_async" in data and b"cp.async.cg" in data and b"tensor_map" not in data


def test_it_is_opt_in():
    kernel = build(gemm(tkl.f16), "sm_90", SIZES)
    assert not re.search("wgmma|bulk", kernel.asm) and "Instr" not in kernel._first[0].pictures


# The simulator


def run_edited(pattern, replacement, count=0, depth=200, **options):
    """A depth of 202 is copied by cp.async."""
    sizes = {M: 64, N: 64, K: depth}
    function = gemm(tkl.f16, constraints=gemm_tiling(k=64))
    text = build(function, "sm_90a", sizes, **options).asm
    edited = re.sub(pattern, replacement, text, count=count)
    assert edited != text
    a, b = (whole(dims, sizes=sizes) for dims in ((M, K), (N, K)))
    kernel = build(function, "sm_90a", sizes, override_mlir=edited, **options)
    return run(kernel, a, b, shape=(64, 64)) - a.float() @ b.float().T


RING = {"schedule": PREFETCH, "depth": 520}


def line_with(word):
    return rf".*{word}.*\n"


@pytest.mark.parametrize(
    ("pattern", "replacement", "options", "problem"),
    [
        (line_with("try_wait"), "", {}, "an asynchronous copy is to fill, before its wait"),
        (r"\], 8192", "], 4096", {}, "expects 4,096 bytes, but TMA brings 8,192"),
        (r"\], 8192", "], 8208", {}, "expects 8,208 bytes, but TMA brings 8,192"),
        (r"(done, \[\$0\]), \$1", r"\1, 0", {}, "the wrong phase of an mbarrier: 0"),
        (r"(done, \[\$0\]), \$1", r"\1, 1", {}, "the wrong phase of an mbarrier: 1"),
        (r"(init\S+ \[\$1\]), 1", r"\1, 2", {}, "a phase of an mbarrier that never ends"),
        (line_with("mbarrier.init"), "", {}, "an mbarrier that is not initialised"),
        ("wait_group.sync.aligned 0", "wait_group.sync.aligned 1", {}, "a wgmma in flight reads"),
        ("wgmma.commit_group.sync.aligned;", "", {}, "a wgmma in flight reads"),
        ("wgmma.fence.sync.aligned;", "", {}, "no wgmma.fence before it"),
        (line_with("fence.proxy"), "", {}, "no fence.proxy.async"),
        (line_with("fence.proxy"), "", {"depth": 202}, "no fence.proxy.async"),
        ("constant 1023 :", "constant 127 :", {}, "no multiple of 1024"),
        ("tensor_map_1", "tensor_map_2", {}, "the launch passes no tensor map 2"),
        (
            r".*try_wait.*\n(?![\s\S]*try_wait)",
            "",
            {"schedule": SchedulingType.FOUR_STAGE},
            "the kernel ends before the wait for this TMA copy",
        ),
        (line_with("mbarrier.arrive.shared"), "", RING, "a phase of an mbarrier that never ends"),
        ("aligned 1;", "aligned 2;", RING, "a wgmma in flight reads"),
        (r"aligned 0 /\*", "aligned 1 /*", RING, "used before its wait"),
        (
            r"(scf\.for[\s\S]*?\n) *gpu\.barrier.*\n",
            r"\1",
            {"depth": 202},
            "writes shared memory that a wgmma has read",
        ),
    ],
    ids=lambda x: x if isinstance(x, str) and " " in x and "\\" not in x else "",
)
def test_the_simulator_names_the_line_of(pattern, replacement, options, problem):
    with pytest.raises(errors.SimulationError, match=problem) as caught:
        run_edited(pattern, replacement, **options)
    assert "tkw.mma(tkw.read(a), tkw.read(b), acc)" in caught.value.location.source


@pytest.mark.parametrize("kind", [NONE, SchedulingType.PREFETCH_ATTENTION])
def test_deleting_any_barrier_is_a_race(kind):
    case, library = LIBRARY_CASES["attention f16, dynamic"][0], Scheduled(kind)
    case(library)
    barriers = list(re.finditer(line_with("gpu.barrier"), text := library.compiled.asm))
    assert len(barriers) == 2  # after the mbarriers are made, and one in each step
    for found in barriers:
        with pytest.raises(errors.SimulationError, match=r"a race: .* barrier between them"):
            case(Scheduled(kind, override_mlir=text[: found.start()] + text[found.end() :]))


def test_a_copy_into_a_tile_that_is_still_to_be_read():
    """All steps' copies of a go to one place, though each has its own mbarrier."""
    with pytest.raises(errors.SimulationError, match=r"this writes .* is to fill, before its wait"):
        run_edited("constant 8192 : index", "constant 0 : index", schedule=PREFETCH)


@pytest.mark.parametrize("flipped", [3 << 62, 96 << 32, 1], ids=["swizzle", "stride", "start"])
def test_a_corrupt_descriptor_gives_wrong_numbers(flipped):
    def corrupt(found):
        bits = int(found[1]) ^ flipped
        return f"constant {bits - (bits >> 63 << 64)} : i64"

    assert run_edited(r"constant (\d{19}) : i64", corrupt, count=1).abs().max() > 1


@pytest.mark.parametrize(
    ("position", "value", "problem"),
    [
        (0, 2, "rows as long as its swizzle"),
        (3, (200, 0), "sizes from 1"),
        (3, (200, 137), "overhangs its tensor"),
        (4, (408,), "strides that are multiples of 16"),
        (5, (32, 264), "sides from 1 to 256"),
        (5, (32, 32), "expects 4,096 bytes, but TMA brings 2,048"),
        (8, 3, "rows as long as its swizzle"),
    ],
)
def test_a_corrupt_tensor_map(position, value, problem, monkeypatch):
    arguments = drivers.TensorMap.arguments

    def corrupt(*given):
        return [value if i == position else x for i, x in enumerate(arguments(*given))]

    monkeypatch.setattr(drivers.TensorMap, "arguments", corrupt)
    with pytest.raises(errors.SimulationError, match=problem):
        run(build(gemm(tkl.f16), "sm_90a", SIZES), whole((M, K)), whole((N, K)), shape=(136, 72))


@pytest.mark.parametrize(
    ("mode", "leading", "stride", "shape", "strides"),
    [
        (0, 16, 8, (8, 1, 2, 8, 2), (1, 8, 64, 8, 128)),
        (3, 16, 32, (8, 2, 2, 8, 2), (1, 8, 128, 16, 256)),
        (2, 32, 64, (8, 4, 2, 8, 2), (1, 8, 256, 32, 512)),
    ],
)
def test_descriptors_decode_as_in_the_examples_of_the_ptx_manual(
    mode, leading, stride, shape, strides
):
    """Its MN-major layouts of bf16: three digits of the row, and two of k, the lowest first."""
    rows = shape[0] * shape[1] * shape[2]
    plain = (np.indices(shape).T @ strides).reshape(16, rows).T * 2
    turns = {0: [0], 3: [0, 1], 2: [0, 1, 2, 3]}[mode]  # of each line of 128 bytes
    expected = plain ^ np.take(turns, plain // 128, mode="wrap") * 16
    descriptor = np.array([mode << 62 | stride << 32 | leading << 16], "u8").view("i8")
    assert (formats.matrix_addresses(descriptor, rows, True)[0] == expected).all()
