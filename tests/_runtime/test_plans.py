"""A plan means what IREE's bytecode does, and a file that has one needs neither that nor IREE."""

import io
import itertools
import math
import struct
import zipfile
import zlib

import iree.runtime as rt
import numpy as np
import pytest
import torch
from helpers import DATA, close, output_of, python
from torch import nn

from wave_lang import aot
from wave_lang._codegen.iree_compile import vmfb_of
from wave_lang._runtime import _native, cpu_program, host, vm, vmfb
from wave_lang._runtime.bytecode import instructions
from wave_lang._runtime.contents import translated
from wave_lang.errors import LoadError

VALUES = {
    "i32": [1, 7, -3, 200, 40_000, 2**31 - 1],
    "i64": [1, 7, -3, 33, 5 << 33, -(2**62)],
    "f32": [0.5, 2.5, -1.25, 100.0, math.nan],
    "f64": [0.5, 2.5, -1.25, 1e-3, math.nan],
}


def operations():
    """Each of the VM's arithmetic, as its text, its operands' types and its result's."""

    def of(names, kind, count, result=None, types=None):
        for name in names.split():
            spelled = name.replace("%", kind) if "%" in name else f"{name}.{kind}"
            operands = ", ".join(f"%a{i}" for i in range(count))
            yield f"vm.{spelled} {operands} : {kind}", types or [kind] * count, result or kind

    for kind in VALUES:
        yield from of("add sub mul", kind, 2)
        yield from of("fma", kind, 3)
        yield from of("abs", kind, 1)
        yield from of("select", kind, 3, types=["i32", kind, kind])
    for kind in ("i32", "f32"):  # IREE's own drops the upper half of a wider one
        yield f"vm.switch.{kind} %a0[%a1, %a2] else %a1 : {kind}", ["i32", kind, kind], kind
    for kind in ("i32", "i64"):
        yield from of("div.%.s div.%.u rem.%.s rem.%.u and or xor", kind, 2)
        yield from of("min.%.s min.%.u max.%.s max.%.u", kind, 2)
        yield from of("not ctlz", kind, 1)
        yield from of("shl shr.%.s shr.%.u", kind, 2, types=[kind, "i32"])
        yield from of("cmp.eq cmp.ne cmp.lt.%.s cmp.lt.%.u", kind, 2, "i32")
        yield from of("cmp.nz", kind, 1, "i32")
    for kind in ("f32", "f64"):
        yield from of("div rem atan2 pow min max", kind, 2)
        yield from of("neg ceil floor round round.%.even atan cos sin exp exp2 expm1", kind, 1)
        yield from of("log log10 log1p log2 rsqrt sqrt tanh erf", kind, 1)
        tests = (f"cmp.{test}.%.{nan}" for test in ("eq", "ne", "lt", "lte") for nan in "ou")
        yield from of(" ".join(tests), kind, 2, "i32")
        yield from of("cmp.nan", kind, 1, "i32")
    for sign, whole in itertools.product("su", ("i32", "i64")):  # the compiler has none for f64
        yield f"vm.cast.{sign}{whole}.f32 %a0 : {whole} -> f32", [whole], "f32"
        yield f"vm.cast.f32.{sign}{whole} %a0 : f32 -> {whole}", ["f32"], whole
    changes = "trunc.i32.i8 trunc.i32.i16 trunc.i64.i32 trunc.f64.f32 ext.f32.f64"
    changes += " bitcast.i32.f32 bitcast.f32.i32 bitcast.i64.f64 bitcast.f64.i64"
    changes += "".join(
        f" ext.{x}.{sign}" for x in ("i8.i32", "i16.i32", "i32.i64") for sign in "su"
    )
    for name in changes.split():
        source, result = (x if x in VALUES else "i32" for x in name.split(".")[1:3])
        yield f"vm.{name} %a0 : {source} -> {result}", [source], result


BRANCHES = """
vm.func private @swap(%a: i32, %b: i64, %c: f64) -> (f64, i64, i32)
    attributes {inlining_policy = #util.inline.never} {
  vm.return %c, %b, %a : f64, i64, i32
}
vm.export @branches
vm.func @branches(%case: i32, %a: i64, %b: i64) -> i64 {
  %half = vm.const.f64 0.5
  vm.br_table %case {
    default: ^mix(%a, %b : i64, i64), 0: ^mix(%b, %a : i64, i64), 1: ^loop(%a, %b : i64, i64)
  }
^loop(%x: i64, %y: i64):
  %one = vm.const.i64 1
  %less = vm.shr.i64.u %x, %case : i64
  %more = vm.cmp.lt.i64.u %one, %less : i64
  vm.cond_br %more, ^loop(%less, %x : i64, i64), ^mix(%y, %x : i64, i64)
^mix(%p: i64, %q: i64):
  %r:3 = vm.call @swap(%case, %p, %half) : (i32, i64, f64) -> (f64, i64, i32)
  %difference = vm.sub.i64 %r#1, %q : i64
  vm.return %difference : i64
}
"""


