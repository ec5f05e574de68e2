"""Loops under each schedule, simulated."""

import itertools
import re

import pytest
import torch
from helpers import K1, K2, B, K, M, N, attention, build, close, gemm, gemm_tiling, run
from template_cases import CASES, OURS, Library, attend, causal, halves

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import errors
from wave_lang.kernel.lang.global_symbols import MMA_UNITS, READ_GLOBAL_DELAY
from wave_lang.kernel.wave.compile import WaveCompileOptions, wave_compile
from wave_lang.kernel.wave.schedules import gemm_two_pp_cluster
from wave_lang.kernel.wave.scheduling.schedule import SchedulingType
from wave_lang.kernel.wave.utils.general_utils import get_default_scheduling_params
from wave_lang.kernel.wave.wave_schedule import wave_schedule

AUTOMATIC = [kind for kind in SchedulingType if kind != SchedulingType.MANUAL]
on_each_target = pytest.mark.parametrize("target", ["gfx942", "gfx950", "sm_80"])
SIZES = {M: 70, N: 40, K: 200}


def check_gemm(kernel, depth=200):
    a, b = halves((70, depth), (40, depth))
    close(run(kernel, a, b, shape=(70, 40)), a.float() @ b.float().T)


@on_each_target
@pytest.mark.parametrize("copies", [None, 3])
@pytest.mark.parametrize("kind", AUTOMATIC)
@pytest.mark.sampled(5)
def test_gemm_of_any_number_of_steps(kind, copies, target):
    options = {"schedule": kind, "multi_buffer_count": copies, "use_global_to_shared": True}
    kernel = build(
        gemm(tkl.f16), target, SIZES, [K], use_scheduling_barriers=bool(copies), **options
    )
    for depth in (0, 8, 40, 96, 200, 203):
        check_gemm(kernel, depth)


@on_each_target
@pytest.mark.parametrize("kind", AUTOMATIC)
@pytest.mark.sampled(5)
def test_attention(kind, target):
    sizes = {B: 1, M: 100, N: 32, K1: 32}
    options = {"schedule": kind, "use_global_to_shared": True}
    kernel = build(attention(tkl.f16, causal=True), target, sizes, [K2], **options)
    for keys in (5, 300):
        q, k, v = halves((1, 100, 32), (1, keys, 32), (1, keys, 32))
        close(run(kernel, q, k, v, shape=q.shape), attend(q, k, v, seen=causal(100, keys)), 2e-3)


@pytest.mark.parametrize("target", ["gfx1201", "sm_90"])
@pytest.mark.parametrize("kind", AUTOMATIC[1:])
@pytest.mark.sampled(8)
def test_gathers_run_ahead_with_their_indices(kind, target):
    class Scheduled(Library):
        def compile(self, options, kernel, schedule=None):
            options.schedule = kind
            return super().compile(options, kernel)

    CASES["paged_decode_attention.get_paged_decode_attention_kernels grouped"](
        Scheduled(OURS, target)
    )


@pytest.mark.parametrize("target", ["gfx942", "sm_80"])
@pytest.mark.parametrize("kind", AUTOMATIC[1:])
def test_a_symbol_that_is_set_in_the_loop_runs_ahead_too(kind, target):
    row, i = tkl.sym.ROW, tkw.IndexMapping.iterator(0)
    constraints = [tkw.WorkgroupConstraint(N, 64, 0), tkw.TilingConstraint(K, 1)]

    @tkw.wave(constraints)
    def bag(
        ids: tkl.Memory[K, tkl.i32], table: tkl.Memory[M, N, tkl.f32], out: tkl.Memory[N, tkl.f32]
    ):
        @tkw.iterate(K, init_args=[tkl.Register[N, tkl.f32](0.0)])
        def total(so_far):
            tkw.set_symbol(row, tkw.read(ids))
            found = tkw.read(table, mapping=tkw.IndexMapping(1, {M: row, N: i}, {N: i}))
            return so_far + found * tkw.scalar(row, tkl.f32)

        tkw.write(total, out)

    ids, table = torch.randint(9, (7,), dtype=torch.int32), torch.randn(9, 70)
    kernel = build(bag, target, {M: 9, N: 70, K: 7}, schedule=kind)
    assert "i+1" in str(kernel.report())
    close(run(kernel, ids, table, shape=70), ids.float() @ table[ids])


