"""Each mistake raises a named error at the line marked `# here`, with a cure, before any MLIR."""

import math
import re

import pytest
import torch
from helpers import B, K, M, N, build, gemm, gemm_tiling, product

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import errors
from wave_lang._codegen.cpu import target as cpu_target
from wave_lang.kernel.lang.global_symbols import GET_ITER_ARG, THREAD_0
from wave_lang.kernel.wave.compile import wave_compile

SIZES = {M: 128, N: 256, K: 96, B: 2}
HARDWARE = tkw.HardwareConstraint(threads_per_wave=64)
MK, NK, MN = (tkl.Memory[dims, tkl.f32] for dims in [(M, K), (N, K), (M, N)])
i, j = tkw.IndexMapping.iterator(0), tkw.IndexMapping.iterator(1)
MISTAKES = []


def mistake(error, problem):
    def register(function):
        MISTAKES.append(pytest.param(function, error, problem, id=function.__name__))

    return register


def compile_body(body, constraints=None, subs=SIZES, dynamic=()):
    @tkw.wave(constraints)
    def kernel(a: MK, b: NK, c: MN):
        body(a, b, c)

    build(kernel, subs=subs, dynamic=dynamic)


def multiply(a, b, c):
    tkw.write(product(a, b), c)


def zeros(*dims, dtype=tkl.f32):
    return tkl.Register[dims, dtype](0.0)


@mistake(errors.ConstraintError, "K is iterated but has no TilingConstraint")
def no_constraint_on_an_iterated_dim():
    def body(a, b, c):
        @tkw.iterate(K, init_args=[])  # here
        def _():
            tkw.write(0.0, c)

    compile_body(body, [c for c in gemm_tiling() if not isinstance(c, tkw.TilingConstraint)])


@mistake(errors.ConstraintError, "never iterates")
def tiling_without_a_loop():
    constraints = [tkw.TilingConstraint(N, 32)]  # here
    compile_body(lambda a, b, c: tkw.write(0.0, c), constraints)


@mistake(errors.ConstraintError, "only its first tile")
def an_iterated_dim_read_outside_its_loop():
    def body(a, b, c):
        x = tkw.read(a)  # here
        tkw.write(product(a, b) + tkw.sum(x, dim=K), c)

    compile_body(body)


@mistake(errors.MissingSymbolError, "BLOCK_M has no value")
def missing_tile_size():
    constraints = [tkw.WorkgroupConstraint(M, tkl.sym.BLOCK_M, 0)]  # here
    compile_body(multiply, constraints)


@mistake(errors.MissingSymbolError, "B has no value")
def missing_size():
    @tkw.wave()
    def kernel(out: tkl.Memory[B, tkl.f32]):  # here
        tkw.write(0.0, out)

    build(kernel)


@mistake(errors.MissingSymbolError, "address space ADDRESS_SPACE has no value")
def missing_address_space():
    @tkw.wave()
    def kernel(out: tkl.Memory[B, tkl.sym.ADDRESS_SPACE, tkl.f32]):  # here
        tkw.write(0.0, out)

    build(kernel, subs=SIZES)


@mistake(errors.MissingSymbolError, "BLOCK has no value")
def symbolic_tile_in_a_direct_call():
    @tkw.wave([tkw.WorkgroupConstraint(B, tkl.sym.BLOCK, 0)])  # here
    def kernel(out: tkl.Memory[B, tkl.f32]):
        tkw.write(0.0, out)

    kernel(torch.zeros(4))


@mistake(errors.ConstraintError, "24, does not divide its workgroup tile, 64")
def wave_tiles_that_do_not_divide():
    wave = tkw.WaveConstraint(M, 24)  # here
    compile_body(multiply, [tkw.WorkgroupConstraint(M, 64, 0), wave])


@mistake(errors.ConstraintError, "64/3")
def fractional_tile():
    block = tkl.sym.BLOCK
    constraints = [tkw.WorkgroupConstraint(M, block / 3, 0)]  # here
    compile_body(multiply, constraints, {**SIZES, block: 64})


@mistake(errors.ConstraintError, "sized by two")
def two_dims_on_one_axis():
    second = tkw.WorkgroupConstraint(N, 64, 0)  # here
    compile_body(multiply, [tkw.WorkgroupConstraint(M, 64, 0), second])


@mistake(errors.ConstraintError, "workgroup_dim is 7")
def no_such_axis():
    tkw.WorkgroupConstraint(M, 64, 7)  # here