def test_each_step_on_numbers_gives_what_irees_vm_does():
    functions, text = {"branches": (["i32", "i64", "i64"], "i64")}, BRANCHES
    operations_by_name = {}
    for number, (operation, types, result) in enumerate(operations()):
        parameters = ", ".join(f"%a{i}: {kind}" for i, kind in enumerate(types))
        text += f"vm.export @f{number}\nvm.func @f{number}({parameters}) -> {result} {{\n"
        text += f"%r = {operation}\nvm.return %r : {result}\n}}\n"
        functions[f"f{number}"], operations_by_name[f"f{number}"] = (types, result), operation
    flags = ["--compile-mode=vm", "--iree-vm-target-extension-f64"]
    data = vmfb_of(f"vm.module @module {{{text}}}", flags, "it")
    plan, segments = translated(vmfb.read(data, "it"), "it")
    module, program = vm.open_module(data), _native.Program(plan, tuple(segments), {}, print)
    context = rt.VmContext(vm.instance(), [module])
    for name, (types, result) in functions.items():
        inputs, outputs = (
            [cpu_program._native_leaf({"scalar": x}) for x in own] for own in (types, [result])
        )
        entry = _native.Entry(program, plan.exports[name], inputs, outputs, [], False, 1, 1)
        for values in itertools.product(*([0] * (name == "branches") + VALUES[x] for x in types)):
            if "cast.f32" in operations_by_name.get(name, "") and not values[0] >= 0:
                continue  # it may be out of the integer's range
            given, found = rt.VmVariantList(3), rt.VmVariantList(1)
            for x in values:
                (given.push_float if isinstance(x, float) else given.push_int)(x)
            context.invoke(module.lookup_function(name), given, found)
            (ours,), expected = entry.call(values, None, None, None, None), found.get_variant(0)
            is_close = result[0] == "f" and ours == pytest.approx(expected, rel=1e-6, nan_ok=True)
            assert ours == expected or is_close, (operations_by_name.get(name), values)
    known = {name for table in instructions.INSTRUCTIONS.values() for name, _ in table.values()}
    assert {x.partition(".")[0] for x in known - set(plan.steps) if "ref" not in x} <= {
        *("global", "const", "cast", "switch", "null", "segment", "list")
    }


def with_member(data, name, change):
    """The checksum still holds."""
    old = zipfile.ZipFile(io.BytesIO(data)).read(name)
    sums = (zlib.crc32(x).to_bytes(4, "little") for x in (old, change(old)))
    return data.replace(old, change(old)).replace(*sums)


def test_a_new_file_runs_with_no_bytecode_and_no_iree(tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 300), nn.Softplus()), torch.randn(3, 8)
    data = bytes(aot.export(model, args=(x,)).compile(None).map_memory())
    (tmp_path / "model.vmfb").write_bytes(
        with_member(data, "module.fb", lambda old: bytes(len(old)))
    )
    np.save(tmp_path / "x.npy", x)
    script = """
        import os, sys
        sys.modules.update(iree=None, torch=None)
        sys.modules["wave_lang._runtime.bytecode"] = None
        import numpy as np
        from wave_lang import aot

        os.chdir(sys.argv[1])
        np.save("y.npy", aot.load("model.vmfb")(np.load("x.npy")))
    """
    output_of(python(script, tmp_path))
    close(torch.from_numpy(np.load(tmp_path / "y.npy")), model(x))
    newer = with_member(data, "wave_lang.plans.json", lambda old: old.replace(b"1", b"2", 1))
    with pytest.raises(LoadError, match=r"plans of format 2.*\s.*upgrade"):
        aot.load(newer)


@pytest.mark.skipif(host.missing_features("x86-64-v2"), reason="the file is for x86")
@pytest.mark.parametrize(("major", "problem"), [(16, "too new for .* intact"), (18, "too old for")])
def test_a_file_of_another_release_of_iree_is_not_called_damaged(major, problem):
    own, other = (struct.pack("<HH", 0, x) for x in (instructions.VERSION[0], major))
    data = (DATA / "format-1.vmfb").read_bytes()
    with pytest.raises(LoadError, match=f"this runtime is {problem}"):
        aot.load(with_member(data, "module.fb", lambda old: old.replace(own, other, 1)))


@pytest.mark.skipif(host.missing_features("x86-64-v2"), reason="the file is for x86")
def test_what_has_no_step_goes_to_irees_runtime_with_a_warning(monkeypatch, caplog):
    monkeypatch.delitem(instructions.IMPORTS, "hal.buffer.assert")
    loaded = aot.load((DATA / "format-3.vmfb").read_bytes(), parameters=DATA / "format-1.irpa")
    assert "a call of hal.buffer.assert, so IREE's own runtime runs it" in caplog.text
    for model in (loaded, loaded.session()):
        assert [model.step(np.ones(2, "f4")).tolist() for _ in "ab"] == [[1, 5], [2, 6]]


def test_format_5_still_opens():
    """The file is never made again. Its plans are for x86-64-v2 and -v3, and for Arm."""
    loaded, x = aot.load(DATA / "format-5.vmfb"), np.eye(3, 40, dtype="f4")
    weight = np.arange(800).reshape(20, 40) % 11
    for calls in (1, 2):
        assert (loaded(x)["y"] == weight.T[:3] * calls).all()
