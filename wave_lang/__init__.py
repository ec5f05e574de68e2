"""A kernel language and ahead-of-time exporter for PyTorch, on IREE."""

__version__ = "0.1.0"
