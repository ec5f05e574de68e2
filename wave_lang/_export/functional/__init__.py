"""Makes a captured program functional, with the operators that kernels take left whole."""
