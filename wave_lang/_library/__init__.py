"""Our kernels, written in the language: the exporter's, and those behind `templates` and `nn`."""
