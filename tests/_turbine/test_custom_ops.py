"""Operators written in MLIR, and modules that are launched whole."""

import sys

import pytest
import torch
from helpers import Function, M, N, build, close, compiled, same, softmax
from iree.compiler import ir
from torch.export import Dim

from wave_lang import aot, ops
from wave_lang.dynamo.type_conversion import NativeTypeConverter
from wave_lang.errors import ArgumentError, CompileError, LoadError
from wave_lang.kernel.wave import torch_op
from wave_lang.kernel.wave.utils.compile_utils import get_wave_module_body_asm
from wave_lang.runtime import Launchable
from wave_lang.runtime.op_reg import CustomOp, def_library, impl_helper
from wave_lang.transforms.merger import Merger

register = CustomOp.register(library=def_library("test_custom_ops"))

ADD = """
util.func private @add_{{ factor }}(%x: tensor<?xf32>, %y: tensor<?xf32>, %n: i64)
    -> tensor<?xf32> {
  %sum = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>],
      iterator_types = ["parallel"]} ins(%y : tensor<?xf32>) outs(%x : tensor<?xf32>) {
  ^bb0(%b: f32, %a: f32):
    %factor = arith.constant {{ factor }} : f32
    %shift = arith.sitofp %n : i64 to f32
    %scaled = arith.mulf %b, %factor : f32
    %both = arith.addf %a, %scaled : f32
    %all = arith.addf %both, %shift : f32
    linalg.yield %all : f32
  } -> tensor<?xf32>
  util.return %sum : tensor<?xf32>
}
"""


def test_an_operator_from_a_template(tmp_path):
    (tmp_path / "add.mlir").write_text(ADD, "utf-8-sig")
    templates = impl_helper.JinjaTemplateLoader(__name__, str(tmp_path))

    @register
    class accumulate(CustomOp):
        signature = (
            "accumulate(Tensor(a!) x, Tensor[] ys, SymInt n, Tensor? z=None, *, float factor=2.0)"
            " -> Tensor"
        )

        def select(self, sel):
            sel.return_tensor(sel.arg_tensor(0, inplace_tied=True).t)
            sel.arg_tensor_list(1), sel.arg_int(2), sel.arg_optional_tensor(3), sel.attr_float(4)

        def generate(self, ksel, kb):
            (x, ys, n, z, _), factor = kb.arg_bindings, ksel.arg_descs[4].v
            add = templates.inline_template_function(kb, "add", f"add_{factor}", factor=factor)
            for y in ys:
                (x,) = impl_helper.call_function(add, x, y, n)
            kb.yield_results(kb.arg_value(0) if z is None else z, x)

    def function(x, y):
        x = x + 0
        old = accumulate(x, [y, y], x.shape[0])
        return old, accumulate(x, [y], 1, y, factor=0.5), x

    size = {0: Dim("n")}
    loaded = compiled(Function(function), *torch.randn(2, 3), shapes=(size, size))
    x, y = torch.randn(2, 5)
    for call in (function, loaded):
        close(call(x, y), (x, y, x + 4.5 * y + 11))


