"""Our kernels: those of the exporter, and those behind `templates` and `nn`. Private."""
