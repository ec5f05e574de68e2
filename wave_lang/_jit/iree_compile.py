"""Moved to `_codegen`."""

from wave_lang._codegen.iree_compile import Interrupted, compile_file, vmfb_of

__all__ = ["Interrupted", "compile_file", "vmfb_of"]