def dumped(path, **options):
    build(gemm(tkl.f16), "gfx942", dump_schedule=path, **{"subs": SIZES, **options})
    return [line for line in path.read_text().splitlines() if not line.startswith("#")]


def stages(lines):
    return {line.split()[1].split(".")[0]: int(line[0]) for line in lines[1:]}


def test_the_stages_of_each_policy(tmp_path):
    path = tmp_path / "schedule"
    found = stages(dumped(path, schedule=SchedulingType.PREFETCH))
    assert found == {"read": 0, "stage": 0, "fetch": 1, "multiply": 1}
    found = stages(dumped(path, schedule=SchedulingType.FOUR_STAGE))
    assert found == {"read": 0, "stage": 1, "fetch": 2, "multiply": 3}


def test_modulo_scheduling_follows_the_costs(tmp_path):
    def lead(costs):
        found = stages(dumped(tmp_path / "s", schedule=SchedulingType.MODULO, subs=SIZES | costs))
        return found["multiply"] - found["read"]

    quick = get_default_scheduling_params() | {MMA_UNITS: 1}
    assert lead(quick) < lead(quick | {READ_GLOBAL_DELAY: 100})
    with pytest.raises(errors.OptionError, match="MMA_UNITS the value 0"):
        lead({MMA_UNITS: 0})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_edited_schedule_is_what_runs(tmp_path, encoding):
    head, *lines = dumped(tmp_path / "first", schedule=SchedulingType.PREFETCH)
    lines = [f"{0 if ' read.' in line else 2}{line[1:]}" for line in lines]
    lines.sort(key=lambda line: int(line.split()[1].split(".")[1]))
    (tmp_path / "edited").write_text("\r\n".join([head, "", *lines]), encoding)
    assert dumped(tmp_path / "second", override_schedule=tmp_path / "edited") == [head, *lines]
    check_gemm(build(gemm(tkl.f16), "gfx942", SIZES, override_schedule=tmp_path / "edited"))


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("0 read.0", "1 read.0", r"schedule:\d+: stage.\d comes before read.0"),
        ("1 multiply", "0 multiply", "cannot run ahead"),
        ("0 read.0", "0 read.9", "schedule:2: read.9 is repeated, or is not in this loop"),
        ("0 read.0", "# 0 read.0", "read.0 is missing"),
        ("0 read.0", "soon read.0", "schedule:2: 'soon read.0 a' is neither"),
        ("over K", "over N", "has no loop 0 over N"),
    ],
)
def test_a_wrong_schedule_file_is_refused(tmp_path, old, new, problem):
    path = tmp_path / "schedule"
    path.write_text("\n".join(dumped(path, schedule=SchedulingType.PREFETCH)).replace(old, new))
    with pytest.raises(errors.OptionError, match=problem):
        build(gemm(tkl.f16), "gfx942", SIZES, override_schedule=path)


def tagged_gemm(target, schedule, **more):
    kernel, options = gemm_two_pp_cluster.get_tagged_gemm((70, 40, 200))
    options.target, options.simulate = target, True
    vars(options).update(more)
    return wave_compile(options, kernel, schedule)


@on_each_target
def test_the_librarys_manual_schedule(target):
    kernel = tagged_gemm(target, gemm_two_pp_cluster.get_two_pp_cluster_schedule())
    assert "i+1" in str(kernel.report())
    check_gemm(kernel)


