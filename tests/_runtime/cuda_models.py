"""Exported models on IREE's CUDA driver, over `cuda_driver.c`. They need a process of their own.

A kernel that uses only its thread's place runs, as the optimised LLVM IR that became its PTX.
"""

import ctypes
import functools
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding as llvm
import pytest
import torch
from helpers import Function, M, N, adder, close
from llvm_threads import _for_host
from torch import nn
from torch.export import Dim

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import aot
from wave_lang._files import scratch_folder
from wave_lang.errors import LaunchError

REGISTERS = {
    f"nvvm.read.ptx.sreg.{x}.x": i for i, x in enumerate(["tid", "ctaid", "ntid", "nctaid"])
}
ROWS, ENGINES = {0: Dim("rows", min=0, max=1 << 30)}, []


@functools.cache
def driver():
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    library = ctypes.CDLL("libcuda.so")
    llvm.add_symbol("host", ctypes.cast(library.read_register, ctypes.c_void_p).value)
    return library


def define_kernels(path):
    library, text = driver(), path.read_text()
    kernels = {
        name: re.findall(r"(?:^|, )(ptr(?: addrspace\(1\))?|i32) ", parameters)
        for name, parameters in re.findall(r"ptx_kernel void @(\w+)\((.*%\w+)\)", text)
    }
    is_plain = "ex2" not in text
    text, intrinsics = _for_host(text)
    numbers, engine = [REGISTERS.get(name) for name, _ in intrinsics], None
    if is_plain and None not in numbers[:-1]:  # the last is ex2
        text = re.sub(
            r"(?<=call void @host\(i32 )\d+", lambda x: str(numbers[int(x[0])] or 0), text
        )
        for name, kinds in kernels.items():
            text += f"\ndefine void @launch_{name}(ptr %all) {{\n"
            for i, kind in enumerate(kinds):
                text += f"%at{i} = getelementptr ptr, ptr %all, i32 {i}\n"
                text += f"%p{i} = load ptr, ptr %at{i}\n%x{i} = load {kind}, ptr %p{i}\n"
            passed = ", ".join(f"{kind} %x{i}" for i, kind in enumerate(kinds))
            text += f"call void @{name}({passed})\nret void\n}}"
        machine = llvm.Target.from_default_triple().create_target_machine(opt=0)
        ENGINES.append(engine := llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine))
    for name, kinds in kernels.items():
        code = ctypes.c_void_p(engine and engine.get_function_address(f"launch_{name}"))
        library.define_kernel(name.encode(), code, sum("ptr" in kind for kind in kinds))


def on_card(model, args, is_dynamic=True):
    shapes = (tuple(ROWS for _ in args),) if is_dynamic else None
    exported = aot.export(model, args=tuple(args), dynamic_shapes=shapes)
    with scratch_folder() as folder:
        exported.session.set_flags(f"--iree-hal-dump-executable-intermediates-to={folder}")
        data = bytes(exported.compile(None, target="sm_89", verify=False).map_memory())
        for path in Path(folder).glob("*.optimized.ll"):
            define_kernels(path)
    return data


def threads_empty_batches_and_memory():
    double = tkw.torch_op(adder())
    model, x = Function(lambda x: double(x, x)[:, 1:].relu() * 3), torch.randn(5, 8)
    loaded = aot.load(data := on_card(model, [x]))
    for call in (loaded, lambda x: aot.load(data)(x)):
        with ThreadPoolExecutor(1) as pool:
            close(pool.submit(call, x).result(), model(x))
    for rows in (0, 3, 0, 1):
        close(loaded(x[:rows]), model(x[:rows]))
    with pytest.raises(LaunchError, match="ran out of memory"):
        loaded(torch.empty(9 << 20, 8))
    close(aot.load(data)(x), model(x))


def an_empty_batch_in_the_library():
    layers = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Softplus())
    loaded = aot.load(on_card(Function(lambda f, x: f(x).cumsum(1), layers), [torch.ones(3, 8)]))
    for rows in (0, 3):
        assert loaded(torch.ones(rows, 8)).shape == (rows, 8)


def many_inputs_of_irees_dispatch():
    """Their sizes also take more than the 64 constants."""
    model = Function(lambda *xs: sum(x * (i + 1) for i, x in enumerate(xs)))
    loaded = aot.load(on_card(model, [torch.ones(3, 8) for _ in range(40)]))
    for rows in (70, 0, 1):
        xs = [torch.randn(rows, 8) for _ in range(40)]
        close(loaded(*xs), model(*xs))


def many_tensors_of_a_kernel():
    inputs, outputs = ([f"{x}{i}" for i in range(18)] for x in "xy")
    source = f"def kernel({', '.join(f'{x}: Tile' for x in inputs + outputs)}):\n"
    for i, (x, y) in enumerate(zip(inputs, outputs, strict=True)):
        source += f"    tkw.write(tkw.read({x}) + {i}.0, {y})\n"
    exec(source, scope := {"tkw": tkw, "Tile": tkl.Memory[M, N, tkl.f32]})
    model = Function(tkw.torch_op(tkw.wave()(scope["kernel"])))
    xs = [torch.randn(3, 5) for _ in inputs]
    close(list(aot.load(on_card(model, xs, False))(*xs)), [x + i for i, x in enumerate(xs)])


def slices_for_a_kernel():
    add = tkw.torch_op(adder((N,)))
    model = Function(lambda x: torch.cat([x[:3], add(x[1:65], (x * 2)[3:67])]))
    x = torch.randn(80)
    close(aot.load(on_card(model, [x], False))(x), model(x))