@mistake(errors.ConstraintError, "no WorkgroupConstraint to split")
def waves_without_a_workgroup():
    compile_body(multiply, [tkw.WaveConstraint(M, 32)])  # here


@mistake(errors.ConstraintError, "B is dynamic, but no constraint tiles it")
def dynamic_and_untiled():
    @tkw.wave()
    def kernel(x: tkl.Memory[B, tkl.f32], out: tkl.Memory[tkl.f32]):  # here
        tkw.write(tkw.sum(tkw.read(x), dim=B), out)

    build(kernel, dynamic=[B])


@mistake(errors.ConstraintError, "every program writes its part to the same place")
def a_reduced_dim_shared_among_workgroups():
    def body(a, b, c):
        total = tkw.sum(tkw.read(a), dim=K)  # here
        tkw.write(total * 2, c)

    compile_body(body, [tkw.WorkgroupConstraint(K, 32, 0)])


@mistake(errors.ConstraintError, "cover 128 of the 256 elements")
def too_few_elements_per_thread():
    rows = [tkw.WorkgroupConstraint(M, 1, 1), HARDWARE]
    compile_body(lambda a, b, c: tkw.write(0.0, c, 2), rows)  # here


@mistake(errors.DTypeError, "mma needs operands of one dtype, but got f16 and f32")
def mixed_dtypes_in_mma():
    def body(a, b, c):
        tkw.mma(tkw.cast(tkw.read(a), tkl.f16), tkw.read(b), zeros(M, N))  # here

    compile_body(body)


@mistake(errors.ShapeError, "0 dimensions to contract")
def nothing_to_contract():
    compile_body(lambda a, b, c: tkw.mma(tkw.read(a), tkw.read(b), zeros(M, K)))  # here


@mistake(errors.ShapeError, "K is not among [M, N]")
def writing_an_extra_dimension():
    compile_body(lambda a, b, c: tkw.write(tkw.read(a), c))  # here


@mistake(errors.ShapeError, "along N, but the tile has dimensions [M, K]")
def reducing_a_missing_dimension():
    compile_body(lambda a, b, c: tkw.sum(tkw.read(a), dim=N))  # here


@mistake(errors.ShapeError, "not a reordering")
def permuting_to_other_dimensions():
    compile_body(lambda a, b, c: tkw.permute(tkw.read(a), [N, M]))  # here


@mistake(errors.DTypeError, "write needs a Memory parameter")
def swapped_write():
    compile_body(lambda a, b, c: tkw.write(c, zeros(M, N)))  # here


@mistake(errors.DTypeError, "a is memory, not a tile")
def arithmetic_on_memory():
    compile_body(lambda a, b, c: a * 2)  # here


@mistake(errors.DTypeError, "of type Tensor")
def a_captured_tensor():
    compile_body(lambda a, b, c: tkw.read(a) + torch.ones(3))  # here


@mistake(errors.DTypeError, "0.5 is not a value of i32")
def a_fraction_times_integers():
    compile_body(lambda a, b, c: zeros(M, dtype=tkl.i32) * 0.5)  # here


@mistake(errors.DTypeError, "exp is not defined for i32")
def exp_of_integers():
    compile_body(lambda a, b, c: tkw.exp(zeros(M, dtype=tkl.i32)))  # here


@mistake(errors.DTypeError, "must be i1")
def a_float_condition():
    compile_body(lambda a, b, c: tkw.select(zeros(M), 1.0, 2.0))  # here


@mistake(errors.UnsupportedError, "true or false")
def branching_on_a_tile():
    compile_body(lambda a, b, c: max(tkw.read(a), 0.0))  # here


@mistake(errors.UnsupportedError, "a Python number")
def math_on_a_tile():
    compile_body(lambda a, b, c: math.exp(tkw.read(a)))  # here


@mistake(errors.KernelError, "cannot determine truth value")
def branching_in_apply_expr():
    def body(a, b, c):
        tkw.apply_expr(tkw.self_index(M, tkl.i32), lambda m: max(m, 3))  # here

    compile_body(body)


@mistake(errors.ConstraintError, "does not say how many a wave has")
def naming_a_thread():
    compile_body(lambda a, b, c: tkw.scalar(THREAD_0, tkl.i32))  # here


@mistake(errors.KernelError, "returns 0")
def a_loop_that_returns_nothing():
    compile_body(lambda a, b, c: tkw.iterate(K, [zeros(M)])(lambda acc: None))  # here


@mistake(errors.ShapeError, "begins as f32[M] but is returned as f32[M, K]")
def a_carried_value_that_grows():
    compile_body(lambda a, b, c: tkw.iterate(K, [zeros(M)])(lambda acc: acc + tkw.read(a)))  # here