def ping_pong(target="gfx942", **more):
    return tagged_gemm(target, gemm_two_pp_cluster.get_two_pp_cluster_schedule(), **more)


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_staggered_waves_multiply_between_barriers(target):
    kernel = ping_pong(target)
    words = re.findall(r"s_barrier|v_mfma|ds_read|ds_write", kernel.isa)
    step = "ds_read s_barrier v_mfma s_barrier ds_write s_barrier v_mfma s_barrier"
    assert step in " ".join(word for word, _ in itertools.groupby(words))
    assert kernel.report().shared_bytes == (128 + 256) * 64 * 2 and not kernel.report().spills
    assert "readfirstlane" in kernel.asm and "readfirstlane" not in ping_pong("sm_80").asm
    check_gemm(ping_pong(target, use_global_to_shared=True, multi_buffer_count=1))


def test_a_staggered_loop_needs_each_of_its_barriers():
    barriers = list(re.finditer(r".*gpu.barrier.*\n", text := ping_pong().asm))
    assert len(barriers) == 7  # all waves and the late ones before it, and the early ones after
    for found in barriers:
        with pytest.raises(errors.SimulationError, match=r"a race|a divergent barrier"):
            check_gemm(ping_pong(override_mlir=text[: found.start()] + text[found.end() :]))


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_any_tagged_loop_may_be_staggered(target):
    @tkw.wave(gemm_tiling())
    def kernel(
        a: tkl.Memory[M, K, tkl.f16], b: tkl.Memory[N, K, tkl.f16], c: tkl.Memory[M, N, tkl.f32]
    ):
        @tkw.iterate(K, init_args=[tkl.Register[M, N, tkl.f32](0.0)], tag="loop")
        def total(acc):
            left, right = tkw.read(a), tkw.read(b)
            once = tkw.mma(left, right, tkl.Register[M, N, tkl.f32](0.0))
            return tkw.mma(left, right, acc + tkw.max(once, dim=N, block=True) * 0.0 + once) - once

        tkw.write(total, c)

    schedule = wave_schedule()(lambda: tkw.stagger(tkw.get_node_by_tag("loop")))
    options = WaveCompileOptions(
        subs=SIZES, target=target, simulate=True, schedule=SchedulingType.MANUAL
    )
    check_gemm(built := wave_compile(options, kernel, schedule))
    assert "readfirstlane" in built.asm


def test_clusters_give_the_order(tmp_path):
    @wave_schedule()
    def schedule():
        a, b = (tkw.get_node_by_tag(tag) for tag in ("read_a", "read_b"))
        mma, _ = tkw.partition_by_dim(tkw.get_node_by_tag("mma"), K, 2)
        first = tkw.cluster([b, tkw.SchedulingBarrier([]), a, tkw.WorkgroupBarrier()])
        second = tkw.cluster([tkw.SetWavePrio(1), mma, tkw.SetWavePrio(0)])
        tkw.reorder_graph(tkw.get_node_by_tag("k_loop"), [first, second])

    kernel = tagged_gemm("gfx942", schedule, dump_schedule=tmp_path / "s")
    tags = [line.split()[-1] for line in (tmp_path / "s").read_text().splitlines()[3:]]
    assert tags == ["[read_b]"] * 3 + ["[read_a]"] * 3 + ["[mma]"]
    assert "s_setprio 1" in kernel.isa
    check_gemm(kernel)


@pytest.mark.parametrize(
    ("loop", "early", "late", "problem"),
    [
        ("k_loop", "read_c", "mma", "no operation with the tag 'read_c'"),
        ("mma", "read_a", "mma", "'mma' is not the tag of a counted loop"),
    ],
)
def test_a_wrong_manual_schedule_is_refused_at_its_line(loop, early, late, problem):
    @wave_schedule()
    def schedule():
        with tkw.pipeline(tkw.get_node_by_tag(loop)) as pipeline:
            pipeline.set_stage([(tkw.get_node_by_tag(early),)])
            pipeline.set_stage([(tkw.get_node_by_tag(late),)])

    with pytest.raises(errors.KernelError, match=problem) as caught:
        tagged_gemm("gfx942", schedule)
    assert "get_node_by_tag" in caught.value.location.source
