"""The loggers of export and of the runtime."""

import logging

__all__ = ["aot_logger", "runtime_logger"]

aot_logger = logging.getLogger("wave_lang.aot")
runtime_logger = logging.getLogger("wave_lang.runtime")