def test_an_operator_that_wraps_a_kernels_mlir():
    @register
    class wrapped(CustomOp):
        signature = "wrapped(Tensor x, Tensor out) -> Tensor"

        def select(self, sel):
            x, out = sel.arg_tensor(0), sel.arg_tensor(1)
            for own in (x, out, sel.return_tensor(x.t)):
                own.specialize_dims(1)

        def generate(self, ksel, kb):
            subs = {N: ksel.arg_descs[0].t.shape[1]}
            text = build(softmax(), "cpu", subs, [M], func_name="rows", compile_to_mlir=True).asm
            module = ir.Module.parse(get_wave_module_body_asm(ir.Module.parse(text)))
            merger = Merger(
                module.operation, kb.module_body.owner, target_symbol_table=kb.symbol_table
            )
            merger.merge()
            function = kb.symbol_table[merger.translate_symbol("rows")]
            kb.yield_results(*impl_helper.call_function(function, *kb.arg_bindings))

    def function(x):
        half = x[:, :10].contiguous()
        return wrapped(x, torch.empty_like(x)), wrapped(half, torch.empty_like(half))

    loaded, x = (
        compiled(Function(function), torch.randn(3, 20), shapes=({0: Dim("n")},)),
        torch.randn(70, 20),
    )
    for call in (function, loaded):
        close(call(x), (x.softmax(1), x[:, :10].softmax(1)))


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (lambda kb: None, "yields nothing"),
        (lambda kb: kb.yield_results(), "yields 0 values"),
        (lambda kb: kb.yield_results(kb.constant_index(1)), "yields index"),
        (lambda kb: kb.yield_results(kb.arg_value(0)), r"gives the shape \(2,\)"),
    ],
)
def test_a_wrong_generate_is_named(body, problem):
    @register
    class wrong(CustomOp):
        signature = "wrong_@UNIQUE@(Tensor x) -> Tensor"

        def select(self, sel):
            sel.return_new_tensor([3], sel.arg_tensor(0).t.dtype)

        def generate(self, ksel, kb):
            body(kb)

    with pytest.raises(CompileError, match=problem):
        wrong(torch.ones(2))


def test_irees_own_operators(capfd):
    def function(x):
        ops.iree.trace_tensor("seen", x)
        moved = ops.iree.barrier_on_logical_device(
            "1", ops.iree.transfer_to_logical_device("1", x + 1)
        )
        return ops.iree.compute_barrier_end(ops.iree.compute_barrier_start(moved) * 2)

    x = torch.tensor([1.0, 2.0, 3.0])
    same(compiled(Function(function), x, shapes=({0: Dim("n")},))(x), function(x))
    assert "seen" in capfd.readouterr().err


def test_merging_renames_what_clashes_and_shares_constants():
    def module(first, second):
        return ir.Module.parse(
            f"""util.global private @a = {first} : i32
            util.global private @b = {second} : i32
            util.func @f() -> (i32, i32) {{
              %a = util.global.load @a : i32
              %b = util.global.load @b : i32
              util.return %a, %b : i32, i32
            }}"""
        )

    with ir.Context():
        target = module(1, 2)
        merger = Merger(module(2, 3), target)
        merger.merge()
    names = [merger.translate_symbol(name) for name in "abf"]
    assert names == ["b", "b$1", "f$1"]
    assert Launchable.jit_compile(str(target), entry_point="f$1")() == [2, 3]


def test_native_types():
    with ir.Context() as context:
        kind = ir.Type.parse("!torch.vtensor<[?,2],ui8>")
    found = (NativeTypeConverter(context).torch_type_to_native(kind, x) for x in (True, False))
    assert list(map(str, found)) == ["tensor<?x2xi8>", "tensor<?x2xui8>"]


def test_a_launchable_and_its_file_cache(tmp_path, monkeypatch):
    x = torch.arange(3, dtype=torch.uint8)
    with pytest.raises(LoadError, match="no VMFB"):
        Launchable.from_file_cache_only(tmp_path)(x)
    for step in (1, 2):
        source = str(aot.export(Function(lambda x, n=step: x.flip(0) + n), args=(x,)).mlir_module)
        same(Launchable.jit_compile(source, file_cache_dir=tmp_path)(x), x.flip(0) + step)
    monkeypatch.setitem(sys.modules, "wave_lang._export.pipeline", None)
    cached = Launchable.from_file_cache_only(tmp_path)
    same(cached(x), x.flip(0) + 2)
    with pytest.raises(ArgumentError, match="shape dimension 0 mismatch"):
        cached(x[:2])


def test_a_kernels_operator_is_compiled_from_a_modules_text():
    x, operator = torch.randn(3, 10), torch_op(softmax())
    source = str(aot.export(Function(operator), args=(x,)).mlir_module)
    close(Launchable.jit_compile(source)(x), x.softmax(1))


def test_the_backend_of_torch_compile_trains():
    model, x = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh()), torch.randn(2, 3)
    found = [f(x).sum() for f in (torch.compile(model, backend="iree_turbine"), model)]
    close(*((y, *torch.autograd.grad(y, list(model.parameters()))) for y in found))