@mistake(errors.KernelError, "that has ended")
def a_value_that_escapes_its_loop():
    def body(a, b, c):
        inside = []
        tkw.iterate(K, [])(lambda: inside.append(tkw.read(c)))
        tkw.write(inside[0], c)  # here

    compile_body(body)


@mistake(errors.MappingError, "no coordinate for dimension K of a")
def a_mapping_that_misses_a_dimension():
    mapping = tkw.IndexMapping(2, inputs={M: i, N: j}, outputs={M: i, N: j})
    compile_body(lambda a, b, c: tkw.read(a, mapping=mapping))  # here


@mistake(errors.MappingError, "num_iterators is 1")
def too_few_iterators():
    tkw.IndexMapping(1, inputs={M: i, N: j}, outputs={M: i, N: j})  # here


@mistake(errors.MappingError, "dynamic_val(0), but 0 were passed")
def a_missing_dynamic_value():
    mapping = tkw.IndexMapping(2, {M: tkw.IndexMapping.dynamic_val(0), K: j}, {M: i, K: j})
    compile_body(lambda a, b, c: tkw.read(a, mapping=mapping))  # here


@mistake(errors.MappingError, "target has M, which is not an iterator")
def unbound_iterators():
    compile_body(lambda a, b, c: tkw.read(a, source=(M, K), target=(M, K)))  # here


@mistake(errors.ShapeError, "B differs along K, but this write")
def a_symbol_that_differs_along_another_dimension():
    def body(a, b, c):
        tkw.set_symbol(B, tkw.self_index(K, tkl.i32))
        tkw.write(0.0, c, bounds={M: B})  # here

    compile_body(body)


@mistake(errors.KernelError, "needs both a start and a condition")
def half_a_while_loop():
    def body(a, b, c):
        tkw.iterate(B, [], start=0)  # here

    compile_body(body)


@mistake(errors.KernelError, "never changes B")
def an_endless_loop():
    def body(a, b, c):
        tkw.iterate(B, [], start=0, condition=B < 3)(lambda: None)  # here

    compile_body(body)


@mistake(errors.KernelError, "GET_ITER_ARG(1), of 0")
def a_carried_value_that_is_not_there():
    def body(a, b, c):
        tkw.iterate(B, [], start=0, condition=GET_ITER_ARG(1) < 3)(lambda: None)  # here

    compile_body(body)


@mistake(errors.DTypeError, "bitcast cannot make f64 of f32")
def a_widening_bitcast():
    def body(a, b, c):
        tkw.bitcast(tkw.read(a), tkl.f64)  # here

    compile_body(body)


@mistake(errors.DTypeError, "scaled_mma needs floats")
def scales_left_as_bytes():
    def body(a, b, c):
        tkw.scaled_mma(*[zeros(M, K, dtype=tkl.i8)] * 4, zeros(M, N))  # here

    compile_body(body)


@mistake(errors.ConstraintError, "the tile size of (K/32), for a tile of 16 in K, is")
def a_scaled_tile_that_is_not_whole():
    def body(a, b, c):
        tkw.write(tkw.sum(tkw.self_index(K / 32, tkl.f32), dim=K / 32), c)  # here

    compile_body(body, [tkw.WorkgroupConstraint(K, 16, 0)])


@mistake(errors.SignatureError, "which only a tile can hold")
def allocating_four_bits():
    def body(a, b, c):
        tkw.allocate([M], [4], tkl.i4)  # here

    compile_body(body)


@mistake(errors.ShapeError, "but the sizes [4]")
def too_few_sizes_for_an_allocation():
    def body(a, b, c):
        tkw.allocate([M, N], [4], tkl.f32)  # here

    compile_body(body)


@mistake(errors.ConstraintError, "the allocation has the size 0")
def an_empty_allocation():
    def body(a, b, c):
        tkw.write(tkw.read(tkw.allocate([M], [0], tkl.f32)), c)  # here

    compile_body(body)


@mistake(errors.MappingError, "the dim of scatter_add is 2")
def scattering_along_no_axis():
    def body(a, b, c):
        tkw.scatter_add(1.0, zeros(M, dtype=tkl.i32), 2, c)  # here

    compile_body(body)


@mistake(errors.ShapeError, "already has the dimension M")
def topk_into_a_dimension_in_use():
    def body(a, b, c):
        tkw.topk(tkw.read(c), M, N)  # here

    compile_body(body)


