"""Host code that runs a kernel's executable on tensors, inside an IREE module."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping

from wave_lang._codegen.mlir.code import Value
from wave_lang._codegen.mlir.executable import HOST_MARK, Executable
from wave_lang._codegen.mlir.host import HostCode, TensorValue
from wave_lang._ir import dtypes, index
from wave_lang._ir.kernel import THREADS, Kernel
from wave_lang._ir.types import CHECKS, Buffer, Panels, Scalar, is_hidden, size_source
from wave_lang.errors import OptionError, UnsupportedError


def dispatch(
    code: HostCode,
    executable: Executable,
    inputs: Mapping[str, TensorValue | Value],
    results: Mapping[str, tuple[int | None, ...]],
    zeroed: Collection[str],
) -> list[TensorValue]:
    """The written tensors. `results` gives their shapes, and scalars are i64 or f64."""
    kernel = executable.kernel
    if kernel.waits:
        raise UnsupportedError(
            f"the workgroups of {kernel.name} wait for each other, "
            "but IREE's runtime does not run them all at once",
            "split it into two kernels, or combine results with tkw.atomic_add",
            kernel.location,
        )
    for buffer in kernel.buffers.values():
        if buffer.dtype in dtypes.EIGHT_BIT:
            raise UnsupportedError(
                f"{buffer.name} holds {buffer.dtype}, which an exported kernel cannot take",
                "pass it as i8, and tkw.bitcast it inside the kernel",
                buffer.location,
            )
    tensors = {name: x for name, x in inputs.items() if isinstance(x, TensorValue)}
    for p in kernel.parameters:
        if isinstance(p, Scalar) and p.is_symbol and isinstance(x := inputs[p.name], Value):
            code.variables[p.name] = code.to_index(x)
            message = f"kernel {kernel.name}: argument '{p.name}' is negative"
            code.require(index.less(-1, index.var(p.name, signed=True)), message)
    _define_sizes(code, executable, tensors)
    if kernel.derived:
        code.variables[str(THREADS)] = code.worker_count()
    for name, expr in kernel.derived.items():
        code.variables[name] = code.index(expr)
    if kernel.assertions:
        results, zeroed = {**results, CHECKS: (len(kernel.assertions),)}, {*zeroed, CHECKS}
    for name, shape in results.items():
        if name not in tensors:
            buffer = kernel.buffers[name]
            sizes = [code.index(size) for size in buffer.declared]
            tensors[name] = code.new_tensor(shape, element_of(buffer), sizes, name in zeroed)
            code.variables.update(
                zip(map(str, map(buffer.actual_size, range(len(sizes)))), sizes, strict=True)
            )
    zeros = {name: tensors[name] for name in results if name in zeroed and name not in inputs}
    copied = dict(list(zeros.items())[1:])
    tensors |= {name: code.own_copy(x) for name, x in copied.items()}

    scalars = {p.word: inputs[p.name] for p in kernel.parameters if isinstance(p, Scalar)}
    constants: list[Value] = []
    for word in executable.words:
        value = scalars.get(word) or code.variables[word]
        assert isinstance(value, Value)
        constants += code.halves(value)
    operands = [tensors[name] for name in kernel.buffers]
    workgroups = code.index(executable.workgroups)
    found = code.dispatch(
        executable.symbol, workgroups, constants, operands, [tensors[name] for name in results]
    )
    found = [
        code.without_last_row(x, copied[name]) if name in copied else x
        for name, x in zip(results, found, strict=True)
    ]
    if kernel.assertions:
        _require_clear(code, kernel, found.pop())
    return found


def _require_clear(code: HostCode, kernel: Kernel, flags: TensorValue) -> None:
    for number, assertion in enumerate(kernel.assertions):
        flag = code.variable(code.to_index(code.element_at(flags, number)))
        where = f" at {assertion.location}" if assertion.location else ""
        code.require(index.equal(flag, 0), f"kernel {kernel.name}{where}: {assertion.problem}")


def element_of(buffer: Buffer) -> str:
    return dtypes.signless(dtypes.FROM_TORCH[dtypes.to_torch(buffer.dtype)]).name


def _define_sizes(
    code: HostCode, executable: Executable, tensors: Mapping[str, TensorValue]
) -> None:
    """Reads the dynamic sizes, and checks them, since the kernel trusts them with its addresses."""
    kernel = executable.kernel
    given = [kernel.buffers[name] for name in tensors]
    given = [buffer for buffer in given if not isinstance(buffer.layout, Panels)]
    for buffer in given:
        for axis in range(len(buffer.dims)):
            size = code.tensor_size(tensors[buffer.name], axis)
            code.variables[str(buffer.actual_size(axis))] = size
    for symbol in kernel.dynamic:
        if source := size_source(given, symbol):
            code.variables.setdefault(symbol, code.index(source[0].actual_size(source[1])))
    for buffer in given:
        for axis, (dim, expected) in enumerate(zip(buffer.dims, buffer.shape, strict=True)):
            message = f"kernel {kernel.name}: argument '{buffer.name}' has the wrong size for {dim}"
            code.require(index.equal(buffer.actual_size(axis), expected), message)
    for name, most in kernel.largest.items():
        message = f"kernel {kernel.name}: {name} is more than {most}"
        code.require(index.less(index.var(name), most + 1), message)


def module_text(executable: Executable, function: str, visibility: str = "") -> str:
    """One function that takes every parameter, and returns the new values of those written."""
    kernel, code = executable.kernel, HostCode()
    inputs: dict[str, TensorValue | Value] = {}
    for position, p in enumerate(kernel.parameters):
        if p.name == CHECKS:
            continue
        if is_hidden(p.name):
            raise OptionError(
                f"a VMFB cannot report the logs or the bound checks of {kernel.name}",
                "leave out create_vmfb_file, or else debug_log and use_bound_check",
            )
        if isinstance(p, Buffer):
            shape = tuple(size.value for size in p.shape)
            inputs[p.name] = TensorValue(f"%arg{position}", shape, element_of(p))
        else:
            inputs[p.name] = Value(f"%arg{position}", "f64" if dtypes.is_float(p.dtype) else "i64")
    declared = ", ".join(f"{x.name}: {x.type}" for x in inputs.values())
    written = {
        n: x.shape for n, x in inputs.items() if n in kernel.written and isinstance(x, TensorValue)
    }
    results = dispatch(code, executable, inputs, written, ())
    types, symbol = ", ".join(x.type for x in results), json.dumps(function, ensure_ascii=False)
    return "\n".join(
        [
            executable.text.replace("source public", "source private", 1),
            HOST_MARK,
            f"func.func {visibility}@{symbol}({declared}) -> ({types}) {{",
            *code.lines,
            f"return {', '.join(x.name for x in results)} : {types}",
            "}",
        ]
    )


def with_host_function(executable: Executable, name: str | None) -> str:
    """The text and, where one is possible, a private function that runs it."""
    try:
        return module_text(executable, name or executable.kernel.name, "private ")
    except (OptionError, UnsupportedError):
        return executable.text
