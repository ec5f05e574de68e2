"""Functions from templates of MLIR, for the `generate` of a `CustomOp`."""

from __future__ import annotations

import functools
import importlib
from abc import ABC, abstractmethod
from pathlib import Path

import jinja2

from wave_lang._export.mlir import building
from wave_lang._export.mlir.building import ir
from wave_lang._turbine.custom_ops.builders import KernelBuilder
from wave_lang._turbine.merger import Merger
from wave_lang.errors import CompileError


class TemplateLoader(ABC):
    @abstractmethod
    def load_template(self, kb: KernelBuilder, name: str, **kwargs: object) -> ir.Operation:
        """The module that the template gives."""

    def _parse_module_asm(self, kb: KernelBuilder, asm: str) -> ir.Operation:
        return building.parse(asm, kb.context, "a template's text")

    def inline_template_function(
        self, kb: KernelBuilder, template_file: str, function_name: str, **kwargs: object
    ) -> ir.Operation:
        """The function of that name, which the template adds unless the module has it."""
        if function_name not in kb.symbol_table:
            module = self.load_template(kb, template_file, **kwargs)
            if function_name not in building.symbol_names(module):
                raise CompileError(
                    f"the template {template_file} has no function {function_name}",
                    f"name one of {', '.join(sorted(building.symbol_names(module)))}",
                )
            Merger(module, kb.module_body.owner, target_symbol_table=kb.symbol_table).merge()
        return kb.symbol_table[function_name]


class _FileLoader(TemplateLoader):
    """Of files in `package_path`, beside the module or inside the package `package_name`."""

    def __init__(
        self, package_name: str, package_path: str = "templates", *, suffix: str = ".mlir"
    ) -> None:
        self._package, self._path, self._suffix = package_name, package_path, suffix

    @functools.cached_property
    def _folder(self) -> Path:
        return Path(importlib.import_module(self._package).__file__ or "").parent / self._path

    def _text(self, name: str) -> str:
        data = (self._folder / f"{name}{self._suffix}").read_bytes()
        is_wide = data[:2] in (b"\xff\xfe", b"\xfe\xff")
        return data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")


class StrFormatTemplateLoader(_FileLoader):
    def load_template(self, kb: KernelBuilder, name: str, **kwargs: object) -> ir.Operation:
        try:
            text = self._text(name).format(**kwargs)
        except (KeyError, IndexError, ValueError) as error:
            raise CompileError(
                f"the template {name} cannot be filled in: {error!r}",
                "pass each field, and double MLIR's own braces",
            ) from None
        return self._parse_module_asm(kb, text)


class JinjaTemplateLoader(_FileLoader):
    def load_template(self, kb: KernelBuilder, name: str, **kwargs: object) -> ir.Operation:
        environment = jinja2.Environment(loader=jinja2.FileSystemLoader(self._folder))
        return self._parse_module_asm(
            kb, environment.from_string(self._text(name)).render(**kwargs)
        )


def call_function(target_function: ir.Operation, *operands: ir.Value | None) -> list[ir.Value]:
    """Calls a `util.func` or a `func.func`. An operand that is None is left out."""
    return building.call(target_function, [x for x in operands if x is not None])
