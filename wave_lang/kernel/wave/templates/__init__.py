"""Ready-made kernels. A factory returns one with the `subs` to compile it with."""
