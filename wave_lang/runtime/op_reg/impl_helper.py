"""Functions from templates of MLIR, for the `generate` of a `CustomOp`."""

from wave_lang._turbine.custom_ops.templates import (
    JinjaTemplateLoader,
    StrFormatTemplateLoader,
    TemplateLoader,
    call_function,
)

__all__ = ["JinjaTemplateLoader", "StrFormatTemplateLoader", "TemplateLoader", "call_function"]
