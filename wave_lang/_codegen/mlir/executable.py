"""An IREE executable with a fixed calling convention, as every compiled target emits it.

Each tensor is one binding, in parameter order. Each 64-bit word in `Executable.words` is two
32-bit constants, low half first. The grid is flattened.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from wave_lang._codegen.mlir import arithmetic
from wave_lang._codegen.mlir.code import Code, MemRef, Value
from wave_lang._codegen.mlir.requirements import Requirements, read_requirements
from wave_lang._ir import dtypes, index
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import Kernel, workgroup_id
from wave_lang._ir.types import Scalar

HOST_MARK = "// The host's side"
_MODULE = "  builtin.module {\n"
_COUNT_ARGUMENTS = "%device: !hal.device, %workgroups: index"


@dataclass(frozen=True)
class Executable:
    symbol: str
    text: str
    kernel: Kernel
    """As it was after the last pass."""
    words: tuple[str, ...]
    """Variables of index expressions, and the words of scalar parameters."""
    workgroups: Expr
    cycles: Expr = index.ZERO
    """On a CPU, a rough cost, to tell whether threads are worth waking."""
    scratch_bytes: int = 0
    """On a CPU, what one thread's tiles take."""
    requirements: Requirements = field(default_factory=Requirements)
    stages: str = ""
    """On a CPU, a line for each loop nest."""
    spacing: int = 1
    """On a CPU, only every so many workgroups have work."""

    def overridden(self, text: str | None) -> Executable:
        """With the user's edited text in place of ours, if there is one."""
        if not text:
            return self
        text = without_host(text)
        return replace(self, text=text, requirements=read_requirements(text))

    def export(self, ordinal: int) -> str:
        """The text that declares its entry point."""
        text = self.text.removeprefix(_header(self.symbol)).partition(_MODULE)[0]
        return text.replace("ordinal(0)", f"ordinal({ordinal})", 1).rstrip()

    @property
    def function(self) -> str:
        return self.text.partition(_MODULE)[2].removesuffix("  }\n}\n")


def configured(name: str, kernels: Sequence[Executable], variant: str, target: str) -> str:
    """One executable of a CPU's kernels, as IREE would have it just before translation."""
    exports = "\n".join(x.export(ordinal) for ordinal, x in enumerate(kernels))
    functions = (
        f"""{x.function}iree_codegen.dispatch_config @{x.symbol} {{
^bb0({_COUNT_ARGUMENTS}):
  %one = arith.constant 1 : index
  iree_codegen.yield %workgroups, %one, %one : index, index, index
}}
"""
        for x in kernels
    )
    return f"""hal.executable public @{name} {{
hal.executable.variant public @{variant} target({target}) {{
{exports}
{_MODULE}{"".join(functions)}}}
}}
}}
"""


def _header(symbol: str) -> str:
    return f"hal.executable.source public @{symbol} {{\n"


def without_host(text: str) -> str:
    """The executable alone, of a text that may go on with a function that dispatches it."""
    return text.partition(HOST_MARK)[0].replace("source private", "source public", 1)


def symbol_for(name: str) -> str:
    """The prefix keeps a kernel called `exp` or `memset` apart from the C library."""
    return "wave_" + re.sub(r"\W", "_", name, flags=re.ASCII)


def workgroups_of(kernel: Kernel) -> Expr:
    return index.product(index.maximum(count, 0) for count in kernel.grid)


def words_of(kernel: Kernel, more: Iterable[str] = ()) -> tuple[str, ...]:
    names = {*kernel.dynamic, *more}
    names |= index.variables_in(kernel.expressions()) & kernel.actual_sizes.keys()
    for buffer in kernel.buffers.values():
        names |= index.variables_in([*buffer.shape, *buffer.strides])
    scalars = (p.word for p in kernel.parameters if isinstance(p, Scalar))
    return tuple(sorted(names.union(scalars)))