@mistake(errors.MappingError, "is in no loop over it")
def keeping_the_steps_of_no_loop():
    def body(a, b, c):
        tkw.debug_log(zeros(M), extra_iteration_dimensions=[(B, K, 2)])  # here

    compile_body(body)


@mistake(errors.ConstraintError, "this works on single threads")
def an_extract():
    def body(a, b, c):
        tkw.extract(zeros(M), [0])  # here

    compile_body(body)


@mistake(errors.KernelError, "pipeline is used outside a schedule")
def a_schedules_word_in_a_kernel():
    def body(a, b, c):
        tkw.pipeline(None)  # here

    compile_body(body)


@mistake(errors.DTypeError, "must be an integer tile")
def setting_a_symbol_to_a_float():
    compile_body(lambda a, b, c: tkw.set_symbol(B, zeros()))  # here


@mistake(errors.KernelError, "a conditional has no results")
def a_conditional_with_a_result():
    compile_body(lambda a, b, c: tkw.conditional(M > 1)(zeros))  # here


@mistake(errors.SignatureError, "x is written, but is declared as input only")
def writing_an_input_buffer():
    @tkw.wave()
    def kernel(x: tkl.InputBuffer[M, tkl.f32]):
        tkw.write(0.0, x)  # here

    build(kernel, subs=SIZES)


@mistake(errors.SignatureError, "parameter x is not annotated")
def no_annotation():
    tkw.wave()(lambda x: None)  # here


@mistake(errors.SignatureError, "must end with a dtype")
def a_torch_dtype():
    return tkl.Memory[M, torch.float32]  # here


@mistake(errors.SignatureError, "parentheses")
def a_bare_decorator():
    tkw.wave(multiply)  # here


@mistake(errors.ShapeError, "dimension M twice")
def a_repeated_dimension():
    @tkw.wave()
    def kernel(out: tkl.Memory[M, M, tkl.f32]):  # here
        tkw.write(0.0, out)

    build(kernel, subs=SIZES)


@mistake(errors.KernelError, "writes nothing")
def no_write():
    @tkw.wave()  # here
    def kernel(x: MN):
        tkw.read(x)

    build(kernel, subs=SIZES)


@mistake(errors.KernelError, "outside a kernel")
def an_operation_outside_a_kernel():
    tkw.scalar(1.0, tkl.f32)  # here


@pytest.mark.parametrize(("function", "error", "problem"), MISTAKES)
def test_mistake(function, error, problem, monkeypatch):
    monkeypatch.setattr(cpu_target, "emit", lambda *_: pytest.fail("MLIR was built"))
    with pytest.raises(error, match=re.escape(problem)) as raised:
        function()
    assert type(raised.value) is error
    place, source, cure = str(raised.value).splitlines()
    assert place.startswith(f"{__file__}:{raised.value.location.line}: ")
    assert source.endswith("# here")
    assert cure.startswith("  Fix: ")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"target": "gfx000"}, "target is 'gfx000'"),
        ({"target_cpu": "z80"}, "target_cpu is 'z80'"),
        ({"backend": "asm"}, "backend is 'asm'"),
        ({"device": "hip"}, "device is 'hip'"),
        ({"use_water_leak_check": True}, "cannot honour"),
        ({"target": "interpreter", "create_vmfb_file": "k.vmfb"}, "interpreter target cannot"),
        ({"run_bench": True, "benchmark_repetitions": 0}, "benchmark_repetitions is 0"),
        ({"dump_binaries": True}, "dump_binaries is True"),
        ({"location_capture_config": 1}, "location_capture_config is 1"),
        ({"print_ir_after": ["nonsense"]}, "no pass 'nonsense'"),
        ({"dynamic": [B]}, "dynamic_symbols has B"),
        ({"subs": {**SIZES, M: "many"}}, "subs gives M the value 'many'"),
    ],
)
def test_bad_option(options, problem):
    with pytest.raises(errors.OptionError, match=problem):
        build(gemm(), **{"subs": SIZES, **options})


def test_swapped_arguments_of_wave_compile():
    with pytest.raises(errors.OptionError, match="the options are of type WaveKernel"):
        wave_compile(gemm(), None)


def test_tiles_too_large_for_memory():
    @tkw.wave()
    def kernel(x: tkl.Memory[N, tkl.f32], out: tkl.Memory[N, tkl.f32]):
        weights = tkw.exp(tkw.read(x))
        tkw.write(weights / tkw.sum(weights, dim=N), out)

    with pytest.raises(errors.ConstraintError, match=r"need 1024 MiB(.|\n)*tile of N"):
        build(kernel, subs={N: 2**28})
