"""Products of i8 and bf16 by dot instructions. Where the host lacks one, plain code stands in."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from helpers import K1, TORCH, B, K, M, N, build, gemm, gemm_tiling, run, same, unverified

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import aot
from wave_lang._codegen import targets
from wave_lang._codegen.cpu import dot_instructions
from wave_lang._codegen.cpu import target as cpu_target
from wave_lang._codegen.cpu.machine import machine_for
from wave_lang._codegen.mlir.requirements import read_requirements
from wave_lang._library import blocks, hadamard, input_rounding, quantised
from wave_lang._library.formula import Input, Inputs
from wave_lang._library.terms import Operand, Term, product
from wave_lang._runtime import host
from wave_lang.errors import LoadError
from wave_lang.kernel.wave.compile import WaveCompileOptions, load_kernel, wave_compile

EVERY = frozenset(["avx512_vnni", "avx512_bf16", "avx_vnni", "sse4a"])
TOTAL = {tkl.i8: tkl.i32, tkl.bf16: tkl.f32}


def stand_in(code, dot, total, first, second):
    for shift in range(0, 32, dot.operand.bitwidth()):
        a, b = (code.op("arith.shli", x, shift) for x in (first, second))
        if dot.is_biased:
            product = code.op(
                "arith.muli", code.op("arith.shrui", a, 24), code.op("arith.shrsi", b, 24)
            )
            total = code.op("arith.addi", total, product)
        else:
            a, b = (
                code.convert("bitcast", code.op("arith.andi", x, -0x10000), "f32") for x in (a, b)
            )
            total = code.op("arith.addf", total, code.op("arith.mulf", a, b))
    return total


@pytest.fixture(
    params=[("x86-64-v4", tkl.i8), ("x86-64-v4", tkl.bf16), ("x86-64-v3", tkl.i8)], ids=str
)
def dtype(request, monkeypatch):
    cpu, dtype = request.param
    machine = replace(machine_for(cpu), dots=dot_instructions.dots_of(cpu, EVERY))
    if host.missing_features(cpu, [machine.dot_for(dtype).feature]):
        machine = replace(machine, cpu=host.best_cpu())
        monkeypatch.setattr(dot_instructions, "accumulate", stand_in)
    monkeypatch.setattr(targets, "machine_for", lambda name: machine)
    monkeypatch.setattr(cpu_target, "machine_for", lambda _, n: replace(machine, scratch_bytes=n))
    return dtype


def numbers(dtype, *shape):
    most = 128 if dtype == tkl.i8 else 16
    return torch.randint(-most, most, shape).to(TORCH[dtype])


def check(kernel, a, b, expected, dtype):
    total = TORCH[TOTAL[dtype]]
    same(run(kernel, a, b, shape=expected.shape, dtype=total), expected.to(total))


def test_every_ragged_end(dtype):
    kernel = build(gemm(dtype, TOTAL[dtype]), "cpu", dynamic=[M, N, K])
    assert "packwords" in kernel.asm
    for m, n, k in [(1, 1, 1), (17, 33, 0), (9, 530, 2601), *((7, k + 1, k) for k in range(70))]:
        a, b = numbers(dtype, m, k), numbers(dtype, n, k)
        check(kernel, a, b, a.double() @ b.double().T, dtype)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("left", "right"), list(itertools.product([(M, K), (K, M)], [(N, K), (K, N)]))
)
def test_factors_in_any_order(left, right, dtype):
    @tkw.wave(gemm_tiling())
    def kernel(
        a: tkl.Memory[left, dtype], b: tkl.Memory[right, dtype], c: tkl.Memory[M, N, TOTAL[dtype]]
    ):
        @tkw.iterate(K, init_args=[tkl.Register[M, N, TOTAL[dtype]](3)])
        def total(acc):
            return tkw.mma(tkw.read(a), tkw.read(b), acc)

        tkw.write(total, c)

    a, b = numbers(dtype, 37, 1101), numbers(dtype, 83, 1101)
    expected = a.double() @ b.double().T + 3
    a, b = (x if dims[1] == K else x.T.contiguous() for x, dims in ((a, left), (b, right)))
    check(build(kernel, "cpu", dynamic=[M, N, K]), a, b, expected, dtype)


@pytest.mark.sampled(4)
def test_computed_factors_whose_padding_is_not_zero(dtype):
    total = TOTAL[dtype]
    tiling = [*gemm_tiling(), tkw.WorkgroupConstraint(B, 1, 2)]

    @tkw.wave(tiling)
    def chain(
        a: tkl.Memory[B, M, K1, dtype],
        b: tkl.Memory[B, K, K1, dtype],
        c: tkl.Memory[B, M, N, total],
    ):
        @tkw.iterate(K, init_args=[tkl.Register[B, M, N, total](0)])
        def result(acc):
            scores = tkw.mma(tkw.read(a) + 1, tkw.read(b) + 1, tkl.Register[B, M, K, total](0))
            first = tkw.cast(tkw.maximum(tkw.minimum(scores, 9), -9), dtype)
            second = tkw.cast(tkw.self_index(N, tkl.i32) + tkw.self_index(K, tkl.i32), dtype)
            return tkw.mma(first, second, acc)

        tkw.write(result, c)

    sizes = {B: 2, M: 21, N: 19, K: 71, K1: 13}
    a, b = numbers(dtype, 2, 21, 13), numbers(dtype, 2, 71, 13)
    expected = run(build(chain, "interpreter", sizes), a, b, shape=(2, 21, 19), dtype=TORCH[total])
    kernel = build(chain, "cpu", sizes)
    assert kernel.asm.count("packwords") == 4
    check(kernel, a, b, expected, dtype)


@pytest.mark.parametrize("dtype", [("x86-64-v4", x) for x in TOTAL], indirect=True, ids=str)
def test_a_constant_weight_is_stored_in_panels_and_takes_the_instruction(
    dtype, monkeypatch, tmp_path
):
    monkeypatch.setenv("WAVE_CACHE_DIR", str(tmp_path))
    op, weight, taken = tkw.torch_op(gemm(dtype, TOTAL[dtype])), numbers(dtype, 150, 1101), []
    accumulate = dot_instructions.accumulate
    monkeypatch.setattr(
        dot_instructions, "accumulate", lambda *x: taken.append(1) or accumulate(*x)
    )

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", weight)

        def forward(self, x):
            return op(x, self.weight)

    x, rows = numbers(dtype, 37, 1101), ({0: torch.export.Dim.DYNAMIC},)
    loaded = unverified(aot.export(Model(), args=(x,), dynamic_shapes=rows))
    assert taken
    for own in (x, x[:1]):
        same(loaded(own), (own.double() @ weight.double().T).to(TORCH[TOTAL[dtype]]))


def test_an_infinity_stays_in_its_own_row():
    a, b = torch.ones(5, 7, dtype=torch.bfloat16), torch.ones(20, 7, dtype=torch.bfloat16)
    a[2, 0] = b[3, 0] = math.inf
    check(gemm(tkl.bf16), a, b, a.double() @ b.double().T, tkl.bf16)


def test_files_ask_for_just_the_features_that_they_use(tmp_path, monkeypatch):
    source, (a, b) = gemm(tkl.i8, tkl.i32), numbers(tkl.i8, 2, 24, 40)
    op, expected = tkw.torch_op(source), a.double() @ b.double().T

    class Model(torch.nn.Module):
        def forward(self, a, b):
            return op(a, b)

    kernel = build(source, "cpu", {M: 24, N: 24, K: 40})
    kernel.save(tmp_path / "kernel")
    check(load_kernel(tmp_path / "kernel"), a, b, expected, tkl.i8)
    build(source, "cpu", {M: 24, N: 24, K: 40}, override_mlir=kernel.asm).save(tmp_path / "edited")
    exported = aot.export(Model(), args=(a, b))
    exported.compile(tmp_path / "host.vmfb")
    exported.compile(tmp_path / "plain.vmfb", target_cpu=host.best_cpu())
    same(aot.load(tmp_path / "host.vmfb")(a, b), expected.int())

    used, fewer = read_requirements(kernel.asm).features, host.features() - EVERY
    monkeypatch.setattr(host, "features", lambda: fewer)
    same(aot.load(tmp_path / "plain.vmfb")(a, b), expected.int())
    for feature in used:
        for name in ("kernel", "edited"):
            with pytest.raises(LoadError, match=f"lacks {feature}"):
                load_kernel(tmp_path / name)
    if "avx512_vnni" in used:
        with pytest.raises(LoadError, match="lacks avx512_vnni"):
            aot.load(tmp_path / "host.vmfb")


def compiled(operator, target, **sizes):
    is_gpu = target not in ("cpu", "interpreter")
    options = WaveCompileOptions(subs={**sizes, **operator.subs}, target=target, simulate=is_gpu)
    return wave_compile(options, operator._kernel)


def rounding_of(dtype, depth, form):
    inputs, own = Inputs((Input(dtype, ("M", "K")),)), Term.of(Operand(0), (), dtype)
    return input_rounding.rounding_operator(inputs, own, depth, form.bits, form.is_rotated)


def product_of(rounded, levels, form, target):
    linear = quantised.QuantisedLinear(Inputs(()), product(), form, 1, (37, 70), tkl.i32)
    words = blocks.words_of(blocks.as_blocks(levels), form.bits).contiguous()
    sizes = {"M": len(rounded), "G": 3, "W": 10, "P": 3, "L": 16, "I0": form.bits}
    kernel = compiled(quantised.quantised_operator(linear), target, **sizes)
    kernel(rounded, words, torch.ones(3, 3, 16), out := torch.empty(len(rounded), 37))
    return out


def multiplies_blocks_exactly(bits, target):
    half, form = 2 ** (bits - 1), quantised.Format(bits, tkl.f32)
    levels = torch.randint(-half, half, (37, 70))
    x = torch.randint(-128, 128, (7, 70), dtype=torch.int8)
    levels[0], levels[1], x[0], x[1] = -half, half - 1, -128, 127
    found = product_of(rounding_of(tkl.i8, 70, form).run(x), levels, form, target)
    assert found.equal(x.float() @ levels.float().T)


def test_a_rotated_input_leaves_headroom_for_any_weight(any_target):
    form, x = quantised.Format(8, tkl.f32, is_rotated=True), torch.randn(200, 96)
    x[:32, :32], x[32], x[33], x[34] = torch.eye(32) * 1e4, 1, 0, 1e-38
    x[35:67, :32] = -x[:32, :32]
    rounding, rounded = rounding_of(tkl.f32, 96, form), torch.empty(200, 3, 10, dtype=torch.int32)
    compiled(rounding, any_target, M=200, K=96)(x, rounded)
    wide = input_rounding.unrounded(rounded)
    restored = (wide.unflatten(1, (3, 32)) @ hadamard.rotation(x.device).T).flatten(1)
    assert ((restored - x).norm(dim=1) <= 0.02 * x.norm(dim=1) + 1e-36).all()
    levels = torch.randint(-128, 128, (37, 96))
    levels[0], levels[1] = 127, -128
    error = product_of(rounded, levels, form, any_target) - wide.double() @ levels.double().T
    assert (error.abs().amax(1) <= 1e-3 * wide.norm(dim=1) + 1e-30).all()


@pytest.mark.parametrize("bits", [4, 6, 8])
def test_a_product_of_blocks_is_exact_at_the_extremes(bits, any_target):
    multiplies_blocks_exactly(bits, any_target)


@pytest.mark.parametrize("bits", [4, 6, 8])
@pytest.mark.parametrize("dtype", [("x86-64-v4", tkl.i8)], indirect=True)
def test_a_product_of_blocks_by_vnni(bits, dtype):
    multiplies_blocks_exactly(bits, "cpu")


def test_blocks_compile_for_avx512_with_vnni_and_without():
    exported = aot.export(torch.nn.Linear(64, 64), args=(torch.ones(5, 64),), weight_format="int8")
    compiled = exported.compile(None, target_cpu=["x86-64-v4"], verify=False)
    assert b"avx512_vnni" in bytes(compiled.map_memory())
