"""Reverse-mode differentiation of a tile graph, into more kernels. `plan.py` has the steps."""