def pipeline_layout(kernel: Kernel, words: Sequence[str]) -> str:
    kinds = ", ".join(
        f"#hal.pipeline.binding<storage_buffer{'' if name in kernel.written else ', ReadOnly'}>"
        for name in kernel.buffers
    )
    return f"layout(#hal.pipeline.layout<constants = {2 * len(words)}, bindings = [{kinds}]>)"


def load_word(code: Code, layout: str, position: int) -> Value:
    texts = (
        f"hal.interface.constant.load {layout} ordinal({2 * position + i}) : i32" for i in (0, 1)
    )
    low, high = (code.convert("extui", code.pure(text, "i32", 0), "i64") for text in texts)
    return code.op("arith.ori", low, code.op("arith.shli", high, 32))


def load_words(code: Code, kernel: Kernel, words: Sequence[str], layout: str) -> dict[str, Value]:
    """Defines the index variables, and returns the scalar parameters."""
    loaded = {}
    for position, name in enumerate(words):
        loaded[name] = load_word(code, layout, position)
        code.variables[name] = code.convert("index_cast", loaded[name], "index")
    scalars = {}
    for parameter in kernel.parameters:
        if isinstance(parameter, Scalar):
            source = dtypes.f64 if dtypes.is_float(parameter.dtype) else dtypes.i64
            word = code.convert("bitcast", loaded[parameter.word], source.name)
            scalars[parameter.name] = arithmetic.cast(code, word, source, parameter.dtype)
    return scalars


def split_workgroup_id(code: Code, kernel: Kernel, flat: Value) -> None:
    rest = code.variable(flat)
    for axis, count in enumerate(kernel.grid):
        count = code.abbreviate(index.maximum(count, 1))
        own = rest if axis == len(kernel.grid) - 1 else rest % count
        code.variables[str(workgroup_id(axis))] = code.index(own)
        rest = rest // count


def bind(code: Code, kernel: Kernel, layout: str, name: str, aligned: int = 1) -> MemRef:
    """A torch view can start anywhere, so only a multiple of `aligned` elements is promised."""
    element = arithmetic.memory_type(kernel.buffers[name].dtype)
    return binding(code, layout, list(kernel.buffers).index(name), element, aligned)


def binding(code: Code, layout: str, position: int, element: str, aligned: int = 1) -> MemRef:
    kind = f"memref<?x{element}>"
    text = (
        f"hal.interface.binding.subspan {layout} binding({position}) "
        f"alignment({aligned * int(element[1:]) // 8}) offset({code.index(0)}) "
        f": {kind}{{{code.index(1 << 60)}}}"
    )
    return MemRef(code.pure(text, element, 0).name, element, kind)


def source(
    symbol: str, layout: str, lines: Sequence[str], attributes: str, widest: int | None = None
) -> str:
    """With `widest`, a grid that is longer than that is folded onto the second axis."""
    count = "hal.return %workgroups, %one, %one : index, index, index"
    if widest:
        count = f"""%widest = arith.constant {widest} : index
    %columns = arith.minui %workgroups, %widest : index
    %rows = arith.ceildivui %workgroups, %widest : index
    hal.return %columns, %rows, %one : index, index, index"""
    body = "\n      ".join(lines)
    return f"""{_header(symbol)}  hal.executable.export public @{symbol} ordinal(0) {layout}
      count({_COUNT_ARGUMENTS}) -> (index, index, index) {{
    %one = arith.constant 1 : index
    {count}
  }}
{_MODULE}    func.func @{symbol}() attributes {{
        {attributes}}} {{
      {body}
      return
    }}
  }}
}}
"""


def translation(more: str = "") -> str:
    """The attribute that leaves IREE nothing to do but to call LLVM or to write SPIR-V."""
    pipeline = "pipeline = #iree_codegen.no_pipeline"
    return f"translation_info = #iree_codegen.translation_info<{pipeline}{more}>"
