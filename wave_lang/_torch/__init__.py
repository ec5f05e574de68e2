"""Kernels as PyTorch operators: autograd, vmap, autocast and DTensor."""
